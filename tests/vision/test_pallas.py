"""The vision ops inside a Pallas kernel. Lowering for a TPU needs neither a device nor libtpu."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl

import jaxops
from tests.vision import reference
from tests.vision.reference import assert_same_bits, normal

pytestmark = pytest.mark.usefixtures("quick_compiles")

SHAPE = (8, 8, 384)


def step(x):
    cache = jaxops.init_shift_cache(x, data_format="NLC")
    return jaxops.temporal_shift_step(x, cache, data_format="NLC")[0]


def packed(x):
    ids = jax.lax.div(jax.lax.broadcasted_iota(np.int32, SHAPE[:2], 1), np.int32(3))
    return jaxops.temporal_shift(x, data_format="NTC", segment_ids=ids)


def chunk(x):
    cache = jaxops.init_shift_cache(x, data_format="NTC")
    return jaxops.temporal_shift_step(x, cache, data_format="NTC", reset=True, active=True)[0]


def pixels(x):
    large = jaxops.pixel_shuffle(x, 8, "HWC")
    return jaxops.pixel_unshuffle(large, 8, "HWC", convention="tensorflow")


# Each op, and its reference. On a CPU the first would be a gather, and the third a pad.
OPS = {
    "shuffle": (
        lambda x: jaxops.channel_shuffle(x, 3, "NLC"),
        lambda x: reference.shuffle(x, 3, 2),
    ),
    "unshuffle": (
        lambda x: jaxops.channel_unshuffle(x, 2, "NCL"),
        lambda x: reference.shuffle(x, 4, 1),
    ),
    "shift": (
        lambda x: jaxops.temporal_shift(x, data_format="NTC"),
        lambda x: reference.shift(x, 8, [-1] * 96 + [1] * 96, 1, 2),
    ),
    "packed": (
        packed,
        lambda x: reference.shift_each_clip(
            x, [np.arange(8) // 3] * 8, [-1] * 96 + [1] * 96, "NTC"
        ),
    ),
    "chunk": (chunk, lambda x: reference.shift(x, 8, [-1] * 96, 1, 2)),
    "pixels": (pixels, lambda x: reference.shuffle(x, 6, 2)),
    "step": (step, lambda x: reference.shift(x, 1, [-1] * 96, 0, 2)),
}


def in_kernel(function, **options):
    def kernel(x_ref, out_ref):
        out_ref[...] = function(x_ref[...])

    return jax.jit(
        lambda x: pl.pallas_call(kernel, jax.ShapeDtypeStruct(x.shape, x.dtype), **options)(x)
    )


@pytest.mark.parametrize("name", OPS)
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_an_op_and_its_gradient_lower_for_a_tpu(name, dtype):
    call, x = jax.jit(OPS[name][0]), jax.ShapeDtypeStruct(SHAPE, dtype)
    call.trace(x)  # what is traced outside a kernel must not be reused inside one

    def both(x):
        out, pullback = jax.vjp(call, x)
        return call(x) + pullback(out)[0]

    lowered = in_kernel(both).trace(x).lower(lowering_platforms=("tpu",))
    assert "tpu_custom_call" in lowered.as_text()


@pytest.mark.parametrize("name", OPS)
def test_an_interpreted_kernel_gives_the_same_values(name):
    (call, expected), x = OPS[name], normal(SHAPE)
    assert_same_bits(in_kernel(call, interpret=True)(x), expected(x))


@pytest.fixture
def unchecked_refs():
    """Turns off the setting that Pallas turns off."""
    jax.config.update("jax_mutable_array_checks", False)
    yield
    jax.config.update("jax_mutable_array_checks", True)


def test_the_users_own_setting_is_not_taken_for_a_kernel(unchecked_refs):
    (call, expected), x = OPS["shift"], reference.random_bits(SHAPE, jnp.bfloat16)
    assert_same_bits(call(x), expected(x))


@pytest.mark.parametrize("options", [{}, {"grid": (1,)}], ids=str)
def test_a_kernel_is_found_under_that_setting(options, unchecked_refs):
    traced = in_kernel(OPS["shift"][0], **options).trace(jax.ShapeDtypeStruct(SHAPE, jnp.bfloat16))
    assert "tpu_custom_call" in traced.lower(lowering_platforms=("tpu",)).as_text()
