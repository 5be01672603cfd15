"""Lets released pickles load. They name public objects by the private modules of their release."""

import sys
import types
from collections.abc import Mapping

# For each such module, the public names that are now defined elsewhere.
_MOVED = {
    "jaxops._backends.plain": ("plain_jax",),
    "jaxops._backends.table": ("available_implementations",),
    "jaxops._kernels": ("available_implementations",),
    "jaxops._segment.order": ("segment_median", "segment_quantile"),
    "jaxops._segment.places": ("segment_from_dense", "segment_to_dense"),
    "jaxops._segment.positions": ("segment_argmax", "segment_argmin"),
    "jaxops._segment.segments": ("Segments",),
    "jaxops._shift": ("temporal_shift",),
    "jaxops._shuffle": ("channel_shuffle", "channel_unshuffle"),
    "jaxops._stream": ("init_shift_cache", "temporal_shift_step"),
}


def register_released_names(public: Mapping[str, object]) -> None:
    for path, names in _MOVED.items():
        module = sys.modules.setdefault(path, types.ModuleType(path))
        vars(module).update({name: public[name] for name in names})
