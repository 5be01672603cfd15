"""The four replacements give what `jax.ops` gives."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.segment.catalogue import SEGMENTS, assert_close, make_inputs

pytestmark = pytest.mark.usefixtures("quick_compiles")

NAMES = ("segment_sum", "segment_prod", "segment_max", "segment_min")


def both(names, data, ids, implementation, *arguments, **options):
    """Pairs of our result and that of `jax.ops`, by name."""

    @jax.jit
    def results(data, ids):
        operands = (data, ids, SEGMENTS, *arguments)
        return {
            name: (
                getattr(jaxops, name)(*operands, implementation=implementation, **options),
                getattr(jax.ops, name)(*operands, **options),
            )
            for name in names
        }

    return results(data, ids)


def assert_same(pairs):
    for name, (ours, theirs) in pairs.items():
        if jnp.issubdtype(theirs.dtype, jnp.inexact):
            np.testing.assert_allclose(ours, theirs, 1e-5, 1e-6, err_msg=name, strict=True)
        else:
            np.testing.assert_array_equal(ours, theirs, name, strict=True)


@pytest.mark.parametrize("name", NAMES)
def test_signatures_begin_alike(name):
    def parameters(module):
        signature = inspect.signature(getattr(module, name))
        return [(p.name, p.kind, p.default) for p in signature.parameters.values()]

    theirs = parameters(jax.ops)
    assert parameters(jaxops)[: len(theirs)] == theirs


@pytest.mark.parametrize("dtype", [np.float32, np.int32, np.uint8, np.bool_])
def test_dtypes_and_empty_segments(dtype, implementation):
    inputs = make_inputs()
    data = {
        np.float32: inputs.x,
        np.int32: np.int32(9 * inputs.x),
        np.uint8: np.uint8(70 * np.abs(inputs.x)),
        np.bool_: inputs.x > 0,
    }[dtype]
    # `jax.ops` refuses to add or multiply booleans.
    names = NAMES[2:] if dtype == np.bool_ else NAMES
    assert_same(both(names, data, inputs.ids, implementation))


def test_complex_data():
    inputs = make_inputs()
    data = np.complex64(np.round(inputs.x) + 1j * inputs.row_probe)
    assert_same(both(NAMES, data, inputs.ids, None))


@pytest.mark.parametrize("mode", ["clip", jax.lax.GatherScatterMode.CLIP, "drop", "fill"], ids=str)
def test_modes(mode, implementation):
    inputs = make_inputs()
    assert_same(both(NAMES[::2], inputs.x, inputs.ids, implementation, mode=mode))


def test_positional_hints(implementation):
    x, ids = make_inputs().x[:5], np.int32([0, 1, 4, 5, 7])
    assert_same(both(NAMES[::2], x, ids, implementation, True, True, None, "promise_in_bounds"))


def test_bucket_size(implementation):
    inputs = make_inputs()
    assert_same(both(NAMES[:2], inputs.x, inputs.ids, implementation, bucket_size=5))


@pytest.mark.parametrize("mode", [None, "clip"])
def test_gradients_with_ties(mode, implementation):
    """`jax.ops` has no gradient for a product, and an infinite one for a clipped maximum."""
    inputs = make_inputs()
    clipped = inputs.ids.clip(0, SEGMENTS - 1) if mode else inputs.ids

    def gradient(function, ids, **options):
        def op(x):
            return function(x, ids, SEGMENTS, **options)

        return jax.jit(lambda x: jax.vjp(op, x)[1](inputs.segment_probe)[0])(np.round(inputs.x))

    for name in ("segment_sum", "segment_max"):
        ours = gradient(getattr(jaxops, name), inputs.ids, mode=mode, implementation=implementation)
        assert_close(ours, gradient(getattr(jax.ops, name), clipped), label=name)


def test_complex_gradients():
    x, ids = np.complex64([1 + 2j, 3 - 1j, 2j]), np.int32([0, 0, 1])
    probe = np.complex64([2 - 1j, 1j])

    @jax.jit
    def gradients(x):
        return [
            jax.vjp(lambda x, op=op: op(x, ids), x)[1](probe)[0]
            for op in (jaxops.segment_sum, jaxops.segment_prod)
        ]

    of_sum, of_prod = gradients(x)
    np.testing.assert_allclose(of_sum, probe[ids], rtol=1e-6)
    np.testing.assert_allclose(of_prod, probe[ids] * np.complex64([x[1], x[0], 1]), rtol=1e-6)
