"""The reductions' `custom_vjp`: what the backward pass keeps, and which rows get the gradient."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jaxops._arrays import divide_by_count, keeping_64_bits
from jaxops._autodiff import perturbed
from jaxops._dispatch import Context
from jaxops._kernels import EdgeContraction, Reduction

Reducing = EdgeContraction | Reduction


def reduce(ctx: Context, kernel: Reducing) -> jax.Array:
    """Runs a sum, mean, max or min."""
    has_rule = jnp.issubdtype(kernel.dtype, jnp.inexact) and not ctx.plain
    return (_in_any_mode if has_rule else _body)(ctx, kernel)


def _body(ctx: Context, kernel: Reducing) -> jax.Array:
    return ctx.run(kernel)[0]


def _forward(ctx: Context, kernel: Reducing) -> tuple[jax.Array, Any]:
    results, terms, count = kernel.linearise(ctx.run)
    return results[0], (kernel, terms, count)


def _backward(ctx: Context, saved: Any, cotangent: jax.Array) -> tuple[Reducing]:
    """Locally the result is `terms / count`, so transpose `terms` on `cotangent / count`."""
    kernel, terms, count = saved
    gradients: dict[str, jax.Array | None] = dict.fromkeys(kernel.operands())
    with keeping_64_bits(kernel.results()):
        y = divide_by_count(cotangent, count)
        for name, like in kernel.operands().items():
            if jnp.issubdtype(like.dtype, jnp.inexact):
                gradients[name] = terms.transpose(ctx.run, name, like, y)
    return (kernel.replace_keeping_order(**gradients),)


_in_reverse = jax.custom_vjp(_body, nondiff_argnums=(0,))
_in_reverse.defvjp(_forward, _backward)
_in_any_mode = jax.custom_jvp(_body, nondiff_argnums=(0,))


@functools.partial(_in_any_mode.defjvp, symbolic_zeros=True)
def _transposed_pullback(ctx: Context, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    """A `custom_vjp` has no forward mode. Its pullback is J^T, so transposing that gives J."""
    (kernel,), moving = primals, perturbed(tangents[0].operands())
    with keeping_64_bits(kernel.results()):
        operands = {name: getattr(kernel, name) for name in moving}
        out, pullback = jax.vjp(lambda moved: _in_reverse(ctx, kernel.replace(**moved)), operands)
        return out, jax.linear_transpose(pullback, out)((moving,))[0]
