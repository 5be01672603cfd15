"""`plain_jax`: the same results from stock operations alone."""

import contextlib
import functools
import re

import jax
import numpy as np
import pytest

import jaxops
from tests.segment import catalogue
from tests.segment.catalogue import BASIC, DISTINCT, EVERY_OP, SEGMENTS, make_inputs

pytestmark = pytest.mark.usefixtures("quick_compiles")


def primitives(function, *arguments):
    return set(re.findall(r"= ([\w-]+)", str(jax.make_jaxpr(function)(*arguments))))


def test_no_primitive_of_ours_and_no_control_flow():
    program = catalogue.compiled(EVERY_OP)
    with jaxops.plain_jax():
        found = primitives(program, make_inputs())
    assert "scatter-add" in found
    assert not {name for name in found if name.startswith("jaxops")}
    assert not found & {"ffi_call", "while", "scan", "cond"}


def test_the_setting_is_part_of_the_cache_key():
    total = jax.jit(lambda inputs: catalogue.call("sum", inputs))
    for plain in (False, True, False):
        with jaxops.plain_jax() if plain else contextlib.nullcontext():
            assert ("jaxops_edgecontraction" in primitives(total, make_inputs())) != plain


@pytest.mark.parametrize("case", ["random", "poisoned padding", "ties and zeros"])
def test_values_and_gradients(case):
    inputs = make_inputs()
    padding = (inputs.ids < 0) | (inputs.ids >= SEGMENTS)
    if case == "poisoned padding":
        inputs.x[padding] = inputs.weights[padding] = np.nan
        inputs.row_probe[padding] = inputs.segment_probe[2] = np.nan
    elif case == "ties and zeros":
        inputs = jax.tree.map(np.round, inputs)
    with jaxops.plain_jax():
        catalogue.check(EVERY_OP, inputs)


def test_nan_wins_and_takes_the_gradient():
    inputs = make_inputs()
    inputs.x[[0, 1, 9], 1] = np.nan
    with jaxops.plain_jax():
        catalogue.check(("max", "pool_min"), inputs, ties="first")


@pytest.mark.slow
@pytest.mark.parametrize("rows, segments", [(0, 3), (5, 0)])
def test_empty_inputs(rows, segments):
    with jaxops.plain_jax():
        catalogue.check(DISTINCT, make_inputs(rows=rows, segments=segments))


def test_second_derivatives_under_vmap():
    def curvature(name, inputs):
        def loss(*operands):
            out = function(*operands)
            return (jax.numpy.where(out > -np.inf, out, 0) ** 2).sum()

        function, operands = catalogue.as_function(name, inputs)
        return jax.jvp(jax.grad(loss), operands, catalogue.tangents(name, inputs))[1]

    @jax.jit
    def results(batch):
        return {name: (jax.vmap(functools.partial(curvature, name))(batch),) for name in BASIC}

    batch = catalogue.stack([make_inputs(seed) for seed in range(2)])
    desired = results(batch)
    with jaxops.plain_jax():
        catalogue.assert_results(results(batch), desired)


def test_native_raises():
    with jaxops.plain_jax(), pytest.raises(ValueError, match=r"segment_sum.*native.*plain_jax"):
        catalogue.call("sum", make_inputs(), implementation="native")


@pytest.mark.slow
@pytest.mark.parametrize("name", catalogue.ON_RECTANGLES)
def test_a_masked_batch_is_reduced_with_no_scatter(name):
    inputs, flat = catalogue.make_rectangle()
    function = jax.jit(functools.partial(catalogue.call_on_rectangle, name))
    with jaxops.plain_jax():
        assert not any("scatter" in found for found in primitives(function, inputs))
        catalogue.assert_close(function(inputs), catalogue.expected([name], flat)[name][0])
