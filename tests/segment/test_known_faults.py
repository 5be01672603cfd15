"""Small inputs, worked by hand, that other segment libraries have got wrong."""

import functools

import jax
import numpy as np
import pytest
from numpy import inf

import jaxops
from jaxops import Segments

from .catalogue import assert_close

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
def test_value(case, implementation):
    name, data, ids, arguments, desired = case
    out = op(name, implementation)(np.float32(data), np.int32(ids), *arguments)
    np.testing.assert_array_equal(out, np.float32(desired))


@pytest.mark.parametrize("case", GRADIENTS.values(), ids=GRADIENTS)
def test_gradient(case, implementation):
    name, data, ids, num_segments, cotangent, desired = case

    def loss(x):
        return (
            op(name, implementation)(x, np.int32(ids), num_segments) * np.float32(cotangent)
        ).sum()

    assert_close(jax.jit(jax.grad(loss))(np.float32(data)), desired, 1e-6)


def test_trailing_empty_segments_are_kept(implementation):
    out = op("sum", implementation)(np.float32([1, 2, 3]), Segments.from_lengths([2, 1, 0, 0]))
    np.testing.assert_array_equal(out, [3, 3, 0, 0])


def test_no_rows(implementation):
    out = op("sum", implementation)(np.zeros((0, 3), np.float32), np.zeros(0, np.int32), 2)
    np.testing.assert_array_equal(out, np.zeros((2, 3), np.float32), strict=True)


def test_pool_refuses_unsorted_ids_when_known_and_groups_them_when_traced(implementation):
    pool = functools.partial(op("pool", implementation), num_segments=2)
    x, ids = np.float32([1, 2, 4]), np.int32([1, 0, 1])
    with pytest.raises(ValueError, match="sorted"):
        pool(x, ids)
    np.testing.assert_array_equal(jax.jit(pool)(x, ids), [2, 5])


def test_hessian_of_squared_sums(implementation):
    def loss(x):
        return (op("sum", implementation)(x, np.int32([0, 0, 1])) ** 2).sum()

    hessian = jax.jit(jax.hessian(loss))(np.float32([1, 2, 3]))
    np.testing.assert_array_equal(hessian, [[2, 2, 0], [2, 2, 0], [0, 0, 2]])


def test_a_donated_input_gives_the_same_result(implementation):
    def add_cumsum(x):
        return x + op("cumsum", implementation)(x, np.int32([0, 0, 1, 1]))

    out = jax.jit(add_cumsum, donate_argnums=0)(jax.numpy.float32([1, 2, 4, 8]))
    np.testing.assert_array_equal(out, [2, 5, 8, 20])
