"""Linen and Haiku layers that make their modules inside the message, as published ones do."""

import functools

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx, serialization

import jaxops

pytestmark = pytest.mark.usefixtures("quick_compiles")

KEY, NODES = jax.random.key(0), 5
_rng = np.random.default_rng(0)
GRAPH = (
    _rng.standard_normal((NODES, 3), np.float32),
    _rng.standard_normal((11, 2), np.float32),
    *_rng.integers(0, NODES, (2, 11), np.int32),
)


def plain(message, x, edges, sources, targets, initializing):
    return jax.ops.segment_sum(message(x[sources], x[targets], edges), targets, len(x))


def ours(message, x, edges, sources, targets, **options):
    data = {"source_data": x, "target_data": x, "edge_data": edges}
    return jaxops.gather_map_reduce(message, sources, targets, **data, **options)


def forgetful(*arguments, initializing):
    return ours(*arguments)


def linen(propagate):
    class Layer(nn.Module):
        @nn.compact
        def __call__(self, x, *edges):
            def message(*rows):
                hidden = nn.LayerNorm()(nn.Dense(4)(jnp.concatenate(rows, 1)))
                return nn.Dense(3)(nn.silu(hidden))

            sums = propagate(message, nn.Dense(3)(x), *edges, initializing=self.is_initializing())
            return nn.Dense(2)(sums)

    return Layer()


def haiku(propagate):
    hk = pytest.importorskip("haiku")

    def layer(x, *edges):
        def message(*rows):
            hidden = hk.LayerNorm(-1, True, True)(hk.Linear(4)(jnp.concatenate(rows, 1)))
            return hk.nets.MLP([4, 3], activation=jax.nn.silu)(hidden)

        sums = propagate(message, hk.Linear(3)(x), *edges, initializing=hk.running_init())
        return hk.Linear(2)(sums)

    return hk.without_apply_rng(hk.transform(layer))


@pytest.mark.parametrize(
    ("library", "sizes"),
    [
        (linen, [4]),
        pytest.param(linen, [None], marks=pytest.mark.slow),
        pytest.param(haiku, [None, 4], marks=pytest.mark.slow),
    ],
)
def test_parameters_checkpoints_values_and_gradients_are_those_of_the_plain_layer(library, sizes):
    def step(model, parameters):
        def loss(parameters, x):
            return jnp.sin(model.apply(parameters, x, *GRAPH[1:])).sum()

        return jax.jit(jax.value_and_grad(loss, (0, 1)))(parameters, GRAPH[0])

    published = jax.jit(library(plain).init)(KEY, *GRAPH)
    fresh = jax.jit(library(ours).init)(KEY, *GRAPH)
    chex.assert_trees_all_equal(fresh, published)
    trained = jax.tree.map(lambda a: a + 0.25, published)
    restored = serialization.from_bytes(fresh, serialization.to_bytes(trained))
    desired = step(library(plain), trained)
    for chunk_size in sizes:
        model = library(functools.partial(ours, chunk_size=chunk_size))
        chex.assert_trees_all_close(step(model, restored), desired, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("library", [linen, pytest.param(haiku, marks=pytest.mark.slow)])
def test_leaving_out_initializing_is_named(library):
    with pytest.raises(ValueError, match=r"creates parameters.*initializing=True"):
        library(forgetful).init(KEY, *GRAPH)


def test_a_parameter_that_draws_nothing_names_initializing_when_it_is_used():
    class Layer(nn.Module):
        @nn.compact
        def __call__(self, *graph):
            return ours(lambda source, *_: nn.LayerNorm()(source), *graph)

    with pytest.raises(jax.errors.UnexpectedTracerError, match="initializing=True"):
        jax.jit(Layer().init)(KEY, *GRAPH)


def test_dropout_from_one_key_is_refused():
    class Layer(nn.Module):
        @nn.compact
        def __call__(self, *graph):
            return ours(lambda source, *_: nn.Dropout(0.5, deterministic=False)(source), *graph)

    with pytest.raises(ValueError, match=r"same noise.*jax\.random\.split"):
        Layer().apply({}, *GRAPH, rngs={"dropout": KEY})


def test_nnx_dropout_is_refused_with_the_way_to_pass_keys():
    dropout = nnx.Dropout(0.5, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match=r"NNX module.*jax\.random\.split"):
        ours(lambda source, *_: dropout(source), *GRAPH)
