"""Streams of frames and chunks, which reset and fall idle, against the causal shift of clips."""

import contextlib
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

import jaxops
from jaxops import init_shift_cache, temporal_shift, temporal_shift_step
from tests.vision import reference
from tests.vision.reference import (
    COLLECTIVES,
    assert_same_bits,
    make_mesh,
    normal,
    random_bits,
    shift_each_clip,
    with_gradient,
)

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

    clip, cotangent = random_bits((2, 5, *shape), dtype)
    results = [with_gradient(function)(clip, cotangent) for function in (streamed, whole)]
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
    out, gradient = with_gradient(lambda clip: stream(clip, data_format, resets))(clip, cotangent)
    for actual, source, offset in ((out, clip, -1), (gradient, cotangent, 1)):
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
    assert jax.jit(jax.grad(step, 0))(frame, cache).tolist() == [0, 1, 1, 1]
    assert jax.jit(jax.grad(step, 1))(frame, cache).tolist() == [1]


def test_a_cache_from_a_shape_alone():
    cache = init_shift_cache(jax.ShapeDtypeStruct((2, 8), np.float16), data_format="NC")
    assert (cache.dtype, cache.tolist()) == (np.float16, [[0, 0], [0, 0]])


# Each call's frames, a lone one having no T axis, and those among them whose resets it is given.
CALLS = [
    (slice(0, 3), slice(0, 3)),
    (3, 3),
    (slice(4, 4), slice(4, 4)),
    (slice(4, 6), 4),
    (6, None),
    (slice(7, 8), None),
]
CALL_OF_FRAME, MAY_RESET = [0, 0, 0, 1, 3, 3, 4, 5], np.arange(8) < 5


def streamed(ratio, pieces, resets, active):
    cache, outs = init_shift_cache(pieces[0], ratio, data_format="NTC"), []
    for call, (piece, (_, starts)) in enumerate(zip(pieces, CALLS, strict=True)):
        out, cache = temporal_shift_step(
            piece,
            cache,
            data_format="NTC" if piece.ndim == 3 else "NC",
            reset=None if starts is None else resets[:, starts],
            active=None if active is None else active[:, call],
        )
        outs.append(out)
    return outs


@functools.cache
def compiled(ratio):
    return with_gradient(functools.partial(streamed, ratio))


