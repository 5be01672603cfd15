"""What only `gather_reduce` has: sources, weights and heads."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.segment import catalogue, reference
from tests.segment.catalogue import assert_close

NODES, EDGES, SEGMENTS, HEADS, FEATURES = 7, 30, 5, 2, 3


@pytest.mark.parametrize(
    "features, weight_shape",
    [
        ((HEADS, FEATURES), None),
        ((HEADS, FEATURES), (EDGES,)),
        ((HEADS, FEATURES), (EDGES, HEADS)),
        ((HEADS, FEATURES), (EDGES, HEADS, FEATURES)),
        ((), (EDGES,)),
    ],
    ids=["no weights", "per edge", "per head", "per feature", "scalar rows"],
)
@pytest.mark.parametrize("reduce", ["mean", "max"])
def test_weights_of_each_shape(reduce, features, weight_shape, implementation, quick_compiles):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((NODES, *features), np.float32)
    probe = rng.standard_normal((SEGMENTS, *features), np.float32)
    weights = None if weight_shape is None else rng.standard_normal(weight_shape, np.float32)
    edges = rng.integers(-1, NODES + 1, EDGES), rng.integers(-1, SEGMENTS + 1, EDGES), SEGMENTS

    def op(x, weights):
        options = {"reduce": reduce, "implementation": implementation}
        return jaxops.gather_reduce(x, *edges, weights=weights, **options)

    @jax.jit
    def results(x, weights):
        out, pullback = jax.vjp(op, x, weights)
        return out, pullback(probe)

    options = {"reduce": reduce, "weights": weights}
    desired = (
        reference.gather_reduce(x, *edges, **options),
        reference.gather_reduce_gradient(x, *edges, probe, **options),
    )
    jax.tree.map(assert_close, results(x, weights), desired)


@pytest.mark.parametrize(
    "reduce, desired",
    [
        ("sum", [-16, -1, 3, -1]),
        ("mean", [-8, -1, 3, -1]),
        ("max", [4, -1, 3, -1]),
        ("min", [-20, -1, 3, -1]),
    ],
)
@pytest.mark.usefixtures("quick_compiles")
def test_a_small_graph_by_hand(reduce, desired, implementation):
    """Segment 1's only edge has no source, so it is empty; the mean ignores the weights' total."""
    out = jaxops.gather_reduce(
        np.float32([1, 10]),
        np.int32([0, 1, 2, 0, -1]),
        np.int32([0, 0, 1, 2, 2]),
        4,
        reduce=reduce,
        weights=np.float32([4, -2, 5, 3, 7]),
        fill_value=-1,
        implementation=implementation,
    )
    np.testing.assert_array_equal(out, desired)


@pytest.mark.usefixtures("quick_compiles")
def test_is_a_sparse_matrix_product(implementation):
    rng = np.random.default_rng(0)
    matrix = rng.standard_normal((SEGMENTS, NODES), np.float32)
    matrix[matrix < 0.3] = 0
    x = rng.standard_normal((NODES, FEATURES), np.float32)
    rows, columns = np.nonzero(matrix)
    segments = jaxops.Segments.from_lengths(np.count_nonzero(matrix, axis=1))
    options = {"weights": matrix[rows, columns], "implementation": implementation}
    assert_close(jaxops.gather_reduce(x, columns, segments, **options), matrix @ x)


@pytest.mark.usefixtures("quick_compiles")
def test_a_table_with_no_rows_makes_every_edge_padding(implementation):
    edges = np.int32([0, 1])
    x = np.zeros((0, 2), np.float32)
    out = jaxops.gather_reduce(x, edges, edges, 2, fill_value=5, implementation=implementation)
    np.testing.assert_array_equal(out, np.full((2, 2), 5))


def test_the_winner_is_chosen_before_rounding_to_half_precision(implementation):
    """The largest product, 1.0078125 squared, is not a bfloat16 number."""
    x = np.array([1.0078125, 1], jnp.bfloat16)

    def loss(x, weights):
        edges = np.int32([0, 1]), np.int32([0, 0]), 1
        options = {"reduce": "max", "implementation": implementation}
        return jaxops.gather_reduce(x, *edges, weights=weights, **options)[0]

    gradients = jax.jit(jax.grad(loss, (0, 1)))(x, x)
    np.testing.assert_array_equal(np.float32(gradients), [[1.0078125, 0]] * 2)


@pytest.mark.usefixtures("quick_compiles")
def test_weighted_mean(backend):
    """Segment 1's weights cancel, segment 2 is empty, and the last edge has no source."""
    x, weights = np.float32([[2, 4], [6, 8]]), np.float32([1, 3, 2, -2, np.nan])
    edges = np.int32([0, 1, 0, 1, -1]), np.int32([0, 0, 1, 1, 0]), 3

    @jax.jit
    def results(x, weights):
        options = {"reduce": "weighted_mean", "fill_value": -1, **backend}
        out, pullback = jax.vjp(
            lambda x, w: jaxops.gather_reduce(x, *edges, weights=w, **options), x, weights
        )
        return (
            out,
            *pullback(np.ones((3, 2), np.float32)),
            jaxops.gather_reduce(x, *edges, **options),
        )

    assert [array.tolist() for array in results(x, weights)] == [
        [[5, 7], [-1, -1], [-1, -1]],
        [[0.25, 0.25], [0.75, 0.75]],
        [-1.5, 0.5, 0, 0, 0],
        [[4, 6], [4, 6], [-1, -1]],
    ]


