"""Each tie rule holds in every mode and order of differentiation."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.segment import catalogue
from tests.segment.catalogue import assert_close, make_inputs

pytestmark = pytest.mark.usefixtures("quick_compiles")

# Rows 0 and 3 tie in segment 0. The padding row holds the same value, and segment 1 is empty.
X, IDS = np.float32([7, 7, 1, 7, 3]), np.int32([0, -1, 0, 0, 2])
JACOBIANS = {
    "all": [[1, 0, 0, 1, 0], [0] * 5, [0, 0, 0, 0, 1]],
    "split": [[0.5, 0, 0, 0.5, 0], [0] * 5, [0, 0, 0, 0, 1]],
    "first": [[1, 0, 0, 0, 0], [0] * 5, [0, 0, 0, 0, 1]],
}
OPS = {
    "segment_max": lambda x, **options: jaxops.segment_max(x, IDS, 3, fill_value=0, **options),
    "gather_reduce": lambda x, **options: (
        -jaxops.gather_reduce(-x, np.arange(5), IDS, 3, reduce="min", **options)
    ),
}
every_rule = pytest.mark.parametrize("ties", JACOBIANS)


def through_scan(function):
    return lambda x: jax.lax.scan(lambda _, row: (None, function(row)), None, x[None])[1][0]


@every_rule
@pytest.mark.parametrize("name", OPS)
def test_every_mode_and_order(name, ties, implementation):
    def op(x):
        return OPS[name](x, ties=ties, implementation=implementation)

    def energy(function):
        return lambda x: (function(x) ** 2).sum() / 2

    # Derivatives along one direction cost a fraction of whole Jacobians to compile.
    direction = np.float32([1, 10, 100, 1000, 10000])

    def forward(function):
        return lambda x: jax.jvp(function, (x,), (direction,))[1]

    def reverse(function):
        return jax.grad(lambda x: (function(x) * direction).sum())

    @jax.jit
    def derivatives(x):
        gradient = jax.grad(energy(op))
        first = {"jvp": forward(op)(x), "linearize": jax.linearize(op, x)[1](direction)}
        second = {
            "forward over reverse": forward(gradient)(x),
            "reverse over reverse": reverse(gradient)(x),
            "reverse over forward": jax.grad(forward(energy(op)))(x),
            "scan": forward(jax.grad(energy(through_scan(op))))(x),
            "checkpoint": reverse(jax.grad(energy(jax.checkpoint(op))))(x),
        }
        return first, second, forward(forward(energy(op)))(x)

    first, second, curvature = derivatives(X)
    jacobian = np.array(JACOBIANS[ties])
    along = jacobian @ direction
    for label, actual in first.items():
        np.testing.assert_array_equal(actual, along, label)
    for label, actual in second.items():
        np.testing.assert_array_equal(actual, jacobian.T @ along, label)
    np.testing.assert_allclose(curvature, along @ along, rtol=1e-6)


@pytest.mark.slow
@every_rule
def test_whole_jacobians_and_hessians(ties, implementation):
    def op(x):
        return jaxops.segment_pool(x, IDS, "MAX", 3, ties=ties, implementation=implementation)

    @jax.jit
    def matrices(x):
        hessian = jax.hessian(lambda x: (through_scan(op)(x) ** 2).sum() / 2)(x)
        return jax.jacfwd(op)(x), jax.jacrev(op)(x), hessian

    jacobian = np.array(JACOBIANS[ties])
    for actual, desired in zip(
        matrices(X), [jacobian, jacobian, jacobian.T @ jacobian], strict=True
    ):
        assert_close(actual, desired, 0)


@pytest.mark.parametrize(
    "ties, desired", [("all", [-2, -2, 0]), ("split", [-1, -1, 0]), ("first", [-2, 0, 0])]
)
def test_a_negative_cotangent(ties, desired, implementation):
    def loss(x):
        ids = np.zeros(3, np.int32)
        return -2 * jaxops.segment_max(x, ids, ties=ties, implementation=implementation)[0]

    np.testing.assert_array_equal(jax.jit(jax.grad(loss))(jnp.float32([7, 7, 1])), desired)


@pytest.mark.parametrize("ties", [None, *JACOBIANS])
@pytest.mark.parametrize("order", [np.sort, np.asarray], ids=["sorted", "unsorted"])
def test_many_ties_against_the_reference(ties, order, implementation):
    """`None` checks each function's own default."""
    inputs = make_inputs()
    x, table, weights = (np.sign(array) for array in inputs[:3])
    x[inputs.x > 1] = np.nan
    inputs = inputs._replace(x=x, table=table, weights=weights, ids=order(inputs.ids))
    if ties is None:
        names = ("max", "min", "argmax", "argmin", "pool_max", "pool_min", "gather_max")
        catalogue.check(names, inputs, implementation=implementation)
    else:
        catalogue.check(("min", "gather_max"), inputs, ties=ties, implementation=implementation)
