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
