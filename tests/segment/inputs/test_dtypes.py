"""Data and ids of every dtype."""

from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.segment import catalogue, reference
from tests.segment.catalogue import BASIC, DISTINCT, INTEGER, POOLS, SEGMENTS, check, make_inputs


@pytest.mark.parametrize(
    "dtype, names",
    [
        (jnp.bfloat16, (*BASIC, "prod", "std", "logsumexp", "cumsum", "gather_max")),
        (jnp.float16, (*POOLS, "softmax", "gather_mean")),
    ],
    ids=["bfloat16", "float16"],
)
def test_half_precision_rounds_once(dtype, names, implementation):
    inputs, eps = make_inputs(dtype=dtype), float(jnp.finfo(dtype).eps)
    results = check(names, inputs, 2 * eps, implementation=implementation)
    for name, (desired, *_) in catalogue.expected(names, inputs).items():
        if name not in INTEGER:
            assert {array.dtype for array in results[name]} == {np.dtype(dtype)}, name
            actual = np.asarray(results[name][0], np.float64)
            np.testing.assert_allclose(actual, desired, eps / 2, 1e-6, err_msg=name)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_every_half_precision_number_survives_a_round_trip(dtype, implementation):
    x = np.arange(2**16, dtype=np.uint16).view(dtype).reshape(-1, 64)
    out = jaxops.segment_pool(x, np.arange(len(x)), implementation=implementation)
    with np.errstate(invalid="ignore"):  # on Arm, converting a signalling NaN warns
        actual, desired = np.asarray(out, np.float32), x.astype(np.float32)
    # Accelerators and XLA's CPU threads flush float32 subnormals to zero.
    keep = ~(np.abs(desired) < np.finfo(np.float32).tiny)
    np.testing.assert_array_equal(actual[keep], desired[keep])


@pytest.mark.usefixtures("quick_compiles")
@pytest.mark.slow
def test_float64_keeps_its_precision(implementation, x64):
    inputs = make_inputs(dtype=np.float64)
    inputs = inputs._replace(ids=np.int64(inputs.ids), sources=np.int64(inputs.sources))
    results = check(DISTINCT, inputs, 1e-13, implementation=implementation)
    assert results["argmax"][0].dtype == jaxops.segment_count(inputs.ids).dtype == np.int32


@pytest.mark.slow
def test_x64_does_not_widen_float32(implementation, x64):
    program = catalogue.compiled(catalogue.EVERY_OP, implementation=implementation)
    for name, arrays in program.eval_shape(make_inputs()).items():
        dtype = np.int32 if name in INTEGER else np.float32
        assert [array.dtype for array in arrays] == [dtype] * len(arrays), name


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.int8, np.uint16, np.int32, np.int64])
@pytest.mark.usefixtures("quick_compiles")
def test_integer_pools_keep_their_dtype_and_truncate(dtype, implementation, x64):
    low = -9 if np.issubdtype(dtype, np.signedinteger) else 0
    x = np.random.default_rng(0).integers(low, 10, (catalogue.ROWS, 3)).astype(dtype)
    inputs = make_inputs()._replace(x=x)

    @jax.jit
    def pools(inputs):
        return [catalogue.call(name, inputs, implementation=implementation) for name in POOLS]

    for reduce, out in zip(catalogue.REDUCTIONS, pools(inputs), strict=True):
        desired = reference.value(reduce, x, inputs.ids, SEGMENTS, fill_value=0)
        np.testing.assert_array_equal(out, np.trunc(desired).astype(dtype), reduce, strict=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    "dtype, rows, desired",
    [
        (np.int8, [100, 100, 101], 100),
        (np.int8, [1] * 300, 1),
        (np.int32, [-7, 0, 0], -2),
        (np.int32, [2**24 + 1] * 3, 2**24 + 1),
        (np.int64, [2**60 + 1] * 3, 2**60 + 1),
    ],
    ids=["sum beyond int8", "count beyond int8", "negative", "beyond float32", "beyond float64"],
)
@pytest.mark.usefixtures("quick_compiles")
def test_integer_pool_mean_is_exact(dtype, rows, desired, implementation, x64):
    ids = np.zeros(len(rows), np.int32)
    out = jaxops.segment_pool(np.array(rows, dtype), ids, "MEAN", implementation=implementation)
    assert out.tolist() == [desired]


@pytest.mark.usefixtures("quick_compiles")
def test_the_least_integer_is_not_an_empty_segment(implementation):
    x, ids = np.int32([-(2**31), 5]), np.int32([0, 2])
    out = jaxops.segment_pool(x, ids, "MAX", implementation=implementation)
    assert out.tolist() == [-(2**31), 0, 5]
    assert jaxops.segment_argmax(x, ids, implementation=implementation).tolist() == [0, -1, 1]