@pytest.mark.parametrize(
    ("ratio", "idles"), [(0.25, True), pytest.param(1, True, marks=pytest.mark.slow), (0.75, False)]
)
@hypothesis.given(seed=st.integers(0, 2**31))
def test_any_mix_of_calls_equals_the_causal_shift_bit_for_bit(ratio, idles, seed):
    rng = np.random.default_rng(seed)
    resets = (rng.random((3, 8)) < 0.3) & MAY_RESET
    active = rng.random((3, len(CALLS))) < (0.6 if idles else 1)
    received = active[:, CALL_OF_FRAME]
    clip, cotangent = random_bits((2, 3, 8, 4), np.float32, seed)
    if idles:  # The gradient then adds zeros, which may alter -0.0, a subnormal or a NaN.
        cotangent = normal(clip.shape, seed)
    clip[~received], cotangent[~received] = np.nan, 0

    pieces = ([array[:, frames] for frames, _ in CALLS] for array in (clip, cotangent))
    results = compiled(ratio)(*pieces, resets, active if idles else None)
    out, gradient = (np.hstack([np.reshape(p, (3, p.size // 12, 4)) for p in r]) for r in results)
    for row, frames in enumerate(received):
        ids = resets[row, frames].cumsum()
        for actual, source, offset in ((out, clip, -1), (gradient, cotangent, 1)):
            clips = shift_each_clip(source[row, frames], ids, [offset] * int(4 * ratio), "TC")
            assert_same_bits(actual[row, frames], clips)
    assert not gradient[~received].any()


def step(arrays, reset, active, data_format="NTC"):
    return temporal_shift_step(*arrays, data_format=data_format, reset=reset, active=active)


def frame_by_frame(arrays, reset, active):
    """`step` as loops."""
    chunk, cache = (np.array(array) for array in arrays)
    out = chunk.copy()
    for row, t in np.ndindex(reset.shape):
        out[row, t, :2] = 0 if reset[row, t] else cache[row]
        if active.ndim == 1 or active[row, t]:
            cache[row] = chunk[row, t, :2]
        else:
            out[row, t] = 0
    return out, cache if active.ndim == 2 else np.where(active[:, None], cache, arrays[1])


def expected(active):
    """The step of `ARRAYS`, and its gradient for those as the cotangents."""
    # A step of the elements' numbers shows where each goes, and so where its gradient comes from.
    places = np.arange(1, CHUNK.size + CACHE.size + 1)
    numbered = places[: CHUNK.size].reshape(CHUNK.shape), places[CHUNK.size :].reshape(CACHE.shape)
    gradient = np.zeros(len(places) + 1, np.float32)
    for sources, cotangent in zip(frame_by_frame(numbered, RESETS, active), ARRAYS, strict=True):
        np.add.at(gradient, sources, cotangent)
    return frame_by_frame(ARRAYS, RESETS, active), tuple(gradient[array] for array in numbered)


ARRAYS = CHUNK, CACHE = np.rint(8 * normal((4, 4, 8))), np.rint(8 * normal((4, 2), 1))
RESETS = np.tri(4, k=-2, dtype=bool) ^ np.eye(4, k=1, dtype=bool)
FRAMES = np.array([[0, 1, 0, 1], [0, 0, 0, 0], [1, 0, 1, 0], [1, 1, 1, 1]], bool)
either_active = pytest.mark.parametrize(
    "active", [np.arange(4) % 3 > 0, FRAMES], ids=["streams", "frames"]
)


@either_active
def test_every_mode_of_derivative_and_vmap(active):
    @jax.jit
    def results(arrays):
        call = functools.partial(step, reset=RESETS, active=active)
        linear = jax.jvp(call, (arrays,), (arrays,))[1], *jax.linear_transpose(call, arrays)(arrays)
        one_stream = with_gradient(functools.partial(step, data_format="TC"))
        mapped = jax.vmap(one_stream)(arrays, arrays, RESETS, active)
        return with_gradient(call)(arrays, arrays), linear, mapped

    chex.assert_trees_all_equal(*results(ARRAYS), expected(active))


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_streams_of_unequal_lengths_with_nan_in_the_rest_equal_their_whole_clips(dtype):
    def scanned(chunks, resets, active):
        def advance(cache, inputs):
            return step((inputs[0], cache), *inputs[1:])[::-1]

        cache = init_shift_cache(chunks[0], data_format="NTC")
        return jax.lax.scan(advance, cache, (chunks, resets, active))[1]

    rng = np.random.default_rng(0)
    resets, active = rng.random((5, 16, 3)) < 0.2, rng.random((5, 16, 3)) < rng.random((16, 1))
    chunks, cotangent = arrays = normal((2, 5, 16, 3, 8)).astype(dtype)
    arrays[:, ~active] = np.nan
    with jaxops.plain_jax() if dtype == np.float32 else contextlib.nullcontext():
        results = jax.device_get(with_gradient(scanned)(chunks, cotangent, resets, active))
    for actual, source, offset in zip(results, arrays, (-1, 1), strict=True):
        assert not actual[~active].any()
        for row, frames in enumerate(active.swapaxes(0, 1)):
            ids = resets[:, row][frames].cumsum()
            clips = shift_each_clip(source[:, row][frames], ids, [offset] * 2, "TC")
            assert_same_bits(actual[:, row][frames], clips)


@pytest.mark.parametrize(
    ("data_format", "active"), [("TNC", FRAMES), ("CTN", FRAMES[:, 0])], ids=["TNC", "CTN"]
)
def test_the_cache_and_the_flags_follow_the_layouts_order(data_format, active):
    def arranged(array, letters):
        return array.transpose([letters.index(a) for a in data_format if a in letters])

    arrays = arranged(CHUNK, "NTC"), arranged(CACHE, "NC")
    assert_same_bits(init_shift_cache(arrays[0], data_format=data_format), 0 * abs(arrays[1]))
    actual = step(arrays, RESETS.T, active.T, data_format)
    for array, wanted, letters in zip(actual, expected(active)[0], ("NTC", "NC"), strict=True):
        assert_same_bits(array, arranged(wanted, letters))


@pytest.mark.parametrize(
    ("active", "delayed", "kept"),
    [
        (None, [0, 1, 2], 3),
        ([False, True, True], [0, 0, 2], 3),
        ([False, False, False], [0, 0, 0], 9),
    ],
)
def test_one_bool_resets_only_the_first_active_frame(active, delayed, kept):
    out, cache = step(([[1], [2], [3]], [9]), True, active, "TC")
    assert (out[:, 0].tolist(), cache.tolist()) == (delayed, [kept])


def test_an_empty_chunk_passes_a_reset_on_unless_it_has_flags_for_its_frames():
    empty = CHUNK[0, :0]
    assert init_shift_cache(empty, data_format="TC").tolist() == [0, 0]
    assert step((empty, CACHE[0]), True, None, "TC")[1].tolist() == [0, 0]
    assert_same_bits(step((empty, CACHE[0]), True, np.zeros(0, bool), "TC")[1], CACHE[0])


def test_random_keys_skip_inactive_frames():
    words = tuple(np.stack([abs(a), a**2], -1).astype(np.uint32) for a in ARRAYS)
    keys = [jax.random.wrap_key_data(array, impl="threefry2x32") for array in words]
    for actual, wanted in zip(step(keys, RESETS, FRAMES), expected(FRAMES)[0], strict=True):
        assert_same_bits(jax.random.key_data(actual)[..., 0], abs(wanted).astype(np.uint32))


@either_active
@pytest.mark.parametrize(
    ("kind", "spec"),
    [
        (AxisType.Explicit, P("data")),
        (AxisType.Manual, P("data")),
        pytest.param(AxisType.Auto, P("data"), marks=pytest.mark.slow),
        pytest.param(AxisType.Explicit, P(None, "data"), marks=pytest.mark.slow),
    ],
)
def test_meshes(kind, spec, active):
    call, rows = step, P(spec[0])
    if kind == AxisType.Manual:
        call, kind = jax.shard_map(step, out_specs=spec), AxisType.Explicit
    with jax.set_mesh(make_mesh(data=kind)):
        arrays = jax.device_put(ARRAYS, (spec, rows))
        flags = jax.device_put((RESETS, active), (spec, P(*spec[: active.ndim])))
        program = with_gradient(call).lower(arrays, arrays, *flags).compile()
        results = jax.device_get(program(arrays, arrays, *flags))
    chex.assert_trees_all_equal(results, expected(active))
    assert spec != rows or not re.findall(COLLECTIVES, program.as_text())


@either_active
def test_export_with_a_symbolic_batch_and_chunk_length(active):
    batch, time = jax.export.symbolic_shape("batch, time")
    arrays = tuple(jax.ShapeDtypeStruct(s, np.float32) for s in [(batch, time, 8), (batch, 2)])
    flags = (jax.ShapeDtypeStruct((batch, time)[:rank], bool) for rank in (2, active.ndim))
    export = jax.export.export(with_gradient(step), platforms=("cpu", "cuda", "tpu"))
    saved = export(arrays, arrays, *flags)
    chex.assert_trees_all_equal(saved.call(ARRAYS, ARRAYS, RESETS, active), expected(active))
