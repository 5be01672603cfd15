"""`scan`, `checkpoint`, donation, and JAX's debugging modes."""

import functools

import jax
import numpy as np
import pytest

import jaxops
from tests.segment import catalogue
from tests.segment.catalogue import BASIC, DISTINCT, make_inputs, stack

pytestmark = pytest.mark.usefixtures("quick_compiles")


def checkpointed_in_scan(function):
    def scanned(*operands):
        def step(carry, _):
            return carry, jax.checkpoint(function)(*carry)

        return jax.lax.scan(step, operands, length=2)[1][1]

    return scanned


@pytest.mark.slow
def test_gradients_through_scan_and_checkpoint(implementation):
    options = {"wrap": checkpointed_in_scan, "implementation": implementation}
    catalogue.check((*BASIC, "prod", "cumsum", "shift", "top_k"), make_inputs(), **options)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["var", "std", "normalize", "log_softmax", "logsumexp"])
def test_nested_derivatives_through_scan(name, implementation):
    """JAX 0.10 drops `custom_jvp` rules there. Outside a loop, `test_autodiff.py` checks them."""
    x, ids = np.float32([1, 2, 4, np.nan, 3, 3]), np.int32([0, 0, 0, -1, 1, 1])
    op = functools.partial(getattr(jaxops, f"segment_{name}"), implementation=implementation)

    def loss(x, scale):
        return ((op(x, ids, 2)[:2] * scale) ** 2).sum()

    def looped(x, scale):
        return jax.lax.map(lambda row: loss(row, scale), x[None])[0]

    @jax.jit(static_argnums=0)
    def nested(f, x):
        return jax.hessian(f)(x, 1.0), jax.grad(jax.grad(f, 1))(x, 1.0)

    for actual, desired in zip(nested(looped, x), nested(loss, x), strict=True):
        np.testing.assert_allclose(actual, desired, atol=1e-5, equal_nan=False)


def test_a_hessian_through_scan():
    def variance(x):
        return jax.lax.map(lambda row: jaxops.segment_var(row, [0, 0, 0])[0], x[None])[0]

    hessian = jax.jit(jax.hessian(variance))(np.float32([1, 2, 4]))
    np.testing.assert_allclose(hessian, 2 / 3 * (np.eye(3) - 1 / 3), rtol=1e-5)


def test_scan_over_ids(implementation):
    items = [make_inputs(seed) for seed in (1, 2)]
    evaluate = functools.partial(catalogue.evaluate, BASIC, implementation=implementation)
    desired = stack([catalogue.expected(BASIC, item) for item in items])
    catalogue.assert_results(jax.lax.map(evaluate, stack(items)), desired)


@pytest.mark.slow
def test_no_nan_arises_even_in_an_intermediate(implementation):
    """Without `jit`, `debug_nans` sees every step, also those that a `where` later hides."""
    inputs = make_inputs()
    inputs.x[inputs.ids == 0] = 0
    masked = inputs._replace(x=np.where(inputs.x == 0, -np.inf, inputs.x))
    exponentials = ("logsumexp", "softmax", "log_softmax", "max")
    for names, operands in [(DISTINCT, inputs), (exponentials, masked)]:
        with jax.disable_jit(), jax.debug_nans():
            results = catalogue.evaluate(names, operands, implementation=implementation)
        catalogue.assert_results(results, catalogue.expected(names, operands))


@pytest.mark.slow
def test_no_tracer_leaks():
    with jax.checking_leaks():
        shapes = catalogue.compiled(("max",)).eval_shape(make_inputs(rows=5))
    assert shapes["max"][1].shape == (5, catalogue.WIDTH)


def test_a_donated_input_gives_the_same_result(implementation):
    def add_cumsum(x):
        return x + jaxops.segment_cumsum(x, np.int32([0, 0, 1, 1]), implementation=implementation)

    out = jax.jit(add_cumsum, donate_argnums=0)(jax.numpy.float32([1, 2, 4, 8]))
    np.testing.assert_array_equal(out, [2, 5, 8, 20])
