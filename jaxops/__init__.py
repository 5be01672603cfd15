"""Channel shuffle, temporal shift and segment ops for JAX."""

from jaxops._shift import temporal_shift
from jaxops._shuffle import channel_shuffle, channel_unshuffle
from jaxops._stream import init_shift_cache, temporal_shift_step

__all__ = [
    "channel_shuffle",
    "channel_unshuffle",
    "init_shift_cache",
    "temporal_shift",
    "temporal_shift_step",
]
