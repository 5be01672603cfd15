"""What the page of recipes computes, against NumPy."""

import types

import chex
import jax
import numpy as np
import optax
import pytest
from flax import nnx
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
    edges = (page.features[:5] @ np.float64(page.weights["edge"])).reshape(5, 2, 8)
    sums = page.v[SOURCES] + page.q[TARGETS] + np.float64(edges)
    scores = (page.k[0] * np.maximum(sums, sums / 5)).sum(-1)
    np.testing.assert_allclose(page.messages, attention(scores, page.v), atol=1e-5)


def test_gat_v2_holds_no_row_per_edge(page, quick_compiles):
    table, index = np.zeros((1000, 2, 128), np.float32), np.zeros(2**18, np.int32)
    weights = {"edge": table[:2].reshape(2, -1), "attention": table[0]}
    arguments = table, table, weights, np.zeros((index.size, 2), np.float32), index, index
    gradient = jax.jit(jax.grad(lambda *a: page.gat_v2(*a).sum(), (0, 1, 2)))
    memory = gradient.lower(*arguments).compile().memory_analysis()
    assert memory.temp_size_in_bytes < index.size * table[0].nbytes / 8


@pytest.mark.parametrize("name", ["attend", "gat_v2"])
def test_padding_edges_reach_no_value_and_no_gradient(page, name, quick_compiles):
    q, k, v = (np.float32([*a[:4], np.nan * a[0]]) for a in (page.q, page.k, page.v))
    features = np.float32([*page.features, *page.features[-1:].repeat(2, 0)])
    arrays = (q, k, v) if name == "attend" else (q, k, page.weights, features)
    both = jax.jit(jax.value_and_grad(lambda *a: getattr(page, name)(*a)[:4].sum(), (0, 1, 2)))
    ends = [np.append(index, [-1, -1, -1]) for index in (SOURCES, TARGETS)]
    clean = both(*jax.tree.map(np.nan_to_num, arrays), *ends)
    ends[0][-1], ends[1][-2:] = 2, (0, 5)
    chex.assert_trees_all_close(both(*arrays, *ends), clean, atol=1e-5)


def test_top_k_pooling_keeps_exactly_its_share(page):
    graphs, scores = jaxops.Segments.from_lengths([25, 26, 1]), np.arange(52.0)
    _, kept, *_ = page.top_k_pool(np.ones((52, 1)), scores, graphs, SOURCES, TARGETS, 0.6)
    assert jaxops.segment_count(kept).tolist() == [15, 16, 1]


def test_top_k_pooling(page):
    x, graphs, _, targets = page.pooled
    assert graphs.ids.tolist() == [0, -1, 0, 1]
    assert targets.tolist() == [-1, 0, -1, -1, -1, -1]
    np.testing.assert_allclose(x[0], page.v[0, 0] * np.tanh(0.9), rtol=1e-5)


def central_differences(function, array, step):
    steps = step * np.eye(array.size).reshape(-1, *array.shape)
    slopes = [(function(array + one) - function(array - one)) / (2 * step) for one in steps]
    return np.reshape(slopes, array.shape)


def test_loss_on_forces(page):
    def energy(positions, radial):
        scalars, vectors = 0, np.zeros((4, 3, 8))
        for source, target in EDGES:
            step = positions[target] - positions[source]
            filters = page.v[source, 0, 0] * np.exp(-np.linalg.norm(step)) * radial[0]
            scalars += filters.sum()
            vectors[target] += np.outer(step / np.linalg.norm(step), filters)
        return scalars + (vectors**2).sum()

    def loss(radial):
        forces = central_differences(lambda at: energy(at, radial), page.q[:, 0, :3], 1e-5)
        return (forces**2).mean()

    expected = central_differences(loss, page.k[0, :1], 1e-4)
    np.testing.assert_allclose(page.slope, expected, atol=1e-4 * np.abs(expected).max())


def test_an_nnx_message_closes_over_its_modules(page, quick_compiles):
    x, rngs = np.float32(page.v[:, 0]), nnx.Rngs(0)
    network = nnx.Sequential(nnx.Linear(16, 16, rngs=rngs), nnx.silu, nnx.Linear(16, 4, rngs=rngs))

    def total(network):
        def message(source, target, _):
            return network(jax.numpy.concatenate([source, target], 1))

        edges = page.sources, page.targets
        return jaxops.gather_map_reduce(message, *edges, source_data=x, target_data=x).sum()

    first, second = (np.float64(network.layers[i].kernel[...]) for i in (0, 2))
    rows = np.hstack([x[SOURCES], x[TARGETS]])
    hidden = rows @ first  # the biases start at 0
    gate = 1 / (1 + np.exp(-hidden))
    back = second.sum(1) * gate * (1 + hidden * (1 - gate))
    slopes = nnx.jit(nnx.grad(total))(network)["layers"]
    desired = rows.T @ back, (hidden * gate).T @ np.ones((5, 4))
    chex.assert_trees_all_close(tuple(slopes[i]["kernel"][...] for i in (0, 2)), desired, atol=1e-5)


