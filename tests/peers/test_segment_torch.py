"""The segment ops against PyTorch, values and gradients."""

import jax
import numpy as np
import pytest

import jaxops
from jaxops import Segments
from tests.segment.catalogue import assert_close

pytestmark = pytest.mark.peers

LENGTHS = np.array([0, 1, 30, 0, 2, 12, 5, 0])
SEGMENTS, ROWS, NODES = len(LENGTHS), int(LENGTHS.sum()), 40
OFFSETS = np.r_[0, np.cumsum(LENGTHS)]
TORCH_NAMES = {"max": "amax", "min": "amin"}


@pytest.fixture(scope="module")
def torch():
    import torch

    return torch


def tied(*shape):
    """Data with many ties. It has no zero, which would tie with `scatter_reduce`'s own zeros."""
    return np.random.default_rng(0).choice(np.float32([-1.5, -1, 0.5, 1.25]), shape)


def assert_same(torch, ours, theirs, *operands):
    """The cotangent is positive: `torch.segment_reduce` does not split a negative one over ties."""
    out, pullback = jax.vjp(ours, *operands)
    cotangent = 0.5 + np.random.default_rng(1).random(out.shape, np.float32)
    tensors = [torch.tensor(operand, requires_grad=True) for operand in operands]
    desired = theirs(*tensors)
    desired.backward(torch.tensor(cotangent))
    assert_close(out, desired.detach().numpy(), label="value")
    for gradient, tensor in zip(pullback(cotangent), tensors, strict=True):
        assert_close(gradient, tensor.grad.numpy(), label="gradient")


@pytest.mark.parametrize("reduce", ["sum", "mean", "max", "min", "prod"])
def test_segment_reduce(torch, reduce, implementation):
    options = {"fill_value": np.nan} if reduce == "mean" else {}

    def ours(x):
        function = getattr(jaxops, f"segment_{reduce}")
        return function(x, Segments.from_lengths(LENGTHS), implementation=implementation, **options)

    def theirs(x):
        return torch.segment_reduce(x, reduce, lengths=torch.tensor(LENGTHS))

    assert_same(torch, ours, theirs, tied(ROWS, 5))


@pytest.mark.parametrize("reduce", ["sum", "mean", "max", "min", "prod"])
def test_scatter_reduce(torch, reduce, implementation):
    ids = np.random.default_rng(0).permutation(np.repeat(np.arange(SEGMENTS), LENGTHS))
    options = {"fill_value": 0} if reduce in TORCH_NAMES else {}

    def ours(x):
        function = getattr(jaxops, f"segment_{reduce}")
        return function(x, ids, SEGMENTS, axis=1, implementation=implementation, **options)

    def theirs(x):
        start = torch.full((5, SEGMENTS), float(reduce == "prod"))
        index = torch.tensor(ids).expand_as(x)
        name = TORCH_NAMES.get(reduce, reduce)
        return start.scatter_reduce(1, index, x, name, include_self=False)

    assert_same(torch, ours, theirs, tied(5, ROWS))


@pytest.mark.parametrize("mode, weighted", [("sum", 1), ("sum", 0), ("mean", 0), ("max", 0)])
@pytest.mark.parametrize("padding_idx", [None, 3])
def test_embedding_bag(torch, mode, weighted, padding_idx, implementation):
    tokens = np.random.default_rng(0).integers(0, 6, ROWS)
    sources = np.where(tokens == padding_idx, -1, tokens)

    def ours(table, weights=None):
        bags = Segments.from_starts(OFFSETS[:-1], ROWS)
        options = {"reduce": mode, "ties": "first", "implementation": implementation}
        return jaxops.gather_reduce(table, sources, bags, weights=weights, **options)

    def theirs(table, weights=None):
        return torch.nn.functional.embedding_bag(
            torch.tensor(tokens),
            table,
            torch.tensor(OFFSETS[:-1]),
            mode=mode,
            per_sample_weights=weights,
            padding_idx=padding_idx,
        )

    assert_same(torch, ours, theirs, tied(6, 5), *[tied(ROWS)] * weighted)


@pytest.mark.filterwarnings("ignore:Sparse CSR tensor support is in beta")
@pytest.mark.parametrize("reduce", ["sum", "mean", "max", "min"])
def test_sparse_mm(torch, reduce, implementation):
    rng = np.random.default_rng(0)
    columns = np.concatenate([np.sort(rng.choice(NODES, size, replace=False)) for size in LENGTHS])

    def ours(x, values):
        options = {"reduce": reduce, "ties": "first", "implementation": implementation}
        rows = Segments.from_offsets(OFFSETS)
        return jaxops.gather_reduce(x, columns, rows, weights=values, **options)

    def theirs(x, values):
        parts = torch.tensor(OFFSETS), torch.tensor(columns), values, (SEGMENTS, NODES)
        matrix = torch.sparse_csr_tensor(*parts, check_invariants=True)
        return torch.sparse.mm(matrix, x, TORCH_NAMES.get(reduce, reduce))

    assert_same(torch, ours, theirs, tied(NODES, 5), tied(ROWS))
