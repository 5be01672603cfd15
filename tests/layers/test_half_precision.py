"""Half precision is computed in float32 inside every layer, and rounded once."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.layers.flavours import apply, both, create, in_turn

ROWS = 100_000
IDS = np.zeros(ROWS, np.int32)
halves = in_turn("half", [jnp.float16, jnp.bfloat16])


def assert_rounded_once(actual, exact, dtype):
    """`actual` has this dtype, and is at most one of its steps from the float64 `exact`."""
    assert actual.dtype == dtype
    info = jnp.finfo(dtype)
    tolerances = {"rtol": float(info.eps), "atol": float(info.smallest_subnormal)}
    np.testing.assert_allclose(np.asarray(actual, np.float64), exact, **tolerances)


def attention(flavour, kernel, x, cotangent, **settings):
    """Pools one segment, and returns the result and the gradients of `kernel` and `x`."""
    layer = create(flavour, "AttentionPool", 1, **settings)

    @jax.jit
    def run(kernel, x, ids):
        out, pullback = jax.vjp(
            lambda k, x: apply(layer, x, ids, 1, params={"kernel": k}), kernel, x
        )
        return out, *pullback(jnp.full_like(out, cotangent))

    return run(kernel, x, IDS[: len(x)])


def attention_reference(kernel, x, cotangent):
    kernel, x = kernel.astype(np.float64), x.astype(np.float64)
    weights = np.exp(x * kernel - (x * kernel).max())
    weights /= weights.sum()
    out = (weights * x).sum()
    of_scores = cotangent * weights * (x - out)
    return out, (of_scores * x).sum(), cotangent * weights + of_scores * kernel


@halves
def test_attention_over_a_long_segment(flavour, half):
    x, kernel = np.resize([0.001, 0.003], (ROWS, 1)).astype(half), np.full((1, 1), 64, half)
    results = attention(flavour, kernel, x, 1024)
    for actual, exact in zip(results, attention_reference(kernel, x, 1024), strict=True):
        assert_rounded_once(actual, exact, half)


@both
def test_attention_with_scores_beyond_float16(flavour):
    x, kernel = np.float16([[300], [400]]), np.float16([[300]])
    out, of_kernel, of_x = attention(flavour, kernel, x, 1)
    assert (out.item(), of_kernel.item(), of_x.tolist()) == (400, 0, [[0], [1]])


@both
def test_attention_does_not_pass_float32_gradients_through_its_dtype(flavour):
    x, kernel = np.float32([[-1000], [1000]]), np.float32([[0]])
    out, of_kernel, _ = attention(flavour, kernel, x, 1, dtype=jnp.float16)
    assert (out.dtype, out.item(), of_kernel.item()) == (jnp.float16, 0, 1e6)


@halves
def test_the_gradients_of_several_reductions_meet_in_float32(flavour, half):
    layer, x = create(flavour, "SegmentReduce", ("sum", "mean", "max")), np.zeros(4096, half)
    x[0] = 1
    out, pullback = jax.vjp(jax.jit(lambda x: apply(layer, x, IDS[:4096], 1)), x)
    assert (out.dtype, out.tolist()) == (half, [[1, 2**-12, 1]])
    assert pullback(np.array([[1, 1, -1]], half))[0][0] == 2**-12


@both
def test_reductions_whose_sums_are_beyond_float16(flavour):
    x = np.resize(np.float16([700, 1300]), ROWS)
    out = apply(create(flavour, "SegmentReduce", ("mean", "std")), x, IDS, 1)
    assert_rounded_once(out, [[1000, 300]], np.float16)
    out = apply(create(flavour, "SegmentPool", "MEAN"), x, IDS, 1)
    assert_rounded_once(out, [1000], np.float16)


@pytest.mark.slow
@both
@pytest.mark.parametrize("mode", ["mean", "weighted_mean"])
@pytest.mark.parametrize(
    ("stored", "dtype"), [("float16", None), ("float16", "float32"), ("float32", "float16")]
)
def test_a_long_bag(flavour, mode, stored, dtype):
    """The count and the total of the weights overflow float16, and each share underflows."""
    layer = create(flavour, "EmbeddingBag", 2, 1, mode, dtype=dtype)
    table, tokens = np.array([[0.001], [0.003]], stored), np.arange(ROWS)[None] % 2
    weights = np.full(tokens.shape, 3, np.float16) if mode == "weighted_mean" else None

    @jax.jit
    def run(table, tokens, weights):
        out, pullback = jax.vjp(
            lambda table: apply(layer, tokens, params={"embedding": table}, weights=weights), table
        )
        return out, *pullback(jnp.full_like(out, 2**-10))

    out, gradient = run(table, tokens, weights)
    assert (out.dtype, gradient.dtype) == (dtype or stored, stored)
    assert_rounded_once(out.astype(np.float16), table.astype(np.float64).mean(), np.float16)
    assert_rounded_once(gradient.astype(np.float16), 2**-11, np.float16)
