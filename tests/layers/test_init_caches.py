"""`init_caches`, which sizes the streaming layers of an NNX model."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType

from flax_layers import linen
from flax_layers.nnx import StreamingTemporalShift, TemporalShift, init_caches
from tests.vision.reference import make_mesh

pytestmark = pytest.mark.usefixtures("quick_compiles")

CHUNK = np.ones((4, 3, 8), np.float32)


class Model(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.first = StreamingTemporalShift(0.25, "NTC")
        self.linear, self.norm = nnx.Linear(8, 6, rngs=rngs), nnx.BatchNorm(6, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)
        self.later = nnx.Dict(shift=StreamingTemporalShift(1, "NTC"))

    def __call__(self, x, depth="all", *, rngs=None, reset=None):
        x = self.dropout(self.norm(self.linear(self.first(x, reset))), rngs=rngs)
        return self.later["shift"](x.astype(jnp.bfloat16)) if depth == "all" else x


def caches(model):
    folds = jax.tree.leaves(nnx.state(model, nnx.Cache))
    assert not any(fold.any() for fold in folds)
    return [(fold.shape, fold.dtype) for fold in folds]


SIZED = [((4, 2), np.float32), ((4, 6), jnp.bfloat16)]


@pytest.mark.parametrize("x", [CHUNK, jax.ShapeDtypeStruct(CHUNK.shape, CHUNK.dtype)])
def test_every_cache_gets_its_shape_and_dtype_and_nothing_else_changes(x):
    model, rngs = Model(), nnx.Rngs(1)
    graph, before = nnx.split(nnx.clone(model))
    init_caches(model, x, rngs=rngs, reset=np.ones(4, bool))
    assert caches(model) == SIZED
    chex.assert_trees_all_equal(nnx.state(model, nnx.Not(nnx.Cache)), before)
    assert rngs.default.count[...] == 0
    model.first.fold = model.later["shift"].fold = None
    assert nnx.graphdef(model) == graph


def test_a_second_call_starts_over_and_leaves_alone_a_layer_that_it_does_not_reach():
    model = Model()
    init_caches(model, CHUNK)
    model.first(CHUNK)
    init_caches(model, CHUNK[:1], "first")
    assert caches(model) == [((1, 2), np.float32), SIZED[1]]


def test_an_abstract_model_gets_real_caches():
    model = nnx.eval_shape(Model)
    init_caches(model, CHUNK)
    assert caches(model) == SIZED


def test_a_failed_call_changes_nothing():
    model = Model()
    with pytest.raises(TypeError, match="dot_general"):
        init_caches(model, CHUNK[..., :4])
    with pytest.raises(ValueError, match=r"not initialised.*init_caches"):
        model(CHUNK)


class Stack(nnx.Module):
    """Three layers whose variables are stacked, as deep sequence models keep them."""

    def __init__(self, transform):
        self.shift, self.transform = StreamingTemporalShift(1, "NTC"), transform

    def __call__(self, x):
        return self.transform(lambda x, layer: layer(x))(x, self.shift)


@pytest.mark.parametrize(
    ("transform", "shape"),
    [
        (nnx.jit, (4, 8)),
        (nnx.remat, (4, 8)),
        (lambda f: nnx.vmap(f, in_axes=(None, 0), axis_size=3), (3, 4, 8)),
        (lambda f: nnx.scan(f, in_axes=(nnx.Carry, 0), out_axes=nnx.Carry, length=3), (3, 4, 8)),
    ],
    ids=["jit", "remat", "vmap", "scan"],
)
def test_a_layer_inside_a_transformation(transform, shape):
    model = Stack(transform)
    init_caches(model, CHUNK)
    assert caches(model) == [(shape, np.float32)]
    assert model(CHUNK)[..., 0, :].max() == 0


def over_time(layer, x):
    def step(layer, frame):
        return layer, layer(frame)

    return nnx.scan(step, in_axes=(nnx.Carry, 1), out_axes=(nnx.Carry, 1))(layer, x)[1]


def in_a_cond(layer, x):
    return nnx.cond(x.sum() > 0, lambda layer: layer(x[:, 0]), lambda _: x[:, 0], layer)


class Runs(nnx.Module):
    def __init__(self, run):
        self.shift, self.run = StreamingTemporalShift(1, "NC"), run

    def __call__(self, x):
        return self.run(self.shift, x)


@pytest.mark.parametrize(("run", "total"), [(over_time, 4 * 2 * 8), (in_a_cond, 0)])
def test_a_layer_whose_state_may_not_grow(run, total):
    model = Runs(run)
    init_caches(model, CHUNK)
    assert caches(model) == [((4, 8), np.float32)]
    assert model(jnp.asarray(CHUNK)).sum() == total and model.shift.fold[...].all()


@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto])
def test_on_a_mesh_a_step_keeps_the_type_of_the_cache(kind):
    layer, mesh = StreamingTemporalShift(data_format="NTC"), make_mesh(data=kind)
    chunk = jax.device_put(CHUNK, jax.NamedSharding(mesh, jax.P("data")))
    init_caches(layer, chunk)
    assert caches(layer) == SIZED[:1]
    with jax.set_mesh(mesh):
        init_caches(layer, chunk)
        before = jax.typeof(layer.fold[...])
        layer(chunk)
        assert jax.typeof(layer.fold[...]) == before


def test_a_linen_model_is_sent_to_init():
    with pytest.raises(TypeError, match=r"^init_caches: .*nnx\.Module.*init"):
        init_caches(linen.StreamingTemporalShift(), CHUNK)


def twice(layer, x):
    return layer(layer(x[:, 0]))


def twice_through_remat(layer, x):
    call = nnx.remat(lambda layer, x: layer(x))
    return call(layer, call(layer, x[:, 0]))


def twice_in_a_step(layer, x):
    step = nnx.scan(lambda s, x: (s, s(s(x))), in_axes=(nnx.Carry, 1), out_axes=(nnx.Carry, 1))
    return step(layer, x)[1]


@pytest.mark.parametrize("run", [twice, twice_through_remat, twice_in_a_step])
def test_one_cache_cannot_serve_two_places(run):
    with pytest.raises(ValueError, match=r"^init_caches: .*model\.shift twice"):
        init_caches(Runs(run), CHUNK)


def test_nor_can_a_layer_that_is_listed_twice():
    layer = StreamingTemporalShift()
    with pytest.raises(ValueError, match=r"model\.layers\.0 twice"):
        init_caches(nnx.Sequential(layer, layer), CHUNK[0])


def test_both_branches_of_a_cond_may_use_one_layer():
    def either(layer, x):
        return nnx.cond(x.sum() > 0, lambda s: s(x[:, 0]), lambda s: s(x[:, 1]), layer)

    init_caches(model := Runs(either), CHUNK)
    assert caches(model) == [((4, 8), np.float32)]


@pytest.mark.parametrize("model", [Runs(lambda _, x: x), TemporalShift(data_format="NTC")])
def test_a_call_that_streams_nothing_raises(model):
    with pytest.raises(ValueError, match="reaches no StreamingTemporalShift"):
        init_caches(model, CHUNK)


class Both(Runs):
    """One layer in a cond, which refuses a new variable, and one that `run` uses."""

    def __init__(self, run):
        super().__init__(run)
        self.other = StreamingTemporalShift(1, "NC")

    def __call__(self, x):
        return in_a_cond(self.other, x), super().__call__(x)


def test_a_cond_around_one_layer_does_not_hide_how_another_is_called():
    with pytest.raises(ValueError, match=r"model\.shift twice"):
        init_caches(Both(twice_through_remat), CHUNK)
    stacked = nnx.vmap(lambda layer, x: layer(x), in_axes=(0, 1))
    init_caches(model := Both(stacked), CHUNK)
    assert caches(model) == [((4, 8), np.float32), ((3, 4, 8), np.float32)]
