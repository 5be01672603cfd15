"""Values and gradients of every op, against the float64 loops and in cases worked by hand."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy import inf

import jaxops
from jaxops import Segments
from tests.segment import catalogue
from tests.segment.catalogue import EVERY_OP, ROWS, SEGMENTS, assert_close, check, make_inputs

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


@every_pattern
@pytest.mark.usefixtures("quick_compiles")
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


# Small inputs that other segment libraries have got wrong.
# (function, data, ids, further arguments, result)
VALUES = {
    "empty segments": ("pool", [4, -6], [1, 3], ("MAX", 5), [0, 4, 0, -6, 0]),
    "max of negatives": ("pool", [-5, -2, -inf], [0, 0, 1], ("MAX",), [-2, -inf]),
    "min of positives": ("pool", [5, 2, inf], [0, 0, 1], ("MIN",), [2, inf]),
    "pool sums by default": ("pool", [1, 2, 4], [0, 0, 2], (), [3, 0, 4]),
    "empty mean": ("mean", [2, 4, 9], [0, 0, 2], (), [3, 0, 9]),
    "argmax of nothing": ("argmax", [3, 3, 8], [0, 0, 2], (), [0, -1, 2]),
    "argmax of only -inf": ("argmax", [-inf, -inf, 8], [0, 0, 2], (), [0, -1, 2]),
    "trailing -1 promised sorted": ("sum", [1, 2, 9, 9], [0, 1, -1, -1], (2, True), [1, 2]),
    "trailing -1 in a pool": ("pool", [1, 2, 9, 9], [0, 1, -1, -1], ("SUM", 2), [1, 2]),
    "softmax overflow": ("softmax", [900, 900, -900, -900], [0, 0, 1, 1], (), [0.5] * 4),
    "cumsum keeps row order": ("cumsum", [1, 2, 4, 8], [1, 0, 1, 0], (), [1, 2, 5, 10]),
    "cumsum after a huge segment": (
        "cumsum",
        [1e30, 0, 1, 2],
        [0, 0, 1, 1],
        (),
        [1e30, 1e30, 1, 3],
    ),
}

# (function, data, ids, num_segments, cotangent, gradient)
GRADIENTS = {
    "empty mean": ("mean", [2, 4, 9], [0, 0, 2], 3, [1, 1, 1], [0.5, 0.5, 1]),
    "dropped rows": ("sum", [1, 1, 1, 1], [-1, 0, 1, 5], 2, [10, 20], [0, 10, 20, 0]),
    "std of equal rows": ("std", [5, 5, 9], [0, 0, 1], 2, [1, 1], [0, 0, 0]),
    "prod with one zero": ("prod", [2, 0, 3], [0, 0, 0], 1, [1], [0, 6, 0]),
    "prod with two zeros": ("prod", [0, 0, 3], [0, 0, 0], 1, [1], [0, 0, 0]),
    "prod that underflows": ("prod", [2.0**-100, 2.0**-100], [0, 0], 1, [1], [2.0**-100] * 2),
}


def op(name, implementation):
    return functools.partial(getattr(jaxops, f"segment_{name}"), implementation=implementation)


@pytest.mark.parametrize("case", VALUES.values(), ids=VALUES)
@pytest.mark.usefixtures("quick_compiles")
def test_a_value_by_hand(case, implementation):
    name, data, ids, arguments, desired = case
    out = op(name, implementation)(np.float32(data), np.int32(ids), *arguments)
    np.testing.assert_array_equal(out, np.float32(desired))


@pytest.mark.parametrize("case", GRADIENTS.values(), ids=GRADIENTS)
@pytest.mark.usefixtures("quick_compiles")
def test_a_gradient_by_hand(case, implementation):
    name, data, ids, num_segments, cotangent, desired = case

    def loss(x):
        return (
            op(name, implementation)(x, np.int32(ids), num_segments) * np.float32(cotangent)
        ).sum()

    assert_close(jax.jit(jax.grad(loss))(np.float32(data)), desired, 1e-6)


@pytest.mark.usefixtures("quick_compiles")
def test_trailing_empty_segments_are_kept(implementation):
    out = op("sum", implementation)(np.float32([1, 2, 3]), Segments.from_lengths([2, 1, 0, 0]))
    np.testing.assert_array_equal(out, [3, 3, 0, 0])
