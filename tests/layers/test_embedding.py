"""`EmbeddingBag`."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxops
from jaxops import Segments
from tests.layers.flavours import apply, both, create, in_turn, initial_params

pytestmark = pytest.mark.usefixtures("quick_compiles")

TABLE = np.array([[1, -8], [1, -2], [4, -5], [50, 60]], np.float32)
TOKENS = np.array([[1, 0, 3], [3, 3, 3], [2, 2, 0]], np.int32)
FLAT = TOKENS.ravel()


def bag(flavour, *arguments, **settings):
    layer = create(flavour, "EmbeddingBag", 4, 2, *arguments, **settings)
    return lambda *inputs, table=TABLE, **keywords: apply(
        layer, *inputs, params={"embedding": table}, **keywords
    )


@both
@pytest.mark.parametrize(
    ("mode", "expected", "gradient"),
    [
        ("sum", [[2, -10], [0, 0], [9, -18]], [[2, 2], [1, 1], [2, 2], [0, 0]]),
        ("MEAN", [[1, -5], [0, 0], [3, -6]], [[5 / 6] * 2, [1 / 2] * 2, [2 / 3] * 2, [0, 0]]),
        # Tokens 1 and 0 tie in the first bag, and the earlier takes the gradient.
        ("max", [[1, -2], [0, 0], [4, -5]], [[0, 0], [1, 1], [1, 1], [0, 0]]),
    ],
)
def test_padding_idx_is_left_out_of_values_counts_and_gradients(flavour, mode, expected, gradient):
    layer = bag(flavour, mode, padding_idx=-1)
    out, pullback = jax.vjp(lambda table: layer(TOKENS, table=table), TABLE)
    np.testing.assert_allclose(out, expected, rtol=1e-6)
    np.testing.assert_allclose(pullback(np.ones((3, 2), np.float32))[0], gradient, rtol=1e-6)


@both
def test_every_way_to_give_the_bags_agrees(flavour):
    layer, ids = bag(flavour, "sum"), np.array([0, 0, 0, 1, 1, 1, 2, 2, 2], np.int32)
    for out in (
        layer(TOKENS),
        layer(TOKENS.astype(np.uint8)),
        layer(FLAT[::-1], ids[::-1]),
        layer(FLAT, Segments.from_starts([0, 3, 6], 9)),
        layer(TOKENS, Segments.from_mask(np.ones((3, 3), bool))),
    ):
        assert out.tolist() == [[52, 50], [150, 180], [9, -18]]


@both
def test_weights_scale_tokens_and_get_a_gradient(flavour):
    layer = bag(flavour, "sum", padding_idx=3)
    weights = np.array([[2, 1, 9], [9, 9, 9], [1, 0, -1]], np.float32)
    out, pullback = jax.vjp(lambda weights: layer(TOKENS, weights=weights), weights)
    assert out.tolist() == [[3, -12], [0, 0], [3, 3]]
    assert pullback(np.ones((3, 2), np.float32))[0].tolist() == [[-1, -7, 0], [0] * 3, [-1, -1, -7]]


@both
def test_a_weighted_mean_divides_by_the_weights_and_is_zero_where_they_cancel(flavour):
    layer = bag(flavour, "weighted_mean", padding_idx=3)
    weights = np.array([[3, 1, 9], [9, 9, 9], [1, 0, -1]], np.float32)
    out, pullback = jax.vjp(lambda t, w: layer(TOKENS, table=t, weights=w), TABLE, weights)
    assert out.tolist() == [[1, -3.5], [0, 0], [0, 0]]
    of_table, of_weights = pullback(np.ones((3, 2), np.float32))
    assert of_table[:, 0].tolist() == [0.25, 0.75, 0, 0]
    assert of_weights.tolist() == [[0.375, -1.125, 0], [0] * 3, [0] * 3]
    np.testing.assert_allclose(layer(TOKENS), [[1, -5], [0, 0], [3, -6]], rtol=1e-6)


@both
def test_no_tokens_and_no_bags(flavour):
    assert bag(flavour)(TOKENS[:, :0]).tolist() == [[0, 0]] * 3
    assert bag(flavour)(TOKENS, TOKENS, 0).shape == (0, 2)


@both
@pytest.mark.parametrize("stray", [4, 2**32])
def test_a_known_stray_token_raises_unless_its_row_is_padding(flavour, stray):
    layer, tokens = bag(flavour), TOKENS.astype(np.int64)
    tokens[2, 1] = stray
    for call in (lambda: layer(tokens), jax.jit(lambda: layer(tokens))):
        with pytest.raises(ValueError, match=rf"tokens\[2, 1\]={stray} is outside.*=4 rows"):
            call()
    assert layer(tokens, Segments.from_mask(tokens != stray))[2].tolist() == [2.5, -6.5]
    ids = np.where(tokens == stray, -1, 0)
    assert jax.eval_shape(lambda: layer(tokens, ids)).shape == (1, 2)


@both
def test_a_negative_token_is_padding(flavour):
    for layer in (bag(flavour), jax.jit(bag(flavour))):
        assert layer(np.array([[-7, 2, -1]])).tolist() == [[4, -5]]


@in_turn("mode", ["sum", "mean", "max", "weighted_mean"])
def test_a_traced_stray_token_makes_its_own_bag_nan(flavour, mode):
    layer = create(flavour, "EmbeddingBag", 2, 1, mode)
    look_up = jax.jit(lambda *bags: apply(layer, *bags, params={"embedding": table}))
    table, tokens = np.float32([[1], [3]]), np.int32([[0, 7], [1, -1]])
    np.testing.assert_array_equal(look_up(tokens), [[np.nan], [3]])
    with jaxops.plain_jax():
        np.testing.assert_array_equal(look_up(tokens), [[np.nan], [3]])
    assert look_up(tokens, Segments.from_mask(tokens != 7)).tolist() == [[1], [3]]


def test_a_stray_token_reaches_an_unreduced_sum():
    layer, table = create("linen", "EmbeddingBag", 2, 1, "sum"), np.float32([[1], [3]])

    @jax.jit
    def look_up(tokens, ids):
        options = {"params": {"embedding": table}, "out_sharding": jax.P(unreduced={"d"})}
        return jax.reshard(apply(layer, tokens, ids, 2, **options), jax.P())

    with jax.set_mesh(jax.make_mesh((2,), ("d",), (jax.sharding.AxisType.Explicit,))):
        bags = jax.device_put((np.int32([0, 1, 7, 1]), np.int32([0, 1, 0, 1])), jax.P("d"))
        np.testing.assert_array_equal(look_up(*bags), [[np.nan], [6]])


def test_a_padding_idx_beyond_the_tokens_dtype_matches_none():
    layer = create("linen", "EmbeddingBag", 258, 1, padding_idx=257)
    table = np.arange(258, dtype=np.float32)[:, None]
    assert apply(layer, np.ones((1, 2), np.uint8), params={"embedding": table}).tolist() == [[1]]


@both
def test_the_padding_row_starts_as_zeros(flavour):
    settings = {"embedding_init": jax.nn.initializers.ones, "param_dtype": jnp.bfloat16}
    layer = create(flavour, "EmbeddingBag", 4, 2, padding_idx=-3, **settings)
    table = jax.jit(lambda: initial_params(layer, TOKENS))()["embedding"]
    assert table.dtype == jnp.bfloat16
    assert table.tolist() == [[1, 1], [0, 0], [1, 1], [1, 1]]


@pytest.mark.slow
def test_partitioning_metadata_survives_zeroing_the_padding_row():
    ones, axes = jax.nn.initializers.ones, ("rows", None)
    layer = create(
        "linen", "EmbeddingBag", 4, 2, "sum", 1, embedding_init=nn.with_partitioning(ones, axes)
    )
    box = initial_params(layer, TOKENS)["embedding"]
    assert (box.names, box.value[:, 0].tolist()) == (axes, [1, 0, 1, 1])

    with jax.set_mesh(jax.sharding.Mesh(jax.devices("cpu")[:2], ("rows",))):
        initialiser = nnx.with_partitioning(ones, axes)
        table = create("nnx", "EmbeddingBag", 4, 2, "sum", 1, embedding_init=initialiser).embedding
    assert table[...].sharding.shard_shape((4, 2)) == (2, 2)
    assert np.asarray(table[...])[:, 0].tolist() == [1, 0, 1, 1]


@both
def test_dtype_is_that_of_the_result_and_never_narrows_the_sum(flavour):
    table = np.array([[256], [1], [0], [0]], jnp.bfloat16).repeat(2, axis=1)
    assert bag(flavour, "sum", dtype=jnp.float32)(TOKENS, table=table)[0].tolist() == [257, 257]
    assert bag(flavour, "sum", dtype=jnp.bfloat16)(TOKENS).dtype == jnp.bfloat16


@pytest.mark.parametrize("stored", [jnp.bfloat16, jnp.int8])
@pytest.mark.parametrize(
    ("mode", "expected"), [("sum", [150, 180]), ("mean", [50, 60]), ("max", [50, 60])]
)
def test_a_wider_dtype_does_not_copy_the_table(mode, expected, stored):
    layer = create("linen", "EmbeddingBag", 4096, 2, mode, dtype=jnp.float32)
    table = np.resize(TABLE, (4096, 2)).astype(stored)
    call = jax.jit(lambda table, tokens: apply(layer, tokens, params={"embedding": table}))
    assert "4096x2xf32" not in call.trace(table, TOKENS).lower().as_text()
    assert call(table, TOKENS)[1].tolist() == expected


def test_the_gradient_holds_no_row_per_token():
    layer = create("linen", "EmbeddingBag", 64, 128, padding_idx=0)
    table, tokens = np.ones((64, 128), np.float32), np.zeros((256, 4096), np.int32)

    def loss(table, tokens):
        return jnp.sum(apply(layer, tokens, params={"embedding": table}) ** 2)

    memory = jax.jit(jax.grad(loss)).lower(table, tokens).compile().memory_analysis()
    assert memory.temp_size_in_bytes < tokens.size * table[0].nbytes / 8


@both
@pytest.mark.parametrize(
    ("mode", "inputs", "keywords", "error", "message"),
    [
        ("sum", [FLAT], {}, ValueError, r"shape \(9,\), but without segment_ids"),
        ("sum", [FLAT, np.array([0, 3])], {}, ValueError, "from_starts"),
        ("sum", [TOKENS * 1.0], {}, TypeError, "tokens must have an integer dtype"),
        ("sum", [TOKENS], {"num_segments": 5}, ValueError, "num_segments"),
        ("sum", [TOKENS], {"weights": np.ones(9)}, ValueError, r"weights have shape \(9,\)"),
        ("mean", [TOKENS], {"weights": np.ones((3, 3))}, ValueError, 'Pass mode="sum"'),
    ],
)
def test_bad_inputs_raise(flavour, mode, inputs, keywords, error, message):
    with pytest.raises(error, match=message):
        bag(flavour, mode)(*inputs, **keywords)
