"""Forward mode, second derivatives and transposition."""

import jax
import numpy as np
import pytest
from jax.test_util import check_grads

import jaxops
from tests.segment import catalogue
from tests.segment.catalogue import (
    DISTINCT,
    EVERY_OP,
    INTEGER,
    as_function,
    assert_close,
    make_inputs,
)

pytestmark = pytest.mark.usefixtures("quick_compiles")

SMOOTH = tuple(name for name in DISTINCT if name not in INTEGER)
LINEAR = ("sum", "mean", "cumsum", "broadcast", "pool_sum", "pool_mean", "from_dense", "shift")


def reference_derivatives(name, inputs, step=1e-6):
    """Central differences of the reference's value and gradients along the tangents."""

    def moved(distance):
        pairs = zip(catalogue.operand_names(name), catalogue.tangents(name, inputs), strict=True)
        fields = {
            field: np.float64(getattr(inputs, field)) + distance * np.float64(tangent)
            for field, tangent in pairs
        }
        return catalogue.expected([name], inputs._replace(**fields))[name]

    # An empty segment's value may be infinite, and does not move.
    with np.errstate(invalid="ignore"):
        pairs = zip(moved(step), moved(-step), strict=True)
        return tuple(np.where(a == b, 0, a - b) / (2 * step) for a, b in pairs)


@pytest.mark.slow
@pytest.mark.parametrize("name", SMOOTH)
def test_forward_mode_of_the_value_and_of_the_gradient(name, implementation):
    @jax.jit
    def derivatives(inputs):
        function, operands = as_function(name, inputs, implementation=implementation)

        def value_and_gradients(*operands):
            out, pullback = jax.vjp(function, *operands)
            return out, *pullback(catalogue.cotangent(name, inputs))

        return jax.jvp(value_and_gradients, operands, catalogue.tangents(name, inputs))[1]

    inputs = make_inputs()
    desired = reference_derivatives(name, inputs)
    catalogue.assert_results({name: derivatives(inputs)}, {name: desired})


@pytest.mark.slow
def test_jvp_of_every_op(implementation):
    names = [name for name in EVERY_OP if name not in INTEGER]

    @jax.jit
    def derivatives(inputs):
        def jvp(name):
            function, operands = as_function(name, inputs, implementation=implementation)
            return jax.jvp(function, operands, catalogue.tangents(name, inputs))[1:]

        return {name: jvp(name) for name in names}

    inputs = make_inputs()
    desired = {name: reference_derivatives(name, inputs)[:1] for name in names}
    padding = (inputs.ids < 0) | (inputs.ids >= catalogue.SEGMENTS)
    inputs.x[padding] = inputs.row_probe[padding] = np.nan
    catalogue.assert_results(derivatives(inputs), desired)


@pytest.mark.slow
@pytest.mark.parametrize("name, order", [("pool_max", 1), ("gather_mean", 1), ("sum", 2)])
def test_check_grads(name, order, implementation, x64):
    inputs = make_inputs(dtype=np.float64)
    inputs.ids.sort()
    function, operands = as_function(name, inputs, implementation=implementation)
    check_grads(function, operands, order, eps=1e-6)


def test_linear_ops_transpose_and_transpose_back(implementation):
    @jax.jit
    def transposes(inputs):
        results = {}
        for name in (*LINEAR, "gather_sum", "gather_mean"):
            function, operands = as_function(name, inputs, implementation=implementation)
            probe = catalogue.cotangent(name, inputs)
            gradients = []
            for i, operand in enumerate(operands):

                def linear(moving, function=function, before=operands[:i], after=operands[i + 1 :]):
                    return function(*before, moving, *after)

                transposed = jax.linear_transpose(linear, operand)
                gradients += transposed(probe)
            results[name] = (*jax.linear_transpose(transposed, probe)((operand,)), *gradients)
        return results

    inputs = make_inputs()
    results = transposes(inputs)
    catalogue.assert_results(results, catalogue.expected(results, inputs))


@pytest.mark.parametrize("reduce", ["sum", "max"])
def test_an_unperturbed_operand_does_not_turn_infinity_into_nan(reduce, implementation):
    edges, finite, infinite = np.int32([0, 1]), np.float32([2, 3]), np.float32([np.inf, 1])

    def gather(x, weights):
        options = {"reduce": reduce, "implementation": implementation}
        return jaxops.gather_reduce(x, edges, edges, 2, weights=weights, **options)

    @jax.jit
    def tangents(infinite):
        return (
            jax.jvp(lambda x: gather(x, finite), (infinite,), (finite,))[1],
            jax.jvp(lambda weights: gather(finite, weights), (infinite,), (finite,))[1],
        )

    np.testing.assert_array_equal(tangents(infinite), [[4, 9], [4, 9]])


def test_integer_results_can_be_used_inside_a_gradient(implementation):
    ids = np.int32([0, 0, 1])

    def loss(x):
        return x[jaxops.segment_argmax(x, ids, implementation=implementation)].sum()

    np.testing.assert_array_equal(jax.jit(jax.grad(loss))(np.float32([1, 5, 2])), [0, 1, 1])


def test_ids_may_be_among_the_differentiated_arguments(implementation):
    def loss(x, ids):
        return jaxops.segment_mean(x, ids, 2, implementation=implementation).sum()

    gradient = jax.jit(jax.grad(loss, (0, 1), allow_int=True))
    of_x, of_ids = gradient(np.float32([1, 5, 2]), np.int32([0, 0, 1]))
    assert_close(of_x, [0.5, 0.5, 1])
    assert of_ids.dtype == jax.dtypes.float0


def test_hessian_of_squared_sums(implementation):
    def loss(x):
        return (
            jaxops.segment_sum(x, np.int32([0, 0, 1]), implementation=implementation) ** 2
        ).sum()

    hessian = jax.jit(jax.hessian(loss))(np.float32([1, 2, 3]))
    np.testing.assert_array_equal(hessian, [[2, 2, 0], [2, 2, 0], [0, 0, 2]])
