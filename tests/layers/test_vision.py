"""The shuffle and shift layers, whole-clip and streamed."""

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import flax_layers
from tests.layers.flavours import apply, both, create

pytestmark = pytest.mark.usefixtures("quick_compiles")

CLIP = np.array([[10, 11, 12, 13], [20, 21, 22, 23], [30, 31, 32, 33]], np.float32)
CAUSAL = [[0, 11, 12, 13], [10, 21, 22, 23], [20, 31, 32, 33]]
FRAMES = np.stack([CLIP, CLIP + 100], axis=1)  # (time, batch, channels)


@both
@pytest.mark.parametrize(("layout", "shape"), [((), (1, 1, 6)), (("NCL",), (1, 6, 1))])
def test_shuffle_and_unshuffle(flavour, layout, shape):
    x = np.arange(6).reshape(shape)
    shuffled = apply(create(flavour, "ChannelShuffle", 2, *layout), x)
    assert shuffled.ravel().tolist() == [0, 3, 1, 4, 2, 5]
    restored = apply(create(flavour, "ChannelUnshuffle", 2, *layout), shuffled)
    np.testing.assert_array_equal(restored, x)


@both
@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [[0, 21, 12, 13], [10, 31, 22, 23], [20, 0, 32, 33]]),
        ({"convention": "mit"}, [[20, 0, 12, 13], [30, 11, 22, 23], [0, 21, 32, 33]]),
        ({"shift_ratio": 0.5}, [[0, 0, 22, 23], [10, 11, 32, 33], [20, 21, 0, 0]]),
        ({"causal": True}, CAUSAL),
    ],
)
def test_shift_is_channels_last(flavour, settings, expected):
    out = apply(create(flavour, "TemporalShift", 3, **settings), CLIP[:, None, None])
    assert out[:, 0, 0].tolist() == expected


@both
@pytest.mark.parametrize(
    ("settings", "shape", "expected"),
    [
        ((), (1, 1, 1, 8), [0, 4, 1, 5, 2, 6, 3, 7]),
        (("CHW", "tensorflow"), (8, 1, 1), [0, 2, 4, 6, 1, 3, 5, 7]),
    ],
)
def test_pixel_shuffle_and_unshuffle(flavour, settings, shape, expected):
    x = np.arange(8).reshape(shape)
    shuffled = apply(create(flavour, "PixelShuffle", 2, *settings), x)
    assert shuffled.ravel().tolist() == expected
    restored = apply(create(flavour, "PixelUnshuffle", 2, *settings), shuffled)
    np.testing.assert_array_equal(restored, x)


@both
def test_token_shift_of_packed_sequences(flavour):
    layer = create(flavour, "TemporalShift", shift_ratio=1, causal=True)
    assert apply(layer, CLIP, [0, 0, 1]).tolist() == [[0] * 4, [10, 11, 12, 13], [0] * 4]


def stream(flavour, frame, **settings):
    """Returns a function that feeds one frame to a freshly initialised streaming layer."""
    layer = create(flavour, "StreamingTemporalShift", **settings)
    if flavour == "nnx":
        layer.init_cache(frame.shape, frame.dtype)
        return layer
    state = layer.init(jax.random.key(0), frame)

    def step(*inputs):
        nonlocal state
        out, state = layer.apply(state, *inputs, mutable=["cache"])
        return out

    return step


@both
def test_a_stream_starts_from_zeros_and_every_call_advances(flavour):
    step = stream(flavour, FRAMES[2])
    assert [step(frame)[0].tolist() for frame in FRAMES] == CAUSAL


@both
def test_reset_starts_a_new_clip_in_the_chosen_rows(flavour):
    step = stream(flavour, FRAMES[0])
    step(FRAMES[0])
    assert step(FRAMES[1], np.array([False, True]))[:, 0].tolist() == [10, 0]
    assert step(FRAMES[2])[:, 0].tolist() == [20, 120]