def test_dropout_gives_each_edge_its_own_mask(page):
    expected = np.zeros((4, 8))
    for key, (source, target) in zip(jax.random.split(jax.random.key(0), 6), EDGES, strict=False):
        expected[target] += 2 * page.v[source, 0] * ~np.array(jax.random.bernoulli(key, 0.5, (8,)))
    np.testing.assert_allclose(page.noisy, expected, atol=1e-5)


def test_edge_embedder(page):
    embed, update = (np.float64(page.decoder["params"][n]["kernel"]) for n in ("embed", "update"))
    edges = np.float64(page.features[:5]) @ embed  # the biases start at 0
    edges += np.hstack([edges, page.v[SOURCES, 0], page.v[TARGETS, 0]]) @ update
    np.testing.assert_allclose(page.decoded, np.eye(4)[:, TARGETS] @ edges, atol=1e-4)

    operands = np.float32(page.v[:, 0]), page.features, page.sources, page.targets
    slopes = jax.jit(jax.grad(lambda p: page.Decoder().apply(p, *operands).sum()))(page.decoder)
    desired = np.outer(page.features[:5].sum(0), 1 + update[:32].sum(1))
    np.testing.assert_allclose(slopes["params"]["embed"]["kernel"], desired, atol=1e-3)


def test_loss_on_the_answers(page):
    logits = np.float64(page.logits)
    log_probs = logits - np.log(np.exp(logits).sum(-1, keepdims=True))
    # The second row's first document has no answer, and no token predicts the next one's first.
    first, last = log_probs[0, [0, 2, 3], [2, 0, 1]], log_probs[1, [3, 4], [3, 0]]
    np.testing.assert_allclose(page.supervised, -(first.mean() + last.mean()) / 2, rtol=1e-5)


def test_logits_outside_the_answers_do_not_reach_the_gradient(page):
    batch = page.words, page.chat, page.is_answer
    with jax.numpy_dtype_promotion("standard"):
        slopes = jax.grad(page.answer_loss)(page.logits, *batch)
        spoiled = jax.grad(page.answer_loss)(page.logits.at[0, 5].set(np.nan), *batch)
    np.testing.assert_array_equal(spoiled, slopes)
    assert np.isfinite(slopes).all()


def test_generalised_advantages(page):
    desired = np.zeros((2, 6))
    for row, steps in enumerate([[1, 3, 4], [2, 4, 5]]):
        value = advantage = 0
        for step in reversed(steps):
            reward, own = np.float64(page.logits[row, step, :2])
            advantage = reward + 0.99 * value - own + 0.99 * 0.95 * advantage
            desired[row, step], value = advantage, own
    np.testing.assert_allclose(page.token_advantages, desired, atol=1e-5)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
@pytest.mark.slow
def test_answers_and_advantages_on_a_mesh_send_no_tokens(page, kind, quick_compiles):
    def both(logits, words, *batch):
        loss = jax.value_and_grad(page.answer_loss)(logits, words, *batch)
        return loss, page.gae(logits[..., 0], logits[..., 1], *batch)

    arrays = page.logits, page.words, page.chat, page.is_answer
    arrays = [np.pad(a, [(0, 0), (0, 1000), (0, 0)][: a.ndim]) for a in arrays]
    mesh = jax.make_mesh((2,), ("d",), (kind,), devices=jax.devices("cpu")[:2])
    with jax.set_mesh(mesh), jax.numpy_dtype_promotion("standard"):
        arrays = jax.device_put(arrays, jax.P("d"))
        step = jax.jit(both).lower(*arrays).compile()
        (loss, _), advantages = jax.device_get(step(*arrays))
    np.testing.assert_allclose(loss, page.supervised, rtol=1e-5)
    np.testing.assert_allclose(advantages[:, :6], page.token_advantages, atol=1e-5)
    assert traffic.bytes_sent(step) < 500


def test_policy_loss(page):
    # The answers to prompt 0 score 1, 4 and 7, and those to prompt 1 score 3 and 1.
    advantages, losses = np.array([-1, 0, 1, 0.5**0.5, -(0.5**0.5)]), [0.5, 4, 7, 2, 5.5]
    np.testing.assert_allclose(page.loss, advantages @ losses / 5, rtol=1e-5)
    with jax.numpy_dtype_promotion("standard"):
        rewards = page.token_rewards / 1000
        small = page.policy_loss(page.log_probs, rewards, page.ids, page.prompt_ids)
    np.testing.assert_allclose(small, advantages @ losses / 5, rtol=1e-5)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
