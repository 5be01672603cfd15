"""One interface to the Linen and the NNX layers, so that each test runs on both."""

import itertools

import jax
import pytest
from flax import nnx

import flax_layers

both = pytest.mark.parametrize("flavour", ["linen", "nnx"])


def in_turn(name, cases):
    """Gives costly cases one flavour each, since the two flavours share a layer's `__call__`."""
    pairs = zip(itertools.cycle(["linen", "nnx"]), cases)
    return pytest.mark.parametrize(["flavour", name], list(pairs))


def create(flavour, name, *args, **kwargs):
    """Returns the layer of this name."""
    if flavour == "nnx" and name in (
        "AttentionPool",
        "EmbeddingBag",
        "SegmentDense",
        "SegmentNorm",
    ):
        kwargs["rngs"] = nnx.Rngs(0)
    return getattr(getattr(flax_layers, flavour), name)(*args, **kwargs)


def initial_params(layer, *inputs):
    """Returns a layer's freshly initialised parameters by name."""
    if isinstance(layer, nnx.Module):
        return nnx.to_pure_dict(nnx.state(layer, nnx.Param))
    return layer.init(jax.random.key(0), *inputs)["params"]


def apply(layer, *inputs, params=None, **kwargs):
    """Calls a layer with these parameters."""
    if not isinstance(layer, nnx.Module):
        return layer.apply({"params": params or {}}, *inputs, **kwargs)
    graph, state = nnx.split(layer)
    nnx.replace_by_pure_dict(state, params or {})
    return nnx.merge(graph, state)(*inputs, **kwargs)
