"""The ops on order and places against NumPy, PyTorch and PyTorch Geometric."""

import jax
import numpy as np
import pytest

import jaxops

from .test_segment_torch import assert_same

pytestmark = [pytest.mark.peers, pytest.mark.filterwarnings("ignore:`torch.jit.script`")]

LENGTHS = np.array([0, 1, 300, 0, 2, 12, 45, 4])
SEGMENTS, ROWS = len(LENGTHS), int(LENGTHS.sum())
IDS = np.repeat(np.arange(SEGMENTS), LENGTHS)
SHUFFLED = np.random.default_rng(0).permutation(IDS)
# No two values are equal, since the peers' sorts are not stable.
X = np.float32(np.random.default_rng(1).permutation(3 * ROWS).reshape(ROWS, 3) / 64 - 8)


@pytest.fixture(scope="module")
def torch():
    import torch

    return torch


@pytest.fixture(scope="module")
def pyg():
    import torch_geometric

    return torch_geometric


@pytest.mark.parametrize("largest", [True, False])
def test_top_k_is_topk_of_a_dense_batch(torch, pyg, largest, implementation):
    def ours(x):
        return jaxops.segment_top_k(x, IDS, k=5, largest=largest, implementation=implementation)[0]

    def theirs(x):
        dense, _ = pyg.utils.to_dense_batch(x, torch.tensor(IDS), -np.inf if largest else np.inf)
        return dense.topk(5, 1, largest).values

    assert_same(torch, ours, theirs, X)


def test_top_k_chooses_the_rows_of_top_k_pooling(torch, pyg, implementation):
    from torch_geometric.nn.pool.select.topk import topk

    _, rows = jaxops.segment_top_k(X[:, 0], SHUFFLED, k=5, implementation=implementation)
    assert (
        rows[rows >= 0].tolist() == topk(torch.tensor(X[:, 0]), 5, torch.tensor(SHUFFLED)).tolist()
    )


@pytest.mark.parametrize("descending", [False, True])
def test_rank_is_group_argsort(torch, pyg, descending, implementation):
    ranks = jaxops.segment_rank(X, SHUFFLED, descending=descending, implementation=implementation)
    for ours, x in zip(ranks.T, torch.tensor(X).T, strict=True):
        theirs = pyg.utils.group_argsort(x, torch.tensor(SHUFFLED), descending=descending)
        assert ours.tolist() == theirs.tolist()


@pytest.mark.parametrize("method", ["linear", "lower", "higher", "midpoint", "nearest"])
def test_quantile_is_that_of_torch_and_numpy(torch, method, implementation):
    """No level lies midway between two rows, where `jnp.quantile`'s "nearest" differs."""
    q = np.float32([0, 0.1875, 0.8125, 1])
    full = np.flatnonzero(LENGTHS)

    def ours(x):
        options = {"method": method, "implementation": implementation}
        return jaxops.segment_quantile(x, SHUFFLED, q=q, **options)[:, full]

    def theirs(x):
        parts = (x[segment == SHUFFLED] for segment in full)
        return torch.stack([p.quantile(torch.tensor(q), 0, interpolation=method) for p in parts], 1)

    assert_same(torch, ours, theirs, X)
    desired = np.stack([np.quantile(X[s == SHUFFLED], q, 0, method=method) for s in full], 1)
    np.testing.assert_allclose(ours(X), desired, 1e-6, 1e-6)


def test_median_is_quantile_aggregation(torch, pyg, implementation):
    ids = SHUFFLED - 1  # PyTorch Geometric fails if the first segment is empty

    def ours(x):
        return jaxops.segment_median(x, ids, implementation=implementation)

    def theirs(x):
        return pyg.nn.aggr.QuantileAggregation(0.5)(x, torch.tensor(ids))

    assert_same(torch, ours, theirs, X)


@pytest.mark.parametrize("max_length", [7, 310])
def test_to_dense_batch(torch, pyg, max_length, implementation):
    @jax.jit
    def ours(x, ids):
        options = {"max_length": max_length, "fill_value": -3, "implementation": implementation}
        return jaxops.segment_to_dense(x, ids, SEGMENTS, overflow="drop", **options)

    def theirs(x):
        return pyg.utils.to_dense_batch(x, torch.tensor(IDS), -3, max_length)

    assert_same(torch, lambda x: ours(x, IDS)[0], lambda x: theirs(x)[0], X)
    assert ours(X, IDS)[1].tolist() == theirs(torch.tensor(X))[1].tolist()


def test_what_a_dense_batch_shows(torch, pyg, implementation):
    options = {"implementation": implementation}
    dense, mask = pyg.utils.to_dense_batch(torch.tensor(X), torch.tensor(IDS))

    def back(dense):
        return jaxops.segment_from_dense(dense, IDS, **options)

    assert_same(torch, back, lambda dense: dense[mask], dense.numpy())
    assert jaxops.segment_positions(IDS, **options).tolist() == mask.nonzero()[:, 1].tolist()
    assert jaxops.segment_first(X, IDS, **options).tolist() == dense[:, 0].tolist()
    last = dense[range(SEGMENTS), (LENGTHS - 1).tolist()]
    assert jaxops.segment_last(X, IDS, **options).tolist() == last.tolist()


@pytest.mark.parametrize("shape", [(500,), (500, 3)], ids=str)
def test_from_keys_is_unique(torch, shape):
    keys = np.random.default_rng(0).integers(-3, 3, shape)
    desired, ids = torch.unique(torch.tensor(keys), return_inverse=True, dim=0)
    traced = jax.jit(jaxops.Segments.from_keys, static_argnums=1)
    for segments, unique in (jaxops.Segments.from_keys(keys), traced(keys, len(desired))):
        assert (segments.ids.tolist(), unique.tolist()) == (ids.tolist(), desired.tolist())