@both
def test_a_stream_takes_chunks_of_any_length_and_skips_what_is_not_active(flavour):
    step = stream(flavour, FRAMES[:2], shift_ratio=1, data_format="TNC")
    assert step(FRAMES[:2])[..., 0].tolist() == [[0, 0], [10, 110]]
    step(FRAMES[2:], None, np.array([True, False]))
    assert step(FRAMES[:2])[..., 0].tolist() == [[30, 120], [10, 110]]
    active = np.array([[False, True], [True, False]])
    chunk = np.where(active[..., None], FRAMES[1:], np.nan)
    assert step(chunk, None, active)[..., 0].tolist() == [[0, 120], [20, 0]]
    assert step(FRAMES[:2])[..., 0].tolist() == [[30, 120], [10, 110]]


@both
@pytest.mark.parametrize(("convention", "fold"), [("paddle", 1), ("mit", 2)])
def test_a_stream_follows_its_layout_ratio_and_convention(flavour, convention, fold):
    # In float32, which Paddle's rule uses, 82 * (1 / 41) is just under 2.
    frame = np.ones((82, 1), np.float32)
    step = stream(flavour, frame, shift_ratio=1 / 41, data_format="CN", convention=convention)
    assert step(frame)[:, 0].tolist() == [0] * fold + [1] * (82 - fold)


@both
def test_a_frame_unlike_the_cache_raises(flavour):
    step = stream(flavour, FRAMES[0])
    with pytest.raises(ValueError, match=r"cache has shape \(2, 1\).* call for \(1, 1\)"):
        step(FRAMES[0, :1])
    with pytest.raises(TypeError, match="cache has dtype float32"):
        step(FRAMES[0].astype(np.float16))


@pytest.mark.parametrize("ratio", [0.5, 0, np.array(0.5)])
def test_linen_refuses_the_cache_of_another_ratio(ratio):
    state = create("linen", "StreamingTemporalShift").init(jax.random.key(0), FRAMES[0])
    layer = create("linen", "StreamingTemporalShift", ratio)
    with pytest.raises(
        ValueError, match=rf"cache has shape \(2, 1\), but shift_ratio={ratio}.*init"
    ):
        layer.apply(state, FRAMES[0], mutable=["cache"])


def test_nnx_refuses_a_restored_cache_of_another_ratio_and_leaves_it_alone():
    saved, layer = (create("nnx", "StreamingTemporalShift", ratio) for ratio in (0.25, 0.5))
    saved.init_cache((2, 4))
    layer.init_cache((2, 4))
    nnx.update(layer, nnx.state(saved))
    with pytest.raises(ValueError, match=r"shift_ratio=0.5 .* call for \(2, 2\).*init_cache"):
        layer(FRAMES[0])
    assert not layer.fold[...].any()


def test_linen_needs_a_mutable_cache():
    layer = create("linen", "StreamingTemporalShift")
    for variables in ({}, layer.init(jax.random.key(0), FRAMES[0])):
        with pytest.raises(ValueError, match=r'immutable.*mutable=\["cache"\]'):
            layer.apply(variables, FRAMES[0])


def test_linen_given_no_cache_starts_a_stream_only_on_a_reset():
    layer = create("linen", "StreamingTemporalShift")
    for reset in (None, False, np.array([True, False])):
        with pytest.raises(ValueError, match=r'no "cache".*reset=True'):
            layer.apply({}, FRAMES[0], reset, mutable=["cache"])
    out, state = layer.apply({}, FRAMES[0], reset=True, mutable=["cache"])
    assert out[0].tolist() == CAUSAL[0]
    assert state["cache"]["fold"].tolist() == [[10], [110]]


def test_linen_says_when_reset_is_traced():
    def start(**options):
        layer = nn.remat(type(create("linen", "StreamingTemporalShift")), **options)()
        return layer.apply({}, FRAMES[0], True, mutable=["cache"])[0]

    with pytest.raises(ValueError, match=r"reset is traced here.*static_argnums"):
        start()
    assert start(static_argnums=2)[0].tolist() == CAUSAL[0]


