"""Finds where clips begin and end, from the layout, `seg_num` and `segment_ids`."""

from typing import Any, NamedTuple

import jax
import numpy as np

from jaxops._arguments import as_int
from jaxops._arrays import where
from jaxops._common.indices import as_indices
from jaxops._grouping.segments import Segments
from jaxops._vision.layout import Layout


class Clips(NamedTuple):
    """Time is cut after every `frames` frames, and wherever the ids along `id_axes` change."""

    frames: int
    ids: jax.Array | np.ndarray | None
    id_axes: tuple[int, ...]


def read_clips(
    op: str, shape: tuple[int, ...], layout: Layout, seg_num: int | None, segment_ids: Any
) -> Clips:
    """Checks how the clips of an array are given. Among the ids returned, padding is negative."""
    if isinstance(seg_num, list | Segments) or getattr(seg_num, "size", 1) > 1:
        raise TypeError(
            f"{op}: seg_num is the number of frames in a clip, but got several values. "
            "Pass an int. Ids go by keyword, as segment_ids=ids."
        )
    has_ids = segment_ids is not None
    stacks = layout.channel != 0 and layout.batch in (0, None) and (has_ids or len(shape) == 4)
    if layout.time is None and not stacks:
        raise ValueError(
            f"{op}: {layout.description} has no time axis. Pass a data_format with a T, such as "
            '"NTHWC", "NCTHW" or "NTC". Without a T, x must hold clip after clip on axis 0, and '
            "have rank 4 or come with segment_ids."
        )
    if not has_ids:
        return Clips(_clip_length(op, shape, layout, seg_num), None, ())
    axes = (0,) if layout.time is None else layout.frame_axes
    ids = _read_ids(op, segment_ids, tuple(shape[axis] for axis in axes), layout)
    if layout.time is None and seg_num is None:
        return Clips(shape[0], ids, axes)
    return Clips(_clip_length(op, shape, layout, seg_num), ids, axes)


def _read_ids(op: str, segment_ids: Any, shape: tuple[int, ...], layout: Layout) -> Any:
    if isinstance(segment_ids, Segments):
        segment_ids = where(segment_ids.mask, segment_ids.ids, -1)
    ids = as_indices(op, "segment_ids", segment_ids)
    if ids.shape != shape:
        if layout.time is None:
            axes = 'axis 0. For ids of (batch, time), pass a data_format such as "NTHWC" or "NTC"'
        elif layout.batch is None:
            axes = "the T axis. For a row of ids for each video, call the batch axis N"
        else:
            axes = "the N and T axes, in the layout's order"
        raise ValueError(
            f"{op}: segment_ids has shape {ids.shape}, which does not fit {layout.description}. "
            f"Pass one id for each frame: shape {shape}, that of {axes}."
        )
    if isinstance(ids, np.ndarray) and ids.dtype.itemsize == 8:
        # JAX would cut them to 32 bits, where hashes or timestamps could collide or turn negative.
        ranks = np.unique(ids, return_inverse=True)[1].reshape(shape)
        return np.where(ids < 0, -1, ranks).astype(np.int32)
    return ids


def _clip_length(op: str, shape: tuple[int, ...], layout: Layout, seg_num: int | None) -> int:
    if layout.time is not None:
        frames = shape[layout.time]
        if seg_num is not None and as_int(op, "seg_num", seg_num) != frames:
            raise ValueError(
                f"{op}: seg_num={seg_num} differs from the {frames} frames on the T axis of "
                f"{layout.description}. Leave seg_num out."
            )
        return frames
    if seg_num is None:
        raise ValueError(
            f"{op}: seg_num=None, but {layout.description} has no time axis. Pass the number of "
            "frames in a clip as seg_num, or segment_ids, or a data_format with a T."
        )
    frames = as_int(op, "seg_num", seg_num, minimum=1)
    if shape[0] % frames != 0:
        fix = "Pass whole clips of seg_num frames each."
        if jax.export.is_symbolic_dim(shape[0]):
            fix = f'Declare that axis as a multiple of seg_num, such as "{frames}*clips".'
        raise ValueError(
            f"{op}: seg_num={frames} does not divide the {shape[0]} frames on axis 0 of "
            f"{layout.description}. {fix}"
        )
    return frames