@pytest.mark.slow
def test_policy_loss_on_a_mesh_sends_no_tokens(page, kind, quick_compiles):
    arrays = page.log_probs, page.token_rewards, page.ids, page.prompt_ids
    arrays = [np.pad(array, ((0, 0), (0, 1000))) for array in arrays]
    mesh = jax.make_mesh((2,), ("d",), (kind,), devices=jax.devices("cpu")[:2])
    with jax.set_mesh(mesh), jax.numpy_dtype_promotion("standard"):
        arrays = jax.device_put(arrays, jax.P("d"))
        step = jax.jit(jax.value_and_grad(page.policy_loss)).lower(*arrays).compile()
        np.testing.assert_allclose(step(*arrays)[0], page.loss, rtol=1e-5)
    assert traffic.bytes_sent(step) < 500


def test_mixture_of_experts(page):
    expected, up = np.zeros((4, 8)), np.float64(page.up)
    for token, x in enumerate(page.v[:, 0]):
        gates = np.exp(page.k[:3, 0] @ x)
        chosen = np.argsort(gates)[-2:]
        for expert in chosen:
            h = x @ up[expert]
            h *= (1 + np.tanh(np.sqrt(2 / np.pi) * (h + 0.044715 * h**3))) / 2
            expected[token] += gates[expert] / gates[chosen].sum() * (up[expert] @ h)
    np.testing.assert_allclose(page.mixed, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "result"),
    [
        ("mixture", "mixed"),
        pytest.param("attend", "attended", marks=pytest.mark.slow),
        pytest.param("gat_v2", "messages", marks=pytest.mark.slow),
    ],
)
def test_sharded_rows_on_the_default_mesh(page, name, result, quick_compiles):
    q, k, v = np.float32([page.q, page.k, page.v])
    with jax.set_mesh(jax.make_mesh((2,), ("d",), devices=jax.devices("cpu")[:2])):
        rows = v[:, 0], page.features, page.sources, page.targets
        x, features, *edges = jax.device_put(rows, jax.P("d"))
        arguments = {
            "mixture": (x, k[:3, 0].T, page.up, page.up.mT),
            "attend": (q, k, v, *edges),
            "gat_v2": (v, q, page.weights, features, *edges),
        }
        out = jax.jit(getattr(page, name))(*arguments[name])
    np.testing.assert_allclose(out, getattr(page, result), atol=1e-5)


def test_ndcg(page):
    found, best = 1 / np.log2(3) + 3 / 2, 3 + 1 / np.log2(3)
    np.testing.assert_allclose(page.quality, [found / best, 0], rtol=1e-6)


def test_voxels(page):
    assert page.used.tolist() == [True, True, False, False]
    assert page.cells[:2].tolist() == [[-8, 900], [0, 0]]
    assert page.centres[:2].tolist() == [[-7.5, 900], [0.5, 0.25]]


def test_embedding_update(page):
    # The first bag's mean is 1, and Adagrad's sums of squares start at 0.1.
    expected, slopes = np.ones((1000, 2)), np.array([[4 / 3], [2 / 3]])
    expected[[7, 500]] -= 0.1 * slopes / np.sqrt(0.1 + slopes**2)
    np.testing.assert_allclose(page.tables["params"]["embedding"], expected, rtol=1e-6)
    assert page.error == 2


def test_embedding_update_of_one_table_among_several(page, quick_compiles):
    params = {name: {"embedding": np.ones((3, 1), np.float32)} for name in ("users", "items")}

    def loss(params, tokens):
        return params["users"]["embedding"][tokens].sum() + params["items"]["embedding"].sum()

    optimiser = optax.sgd(1.0)
    step = jax.jit(lambda *a: page.sparse_update(loss, optimiser, *a, name="users"))
    _, (after, _) = step(params, optimiser.init(params), np.int32([2, 2]))
    assert jax.tree.map(lambda a: a[:, 0].tolist(), after) == {
        "users": {"embedding": [1, 1, -1]},
        "items": {"embedding": [0, 0, 0]},
    }


