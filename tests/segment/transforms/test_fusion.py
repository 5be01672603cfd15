"""Half precision after a producer in the same `jit`, where XLA may skip the producer's rounding."""

import functools

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st

import jaxops
from tests.segment import catalogue
from tests.segment.catalogue import BASIC, EVERY_OP, PLACING, make_inputs

pytestmark = pytest.mark.usefixtures("quick_compiles")

MIX = np.random.default_rng(0).standard_normal((catalogue.WIDTH,) * 2)
PRODUCERS = {
    "product": lambda x: x * jnp.flip(x, -1),
    "matrix product": lambda x: x @ MIX.astype(x.dtype) if x.ndim > 1 else x * x,
    "activation": jnp.tanh,
}
# Ops that only move values round nothing, ranks stand for all that sort, and one op for chunks.
LEFT_OUT = (*PLACING, "top_k", "quantile", "median", "gather_std", "chunked_dot")
NAMES = tuple(name for name in EVERY_OP if name not in LEFT_OUT)
OPERANDS = ("x", "table", "weights")


def after(producer, name, inputs, evaluate):
    """An op's value and gradients, with the producer before each of its operands."""
    pairs = {field: jax.vjp(PRODUCERS[producer], getattr(inputs, field)) for field in OPERANDS}
    out, *gradients = evaluate(inputs._replace(**{f: pair[0] for f, pair in pairs.items()}))[name]
    fields = zip(catalogue.operand_names(name), gradients, strict=True)
    return out, *(pairs[field][1](gradient)[0] for field, gradient in fields)


@pytest.mark.parametrize(
    "dtype, names",
    [(jnp.bfloat16, NAMES), (jnp.float16, (*BASIC, "std", "argmax", "rank", "gather_max"))],
    ids=["bfloat16", "float16"],
)
@pytest.mark.slow
def test_jit_gives_what_eager_calls_give(dtype, names, backend):
    """An eager op is a program of its own, whose operands are rounded and in memory."""
    rng = np.random.default_rng(list(f"{dtype}{backend}".encode()))
    producers = dict(zip(names, rng.choice(list(PRODUCERS), len(names)), strict=True))
    alone = catalogue.compiled(names, **backend)

    @jax.jit
    def fused(inputs):
        return {
            name: after(
                producer, name, inputs, functools.partial(catalogue.evaluate, [name], **backend)
            )
            for name, producer in producers.items()
        }

    @hypothesis.settings(max_examples=5)
    @hypothesis.given(st.integers(0, 2**16))
    def agree(seed):
        inputs = make_inputs(seed, dtype=dtype)
        eager = {name: after(producer, name, inputs, alone) for name, producer in producers.items()}
        catalogue.assert_results(fused(inputs), eager, 3 * float(jnp.finfo(dtype).eps))

    agree()


@pytest.mark.parametrize("ties", ["split", "all", "first"])
def test_the_winner_of_a_max_gets_its_gradient(ties, backend):
    def losses(x):
        options = {"reduce": "max", "ties": ties, **backend}
        return (
            jaxops.gather_reduce(x * x, [0], [0], 1, **options).sum(),
            jaxops.gather_reduce(jnp.ones_like(x), [0], [0], 1, weights=x * x, **options).sum(),
            jaxops.segment_max(x * x, [0], 1, ties=ties, **backend).sum(),
        )

    x = np.full((1, 1), 0.3, jnp.bfloat16)
    both_modes = jax.jit(lambda x: (jax.jacrev(losses)(x), jax.jacfwd(losses)(x)))
    np.testing.assert_array_equal(
        np.float32(jax.tree.leaves(both_modes(x))), 2 * np.float32(x[0, 0])
    )


def test_rows_that_round_to_one_value_tie(backend):
    """Both products are 1.015625 in bfloat16, though the second is larger before rounding."""
    x, y = np.array([[1, 1.0078125], [1.015625, 1.0078125]], jnp.bfloat16)

    @jax.jit
    def results(x, y):
        peak = jax.grad(lambda p: jaxops.segment_max(p, [0, 0], 1, **backend)[0])(x * y)
        ops = (jaxops.segment_argmax, jaxops.segment_var)
        return peak, *(op(x * y, [0, 0], 1, **backend) for op in ops)

    assert [out.tolist() for out in results(x, y)] == [[0.5, 0.5], [0], [0]]
