"""A check that only `checkify` sees, and that leaves a program exportable.

`checkify.debug_check` adds an effect that `Exported.serialize` refuses (as of JAX 0.12). So this
binds a primitive with the same operands and no effect, and gives it the same `checkify` rule.
"""

import inspect
from collections.abc import Sequence
from typing import Any

import jax
from jax.experimental import checkify
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from jaxops._options import in_plain_jax


def report(message: str, is_fine: jax.Array) -> None:
    """Lets `checkify` report `message` unless the scalar `is_fine` holds. It makes no code."""
    if not in_plain_jax():  # converters do not know the primitive
        error, _ = checkify.checkify(lambda ok: checkify.debug_check(ok, message))(is_fine)
        operands, tree = jax.tree.flatten(error)
        _report_p.bind(*operands, err_tree=tree, debug=True)


def _batch(operands: Sequence[Any], dims: Sequence[int | None], **params: Any) -> Any:
    """The operands are whether the check failed, and its number. Any failure is reported."""
    failed = (a if dim is None else a.max() for a, dim in zip(operands, dims, strict=True))
    return _report_p.bind(*failed, **params), []


_report_p = Primitive("jaxops_report")
_report_p.multiple_results = True
_report_p.def_impl(lambda *_, **params: [])
_report_p.def_abstract_eval(lambda *_, **params: [])
batching.primitive_batchers[_report_p] = _batch
mlir.register_lowering(_report_p, lambda *_, **params: [])

# `error_checks` is a private name of JAX. Without it, nothing is reported.
_RULES = getattr(inspect.getmodule(checkify.checkify), "error_checks", {})
for _primitive in [primitive for primitive in _RULES if primitive.name == "check"]:
    _RULES[_report_p] = _RULES[_primitive]
