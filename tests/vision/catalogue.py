"""Each vision op as a linear map of one array, beside its reference and that one's transpose."""

from collections.abc import Callable
from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest

import jaxops
from jaxops._vision.platforms import Platform
from tests.vision import reference

SHAPE = (8, 12, 2, 12)  # four clips of two frames, with 12 channels in either layout


class Op(NamedTuple):
    call: Callable
    expected: Callable
    transposed: Callable


def aimed(call, target):
    """Returns `call` in the form that it takes on `target`, whatever devices there are."""

    def aimed_call(x):
        with (
            mock.patch("jaxops._vision.pixel.find_platform", return_value=target),
            mock.patch("jaxops._vision.shift.find_platform", return_value=target),
            mock.patch("jaxops._vision.shuffle.find_platform", return_value=target),
        ):
            return call(x)

    return aimed_call


def _shuffle(function, groups, data_format, reference_groups):
    axis = data_format.index("C")
    return Op(
        lambda x: function(x, groups, data_format),
        lambda x: reference.shuffle(x, reference_groups, axis),
        lambda x: reference.shuffle(x, 12 // reference_groups, axis),
    )


def _shift(data_format, offsets, seg_num=None, target=None, **options):
    def call(x):
        return jaxops.temporal_shift(x, seg_num, 0.25, data_format, **options)

    axes = max(data_format.find("T"), 0), data_format.index("C")
    frames = seg_num or SHAPE[axes[0]]
    return Op(
        aimed(call, target) if target else call,
        lambda x: reference.shift(x, frames, offsets, *axes),
        lambda x: reference.shift(x, frames, [-offset for offset in offsets], *axes),
    )


def _step_twice(x):
    """Delays the first fold of `2 * x` into `x`, through a cache made by the first step."""
    cache = jaxops.init_shift_cache(x, data_format="NHWC")
    _, cache = jaxops.temporal_shift_step(x + x, cache, data_format="NHWC", reset=True)
    return jaxops.temporal_shift_step(x, cache, data_format="NHWC", reset=False)[0]


def _double_first_fold(x):
    x = np.array(x)
    x[..., :3] *= 2
    return x


MOVES = {
    "shuffle": _shuffle(jaxops.channel_shuffle, 2, "NCHW", 2),
    "unshuffle": _shuffle(jaxops.channel_unshuffle, 4, "NHWC", 3),
    "shift": _shift("NCHW", [-1] * 3 + [1] * 3, seg_num=2),
    # The suite has several devices, so it would not otherwise meet the form for a lone CPU.
    "shift_mit": _shift("NTWC", [1] * 3 + [-1] * 3, target=Platform.CPU, convention="mit"),
}
OPS = MOVES | {"step": Op(_step_twice, _double_first_fold, _double_first_fold)}

every_move = pytest.mark.parametrize("op", MOVES.values(), ids=MOVES)
every_op = pytest.mark.parametrize("op", OPS.values(), ids=OPS)
one_of_each = pytest.mark.parametrize(
    "op", [OPS[name] for name in ("shuffle", "shift", "step")], ids=["shuffle", "shift", "step"]
)
