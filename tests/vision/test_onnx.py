"""The vision ops through jax2onnx and onnxruntime."""

import functools

import jax
import numpy as np
import pytest

import jaxops
from jaxops._vision.platforms import Platform
from tests.vision import reference
from tests.vision.catalogue import MOVES, SHAPE, aimed, every_op
from tests.vision.reference import assert_same_bits, normal

pytestmark = pytest.mark.onnx

X, Y = normal((2, *SHAPE))
every_target = pytest.mark.parametrize("target", Platform)


def convert(function, *inputs):
    import jax2onnx

    return jax2onnx.to_onnx(function, list(inputs)).SerializeToString()


def run(model, *arrays):
    import onnxruntime

    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    names = [argument.name for argument in session.get_inputs()]
    return session.run(None, dict(zip(names, arrays, strict=True)))


def converted(function, *arrays):
    types = [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in arrays]
    return run(convert(function, *types), *arrays)


def shift(x):
    return jaxops.temporal_shift(x, 2, 0.25, "NHWC")


@every_op
@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.int32])
def test_values(op, dtype):
    x = (8 * X).astype(dtype)
    assert_same_bits(converted(op.call, x)[0], op.expected(x))


@every_target
def test_the_form_of_each_target(target):
    def both(x):
        return shift(x), MOVES["unshuffle"].call(x)

    shifted, unshuffled = converted(aimed(both, target), X)
    assert_same_bits(shifted, reference.shift(X, 2, [-1] * 3 + [1] * 3, 0, 3))
    assert_same_bits(unshuffled, reference.shuffle(X, 3, 3))


@every_target
def test_a_symbolic_batch(target):
    def both(x):
        return jaxops.temporal_shift(x, data_format="NTWC"), jaxops.channel_shuffle(x, 3, "NHWC")

    model = convert(aimed(both, target), ("B", *SHAPE[1:]))
    for x in (X[:1], X):
        shifted, shuffled = run(model, x)
        assert_same_bits(shifted, reference.shift(x, 12, [-1] * 3 + [1] * 3, 1, 3))
        assert_same_bits(shuffled, reference.shuffle(x, 3, 3))


def test_a_stream_passes_its_cache_in_and_out():
    def step(frame, cache, reset):
        return jaxops.temporal_shift_step(frame, cache, data_format="NHWC", reset=reset)

    clip = normal((4, 2, 3, 3, 8))
    cache, reset = np.ones((2, 3, 3, 2), np.float32), np.ones(2, bool)
    model = convert(
        step, *(jax.ShapeDtypeStruct(a.shape, a.dtype) for a in (clip[0], cache, reset))
    )
    outs = []
    for t, frame in enumerate(clip):
        out, cache = run(model, frame, cache, reset & (t % 2 == 0))
        outs.append(out)
    assert_same_bits(np.stack(outs), reference.shift(clip, 2, [-1, -1], 0, 4))


@pytest.mark.parametrize("target", [p for p in Platform if p is not Platform.LITERAL])
def test_the_model_stores_no_mask_the_size_of_its_input(target):
    model = convert(aimed(shift, target), (16, 56, 56, 64))
    assert len(model) < 10_000


def test_the_literal_shift_stores_only_the_zeros_that_it_joins():
    model = convert(aimed(shift, Platform.LITERAL), (16, 56, 56, 64))
    assert len(model) < np.zeros((2, 8, 56, 56, 16), np.float32).nbytes + 10_000


@every_target
@pytest.mark.parametrize("data_format", ["NTWC", "TCHW"])
def test_packed_clips(target, data_format):
    ids = np.random.default_rng(0).integers(-1, 2, SHAPE[: 1 + ("N" in data_format)], np.int32)

    def packed(x, ids):
        shift = functools.partial(jaxops.temporal_shift, data_format=data_format, segment_ids=ids)
        return aimed(shift, target)(x)

    expected = reference.shift_each_clip(X, ids, [-1] * 3 + [1] * 3, data_format)
    assert_same_bits(converted(packed, X, ids)[0], expected)


@pytest.mark.parametrize("ratio", [0.25, 1])
@pytest.mark.parametrize("frames", [2, "T"])
def test_chunks_with_resets_and_idle_streams(ratio, frames):
    def step(chunk, cache, reset, active):
        return jaxops.temporal_shift_step(
            chunk, cache, data_format="NTC", reset=reset, active=active
        )

    clip, fold = normal((3, 2, 8)), int(8 * ratio)
    cache, reset, active = normal((3, fold), 1), np.eye(3, 2, dtype=bool), np.arange(3) > 0
    (length,) = jax.export.symbolic_shape(frames) if frames == "T" else (frames,)
    shapes = (3, length, 8), cache.shape, (3, length), active.shape
    arrays = clip, cache, reset, active
    model = convert(step, *map(jax.ShapeDtypeStruct, shapes, (array.dtype for array in arrays)))
    out, kept = run(model, *arrays)
    delayed = np.where(reset[..., None], 0, np.stack([cache, clip[:, 0, :fold]], 1))
    assert_same_bits(out, np.concatenate([delayed, clip[..., fold:]], -1))
    assert_same_bits(kept, np.where(active[:, None], clip[:, -1, :fold], cache))


@pytest.mark.parametrize("frames", [3, "T"])
def test_chunks_with_inactive_frames(frames):
    def step(chunk, cache, active):
        with jaxops.plain_jax():
            return jaxops.temporal_shift_step(chunk, cache, data_format="NTC", active=active)

    chunk = np.float32([[[1, 1], [np.nan] * 2, [3, 3]], [[np.nan] * 2, [5, 5], [np.nan] * 2]])
    arrays = chunk, np.float32([[8], [9]]), chunk[..., 0] > 0
    (length,) = jax.export.symbolic_shape(frames) if frames == "T" else (frames,)
    shapes = (2, length, 2), (2, 1), (2, length)
    model = convert(step, *map(jax.ShapeDtypeStruct, shapes, (array.dtype for array in arrays)))
    out, kept = run(model, *arrays)
    assert out.tolist() == [[[8, 1], [0, 0], [1, 3]], [[0, 0], [9, 5], [0, 0]]]
    assert kept.tolist() == [[3], [5]]


@pytest.mark.parametrize("convention", ["torch", "tensorflow"])
@pytest.mark.parametrize("factor", [2, 3])
def test_pixel_shuffle_with_a_symbolic_batch(convention, factor):
    def both(x):
        large = jaxops.pixel_shuffle(x, factor, "NHWC", convention=convention)
        return large, jaxops.pixel_unshuffle(large, factor, "NHWC", convention=convention)

    x = normal((2, 3, 2, 36))
    large, restored = run(convert(both, ("B", *x.shape[1:])), x)
    assert_same_bits(large, reference.pixel_shuffle(x, factor, "NHWC", convention))
    assert_same_bits(restored, x)