OPTIMISERS = {
    "adagrad": optax.adagrad(0.1),
    "adam": optax.adam(optax.linear_schedule(0.2, 0.1, 3)),
    "momentum": optax.sgd(0.1, momentum=0.9, nesterov=True),
    "chain": optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(0.1, weight_decay=0.5)),
}


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        ("adam", "weighted_mean"),
        pytest.param("adagrad", "mean", marks=pytest.mark.slow),
        pytest.param("momentum", "max", marks=pytest.mark.slow),
        pytest.param("chain", "sum", marks=pytest.mark.slow),
    ],
)
def test_embedding_update_is_the_dense_one_on_the_rows_used(page, name, mode, quick_compiles):
    """Tokens repeat, and some are negative or beyond the table. Adagrad equals it on all rows."""
    rng, optimiser = np.random.default_rng(0), OPTIMISERS[name]
    weights = rng.uniform(1, 2, (2, 3)).astype(np.float32) if mode[0] in "sw" else None

    def loss(params, tokens):
        bag = page.EmbeddingBag(len(params["embedding"]), 2, mode)
        pooled = bag.apply({"params": {"embedding": params["embedding"]}}, tokens, weights=weights)
        return jax.numpy.sin(pooled @ params["head"]).sum()

    @jax.jit
    def both(params, state, tokens):
        slopes = jax.grad(loss)(params, jax.numpy.where(tokens < 8, tokens, -1))
        updates, after = optimiser.update(slopes, state, params)
        _, sparse = page.sparse_update(loss, optimiser, params, state, tokens)
        return sparse, (optax.apply_updates(params, updates), after)

    def lazy(before, after):
        is_lazy = after.shape == (8, 2) and name != "adagrad"
        return np.where(np.isin(range(8), tokens)[:, None], after, before) if is_lazy else after

    params = {"embedding": rng.standard_normal((8, 2), np.float32), "head": np.float32([1, -2])}
    held = params, optimiser.init(params)
    steps = [[[1, 1, 7], [0, -1, 1]], [[2, 9, 3], [-5, -1, 8]], [[7, 6, 5], [0, 1, 2]]]
    for tokens in np.int32(steps):
        with jax.numpy_dtype_promotion("standard"):
            sparse, dense = both(*held, tokens)
        chex.assert_trees_all_close(sparse, jax.tree.map(lazy, held, dense), atol=1e-6)
        held = sparse


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["sum", "mean", "max", "weighted_mean"])
def test_embedding_update_holds_only_the_rows_used(page, mode):
    def loss(params, tokens):
        return (page.EmbeddingBag(tokens.size, 32, mode).apply(params, tokens) ** 2).sum()

    tables = {"params": {"embedding": jax.ShapeDtypeStruct((10**6, 32), np.float32)}}
    held = tables, jax.eval_shape(page.optimiser.init, tables)
    step = jax.jit(lambda *a: page.sparse_update(loss, page.optimiser, *a), donate_argnums=(0, 1))
    with jax.numpy_dtype_promotion("standard"):
        memory = step.lower(*held, np.zeros((1024, 20), np.int32)).compile().memory_analysis()
    assert memory.alias_size_in_bytes == 2 * 4 * 32 * 10**6
    assert memory.temp_size_in_bytes < 1e7


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
@pytest.mark.parametrize("spec", [jax.P(), jax.P("d"), jax.P(None, "d")], ids=str)
@pytest.mark.slow
def test_embedding_update_on_a_mesh_neither_sends_nor_copies_the_table(page, kind, spec):
    tokens = np.random.default_rng(0).integers(-1, 40, (8, 5), np.int32) * 2_500
    tables = {"params": {"embedding": np.ones((100_000, 2), np.float32)}}
    slopes = np.zeros((100_000, 1))
    for bag in tokens:
        np.add.at(slopes, bag[bag > 0], 2 / np.sum(bag > 0))
    mesh = jax.make_mesh((2,), ("d",), (kind,), devices=jax.devices("cpu")[:2])
    with jax.set_mesh(mesh), jax.numpy_dtype_promotion("standard"):
        held = jax.device_put((tables, page.optimiser.init(tables)), spec)
        batch = jax.device_put(tokens, jax.P("d")), 0.0
        step = page.train_step.lower(*held, *batch).compile()
        table, squares = jax.tree.leaves(step(*held, *batch)[1])
    np.testing.assert_allclose(squares, np.tile(0.1 + slopes**2, 2), rtol=1e-5)
    np.testing.assert_allclose(table, 1 - 0.1 * slopes / np.sqrt(np.float64(squares)), rtol=1e-5)
    for array in (table, squares):
        assert array.sharding.is_equivalent_to(jax.NamedSharding(mesh, spec), 2)
    assert traffic.bytes_sent(step) < 5_000
    assert step.memory_analysis().temp_size_in_bytes < 10_000


def test_equinox(page):
    shares = page.v[SOURCES, 0] / np.array([2, 2, 3, 3, 3])[:, None]
    expected = reference.value("sum", shares, [0, 1, 1, 0, 1], 2)
    np.testing.assert_allclose(page.slopes.matrices, np.stack([expected] * 3, -1), atol=1e-5)
