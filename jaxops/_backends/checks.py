"""Raises an error while a program runs, for a size that traced ids overflow."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from jaxops._backends import cpu
from jaxops._backends.runner import Runner

_SCALAR = jax.ShapeDtypeStruct((), np.int32)


class Limit(NamedTuple):
    """The argument `name=size` of a public call. It must cover the `units` that `holder` has."""

    name: str
    size: int
    holder: str
    units: str

    def message(self, op: str, needed: object = "{}", holder: str | None = None) -> str:
        return (
            f"{op}: {holder or self.holder} has {needed} {self.units}, which overflows "
            f'{self.name}={self.size}. Pass {needed} or more, or overflow="drop" to lose the rest.'
        )

    def cannot_check(self, op: str, place: str) -> ValueError:
        return ValueError(
            f"{op}: {place} cannot check at run time whether {self.holder} has more {self.units} "
            f'than {self.name}={self.size}. Pass overflow="drop" to lose any surplus, or make '
            f"{self.name} as large as the number of rows."
        )


def enforce(run: Runner, limit: Limit, needed: jax.Array) -> jax.Array:
    """Returns an int32 zero, or fails the program if the scalar `needed` exceeds the limit.

    Add the zero to something that the results depend on, or the check is removed as dead code.
    """
    if run.plain:
        raise limit.cannot_check(run.op, "a program traced inside plain_jax()")
    # If one device of a `shard_map` failed alone, the others would hang in their next collective.
    mesh = jax.sharding.get_abstract_mesh()
    if axes := tuple(name for name in mesh.manual_axes if mesh.shape[name] > 1):
        needed = jax.lax.pmax(jax.lax.stop_gradient(needed), axes)
    return _check_p.bind(needed, op=run.op, limit=limit, native=run.implementation != "xla")


def _check_eagerly(needed: jax.Array, *, op: str, limit: Limit, native: bool) -> jax.Array:
    if needed > limit.size:
        _fail(op, limit, needed)
    return jnp.zeros_like(needed)


def _fail(op: str, limit: Limit, needed: Any) -> NoReturn:
    raise ValueError(limit.message(op, int(needed)))


def _batch(arrays: Sequence[jax.Array], _: object, **params: Any) -> tuple[jax.Array, None]:
    """One check serves the whole batch. A mapped `lax.cond` would run both of its branches."""
    return _check_p.bind(arrays[0].max(initial=0), **params), None


def _lower(ctx: Any, value: Any, *, op: str, limit: Limit, native: bool) -> Sequence[Any]:
    module = ctx.module_context
    if module.lowering_parameters.for_export:
        raise limit.cannot_check(op, "an exported program")
    # A Python callback keeps a program out of JAX's persistent cache, and a C++ handler does not.
    native = native and tuple(module.platforms) == ("cpu",) and not cpu.problem()
    fail = functools.partial(_fail, op, limit)

    def check(needed: jax.Array) -> jax.Array:
        if native:
            return cpu.check(needed, limit.size, limit.message(op))
        if "tpu" in module.platforms:
            call = functools.partial(jax.pure_callback, fail, _SCALAR)
        else:
            call = functools.partial(_callback_p.bind, function=fail)
        return jax.lax.cond(needed > limit.size, call, jnp.zeros_like, needed)

    local = ctx.replace(avals_in=[jax.core.ShapedArray((), np.int32)])
    return mlir.lower_fun(check, multiple_results=False)(local, value)


def _lower_callback(ctx: Any, value: Any, *, function: Any) -> Sequence[Any]:
    """Calls back on every device. `pure_callback` would fail on one, and leave the rest waiting."""
    types = ctx.avals_in, ctx.avals_out
    options: dict[str, Any] = {"has_side_effect": False, "returns_token": False}
    return mlir.emit_python_callback(ctx, function, None, [value], *types, **options)[0]


_check_p = Primitive("jaxops_check")
_check_p.def_impl(_check_eagerly)
_check_p.def_abstract_eval(lambda needed, **_: needed)
batching.primitive_batchers[_check_p] = _batch
mlir.register_lowering(_check_p, _lower, cacheable=False)  # a TPU callback needs its own channel

_callback_p = Primitive("jaxops_callback")
_callback_p.def_abstract_eval(lambda needed, **_: needed)
mlir.register_lowering(_callback_p, _lower_callback)
