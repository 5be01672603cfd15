"""Models with parameters and a streaming cache survive an Orbax save and restore."""

import flax.linen as nn
import jax
import numpy as np
import pytest
from flax import nnx

import flax_layers

# Orbax uses names that the newest JAX deprecates, from its import on.
pytestmark = [
    pytest.mark.filterwarnings("ignore::DeprecationWarning:orbax"),
    pytest.mark.usefixtures("quick_compiles"),
]

TOKENS = np.random.default_rng(0).integers(10, size=(2, 4, 3))  # (steps, bags, tokens)
IDS = np.array([0, 1, 1, 0])


class LinenModel(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        x = flax_layers.linen.EmbeddingBag(10, 8, padding_idx=0, deterministic=True, name="embed")(
            tokens
        )
        x = flax_layers.linen.AttentionPool(8, 2, deterministic=True, name="pool")(x, IDS, 2)
        return flax_layers.linen.StreamingTemporalShift(name="shift")(x)


class NnxModel(nnx.Module):
    def __init__(self, seed):
        rngs = nnx.Rngs(seed)
        self.embed = flax_layers.nnx.EmbeddingBag(
            10, 8, padding_idx=0, deterministic=True, rngs=rngs
        )
        self.pool = flax_layers.nnx.AttentionPool(8, 2, deterministic=True, rngs=rngs)
        self.shift = flax_layers.nnx.StreamingTemporalShift()
        self.shift.init_cache((2, 8))

    def __call__(self, tokens):
        return self.shift(self.pool(self.embed(tokens), IDS, 2))


@jax.jit
def linen_step(variables, tokens):
    out, cache = LinenModel().apply(variables, tokens, mutable=["cache"])
    return out, variables | cache


linen_init = jax.jit(lambda seed: LinenModel().init(jax.random.key(seed), TOKENS[0]))
nnx_step = nnx.jit(NnxModel.__call__)


def through_disk(path, state, like):
    import orbax.checkpoint as ocp

    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(path / "checkpoint", state)
        checkpointer.wait_until_finished()
        return checkpointer.restore(path / "checkpoint", like)


@pytest.mark.slow
def test_linen_resumes_in_mid_stream(tmp_path):
    _, variables = linen_step(linen_init(0), TOKENS[0])
    restored = through_disk(tmp_path, variables, like=linen_init(1))
    expected, _ = linen_step(variables, TOKENS[1])
    assert np.all(expected[:, :2])  # These channels come from the cache.
    np.testing.assert_array_equal(linen_step(restored, TOKENS[1])[0], expected)


@pytest.mark.slow
def test_nnx_resumes_in_mid_stream(tmp_path):
    model, other = NnxModel(0), NnxModel(1)
    nnx_step(model, TOKENS[0])
    nnx.update(other, through_disk(tmp_path, nnx.state(model), like=nnx.state(other)))
    expected = nnx_step(model, TOKENS[1])
    assert np.all(expected[:, :2])
    np.testing.assert_array_equal(nnx_step(other, TOKENS[1]), expected)


@pytest.mark.slow
def test_a_trained_nnx_model_restores_into_its_streaming_twin(tmp_path):
    def model(shift, seed):
        return nnx.Sequential(nnx.Linear(3, 8, rngs=nnx.Rngs(seed)), shift)

    trained = model(flax_layers.nnx.TemporalShift(data_format="TNC", causal=True), 0)
    twin, clip = model(flax_layers.nnx.StreamingTemporalShift(), 1), np.float32(TOKENS)
    nnx.update(twin, through_disk(tmp_path, nnx.state(trained), like=nnx.state(twin)))
    flax_layers.nnx.init_caches(twin, clip[0])
    np.testing.assert_allclose([twin(frame) for frame in clip], trained(clip), atol=1e-5)


def test_linen_variables_load_into_nnx_by_name():
    _, variables = linen_step(linen_init(0), TOKENS[0])
    assert jax.tree.map(np.shape, variables) == {
        "params": {"embed": {"embedding": (10, 8)}, "pool": {"kernel": (8, 2)}},
        "cache": {"shift": {"fold": (2, 2)}},
    }
    model = NnxModel(1)
    nnx.update(model, variables["params"] | variables["cache"])
    expected, _ = linen_step(variables, TOKENS[1])
    np.testing.assert_allclose(nnx_step(model, TOKENS[1]), expected, rtol=1e-6)
