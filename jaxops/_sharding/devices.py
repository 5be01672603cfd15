"""Tells a traced program whether it was lowered for several devices.

Types do not show that, since `jit`'s `in_shardings` may split an array that has no mesh.
"""

from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jaxops._sharding.partitioner import device_count


def is_partitioned() -> jax.Array:
    """A boolean that lowers to a constant, so XLA removes whichever side of a choice it rejects."""
    return _is_partitioned_p.bind()


def _lower(lowering: Any) -> list[Any]:
    return [mlir.ir_constant(np.array(device_count(lowering.module_context) > 1))]


_is_partitioned_p = Primitive("jaxops_is_partitioned")
_is_partitioned_p.def_impl(lambda: jax.numpy.array(False))
_is_partitioned_p.def_abstract_eval(lambda: jax.core.ShapedArray((), np.bool_))
mlir.register_lowering(_is_partitioned_p, _lower)
