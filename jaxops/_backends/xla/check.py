"""`Check` as a Python callback that raises, inside a branch."""

import contextlib
import dataclasses
import functools
import sys
import types
from collections.abc import Callable, Sequence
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
    call = functools.partial(_fail_p.bind, check=k.replace(ids=None), op=ctx.op)
    count, token = k.ids.max(initial=0), jax.lax.create_token()
    zero = jax.lax.cond(count > k.segments, call, lambda *_: np.int32(0), count, token)
    return [jnp.full_like(k.ids, zero)]


def _lower(lowering: Any, count: Any, token: Any, *, check: Check, op: str) -> Sequence[Any]:
    def fail(count: Any) -> NoReturn:
        message = check.message(op, int(count))
        if check.logs:
            print(message, file=sys.stderr, flush=True)
        raise ValueError(message)

    module = _with_backend(lowering.module_context)
    module.add_keepalive(_Unstorable(functools.partial(check.impossible, op)))
    lowering = lowering.replace(module_context=module, avals_in=lowering.avals_in[:1])
    (platform,), avals = module.platforms, (lowering.avals_in, lowering.avals_out)
    try:
        if platform == "tpu":  # where JAX cannot call back from each device, and needs no token
            call = functools.partial(jax.pure_callback, fail, jax.ShapeDtypeStruct((), np.int32))
            return mlir.lower_fun(call, multiple_results=False)(lowering, count)
        # This calls back on every device. `pure_callback` would fail on one, and the rest wait.
        return mlir.emit_python_callback(
            lowering, fail, token, [count], *avals, has_side_effect=False
        )[0]
    except (NotImplementedError, ValueError, jax.errors.JaxRuntimeError) as error:
        program = f"this program for {platform}, in which JAX cannot call Python,"
        raise check.impossible(op, program) from error


def _with_backend(module: Any) -> Any:
    """Lets a `mlir.ModuleContext` lower a callback for a device that this machine does not have.

    JAX wants to register the callback with the device's client. Such a program can be read and
    compiled, but neither run nor stored, so this registers it with a stub.
    """
    with contextlib.suppress(RuntimeError, ValueError):
        if module.get_backend().runtime_type != "compile_only_runtime":
            return module
    stub = types.SimpleNamespace(
        platform=module.platforms[0],
        runtime_type="stub",
        make_python_callback_from_host_send_and_recv=lambda *_: None,
    )
    return module.replace(backend=stub, host_callbacks=[])


@dataclasses.dataclass(frozen=True)
class _Unstorable:
    """Makes `serialize_executable`, which cannot pickle a callback, say what to do instead."""

    error: Callable[[str], ValueError]

    def __reduce__(self) -> NoReturn:
        raise self.error("a stored executable")


_fail_p = Primitive("jaxops_fail")
_fail_p.def_abstract_eval(lambda count, token, **_: count)
mlir.register_lowering(_fail_p, _lower, cacheable=False)
