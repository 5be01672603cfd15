"""Flax Linen layers. They are channels-last by default, unlike the functions of `jaxops`."""

from flax_layers.linen._segments import (
    AttentionPool,
    EmbeddingBag,
    SegmentDense,
    SegmentNorm,
    SegmentPool,
    SegmentReduce,
)
from flax_layers.linen._vision import (
    ChannelShuffle,
    ChannelUnshuffle,
    PixelShuffle,
    PixelUnshuffle,
    StreamingTemporalShift,
    TemporalShift,
)

__all__ = [
    "AttentionPool",
    "ChannelShuffle",
    "ChannelUnshuffle",
    "EmbeddingBag",
    "PixelShuffle",
    "PixelUnshuffle",
    "SegmentDense",
    "SegmentNorm",
    "SegmentPool",
    "SegmentReduce",
    "StreamingTemporalShift",
    "TemporalShift",
]

# A pickle names its class's module, so that must be the public one.
for _name in __all__:
    globals()[_name].__module__ = __name__
