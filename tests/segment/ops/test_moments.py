"""`segment_var`, `segment_std` and `segment_normalize`: `ddof`, offsets and extreme scales."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.segment import reference
from tests.segment.catalogue import SEGMENTS, assert_close, check, make_inputs

PAIR = np.int32([0, 0])


def test_squares_that_leave_the_range(backend):
    @jax.jit
    def results(x):
        def normalized(x):
            return jaxops.segment_normalize(x, [0] * 3, eps=0, **backend)

        std, slope = jax.value_and_grad(lambda x: jaxops.segment_std(x, [0] * 3, **backend)[0])(x)
        return std, slope, normalized(x), jax.grad(lambda x: normalized(x)[1])(x)

    root = np.sqrt(1.5)
    for size in (1e-30, 1e-20, 1, 1e20, 1e37):
        std, slope, normalized, turn = map(np.float64, results(np.float32([-size, 0, size])))
        np.testing.assert_allclose(std, size / root, rtol=1e-6)
        np.testing.assert_allclose(normalized, [-root, 0, root], atol=1e-6)
        np.testing.assert_allclose(slope, normalized / 3, atol=1e-6)
        np.testing.assert_allclose(turn * size / root, [-1 / 3, 2 / 3, -1 / 3], atol=1e-6)


def test_normalising_the_largest_values(backend):
    out = jaxops.segment_normalize(np.float32([-1.2e38, 1.2e38]), PAIR, **backend)
    np.testing.assert_allclose(out, [-1, 1], rtol=1e-6)


@pytest.mark.usefixtures("quick_compiles")
def test_normalising_equal_rows_has_a_third_derivative():
    def last(t):  # t / sqrt(t^2 + 1)
        return jaxops.segment_normalize(jnp.stack([-t, t]), PAIR, eps=1)[1]

    np.testing.assert_allclose(jax.jit(jax.grad(jax.grad(jax.grad(last))))(0.0), -3, rtol=1e-6)


def test_a_tiny_spread_beside_eps(backend):
    out = jaxops.segment_normalize(np.float32([-1e-25, 1e-25]), PAIR, eps=1e-4, **backend)
    np.testing.assert_allclose(out, [-1e-23, 1e-23], rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("scale", [1e-35, 1e35])
def test_the_gradient_of_normalize_at_extreme_scales(scale, implementation):
    x, ids, probe = np.float32([1, 2, 4]), np.zeros(3, np.int32), np.float32([1, -2, 3])

    def normalized(x):
        return jaxops.segment_normalize(x, ids, 2, eps=0, implementation=implementation)

    (gradient,) = jax.vjp(normalized, x * np.float32(scale))[1](probe)
    y = (x - x.mean()) / x.std()
    desired = (probe - probe.mean() - y * (probe * y).mean()) / x.std()
    np.testing.assert_allclose(np.float64(gradient) * scale, desired, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "data",
    [np.float16([1, 3, 7, np.nan]), np.float32([1, 3, 7, 5]) + 1e7, np.int32([1, 3, 7, 5]) + 2**30],
)
def test_normalize_survives_offsets_and_padding(data, backend):
    out = jaxops.segment_normalize(data, [0, 0, 1, -1], eps=0, **backend)
    assert out.tolist() == [-1, 1, 0, 0]


@pytest.mark.usefixtures("quick_compiles")
def test_normalize_takes_complex_rows_and_a_traced_eps():
    normalize = jax.jit(lambda x, eps: jaxops.segment_normalize(x, [0, 0], eps=eps))
    out = normalize(np.complex64([3 + 4j, -3 - 4j]), 75)
    np.testing.assert_allclose(out, [0.3 + 0.4j, -0.3 - 0.4j], rtol=1e-6)


@pytest.mark.usefixtures("quick_compiles")
def test_normalize_gives_0_for_at_most_ddof_rows(backend):
    def normalized(x):
        return jaxops.segment_normalize(x, [0, 0, 1, 1, 1], ddof=2, **backend)

    x = np.float32([1, 5, 0, 3, 6])
    out, slopes = jax.jit(lambda x: (normalized(x), jax.vjp(normalized, x)[1](x)[0]))(x)
    assert_close(out, [0, 0, -(0.5**0.5), 0, 0.5**0.5])
    assert slopes[:2].tolist() == [0, 0]


@pytest.mark.usefixtures("quick_compiles")
def test_normalize_with_ddof(backend):
    inputs = make_inputs()

    def normalized(x):
        return jaxops.segment_normalize(x, inputs.ids, SEGMENTS, ddof=1, **backend)

    def desired(x):
        return reference.value("normalize", x, inputs.ids, SEGMENTS, ddof=1)

    out, tangent = jax.jvp(normalized, (inputs.x,), (inputs.row_probe,))
    step = 1e-6 * np.float64(inputs.row_probe)
    assert_close(out, desired(inputs.x))
    assert_close(tangent, (desired(inputs.x + step) - desired(inputs.x - step)) / 2e-6, 1e-4)


@pytest.mark.parametrize("ddof", [1, 3])
@pytest.mark.usefixtures("quick_compiles")
def test_ddof(ddof, implementation):
    ids = np.repeat(np.arange(6, dtype=np.int32), [1, 2, 3, 4, 0, 14])
    check(("var", "std"), make_inputs()._replace(ids=ids), ddof=ddof, implementation=implementation)


def test_integer_variance_keeps_its_digits(implementation):
    data = np.int32([2**30, 2**30 + 2, 2**30 + 4, -(2**31), 2**31 - 1])
    out = jaxops.segment_var(data, [0, 0, 0, 1, 1], implementation=implementation)
    np.testing.assert_allclose(out, [8 / 3, data[3:].var()], rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("offset", [1e3, 1e6])
def test_variance_keeps_its_digits_under_an_offset(offset, implementation):
    rng = np.random.default_rng(0)
    x = np.float32(offset + rng.standard_normal((3000, 2)))
    ids = rng.integers(0, 3, 3000)
    out = jaxops.segment_var(x, ids, implementation=implementation)
    np.testing.assert_allclose(out, reference.value("var", x, ids, 3), rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("far", [1e4, -1e4])
def test_variance_keeps_its_digits_beside_a_far_row(far, implementation):
    x = np.float32(0.01 + 0.001 * np.random.default_rng(0).standard_normal(2**20))
    x[0], ids = far, np.zeros(2**20, np.int32)
    out, gradient = variance_and_gradient(x, ids, implementation)
    np.testing.assert_allclose(out, np.float64(x).var(), 1e-4)
    desired = reference.gradient("var", x, ids, 1, [1])
    np.testing.assert_allclose(gradient, desired, 1e-4, 1e-4 * np.median(np.abs(desired)))


@functools.partial(jax.jit, static_argnums=2)
def variance_and_gradient(x, ids, implementation):
    variance = functools.partial(jaxops.segment_var, implementation=implementation)
    return jax.value_and_grad(lambda x: variance(x, ids, 1)[0])(x)
