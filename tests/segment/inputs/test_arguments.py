"""Arguments as users have them: broadcast, columns, lists, masks, scalars and 64 bits."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify

import jaxops
from tests.segment import catalogue, reference
from tests.segment.catalogue import BASIC, make_inputs

pytestmark = pytest.mark.usefixtures("quick_compiles")

IDS = np.int32([2, 0, 2, -1])


@pytest.mark.parametrize("name", ["sum", "prod", "max", "min"])
@pytest.mark.parametrize("data", [3.0, np.float32([[2, 3]])], ids=["scalar", "one row"])
def test_data_is_broadcast_as_in_jax_ops(data, name):
    ours, theirs = (getattr(module, f"segment_{name}") for module in (jaxops, jax.ops))
    np.testing.assert_array_equal(ours(data, IDS, 3), theirs(data, IDS, 3), strict=True)


def test_broadcast_data_gets_the_gradient_of_all_its_rows():
    total = functools.partial(jaxops.segment_sum, segment_ids=IDS, num_segments=3, axis=1)
    assert jax.grad(lambda x: total(x).sum())(np.ones((2, 1), np.float32)).tolist() == [[3], [3]]


@pytest.mark.parametrize("wrap", [np.asarray, list, jaxops.Segments.from_ids])
def test_pool_takes_a_column_of_ids(wrap):
    x, column = np.float32([[1, 2], [3, 4], [5, 6]]), wrap([[0], [0], [1]])
    assert jaxops.segment_pool(x, column).tolist() == [[4, 6], [5, 6]]
    assert jaxops.segment_pool(x[:, 0], column).tolist() == [4, 5]
    assert jaxops.segment_pool(x[:, :1], column).tolist() == [[4], [5]]


def test_a_mask_of_one_token_a_row_is_no_column():
    segments = jaxops.Segments.from_mask([[True], [False]])
    assert jaxops.segment_pool(np.ones((2, 1, 3)), segments).tolist() == [[1] * 3, [0] * 3]


def test_empty_ids_may_have_any_dtype():
    assert jaxops.segment_sum(np.array([]), np.array([]), 2).tolist() == [0, 0]
    assert jaxops.Segments.from_lengths(np.array([])).num_segments == 0


def test_gather_reduce_takes_segments_as_its_sources():
    sources = jaxops.Segments.from_lengths([2, 1])
    assert jaxops.gather_reduce([1, 10], sources, [0, 1, 1], 2).tolist() == [1, 11]


WIDE = np.full((1, 1, 1, 1), 2**32 + 3)
WIDE_CALLS = {
    "gather_dot: x": lambda: jaxops.gather_dot(WIDE, [0], WIDE * 0, [0]),
    "segment_matmul: matrices": lambda: jaxops.segment_matmul([[1]], WIDE[0], [0]),
    "gather_reduce: weights": lambda: jaxops.gather_reduce([1], [0], [0], 1, weights=[2**32]),
    "segment_from_dense: dense": lambda: jaxops.segment_from_dense(WIDE, [0]),
    "channel_shuffle: x": lambda: jaxops.channel_shuffle(WIDE, 1),
    "pixel_shuffle: x": lambda: jaxops.pixel_shuffle(WIDE, 1),
    "temporal_shift: x": lambda: jaxops.temporal_shift(WIDE, 1),
    "temporal_shift_step: cache": lambda: jaxops.temporal_shift_step(
        WIDE * 0, WIDE, data_format="NCHW"
    ),
}


@pytest.mark.parametrize("name", WIDE_CALLS)
def test_64_bit_integers_are_never_cut(name):
    with pytest.raises(ValueError, match=f"^{name} holds integers .* jax_enable_x64"):
        WIDE_CALLS[name]()


MASKED = np.ma.array([1, 0], mask=[0, 1])
MASKED_CALLS = {
    "data": lambda: jaxops.segment_sum(MASKED, [0, 0]),
    "segment_ids": lambda: jaxops.segment_sum([1, 2], MASKED),
    "weights": lambda: jaxops.gather_reduce([1], [0, 0], [0, 0], 1, weights=MASKED),
    "fill_value": lambda: jaxops.segment_mean([1], [1], fill_value=np.ma.masked),
    "lengths": lambda: jaxops.Segments.from_lengths(MASKED),
    "x": lambda: jaxops.channel_shuffle([MASKED, MASKED], 1, "NC"),
}


@pytest.mark.parametrize("name", MASKED_CALLS)
def test_a_mask_is_never_dropped(name):
    with pytest.raises(ValueError, match=rf"{name} is a NumPy masked array.*filled"):
        MASKED_CALLS[name]()


def test_a_masked_array_with_nothing_masked_is_an_array():
    assert jaxops.segment_sum(np.ma.array([1, 2], mask=False), [0, 0]).tolist() == [3]


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_a_list_of_jax_arrays_is_refused(transform):
    total = transform(lambda a, b: jaxops.segment_sum([a, b], [0, 0], 1))
    with pytest.raises(TypeError, match=r"jax\.tree\.map.*jnp\.stack"):
        total(jnp.ones(2), jnp.ones(2))


@pytest.mark.parametrize("pooltype", ["SUM", "MEAN", "MAX"])
def test_the_sign_of_a_zero_fill(pooltype, backend):
    for fill in (0.0, -0.0, jnp.float32(-0.0)):
        out = jaxops.segment_pool(np.float32([1]), [1], pooltype, fill_value=fill, **backend)
        assert np.signbit(out[0]) == np.signbit(fill)


def test_new_values_of_a_jax_fill_do_not_compile_again():
    fills = [jnp.float32(value) for value in (1, 2, 0, 3)]
    pool = functools.partial(jaxops.segment_pool, np.float32([5]), [1])
    pool(fill_value=fills[0])
    with jax.no_tracing(True):
        results = [np.asarray(pool(fill_value=fill)).tolist() for fill in fills[1:]]
    assert results == [[2, 5], [0, 5], [3, 5]]


def test_a_64_bit_scope_inside_jit(implementation):
    inputs = make_inputs()

    @jax.jit
    def results(inputs):
        def function(name, *operands):
            with jax.enable_x64(True):
                op = catalogue.as_function(name, inputs, implementation=implementation)[0]
                return op(*(array.astype(np.float64) for array in operands)).astype(np.float32)

        return {
            name: catalogue.evaluate(
                [name], inputs, lambda _, n=name: functools.partial(function, n)
            )[name]
            for name in (*BASIC, "mean", "cumsum")
        }

    catalogue.assert_results(results(inputs), catalogue.expected(results(inputs), inputs))


@pytest.mark.parametrize("op", [jaxops.segment_sum, jaxops.segment_pool])
def test_explicit_64_bits_stay(op, backend):
    before = jax.config.jax_explicit_x64_dtypes
    jax.config.update("jax_explicit_x64_dtypes", "allow")
    try:
        x = jnp.array([1e8, 1, -1e8, 0], np.float64)
        if x.dtype != np.float64:
            pytest.skip("this JAX narrows the array itself")
        ids = np.zeros(4, np.int32)
        gathered = jaxops.gather_reduce(x, np.arange(4), ids, 1, weights=np.ones(4), **backend)
        for out in (op(x, ids, **backend), gathered):
            np.testing.assert_array_equal(out, np.float64([1]), strict=True)
    finally:
        jax.config.update("jax_explicit_x64_dtypes", before)


def test_checkify_finds_no_index_out_of_bounds(backend):
    def mean(x):
        return jaxops.segment_mean(x, jaxops.Segments.from_lengths([2, 2], 5), **backend)

    x = np.float32([1, 3, 5, 7, 9])
    error, out = jax.jit(checkify.checkify(mean, checkify.index_checks))(x)
    assert error.get() is None
    np.testing.assert_array_equal(out, reference.value("mean", x, [0, 0, 1, 1, 2], 2))


def test_a_fill_may_lie_on_another_device():
    x, fill = map(jax.device_put, (np.float32([1]), np.float32(7)), jax.devices("cpu"))
    assert jaxops.segment_max(x, [1], fill_value=fill).tolist() == [7, 1]


def test_booleans_are_broadcast(backend):
    out = jaxops.segment_broadcast([True, False], [1, 0, -1], **backend)
    np.testing.assert_array_equal(out, [False, True, False], strict=True)


def test_numpy_views_of_any_stride_are_read_correctly(implementation):
    x = np.asfortranarray(np.arange(12, dtype=np.float32).reshape(6, 2))[::-2]
    x.flags.writeable = False
    ids = np.array([0, 9, 0, 9, 1, 9], np.int32)[::2]
    out = jaxops.segment_sum(x, ids, implementation=implementation)
    np.testing.assert_array_equal(out, [[16, 18], [2, 3]])


def test_options_take_any_case_and_numpy_integers():
    x, ids, two = np.float32([[1], [5], [2]]), np.int32([0, 0, 1]), np.int64(2)
    options = {"ties": "First", "implementation": "XLA"}
    results = [
        jaxops.segment_pool(x, ids, "mAx", two, axis=np.int8(0), **options),
        jaxops.segment_max(x, ids, np.uint8(2), mode="CLIP", bucket_size=two, **options),
        jaxops.gather_reduce(x, np.arange(3), ids, two, reduce="MAX", **options),
    ]
    np.testing.assert_array_equal(results, [[[5], [2]]] * 3)
    np.testing.assert_array_equal(jaxops.segment_var(x, ids, ddof=np.int32(1)), [[8], [0]])
