"""Channel shuffle, temporal shift and segment ops for JAX."""

from jaxops import _backends, _pickles  # noqa: F401 (the back ends register themselves)
from jaxops._dispatch.registry import available_implementations
from jaxops._edges.ops import gather_map, gather_map_reduce
from jaxops._grouping.segments import Segments
from jaxops._options import plain_jax
from jaxops._partition.build import partition_graph
from jaxops._partition.graph import GraphPartition
from jaxops._segment.argmax import segment_argmax, segment_argmin
from jaxops._segment.basic import segment_max, segment_min, segment_prod, segment_sum
from jaxops._segment.dense import segment_from_dense, segment_to_dense
from jaxops._segment.gather import gather_reduce
from jaxops._segment.moments import (
    segment_count,
    segment_mean,
    segment_normalize,
    segment_std,
    segment_var,
)
from jaxops._segment.order import segment_rank, segment_top_k
from jaxops._segment.places import segment_first, segment_last, segment_positions, segment_shift
from jaxops._segment.pool import segment_pool
from jaxops._segment.products import gather_dot, segment_matmul
from jaxops._segment.quantile import segment_median, segment_quantile
from jaxops._segment.rows import segment_broadcast, segment_cumsum
from jaxops._segment.softmax import segment_log_softmax, segment_logsumexp, segment_softmax
from jaxops._vision.pixel import pixel_shuffle, pixel_unshuffle
from jaxops._vision.shift import temporal_shift
from jaxops._vision.shuffle import channel_shuffle, channel_unshuffle
from jaxops._vision.stream import init_shift_cache, temporal_shift_step

__version__ = "0.3.0"

__all__ = [
    "GraphPartition",
    "Segments",
    "available_implementations",
    "channel_shuffle",
    "channel_unshuffle",
    "gather_dot",
    "gather_map",
    "gather_map_reduce",
    "gather_reduce",
    "init_shift_cache",
    "partition_graph",
    "pixel_shuffle",
    "pixel_unshuffle",
    "plain_jax",
    "segment_argmax",
    "segment_argmin",
    "segment_broadcast",
    "segment_count",
    "segment_cumsum",
    "segment_first",
    "segment_from_dense",
    "segment_last",
    "segment_log_softmax",
    "segment_logsumexp",
    "segment_matmul",
    "segment_max",
    "segment_mean",
    "segment_median",
    "segment_min",
    "segment_normalize",
    "segment_pool",
    "segment_positions",
    "segment_prod",
    "segment_quantile",
    "segment_rank",
    "segment_shift",
    "segment_softmax",
    "segment_std",
    "segment_sum",
    "segment_to_dense",
    "segment_top_k",
    "segment_var",
    "temporal_shift",
    "temporal_shift_step",
]

# A pickle names its object's module, so that must be the public one.
for _name in __all__:
    globals()[_name].__module__ = __name__

_pickles.register_released_names(globals())
