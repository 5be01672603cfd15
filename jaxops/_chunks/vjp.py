"""The loop's `custom_vjp`: the backward pass keeps the operands, and recomputes each chunk.

`run_loop` is a `custom_jvp` over it, which adds forward mode. Higher orders differentiate the loops
that these rules make, by the primitive's own rules.
"""

import functools
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero

from jaxops._arrays import keeping_64_bits
from jaxops._chunks.loop import Loop
from jaxops._chunks.primitive import bind, inexact
from jaxops._kernels import Results


def _body(loop: Loop, operands: Results) -> Results:
    return list(bind(loop, *operands))


def _forward(loop: Loop, operands: Results) -> tuple[Results, Results]:
    return _body(loop, operands), operands


def _backward(loop: Loop, operands: Results, cotangents: Results) -> tuple[list[Any]]:
    inputs, outputs = inexact(operands[2:]), inexact(cotangents)
    function = loop.function.derivative("vjp", inputs, outputs)
    pullback = loop._replace(function=function, shapes=tuple(operands[2 + i].shape for i in inputs))
    gradients = iter(bind(pullback, *operands, *(cotangents[i] for i in outputs)))
    return ([next(gradients) if i - 2 in inputs else None for i in range(len(operands))],)


_in_reverse = jax.custom_vjp(_body, nondiff_argnums=(0,))
_in_reverse.defvjp(_forward, _backward)
run_loop = jax.custom_jvp(_body, nondiff_argnums=(0,))


@functools.partial(run_loop.defjvp, symbolic_zeros=True)
def _transposed_pullback(loop: Loop, primals: Any, tangents: Any) -> tuple[Results, list[Any]]:
    """A `custom_vjp` has no forward mode. Its pullback is J^T, so transposing that gives J."""
    (operands,), (given,) = primals, tangents
    moving = {i: given[i] for i in inexact(operands) if not isinstance(given[i], SymbolicZero)}
    outputs = inexact([port.like for port in loop.function.outputs])

    def floats(moved: dict[int, jax.Array]) -> tuple[dict[int, jax.Array], Results]:
        results = _in_reverse(loop, [moved.get(i, array) for i, array in enumerate(operands)])
        return {i: results[i] for i in outputs}, results

    with keeping_64_bits(operands):
        out, pullback, results = jax.vjp(floats, {i: operands[i] for i in moving}, has_aux=True)
        (moved,) = jax.linear_transpose(pullback, out)((moving,))
    zeros = (SymbolicZero(jax.typeof(result).to_tangent_aval()) for result in results)
    return results, [moved.get(i, zero) for i, zero in enumerate(zeros)]
