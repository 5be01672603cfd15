"""`SegmentPool`, `SegmentReduce` and `AttentionPool`."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxops import Segments
from tests.layers.flavours import apply, both, create, initial_params

pytestmark = pytest.mark.usefixtures("quick_compiles")

X = np.array([[7, -1], [7, -3], [1, -2]], np.float32)
SORTED, UNSORTED = np.array([0, 0, 2], np.int32), np.array([2, 2, 0], np.int32)


@both
def test_pool_passes_on_its_settings(flavour):
    layer = create(flavour, "SegmentPool", "max", 3, fill_value=-9, ties="first")
    out, pullback = jax.vjp(lambda x: apply(layer, x, SORTED), X)
    assert out.tolist() == [[7, -1], [-9, -9], [1, -2]]
    assert pullback(np.ones_like(X))[0].tolist() == [[1, 1], [0, 0], [1, 1]]
    with pytest.raises(ValueError, match="segment_sum"):
        apply(layer, X, UNSORTED)


@both
@pytest.mark.parametrize("name", ["SegmentPool", "SegmentReduce"])
def test_num_segments_in_the_call_wins(flavour, name):
    layer = create(flavour, name, num_segments=3)
    assert apply(layer, X, SORTED).tolist() == [[14, -4], [0, 0], [1, -2]]
    assert apply(layer, X, SORTED, 1).tolist() == [[14, -4]]
    assert apply(layer, X, SORTED, 0).shape == (0, 2)


@both
@pytest.mark.parametrize("name", ["SegmentPool", "SegmentReduce"])
def test_segments_carry_the_count_through_jit(flavour, name):
    layer, segments = create(flavour, name), Segments.from_lengths([2, 0, 1])
    out = jax.jit(lambda segments: apply(layer, X, segments))(segments)
    assert out.tolist() == [[14, -4], [0, 0], [1, -2]]
    with pytest.raises(ValueError, match="num_segments"):
        apply(layer, X, segments, 5)


@both
def test_reductions_are_joined_in_order_and_empty_segments_are_zero(flavour):
    layer = create(flavour, "SegmentReduce", ["sum", "MEAN", "max", "min", "var", "std"])
    expected = [
        [1, -2, 1, -2, 1, -2, 1, -2, 0, 0, 0, 0],
        [0] * 12,
        [14, -4, 7, -2, 7, -1, 7, -3, 0, 1, 0, 1],
    ]
    np.testing.assert_allclose(apply(layer, X, UNSORTED), expected, rtol=1e-6)


@both
def test_reduce_splits_ties(flavour):
    layer = create(flavour, "SegmentReduce", "max")
    gradient = jax.grad(lambda x: apply(layer, x, UNSORTED).sum())(X)
    assert gradient.tolist() == [[0.5, 1], [0.5, 0], [1, 1]]


@both
def test_scalar_integer_rows_give_a_float_column_for_each_reduction(flavour):
    layer = create(flavour, "SegmentReduce", ("sum", "mean"))
    assert apply(layer, np.array([1, 2, 5]), SORTED).tolist() == [[3, 1.5], [0, 0], [5, 5]]


ROWS = np.random.default_rng(0).normal(size=(6, 4)).astype(np.float32)
IDS = np.array([2, 0, -1, 2, 2, 7], np.int32)
KERNEL = np.random.default_rng(1).normal(size=(4, 2)).astype(np.float32)


@pytest.fixture(autouse=True)
def exact_matmuls():
    with jax.default_matmul_precision("highest"):
        yield


def attention_reference(kernel, rows, ids, count):
    out = np.zeros((count, 4))
    for segment in range(count):
        members = rows[ids == segment].astype(np.float64)
        for head, features in enumerate((slice(0, 2), slice(2, 4))):
            weights = np.exp(members @ kernel[:, head])
            out[segment, features] = weights / weights.sum() @ members[:, features]
    return out


def test_attention_and_its_gradient_ignore_nan_in_padding(implementation):
    flavour = "linen" if implementation == "xla" else "nnx"
    layer = create(flavour, "AttentionPool", 4, 2, implementation=implementation)
    padding = (IDS < 0) | (IDS >= 3)

    def loss(kernel, rows):
        out = apply(layer, rows, IDS, 3, params={"kernel": kernel})
        return jnp.sum(out**2), out

    dirty = np.where(padding[:, None], np.nan, ROWS)
    (of_kernel, of_rows), out = jax.jit(jax.grad(loss, (0, 1), has_aux=True))(KERNEL, dirty)
    np.testing.assert_allclose(out, attention_reference(KERNEL, ROWS, IDS, 3), atol=1e-6)

    def reference_loss(kernel):
        return np.sum(attention_reference(kernel, ROWS, IDS, 3) ** 2)

    nudges = 1e-6 * np.eye(8).reshape(8, 4, 2)
    slopes = [(reference_loss(KERNEL + h) - reference_loss(KERNEL - h)) / 2e-6 for h in nudges]
    np.testing.assert_allclose(of_kernel.ravel(), slopes, atol=1e-5)
    chex.assert_tree_all_finite(of_rows)
    assert not np.asarray(of_rows)[padding].any()


@both
def test_attention_pools_a_masked_batch(flavour):
    layer, mask = create(flavour, "AttentionPool", 4, 2), np.array([[1, 0, 1], [0, 1, 1]], bool)
    pool = jax.jit(lambda x, segments: apply(layer, x, segments, params={"kernel": KERNEL}))
    expected = attention_reference(KERNEL, ROWS, np.array([0, -1, 0, -1, 1, 1]), 2)
    out = pool(ROWS.reshape(2, 3, 4), Segments.from_mask(mask))
    np.testing.assert_allclose(out, expected, atol=1e-6)


@both
def test_attention_initialises_its_kernel(flavour):
    settings = {"param_dtype": jnp.bfloat16, "kernel_init": jax.nn.initializers.ones}
    layer = create(flavour, "AttentionPool", 4, 2, **settings)
    params = jax.jit(lambda: initial_params(layer, ROWS, IDS, 3))()
    chex.assert_trees_all_equal(params, {"kernel": jnp.ones((4, 2), jnp.bfloat16)}, strict=True)


@both
@pytest.mark.parametrize(("dtype", "expected"), [(None, "float32"), (jnp.bfloat16, "bfloat16")])
def test_attention_promotes_unless_given_a_dtype(flavour, dtype, expected):
    layer, rows = create(flavour, "AttentionPool", 4, 2, dtype=dtype), ROWS.astype(jnp.bfloat16)
    out = jax.eval_shape(lambda: apply(layer, rows, IDS, 3, params={"kernel": KERNEL}))
    assert out.dtype == expected


@both
@pytest.mark.parametrize("rows", [ROWS[:, :3], ROWS[:5], ROWS[:1], ROWS[0]])
def test_attention_refuses_rows_of_the_wrong_shape(flavour, rows):
    layer = create(flavour, "AttentionPool", 4, 2)
    with pytest.raises(ValueError, match=r"AttentionPool: x has shape .* call for \(6, 4\)"):
        apply(layer, rows, IDS, 3, params={"kernel": KERNEL})
