"""`SegmentNorm` and `SegmentDense`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh

from jaxops import Segments
from tests.layers.flavours import apply, both, create, initial_params

pytestmark = pytest.mark.usefixtures("quick_compiles")

X, IDS = np.float32([[1, 0], [2, 2], [np.nan] * 2, [5, 8]]), np.int32([0, 1, -1, 0])
# For each layer: its arguments, parameters, further inputs, result, and the gradient of its total.
CASES = {
    "SegmentNorm": (
        (2, 0),
        {"scale": np.float32([2, 3]), "bias": np.float32([10, 20])},
        (3,),
        [[8, 17], [10, 20], [0, 0], [12, 23]],
        {"scale": [0, 0], "bias": [3, 3]},
    ),
    "SegmentDense": (
        (3, 2, 1),
        {
            "kernel": np.float32([[[1], [2]], [[3], [4]], [[5], [6]]]),
            "bias": np.float32([[7], [8], [9]]),
        },
        (),
        [[8], [22], [0], [28]],
        {"kernel": [[[6], [8]], [[2], [2]], [[0], [0]]], "bias": [[2], [1], [0]]},
    ),
}
each_layer = pytest.mark.parametrize("name", CASES)


@both
@each_layer
def test_values_and_gradients(flavour, name):
    arguments, params, more, expected, gradients = CASES[name]
    layer = create(flavour, name, *arguments)

    @jax.jit
    def run(params, x, ids):
        out, pullback = jax.vjp(lambda p: apply(layer, x, ids, *more, params=p), params)
        return out, *pullback(jnp.ones_like(out))

    assert jax.tree.map(lambda a: a.tolist(), run(params, X, IDS)) == (expected, gradients)


@pytest.mark.slow
@each_layer
def test_half_precision_and_a_further_axis_on_an_explicit_mesh(name):
    arguments, params, more, expected, _ = CASES[name]
    layer = create("nnx", name, *arguments, dtype=jnp.bfloat16, implementation="xla")
    with jax.set_mesh(Mesh(jax.devices("cpu")[:2], ("rows",), axis_types=(AxisType.Explicit,))):
        inputs = jax.device_put((np.stack([X] * 3, 1), IDS), jax.P("rows"))
        out = jax.jit(lambda *inputs: apply(layer, *inputs, *more, params=params))(*inputs)
    assert out.dtype == jnp.bfloat16 and out.sharding.spec[0] == "rows"
    np.testing.assert_array_equal(np.float32(out), np.stack([expected] * 3, 1))


@both
def test_initial_parameters(flavour):
    layers = create(flavour, "SegmentNorm", 2), create(flavour, "SegmentDense", 9, 2, 500, False)
    norm, dense = jax.jit(lambda: [initial_params(layer, X, IDS) for layer in layers])()
    assert jax.tree.map(lambda a: a.tolist(), norm) == {"scale": [1, 1], "bias": [0, 0]}
    assert list(dense) == ["kernel"] and dense["kernel"].shape == (9, 2, 500)
    np.testing.assert_allclose(np.var(dense["kernel"]), 1 / 2, rtol=0.1)


@both
def test_inputs_that_do_not_fit_the_parameters_raise(flavour):
    arguments, params, *_ = CASES["SegmentDense"]
    with pytest.raises(ValueError, match=r"^SegmentDense: .* 9 segments .* one kernel for each"):
        apply(create(flavour, "SegmentDense", *arguments), X, Segments(IDS, 9), params=params)
    for name, (arguments, params, *_) in CASES.items():
        with pytest.raises(ValueError, match=rf"^{name}: x has shape \(4, 1\).*features=2"):
            apply(create(flavour, name, *arguments), X[:, :1], IDS, params=params)
