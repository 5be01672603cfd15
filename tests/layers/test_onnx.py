"""Every layer through jax2onnx and onnxruntime."""

import jax
import numpy as np
import pytest
from flax import nnx

import jaxops
from tests.layers.flavours import apply, both, create
from tests.layers.test_norm_and_dense import CASES as ROW_CASES
from tests.layers.test_norm_and_dense import IDS as ROW_IDS
from tests.layers.test_norm_and_dense import X
from tests.layers.test_plain_jax import TABLE, TOKENS, WEIGHTS, every_mode, reference
from tests.layers.test_pooling import IDS, KERNEL, ROWS, attention_reference
from tests.layers.test_vision import CAUSAL, CLIP

pytestmark = pytest.mark.onnx

PADDED = np.where(((IDS < 0) | (IDS >= 3))[:, None], np.nan, ROWS)
REDUCTIONS = ("sum", "mean", "max", "min", "var", "std")


def convert(function, *inputs):
    import jax2onnx

    shapes = [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in inputs]
    return jax2onnx.to_onnx(function, shapes)


def run(model, *inputs):
    import onnxruntime

    session = onnxruntime.InferenceSession(
        model.SerializeToString(), providers=["CPUExecutionProvider"]
    )
    names = [argument.name for argument in session.get_inputs()]
    return session.run(None, dict(zip(names, inputs, strict=True)))


def with_params(layer, **params):
    """Returns the layer as a function of its inputs alone, as a trained model is exported."""
    if not isinstance(layer, nnx.Module):
        params = {name: jax.numpy.asarray(value) for name, value in params.items()}
        return lambda *inputs, **keywords: apply(layer, *inputs, params=params, **keywords)
    nnx.update(layer, {name: jax.numpy.asarray(value) for name, value in params.items()})
    return layer


def plainly(function, *inputs):
    with jaxops.plain_jax():
        model = convert(function, *inputs)
    return run(model, *inputs)[0]


def by_segment(name):
    return [getattr(np, name)(ROWS[i == IDS], 0) if i in IDS else np.zeros(4) for i in range(3)]


@both
@pytest.mark.parametrize(
    ("name", "arguments", "x", "expected"),
    [
        ("ChannelShuffle", (2,), np.float32([range(6)]), [[0, 3, 1, 4, 2, 5]]),
        ("ChannelUnshuffle", (2,), np.float32([range(6)]), [[0, 2, 4, 1, 3, 5]]),
        ("PixelShuffle", (2,), np.float32([[range(4)]]), [[[0], [1]], [[2], [3]]]),
        ("PixelUnshuffle", (2,), np.float32([[[0], [1]], [[2], [3]]]), [[[0, 1, 2, 3]]]),
        ("TemporalShift", (3, 0.25, "TC", "paddle", True), CLIP, CAUSAL),
    ],
)
def test_shuffle_and_shift(flavour, name, arguments, x, expected):
    layer = with_params(create(flavour, name, *arguments))
    assert run(convert(lambda x: layer(x), x), x)[0].tolist() == expected


@both
def test_a_stream_passes_its_cache_in_and_out(flavour):
    def step(frame, fold):
        layer = create(flavour, "StreamingTemporalShift")
        if flavour == "nnx":
            layer.fold = nnx.Cache(fold)
            return layer(frame), layer.fold[...]
        out, state = layer.apply({"cache": {"fold": fold}}, frame, mutable=["cache"])
        return out, state["cache"]["fold"]

    fold = np.zeros((1, 1), np.float32)
    model = convert(step, CLIP[:1], fold)
    for frame, expected in zip(CLIP, CAUSAL, strict=True):
        out, fold = run(model, frame[None], fold)
        assert out.tolist() == [expected]


@both
@pytest.mark.parametrize("name", ["sum", "mean", "max", "min"])
def test_segment_pool(flavour, name):
    layer, order = with_params(create(flavour, "SegmentPool", name, 3)), np.argsort(IDS)
    out = plainly(lambda x, ids: layer(x, ids), PADDED[order], IDS[order])
    np.testing.assert_allclose(out, by_segment(name), atol=1e-6)


@both
def test_segment_reduce(flavour):
    layer = with_params(create(flavour, "SegmentReduce", REDUCTIONS, 3))
    out = plainly(lambda x, ids: layer(x, ids), PADDED, IDS)
    np.testing.assert_allclose(out, np.hstack([by_segment(name) for name in REDUCTIONS]), atol=1e-6)


@both
def test_attention_pool(flavour):
    layer = with_params(create(flavour, "AttentionPool", 4, 2), kernel=KERNEL)
    out = plainly(lambda x, ids: layer(x, ids, 3), PADDED, IDS)
    np.testing.assert_allclose(out, attention_reference(KERNEL, ROWS, IDS, 3), atol=1e-6)


@both
@pytest.mark.parametrize("name", ROW_CASES)
def test_norm_and_dense(flavour, name):
    arguments, params, more, expected, _ = ROW_CASES[name]
    layer = with_params(create(flavour, name, *arguments), **params)
    np.testing.assert_allclose(
        plainly(lambda *a: layer(*a, *more), X, ROW_IDS), expected, atol=1e-6
    )


@both
@every_mode
@pytest.mark.parametrize("ragged", [False, True])
def test_embedding_bag(flavour, mode, weighted, ragged):
    table = TABLE if mode == "max" else TABLE[:, :2]
    layer = with_params(create(flavour, "EmbeddingBag", *table.shape, mode, 4), embedding=table)
    ids = np.arange(4, dtype=np.int32)[:, None].repeat(3, 1) if ragged else None

    def call(tokens, weights=None):
        return layer(tokens, ids, 4, weights=weights)

    inputs = (TOKENS, WEIGHTS) if weighted else (TOKENS,)
    with jaxops.plain_jax():
        model = convert(call, *inputs)
    assert ragged or "Scatter" not in str(model)
    weights = WEIGHTS if weighted else np.ones((4, 3))
    expected, *_ = reference(mode, table, weights, np.zeros((4, table.shape[1])))
    np.testing.assert_allclose(run(model, *inputs)[0], expected, rtol=1e-6)