def test_a_float16_weighted_mean_survives_a_total_beyond_float16(implementation):
    edges, options = np.zeros(5000, np.int32), {"implementation": implementation}
    x, weights = np.float16([300]), np.full(5000, 100, np.float16)
    out = jaxops.gather_reduce(
        x, edges, edges, 1, reduce="weighted_mean", weights=weights, **options
    )
    np.testing.assert_allclose(out, x, 2**-10, strict=True)


def test_narrow_integer_terms_are_compared_before_they_wrap(backend):
    x, options = np.int8([100, 1]), {"reduce": "max", "fill_value": None, **backend}
    out = jaxops.gather_reduce(x, [0, 1], [0, 0], 2, weights=np.int8([2, 1]), **options)
    np.testing.assert_array_equal(out, np.int8([200 - 256, -128]), strict=True)


@pytest.mark.usefixtures("quick_compiles")
def test_a_weakly_typed_table_takes_the_dtype_of_the_weights(implementation, x64):
    def peak(weights):
        options = {"reduce": "max", "weights": weights, "implementation": implementation}
        return jaxops.gather_reduce(jnp.full(1, 0.3), [0], [0], 1, **options)[0]

    assert jax.grad(peak)(np.float32([0.7])) == np.float32(0.3)


def test_the_gradient_of_half_precision_weights_in_a_weighted_mean(implementation):
    def mean(weights):
        options = {"reduce": "weighted_mean", "weights": weights, "implementation": implementation}
        return jaxops.gather_reduce(np.float16([2000, 2004]), [0, 1], [0, 0], 1, **options)[0]

    assert jax.grad(mean)(np.float16([2**-7, 2**-7])).tolist() == [-128, 128]


def test_weakly_typed_weights_keep_the_dtype_of_the_table():
    out = jaxops.gather_reduce(np.float16([3]), [0], [0], 1, weights=jnp.full(1, 0.5))
    np.testing.assert_array_equal(out, np.float16([1.5]), strict=True)


@pytest.mark.parametrize("reduce", ["sum", "mean"])
@pytest.mark.usefixtures("quick_compiles")
def test_a_weight_on_every_feature_of_many_edges(reduce, implementation):
    inputs = catalogue.make_inputs(rows=3_000, segments=40, width=23)
    operands, probe = (inputs.sources, inputs.ids, 40), inputs.segment_probe

    @jax.jit
    def results(table, weights):
        options = {"reduce": reduce, "implementation": implementation}
        out, pullback = jax.vjp(
            lambda t, w: jaxops.gather_reduce(t, *operands, weights=w, **options), table, weights
        )
        return out, *pullback(probe)

    options = {"reduce": reduce, "weights": inputs.x}
    desired = (
        reference.gather_reduce(inputs.table, *operands, **options),
        *reference.gather_reduce_gradient(inputs.table, *operands, probe, **options),
    )
    for pair in zip(results(inputs.table, inputs.x), desired, strict=True):
        catalogue.assert_close(*pair)


def weighted_mean(x, weights, **options):
    options |= {"weights": weights, "reduce": "weighted_mean"}
    return jaxops.gather_reduce(x, [0, 1], [0, 0], 1, **options)[0]


def test_a_weighted_mean_has_its_gradient_at_any_scale_of_weights(backend):
    x = np.float32([1, 3])
    gradient = jax.jit(jax.grad(lambda d: weighted_mean(x, jnp.exp(-d), **backend)))
    for distance in (-85, -46, 0, 46, 80):
        np.testing.assert_allclose(gradient(np.float32([distance] * 2)), [0.5, -0.5], rtol=1e-6)


def test_a_weighted_mean_of_equal_values_is_that_value(backend):
    options = {"weights": np.ones(3), "reduce": "weighted_mean", **backend}
    assert jaxops.gather_reduce([7.0], [0] * 3, [0] * 3, 1, **options).item() == 7


@pytest.mark.parametrize("weights", [[0, 0], [2, -2]], ids=str)
def test_weights_that_total_zero_hide_an_infinite_row(weights, backend):
    both = jax.jit(jax.value_and_grad(functools.partial(weighted_mean, **backend), (0, 1)))
    out, gradients = both(np.float32([np.inf, 3]), np.float32(weights))
    assert (out, np.concatenate(gradients).tolist()) == (0, [0] * 4)


@pytest.mark.usefixtures("quick_compiles")
@pytest.mark.parametrize(
    "rows",
    [
        np.float32([1e6, 1e6 + 0.125, 1e6 + 0.5]),
        np.float32([1e30, -2e30, 0]),
        np.float32([1e-30, 3e-30, 0]),
        np.int32([2**30, 2**30 + 1, 2**30 + 3]),
        np.complex64([1, 2j, 3 + 1j]),
    ],
    ids=["offset", "huge", "tiny", "integers", "complex"],
)
def test_gathered_std_is_as_accurate_as_segment_std(rows):
    sources, targets = np.tile([0, 1, 2, 1], catalogue.ROWS), np.tile([0, 0, 0, 1], catalogue.ROWS)
    out = jaxops.gather_reduce(rows, sources, targets, 3, reduce="std", fill_value=-1)
    np.testing.assert_allclose(out, [np.complex128(rows).std(), 0, -1], rtol=1e-5)


@pytest.mark.usefixtures("quick_compiles")
def test_gathered_variance():
    inputs = catalogue.make_inputs()
    operands = inputs.table, inputs.sources, inputs.ids, catalogue.SEGMENTS
    out, pullback = jax.vjp(
        lambda x: jaxops.gather_reduce(x, *operands[1:], reduce="var"), inputs.table
    )
    assert_close(out, reference.gather_reduce(*operands, reduce="var"))
    desired = reference.gather_reduce_gradient(*operands, inputs.segment_probe, reduce="var")
    assert_close(pullback(inputs.segment_probe)[0], desired[0])
