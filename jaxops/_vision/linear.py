"""Derivatives of ops that are linear in their arrays."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from jaxops._arrays import keeping_64_bits

Static = TypeVar("Static")
Arrays = TypeVar("Arrays")
Mask = Any  # a pytree of booleans or integers, or None


def linear_op(
    body: Callable[[Static, Mask, Arrays], Arrays],
    transposed: Callable[[Static, Mask, Arrays], Arrays],
) -> Callable[[Static, Mask, Arrays], Arrays]:
    """Returns the linear map `body`, y = A x, with `transposed`, A^T g, as its `custom_vjp`.

    Both take a hashable description, a mask, and arrays of one dtype. Each returns arrays of the
    types that the other is given.

    A bare `custom_vjp` refuses `jvp` and `linear_transpose`, so a `custom_jvp` stands over it and
    transposes the pullback: dy = (A^T)^T dx. It does not use `symbolic_zeros`, which Pallas
    refuses. Reverse mode transposes that once more. For the gradient to keep every bit,
    `transposed` must therefore use no element twice, or name its own transpose.
    """
    op = jax.custom_jvp(body, nondiff_argnums=(0,))
    reverse = jax.custom_vjp(body, nondiff_argnums=(0,))
    reverse.defvjp(
        lambda static, mask, arrays: (op(static, mask, arrays), mask),
        lambda static, mask, cotangents: (None, transposed(static, mask, cotangents)),
    )

    @op.defjvp
    def forward(
        static: Static, primals: tuple[Mask, Arrays], tangents: tuple[Mask, Arrays]
    ) -> tuple[Arrays, Arrays]:
        mask, arrays = primals
        with keeping_64_bits(mask, arrays):
            out, pullback = jax.vjp(lambda arrays: reverse(static, mask, arrays), arrays)
            return out, jax.linear_transpose(pullback, out)((tangents[1],))[0]

    def call(static: Static, mask: Mask, arrays: Arrays) -> Arrays:
        inexact = jnp.issubdtype(jax.tree.leaves(arrays)[0].dtype, jnp.inexact)
        return (op if inexact else body)(static, mask, arrays)

    return call
