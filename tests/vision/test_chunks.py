"""Streams that take chunks, reset and fall idle, against the causal shift of what each received."""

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
from jaxops import init_shift_cache, temporal_shift_step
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


@pytest.mark.parametrize(("ratio", "idles"), [(0.25, True), (1, True), (0.75, False)])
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
        (AxisType.Auto, P("data")),
        (AxisType.Explicit, P(None, "data")),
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
