"""`partitioner.lower` for arrays of any dtype.

XLA calls back on another thread. There JAX would cut 64-bit arrays to 32 bits, if only a `with`
block enabled them. So they cross as 32-bit words, a conversion that XLA removes again.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.interpreters import mlir

from jaxops._dispatch import partitioner
from jaxops._dispatch.partitioner import Planner, bare
from jaxops._dispatch.splitting import Spec
from jaxops._kernels import Axes


def lower(
    lowering: Any, values: Sequence[Any], axes: Sequence[Axes], planner: Planner, identity: object
) -> Sequence[Any]:
    types, count = [bare(a) for a in (*lowering.avals_in, *lowering.avals_out)], len(values)
    if not any(map(_is_wide, types)):
        return partitioner.lower(lowering, values, axes, planner, identity)

    def converted(convert: Callable[..., Any], values: Sequence[Any], old: Any, new: Any) -> Any:
        rule = mlir.lower_fun(lambda *arrays: list(map(convert, arrays, new)))
        return rule(lowering.replace(avals_in=old, avals_out=new), *values)

    def planner_of_words(mesh: dict[str, int], specs: list[Spec]) -> Any:
        function, specs = planner(mesh, [s[: a.ndim] for s, a in zip(specs, types, strict=True)])

        def on_words(*arrays: jax.Array) -> list[jax.Array]:
            with jax.enable_x64(True):
                return list(map(_to_words, function(*map(_from_words, arrays, types))))

        return on_words, specs

    with jax.enable_x64(True):
        words = [bare(jax.eval_shape(_to_words, like)) for like in types]
        values = converted(lambda array, _: _to_words(array), values, types[:count], words[:count])
        axes = [(*names, None, None)[: a.ndim] for names, a in zip(axes, words, strict=True)]
        inner = lowering.replace(avals_in=words[:count], avals_out=words[count:])
        results = partitioner.lower(inner, values, axes, planner_of_words, (identity, types))
        return converted(_from_words, results, words[count:], types[count:])


def _is_wide(array: Any) -> bool:
    return array.dtype.itemsize >= 8 and array.dtype != np.complex64


def _to_words(array: jax.Array) -> jax.Array:
    if array.dtype == np.complex128:
        array = jnp.stack([array.real, array.imag], -1)
    return lax.bitcast_convert_type(array, np.uint32) if _is_wide(array) else array


def _from_words(words: jax.Array, like: Any) -> jax.Array:
    if like.dtype == np.complex128:
        return lax.complex(*jnp.unstack(lax.bitcast_convert_type(words, np.float64), axis=-1))
    return lax.bitcast_convert_type(words, like.dtype) if _is_wide(like) else words