@pytest.mark.slow
@pytest.mark.usefixtures("quick_compiles")
def test_integers_give_floats_only_where_jnp_does(implementation):
    floats = ("mean", "std", "logsumexp", "softmax", "gather_mean")
    integers = ("cumsum", "broadcast", "argmin", "gather_sum", "gather_max")
    inputs = jax.tree.map(lambda a: np.int32(3 * a if a.dtype.kind == "f" else a), make_inputs())

    @jax.jit
    def values(inputs):
        return {
            name: (catalogue.call(name, inputs, implementation=implementation),)
            for name in floats + integers
        }

    results, desired = values(inputs), catalogue.expected(floats + integers, inputs)
    catalogue.assert_results(results, {name: arrays[:1] for name, arrays in desired.items()})
    for name, (out,) in results.items():
        assert out.dtype == (np.float32 if name in floats else np.int32), name


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16, np.uint32, np.uint64])
@pytest.mark.usefixtures("quick_compiles")
def test_ids_of_any_integer_dtype(dtype, implementation, x64):
    """More segments than a narrow dtype can count must not wrap the bound."""
    indices = np.array([127, 0, 127], dtype)

    @jax.jit
    def both(x, indices):
        total = jaxops.segment_sum(x, indices, 300, implementation=implementation)
        return total, jaxops.segment_broadcast(total, indices, implementation=implementation)

    total, rows = both(np.float32([1, 2, 4]), indices)
    assert (total[0], total[127], total.sum()) == (2, 5, 7)
    np.testing.assert_array_equal(rows, [5, 2, 5])


@pytest.mark.parametrize("convert", [np.asarray, jnp.asarray], ids=["numpy", "jax"])
@pytest.mark.usefixtures("quick_compiles")
def test_inferring_from_uint8_ids_does_not_overflow(convert, implementation):
    ids = convert(np.uint8([128, 255]))
    desired = np.zeros(256, np.float32)
    desired[[128, 255]] = 3, 4
    out = jaxops.segment_sum(np.float32([3, 4]), ids, implementation=implementation)
    np.testing.assert_array_equal(out, desired)


def check_wide_indices_are_padding(wide, transform, implementation):
    x, narrow = np.float32([1, 2, 4]), np.int32([0, 0, 1])

    def results(wide):
        options = {"implementation": implementation}
        return (
            jaxops.segment_sum(x, wide, 2, **options),
            jaxops.segment_sum(x, jaxops.Segments.from_ids(wide, 2), **options),
            jaxops.gather_reduce(x, wide, narrow, 2, **options),
            jaxops.segment_broadcast(x, wide, **options),
        )

    actual = [out.tolist() for out in transform(results)(wide)]
    assert actual == [[0, 4], [0, 4], [0, 2], [0, 0, 2]]


def test_padding_may_hold_integers_that_jax_cannot():
    data = np.int64([[5, 2**62, -(2**31)]])
    assert jaxops.segment_min(data, [0, -1, 1], axis=1).tolist() == [[5, -(2**31)]]


WIDE = [np.int64([2**32, -(2**32) + 1, 1]), np.uint64([2**32, 2**64 - 1, 1])]


@pytest.mark.parametrize("wide", WIDE, ids=["int64", "uint64"])
@pytest.mark.usefixtures("quick_compiles")
def test_traced_64_bit_indices_do_not_wrap(wide, implementation, x64):
    check_wide_indices_are_padding(wide, jax.jit, implementation)


@pytest.mark.parametrize("wide", WIDE, ids=["int64", "uint64"])
@pytest.mark.usefixtures("quick_compiles")
def test_numpy_64_bit_indices_do_not_wrap_without_x64(wide, implementation):
    check_wide_indices_are_padding(wide, lambda function: function, implementation)


def test_float64_numpy_data_becomes_float32_without_x64(implementation):
    out = jaxops.segment_sum(np.array([1.0, 2.0]), np.array([0, 0]), implementation=implementation)
    np.testing.assert_array_equal(out, np.float32([3]), strict=True)


def test_a_sum_of_booleans_counts_them():
    out = jaxops.segment_sum(np.array([True, True, False]), np.int32([0, 0, 1]))
    np.testing.assert_array_equal(out, np.int32([2, 0]), strict=True)


@pytest.mark.parametrize("pooltype", ["SUM", "MAX"])
def test_a_fill_value_beyond_the_dtype_rounds_without_a_warning(pooltype):
    out = jaxops.segment_pool(np.float16([1]), np.int32([1]), pooltype, fill_value=-1e9)
    assert out.tolist() == [-np.inf, 1]


@pytest.mark.parametrize("dtype", [np.int32, np.uint32])
def test_an_integer_mean_of_many_large_rows_is_exact(dtype):
    limits, rng = np.iinfo(dtype), np.random.default_rng(0)
    x = limits.max - rng.integers(0, 2**20, (2**21, 2), dtype)
    x[:, 1] = limits.min + (limits.max - x[:, 1])
    out = jaxops.segment_pool(x, np.zeros(len(x), np.int32), "MEAN")
    assert out[0].tolist() == [int(Fraction(int(c.sum(dtype=np.int64)), len(x))) for c in x.T]
