"""What the page of recipes computes, against NumPy."""

import types

import chex
import jax
import numpy as np
import pytest
from jax.sharding import AxisType

import jaxops
from benchmarks import traffic
from tests.segment import reference
from tests.test_docs import RECIPES, run_blocks

EDGES = [(1, 0), (2, 0), (0, 1), (3, 1), (2, 1)]
SOURCES, TARGETS = np.array(EDGES).T


@pytest.fixture(scope="module")
def page():
    names = run_blocks(RECIPES)
    arrays = {name: np.float64(names[name]) for name in "qkv"}
    return types.SimpleNamespace(**names | arrays)


def attention(scores, values):
    weights = reference.value("softmax", scores, TARGETS, 4)
    return reference.gather_reduce(values, SOURCES, TARGETS, 4, weights=weights)


def test_graph_transformer(page):
    scores = (page.k[SOURCES] * page.q[TARGETS]).sum(-1) / np.sqrt(8)
    np.testing.assert_allclose(page.attended, attention(scores, page.v), atol=1e-5)


def test_gat_v2(page):
    sums = page.v[SOURCES] + page.q[TARGETS]
    scores = (page.k[0] * np.maximum(sums, sums / 5)).sum(-1)
    np.testing.assert_allclose(page.messages, attention(scores, page.v), atol=1e-5)


def test_gat_v2_holds_no_row_per_edge(page, quick_compiles):
    table, index = np.zeros((1000, 2, 128), np.float32), np.zeros(2**18, np.int32)
    gradient = jax.jit(jax.grad(lambda *a: page.gat_v2(*a).sum(), (0, 1, 2)))
    memory = gradient.lower(table, table, table[0], index, index).compile().memory_analysis()
    assert memory.temp_size_in_bytes < index.size * table[0].nbytes / 8


def test_padding_edges_reach_no_value_and_no_gradient(page):
    q, k, v = (np.float32([*a[:4], np.nan * a[0]]) for a in (page.q, page.k, page.v))
    padded = np.append(SOURCES, [-1, -1, 2]), np.append(TARGETS, [-1, 0, 5])
    for layer, third in ((page.attend, v), (page.gat_v2, k[0])):
        both = jax.jit(jax.value_and_grad(lambda *a, f=layer: f(*a)[:4].sum(), (0, 1, 2)))
        clean = both(*np.nan_to_num((q, k)), np.nan_to_num(third), SOURCES, TARGETS)
        chex.assert_trees_all_close(both(q, k, third, *padded), clean, atol=1e-5)


def test_top_k_pooling_keeps_exactly_its_share(page):
    graphs, scores = jaxops.Segments.from_lengths([25, 26, 1]), np.arange(52.0)
    _, kept, *_ = page.top_k_pool(np.ones((52, 1)), scores, graphs, SOURCES, TARGETS, 0.6)
    assert jaxops.segment_count(kept).tolist() == [15, 16, 1]


def test_top_k_pooling(page):
    x, graphs, _, targets = page.pooled
    assert graphs.ids.tolist() == [0, -1, 0, 1]
    assert targets.tolist() == [-1, 0, -1, -1, -1, -1]
    np.testing.assert_allclose(x[0], page.v[0, 0] * np.tanh(0.9), rtol=1e-5)


def test_forces(page):
    forces = np.zeros((4, 3))
    for source, target in EDGES:
        step = page.q[target, 0, :3] - page.q[source, 0, :3]
        pull = 2 * step * (1 - 1 / np.linalg.norm(step))
        forces[source] += pull
        forces[target] -= pull
    np.testing.assert_allclose(page.slope, 2 * 2.0 * (forces**2).sum(), rtol=1e-5)
    beyond = (np.append(index, 4) for index in (SOURCES, TARGETS))
    slope = jax.jit(jax.grad(page.force_loss))(2.0, np.float32(page.q[:, 0, :3]), *beyond)
    np.testing.assert_allclose(slope, page.slope, rtol=1e-5)


def test_ndcg(page):
    found, best = 1 / np.log2(3) + 3 / 2, 3 + 1 / np.log2(3)
    np.testing.assert_allclose(page.quality, [found / best, 0], rtol=1e-6)


def test_voxels(page):
    assert page.used.tolist() == [True, True, False, False]
    assert page.cells[:2].tolist() == [[-8, 900], [0, 0]]
    assert page.centres[:2].tolist() == [[-7.5, 900], [0.5, 0.25]]


def test_embedding_update(page):
    expected = np.ones((1000, 2))
    expected[7], expected[500] = 1 - 0.1 * 6 * 2, 1 - 0.1 * 6
    assert page.table.dtype == jax.numpy.bfloat16
    np.testing.assert_allclose(np.float32(page.table), expected, atol=2**-7)  # one rounding


def test_embedding_update_writes_no_row_for_a_token_beyond_the_table(page):
    table = page.train_step(jax.numpy.ones((5, 1)), np.int32([[1, 7]]), np.float32([[0]]))
    np.testing.assert_allclose(table[:, 0], [1, 0.8, 1, 1, 1], rtol=1e-6)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
@pytest.mark.parametrize("spec", [jax.P(), jax.P("d")], ids=["replicated", "by rows"])
def test_embedding_update_on_a_mesh_neither_sends_nor_copies_the_table(page, kind, spec):
    tokens = np.random.default_rng(0).integers(-1, 40, (8, 5), np.int32) * 2_500
    expected = np.ones((100_000, 4), np.float32)
    for bag in tokens:
        np.subtract.at(expected, bag[bag >= 0], 0.2 * np.sum(bag >= 0))
    with jax.set_mesh(jax.make_mesh((8,), ("d",), (kind,), devices=jax.devices("cpu"))):
        table = jax.device_put(np.ones_like(expected), spec)
        arguments = table, *jax.device_put((tokens, np.zeros((8, 4), np.float32)), jax.P("d"))
        step = page.train_step.lower(*arguments).compile()
        np.testing.assert_allclose(step(*arguments), expected, rtol=1e-5, atol=1e-5)
    assert traffic.bytes_sent(step) + step.memory_analysis().temp_size_in_bytes < 20_000


def test_equinox(page):
    shares = page.v[SOURCES, 0] / np.array([2, 2, 3, 3, 3])[:, None]
    expected = reference.value("sum", shares, [0, 1, 1, 0, 1], 2)
    np.testing.assert_allclose(page.slopes.matrices, np.stack([expected] * 3, -1), atol=1e-5)
