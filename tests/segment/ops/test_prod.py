"""The gradient of `segment_prod` where partial products leave the range."""

import jax
import numpy as np
import pytest

import jaxops
from tests.segment import reference


@pytest.mark.parametrize(("zeros", "first"), [(1, np.inf), (2, 0)])
@pytest.mark.usefixtures("quick_compiles")
def test_a_zero_outweighs_an_overflow_in_a_products_gradient(zeros, first, implementation):
    x, ids = np.full(200, 2, np.float32), np.zeros(200, np.int32)
    x[:zeros] = 0
    gradient = jax.grad(lambda x: jaxops.segment_prod(x, ids, implementation=implementation)[0])(x)
    np.testing.assert_array_equal(gradient, [first] + [0] * 199)


@pytest.mark.slow
@pytest.mark.parametrize(
    "rows",
    [
        [1e25, 1e-21, 1e-20, 1e-19, 1e19],
        [1e30, -1e30, 1e30, 1e-30, 1e-30, 1e-25],
        [1e30, 1e30, 1e30, 0],
        [np.inf, -2, 3],
        [np.nan, 2, 3],
        [1.4] * 300 + [-0.72] * 301,
    ],
    ids=["extremes", "three large", "a zero", "infinity", "NaN", "many"],
)
def test_the_gradient_of_a_product_at_extreme_scales(rows, backend):
    x = np.float32(rows + [1] * (601 - len(rows)))
    ids = np.zeros(len(x), np.int32)
    gradient = jax.grad(lambda x: jaxops.segment_prod(x, ids, 1, **backend)[0])(x)
    with np.errstate(over="ignore"):
        desired = np.float32(reference.gradient("prod", x, ids, 1, [1]))
    np.testing.assert_allclose(gradient, desired, 1e-4, 1e-37)