def test_linen_refuses_one_cache_for_two_places():
    layer = create("linen", "StreamingTemporalShift")
    with pytest.raises(ValueError, match="twice, but it holds one cache"):
        nn.Sequential([layer, layer]).init(jax.random.key(0), FRAMES[0])


@pytest.mark.parametrize("data_format", ["channels_last", "channels_first"])
@pytest.mark.parametrize("shape", [(2, 4, 4), (2, 4, 3, 3, 4)], ids=str)
def test_a_chunk_is_not_taken_for_a_frame(shape, data_format):
    message = "rank 2 or 4.*layout in letters"
    with pytest.raises(ValueError, match=message):
        create("nnx", "StreamingTemporalShift", 0.25, data_format).init_cache(shape)
    layer = create("linen", "StreamingTemporalShift", 0.25, data_format)
    with pytest.raises(ValueError, match=message):
        layer.apply({"cache": {"fold": np.ones(shape)}}, np.ones(shape), mutable=["cache"])


def test_nnx_needs_init_cache_and_restarts_with_it():
    layer = create("nnx", "StreamingTemporalShift")
    with pytest.raises(ValueError, match=r"not initialised.*init_cache"):
        layer(FRAMES[0])
    for _ in range(2):
        layer.init_cache((2, 4))
        assert layer(FRAMES[0])[0].tolist() == CAUSAL[0]
    assert nnx.state(layer, nnx.Cache)["fold"][...].tolist() == [[10], [110]]


def shift(flavour, streaming):
    if streaming:
        return create(flavour, "StreamingTemporalShift", data_format="NLC")
    return create(flavour, "TemporalShift", data_format="TNLC", causal=True)


class LinenNetwork(nn.Module):
    streaming: bool

    @nn.compact
    def __call__(self, x):
        for _ in range(2):
            mixed = nn.Conv(8, (3,), precision="highest")(shift("linen", self.streaming)(x))
            x += flax_layers.linen.ChannelShuffle(2)(jnp.tanh(mixed))
        return x


class NnxNetwork(nnx.Module):
    def __init__(self, streaming):
        rngs = nnx.Rngs(0)
        self.shifts = nnx.List([shift("nnx", streaming) for _ in range(2)])
        self.convs = nnx.List([nnx.Conv(8, 8, 3, precision="highest", rngs=rngs) for _ in range(2)])
        self.shuffle = flax_layers.nnx.ChannelShuffle(2)

    def __call__(self, x):
        for layer, conv in zip(self.shifts, self.convs, strict=True):
            x += self.shuffle(jnp.tanh(conv(layer(x))))
        return x


VIDEO = np.random.default_rng(0).normal(size=(5, 2, 3, 8)).astype(np.float32)


def test_a_streamed_linen_network_matches_its_whole_clip_output():
    whole, variables = jax.jit(LinenNetwork(False).init_with_output)(jax.random.key(0), VIDEO)
    network = LinenNetwork(True)
    cache = jax.jit(lambda: network.init(jax.random.key(1), VIDEO[0])["cache"])()

    def step(state, frame):
        return network.apply(variables | state, frame, mutable=["cache"])[::-1]

    _, streamed = jax.lax.scan(step, {"cache": cache}, VIDEO)
    chex.assert_trees_all_close(streamed, whole, atol=1e-5)


def test_a_streamed_nnx_network_matches_its_whole_clip_output():
    network, call = NnxNetwork(True), nnx.jit(NnxNetwork.__call__)
    flax_layers.nnx.init_caches(network, VIDEO[0])
    streamed = np.stack([call(network, frame) for frame in VIDEO])
    chex.assert_trees_all_close(streamed, call(NnxNetwork(False), VIDEO), atol=1e-5)
