"""Values and gradients of every op against the float64 loops."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops

from . import catalogue
from .catalogue import EVERY_OP, ROWS, SEGMENTS, check, make_inputs

INT32 = np.iinfo(np.int32)
ORDERED = np.sort(np.arange(ROWS) % 7)
PATTERNS = {
    "unsorted": make_inputs().ids,
    "sorted": ORDERED,
    "descending": ORDERED[::-1],
    "interleaved": np.arange(ROWS) % SEGMENTS,
    "last two swapped": np.r_[ORDERED[:-1], 0],
    "gaps": np.repeat([1, 4, 6], ROWS // 3),
    "one segment": np.full(ROWS, SEGMENTS - 1),
    "one row each": np.r_[np.arange(SEGMENTS), np.full(ROWS - SEGMENTS, -1)],
    "padding first": np.r_[[SEGMENTS] * 4, ORDERED[4:]],
    "padding last": np.r_[ORDERED[:-4], [-1] * 4],
    "padding inside segments": np.where(np.arange(ROWS) % 3 == 1, [-5, 99] * 12, ORDERED),
    "extreme padding": np.r_[INT32.max, ORDERED[2:], INT32.min],
    "only padding": np.tile([-1, SEGMENTS], ROWS // 2),
}
every_pattern = pytest.mark.parametrize(
    "ids", [ids.astype(np.int32) for ids in PATTERNS.values()], ids=PATTERNS
)


@every_pattern
def test_every_op(ids, implementation):
    check(EVERY_OP, make_inputs()._replace(ids=ids), implementation=implementation)


@every_pattern
@pytest.mark.usefixtures("quick_compiles")
def test_sortedness_is_only_a_hint(ids, implementation):
    names = ("sum", "max", "argmax", "softmax", "cumsum", "gather_sum", "gather_max")
    inputs = make_inputs()._replace(ids=ids)
    check(names, inputs, implementation=implementation, indices_are_sorted=True)


def test_results_have_the_documented_dtypes(implementation):
    results = catalogue.compiled(EVERY_OP, implementation=implementation)(make_inputs())
    for name, arrays in results.items():
        dtype = np.int32 if name in catalogue.INTEGER else np.float32
        assert [array.dtype for array in arrays] == [dtype] * len(arrays), name


@pytest.mark.parametrize("ddof", [1, 3])
def test_ddof(ddof, implementation):
    ids = np.repeat(np.arange(6, dtype=np.int32), [1, 2, 3, 4, 0, 14])
    check(("var", "std"), make_inputs()._replace(ids=ids), ddof=ddof, implementation=implementation)


@every_pattern
def test_reverse_cumsum(ids, implementation):
    check(("cumsum",), make_inputs()._replace(ids=ids), reverse=True, implementation=implementation)


@pytest.mark.parametrize("fill_value", [-2.5, float("nan")])
@pytest.mark.usefixtures("quick_compiles")
def test_empty_segments_get_the_fill_value(fill_value, implementation):
    names = ("mean", "min", "pool_sum", "pool_max", "gather_sum", "gather_min")
    check(names, make_inputs(), fill_value=fill_value, implementation=implementation)


@pytest.mark.parametrize("convert", [np.array, jnp.array], ids=["numpy", "jax"])
@pytest.mark.usefixtures("quick_compiles")
def test_eager_calls_match_and_leave_their_inputs_alone(convert):
    original = make_inputs()._replace(ids=PATTERNS["padding inside segments"].astype(np.int32))
    inputs = jax.tree.map(convert, original)
    config = dict(jax.config.values)
    results = {name: (catalogue.call(name, inputs),) for name in EVERY_OP}

    desired = catalogue.expected(EVERY_OP, original)
    catalogue.assert_results(results, {name: arrays[:1] for name, arrays in desired.items()})
    assert all(isinstance(out, jax.Array) for (out,) in results.values())
    jax.tree.map(np.testing.assert_array_equal, inputs, original)
    assert jax.config.values == config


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
