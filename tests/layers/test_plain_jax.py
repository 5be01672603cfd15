"""A rectangular `EmbeddingBag` inside `plain_jax`, where it needs no scatter."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh

import jaxops
from tests.layers.flavours import apply, both, create

pytestmark = pytest.mark.usefixtures("quick_compiles")

NAN, INF = np.nan, np.inf
# Row 4 is padding, and the last two columns are for the maximum alone.
TABLE = np.float32(
    [[1, -8, -INF, NAN], [1, -2, -INF, 0], [4, -5, INF, NAN], [2, 6, 0, 1], [NAN] * 4]
)
TOKENS = np.int32([[4, 1, 0], [4, -1, -9], [3, 2, 0], [2, 2, 1]])
WEIGHTS = np.float32([[NAN, 3, 1], [1, 1, 1], [2, -1, -1], [1, 0, 4]])
COTANGENT = np.arange(1, 17, dtype=np.float32).reshape(4, 4)
every_mode = pytest.mark.parametrize(
    ("mode", "weighted"),
    [(mode, False) for mode in ("sum", "mean", "max", "weighted_mean")]
    + [(mode, True) for mode in ("sum", "weighted_mean")],
)


def reference(mode, table, weights, cotangent):
    """The bags, and the gradients of the table and the weights."""
    out, of_table, of_weights = np.zeros(cotangent.shape), np.zeros(table.shape), np.zeros((4, 3))
    for bag, tokens in enumerate(TOKENS):
        real = (tokens >= 0) & (tokens < 4)
        rows, shares = table[tokens[real]].astype(np.float64), weights[bag, real]
        total = 1 if mode == "sum" else shares.sum()
        if not real.any() or total == 0:
            continue
        if mode == "max":
            winners = tokens[real][rows.argmax(0)], np.arange(table.shape[1])
            out[bag] = table[winners]
            of_table[winners] += cotangent[bag]
        else:
            out[bag] = shares @ rows / total
            np.add.at(of_table, tokens[real], np.outer(shares / total, cotangent[bag]))
            of_weights[bag, real] = (rows - (mode != "sum") * out[bag]) @ cotangent[bag] / total
    return out, of_table, of_weights


def bag(flavour, mode, **settings):
    layer = create(flavour, "EmbeddingBag", 5, 4 if mode == "max" else 2, mode, 4, **settings)
    return lambda table, tokens, weights=None, **keywords: apply(
        layer, tokens, params={"embedding": table}, weights=weights, **keywords
    )


@pytest.mark.slow
@both
@every_mode
def test_values_and_gradients_with_no_scatter(flavour, mode, weighted):
    width = 4 if mode == "max" else 2
    table, cotangent = TABLE[:, :width], COTANGENT[:, :width]
    layer, weights = bag(flavour, mode), WEIGHTS if weighted else None

    @jax.jit
    def run(table, tokens, weights):
        out, pullback = jax.vjp(lambda t, w: layer(t, tokens, w), table, weights)
        return out, *pullback(cotangent)

    with jaxops.plain_jax():
        program = str(jax.make_jaxpr(layer)(table, TOKENS, weights))
        results = run(table, TOKENS, weights)
    assert "gather" in program and "scatter" not in program
    expected = reference(mode, table, WEIGHTS if weighted else np.ones((4, 3)), cotangent)
    for actual, exact in zip(results, expected, strict=True):
        if actual is not None:
            np.testing.assert_allclose(actual, exact, rtol=1e-6, atol=1e-6)


def test_half_precision_is_added_up_in_float32():
    layer, tokens = bag("linen", "mean"), np.zeros((1, 100_000), np.int32)
    with jaxops.plain_jax():
        out, pullback = jax.vjp(jax.jit(lambda t: layer(t, tokens)), np.full((5, 2), 2, np.float16))
        (gradient,) = pullback(np.ones((1, 2), np.float16))
    assert (out.dtype, out.tolist()) == (np.float16, [[2, 2]])
    np.testing.assert_allclose(gradient[0], 1, rtol=2**-10)


def test_rows_that_tie_once_rounded_tie_under_jit():
    layer, table = bag("linen", "max"), np.ones((5, 4), np.float32)
    table[1] += 2**-12

    def loss(table, tokens):
        return layer(table.astype(jnp.bfloat16), tokens).sum()

    with jaxops.plain_jax():
        gradient = jax.jit(jax.grad(loss))(table, np.int32([[0, 1]]))
    assert gradient[:2, 0].tolist() == [1, 0]


@pytest.mark.parametrize("mode", ["sum", "max"])
@pytest.mark.parametrize("shape", [(2, 0), (0, 2)])
def test_no_tokens_or_no_bags(mode, shape):
    table = TABLE if mode == "max" else TABLE[:, :2]
    with jaxops.plain_jax():
        out = jax.jit(bag("linen", mode))(table, np.zeros(shape, np.int32))
    np.testing.assert_array_equal(out, np.zeros((shape[0], table.shape[1])))


@pytest.mark.parametrize("out_sharding", [None, jax.P("rows")])
def test_an_explicit_mesh(out_sharding):
    layer = bag("linen", "max")
    mesh = Mesh(jax.devices("cpu")[:2], ("rows",), axis_types=(AxisType.Explicit,))
    with jax.set_mesh(mesh), jaxops.plain_jax():
        tokens = jax.device_put(TOKENS, jax.P("rows"))
        out = jax.jit(lambda tokens: layer(TABLE, tokens, out_sharding=out_sharding))(tokens)
    assert out.sharding.shard_shape(out.shape) == (4 if out_sharding is None else 2, 4)
    np.testing.assert_array_equal(out, reference("max", TABLE, np.ones((4, 3)), COTANGENT)[0])


@both
def test_native_raises(flavour):
    layer = bag(flavour, "max", implementation="native")
    with jaxops.plain_jax(), pytest.raises(ValueError, match=r"EmbeddingBag: .*plain_jax"):
        layer(TABLE, TOKENS[2:])
