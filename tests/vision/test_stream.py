"""Streaming, against the causal shift of whole clips."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxops import init_shift_cache, temporal_shift, temporal_shift_step
from tests.vision import reference
from tests.vision.reference import assert_same_bits, normal, random_bits

pytestmark = pytest.mark.usefixtures("quick_compiles")


@functools.partial(jax.jit, static_argnums=(1, 3, 4))
def stream(clip, data_format, resets=None, ratio=0.25, convention="paddle"):
    def step(cache, inputs):
        frame, reset = inputs
        out, cache = temporal_shift_step(frame, cache, data_format=data_format, reset=reset)
        return cache, out

    cache = init_shift_cache(clip[0], ratio, data_format=data_format, convention=convention)
    return jax.lax.scan(step, cache, (clip, resets))[1]


@pytest.mark.parametrize(
    ("data_format", "shape", "ratio", "convention", "dtype"),
    [
        ("NCHW", (2, 10, 2, 3), 0.25, "paddle", np.float32),
        ("NHWC", (2, 2, 3, 49), 1 / 49, "mit", np.float32),
        ("NC", (2, 7), 0.5, "mit", np.float16),
        ("C", (3,), 0.25, "paddle", np.float32),
        ("NC", (0, 4), 0.25, "paddle", np.float32),
    ],
)
def test_streaming_equals_the_causal_shift(data_format, shape, ratio, convention, dtype):
    def streamed(clip):
        return stream(clip, data_format, None, ratio, convention)

    def whole(clip):
        layout = "T" + data_format
        return temporal_shift(clip, None, ratio, layout, convention=convention, causal=True)

    def both(function, clip, cotangent):
        out, pullback = jax.vjp(function, clip)
        return out, *pullback(cotangent)

    clip, cotangent = random_bits((2, 5, *shape), dtype)
    results = [jax.jit(both, static_argnums=0)(f, clip, cotangent) for f in (streamed, whole)]
    for actual, expected in zip(*results, strict=True):
        assert_same_bits(actual, expected)


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int32, jnp.bfloat16, np.complex64])
def test_dtypes(dtype):
    clip = np.random.default_rng(0).integers(0, 3, (3, 2, 4)).astype(dtype)
    assert_same_bits(stream(clip, "NC", np.zeros(3, bool)), reference.shift(clip, 3, [-1], 0, 2))


def test_the_cache_is_zeros_shaped_like_the_first_fold():
    cache = init_shift_cache(np.ones((2, 100, 3), np.int16), 0.29, data_format="channels_first")
    assert_same_bits(cache, np.zeros((2, 29, 3), np.int16))


@pytest.mark.parametrize("data_format", ["NC", "CN"])
def test_reset_starts_a_new_clip_in_its_row_only(data_format):
    rows, channel = (1 + data_format.index(letter) for letter in "NC")
    clip, cotangent = normal((2, 6, 4, 4))
    lengths = (6, 3, 2, 1)
    resets = np.arange(6)[:, None] % np.array(lengths) == 0
    out, pullback = jax.vjp(lambda clip: stream(clip, data_format, resets), clip)
    for actual, source, offset in ((out, clip, -1), (*pullback(cotangent), cotangent, 1)):
        for row, frames in enumerate(lengths):
            expected = reference.shift(source, frames, [offset], 0, channel)
            assert_same_bits(np.take(np.asarray(actual), row, rows), np.take(expected, row, rows))


def test_reset_drops_a_cache_of_nans():
    frame, cache = np.ones((1, 4), np.float32), np.full((1, 1), np.nan, np.float32)
    out, cache = temporal_shift_step(frame, cache, data_format="NC", reset=True)
    assert (out.tolist(), cache.tolist()) == ([[0, 1, 1, 1]], [[1]])


def test_vmap_over_resets_alone():
    def step(reset):
        return temporal_shift_step(np.arange(4), np.array([9]), data_format="C", reset=reset)[0]

    assert jax.vmap(step)(np.array([True, False])).tolist() == [[0, 1, 2, 3], [9, 1, 2, 3]]


def test_a_step_can_reuse_the_memory_of_its_cache():
    step = jax.jit(lambda x, c: temporal_shift_step(x, c, data_format="NC"), donate_argnums=1)
    clip = normal((3, 2, 8))
    cache, outs = init_shift_cache(clip[0], data_format="NC"), []
    for frame in clip:
        out, cache = step(frame, previous := cache)
        assert previous.is_deleted()
        outs.append(out)
    assert_same_bits(np.stack(outs), reference.shift(clip, 3, [-1, -1], 0, 2))


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg"])
def test_random_keys(impl):
    keys = jax.random.split(jax.random.key(0, impl=impl), (4, 2, 4))
    outs = stream(keys, "NC", np.array([False, False, True, False]))
    assert outs.dtype == keys.dtype
    expected = reference.shift(jax.random.key_data(keys), 2, [-1], 0, 2)
    assert_same_bits(jax.random.key_data(outs), expected)


def test_the_gradient_of_one_operand_ignores_infinities_in_the_other():
    def step(frame, cache):
        return temporal_shift_step(frame, cache, data_format="C")[0].sum()

    frame, cache = np.full(4, np.inf, np.float32), np.full(1, np.inf, np.float32)
    assert jax.grad(step, 0)(frame, cache).tolist() == [0, 1, 1, 1]
    assert jax.grad(step, 1)(frame, cache).tolist() == [1]


def test_a_cache_from_a_shape_alone():
    cache = init_shift_cache(jax.ShapeDtypeStruct((2, 8), np.float16), data_format="NC")
    assert (cache.dtype, cache.tolist()) == (np.float16, [[0, 0], [0, 0]])
