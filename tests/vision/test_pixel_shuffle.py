"""Pixel shuffle and its inverse."""

import functools
import re

import chex
import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from jaxops import pixel_shuffle, pixel_unshuffle
from tests.vision import reference
from tests.vision.reference import (
    COLLECTIVES,
    assert_same_bits,
    make_mesh,
    normal,
    random_bits,
    with_gradient,
)

pytestmark = pytest.mark.usefixtures("quick_compiles")

# Two sets of values, and where a factor of 3 puts them.
SMALL = normal((2, 4, 4, 2, 36))
LARGE = reference.pixel_shuffle(SMALL, 3, "SNHWC")
shuffle = functools.partial(pixel_shuffle, factor=3, data_format="NHWC")


@pytest.mark.parametrize(
    ("convention", "expected"),
    [
        ("torch", [[[0, 1], [2, 3]], [[4, 5], [6, 7]]]),
        ("TensorFlow", [[[0, 2], [4, 6]], [[1, 3], [5, 7]]]),
    ],
)
def test_a_hand_table(convention, expected):
    x = np.arange(8).reshape(1, 8, 1, 1)
    assert pixel_shuffle(x, 2, convention=convention)[0].tolist() == expected


def check(x, factor, data_format, convention, letters=None):
    large = reference.pixel_shuffle(x, factor, letters or data_format, convention)
    options = {"factor": factor, "data_format": data_format, "convention": convention}

    @jax.jit
    def results(x, large):
        up = with_gradient(functools.partial(pixel_shuffle, **options))(x, large)
        return *up, *with_gradient(functools.partial(pixel_unshuffle, **options))(large, x)

    for actual, expected in zip(results(x, large), (large, x, x, large), strict=True):
        assert_same_bits(actual, expected)


@hypothesis.settings(max_examples=10)
@hypothesis.given(
    st.permutations("NCHW"),
    st.integers(1, 4),
    st.sampled_from(["torch", "tensorflow"]),
    st.sampled_from([np.float32, np.float16, jnp.bfloat16, jnp.float8_e5m2, np.complex64]),
)
def test_values_and_gradients_keep_every_bit_in_any_layout(letters, factor, convention, dtype):
    shape = [{"N": 1, "C": 2 * factor**2, "H": 3, "W": 2}[letter] for letter in letters]
    check(random_bits(shape, dtype), factor, "".join(letters), convention)


@pytest.mark.parametrize(
    ("data_format", "letters", "shape"),
    [
        ("channels_first", "NCTHW", (2, 8, 2, 3, 2)),
        ("channels_last", "NTHWC", (2, 2, 3, 2, 8)),
        ("channels_last", "HWC", (3, 2, 8)),
        ("nchw", "NCHW", (0, 8, 3, 2)),
        ("NCHW", "NCHW", (2, 0, 3, 0)),
    ],
)
def test_named_layouts_and_empty_axes(data_format, letters, shape):
    check(normal(shape), 2, data_format, "torch", letters)


def test_dtypes_without_a_gradient():
    flags, words = SMALL[0] > 0, random_bits((*SMALL[0].shape, 2), np.uint32)
    assert_same_bits(shuffle(flags), LARGE[0] > 0)
    keys = shuffle(jax.random.wrap_key_data(words, impl="threefry2x32"))
    assert_same_bits(jax.random.key_data(keys), reference.pixel_shuffle(words, 3, "NHWCK"))


def test_forward_mode_transposition_second_order_and_vmap_after_a_producer():
    @jax.jit
    def results(small, large):
        x, tangent = small
        gradient = jax.grad(lambda x: jnp.sum(shuffle(x) ** 2 * large[0]) / 2)
        return (
            jax.jvp(shuffle, (x,), (tangent,))[1],
            *jax.linear_transpose(shuffle, x)(large[1]),
            jax.jvp(gradient, (x,), (tangent,))[1],
            jax.vmap(lambda x: shuffle(-x), 4)(jnp.moveaxis(small, 0, 4)),
        )

    expected = LARGE[1], SMALL[1], SMALL[0] * SMALL[1], -LARGE
    chex.assert_trees_all_equal(results(SMALL, LARGE), expected)
    assert not jax.tree.leaves(jax.vjp(shuffle, SMALL[0])[1])


@pytest.mark.parametrize(
    ("kind", "spec"),
    [
        (AxisType.Auto, P(None, None, "one")),
        (AxisType.Explicit, P("one", "other")),
        (AxisType.Explicit, P(None, None, "one", None, "other")),
        (AxisType.Manual, P(None, "one")),
    ],
)
def test_devices_that_hold_whole_squares_communicate_nothing(kind, spec):
    call = jax.vmap(shuffle)
    if kind == AxisType.Manual:
        call, kind = jax.shard_map(call, out_specs=spec), AxisType.Explicit
    with jax.set_mesh(make_mesh(one=kind, other=kind)):
        arguments = jax.device_put((SMALL, LARGE), spec)
        program = with_gradient(call).lower(*arguments).compile()
        chex.assert_trees_all_equal(jax.device_get(program(*arguments)), (LARGE, SMALL))
    assert not re.findall(COLLECTIVES, program.as_text())


def test_an_axis_that_its_devices_no_longer_divide_is_gathered():
    x = normal((4, 4, 8))
    with jax.set_mesh(make_mesh(data=AxisType.Explicit)):
        call = functools.partial(pixel_shuffle, factor=2, data_format="HWC")
        large = reference.pixel_shuffle(x, 2, "HWC")
        sharded = jax.device_put(x, P(None, None, "data"))
        out, gradient = with_gradient(call)(sharded, large)
    chex.assert_trees_all_equal(jax.device_get((out, gradient)), (large, x))
    assert gradient.sharding == sharded.sharding


def test_export_with_every_size_symbolic():
    scope = jax.export.SymbolicScope()
    shapes = (jax.export.symbolic_shape(s, scope=scope) for s in ("n,h,w,9*c", "n,3*h,3*w,c"))
    types = (jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes)
    saved = jax.export.export(with_gradient(shuffle), platforms=("cpu", "cuda", "tpu"))(*types)
    chex.assert_trees_all_equal(saved.call(SMALL[0], LARGE[1]), (LARGE[0], SMALL[1]))
