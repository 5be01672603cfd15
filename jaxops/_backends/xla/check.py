"""`Check` as a Python callback that raises, inside a branch."""

import functools
from collections.abc import Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jaxops._dispatch import Context
from jaxops._kernels import Check, Results


def check(k: Check, ctx: Context) -> Results:
    if ctx.exported:
        raise k.impossible(ctx.op, "an exported program")
    message = k.message(ctx.op, "{0}")

    def fail(count: Any) -> NoReturn:
        raise ValueError(message.format(int(count)))

    call = functools.partial(_callback_p.bind, function=fail)
    if "tpu" in ctx.platforms:  # where JAX cannot call back from each device
        call = functools.partial(jax.pure_callback, fail, jax.ShapeDtypeStruct((), np.int32))
    count = k.ids.max(initial=0)
    return [jnp.full_like(k.ids, jax.lax.cond(count > k.segments, call, jnp.zeros_like, count))]


def _lower_callback(lowering: Any, value: Any, *, function: Any) -> Sequence[Any]:
    """Calls back on every device. `pure_callback` would fail on one, and leave the rest waiting."""
    types = lowering.avals_in, lowering.avals_out
    options: dict[str, Any] = {"has_side_effect": False, "returns_token": False}
    return mlir.emit_python_callback(lowering, function, None, [value], *types, **options)[0]


_callback_p = Primitive("jaxops_callback")
_callback_p.def_abstract_eval(lambda count, **_: count)
mlir.register_lowering(_callback_p, _lower_callback)
