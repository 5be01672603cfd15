"""Removes, from the program of one device's part, the annotations that XLA would misread.

XLA's partitioner copies that program into the whole one. There its source locations would index
another table of stack frames, on which the compiler of JAX 0.10 can hang. And a sharding constraint
would name the axes of a mesh that one device does not have.
"""

from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.interpreters import mlir


def without_annotations(results: Sequence[jax.Array]) -> list[jax.Array]:
    """Returns `results`. When lowered, it strips everything before it, so it must come last."""
    return list(_strip_p.bind(*results))


def _lower(lowering: Any, *values: Any) -> list[Any]:
    results = list(values)

    def strip(op: ir.Operation) -> ir.WalkResult:
        op.location = ir.Location.unknown()
        if op.name == "sdy.sharding_constraint":
            results[:] = [op.operands[0] if value == op.result else value for value in results]
            op.result.replace_all_uses_with(op.operands[0])
            op.erase()
        return ir.WalkResult.ADVANCE

    lowering.module_context.module.operation.walk(strip)
    return results


_strip_p = Primitive("jaxops_strip_annotations")
_strip_p.multiple_results = True
_strip_p.def_abstract_eval(lambda *types: types)
mlir.register_lowering(_strip_p, _lower, cacheable=False)
