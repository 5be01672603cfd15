"""`gather_dot`, `segment_matmul` and the layers on them against PyTorch and PyTorch Geometric."""

import numpy as np
import pytest

import jaxops
from tests.layers.flavours import apply, create
from tests.peers.test_segment_torch import LENGTHS, NODES, OFFSETS, ROWS, SEGMENTS, assert_same
from tests.segment.ops.products import normal

pytestmark = [
    pytest.mark.peers,
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:Sparse:UserWarning"),
]

IDS = np.random.default_rng(0).permutation(np.repeat(np.arange(SEGMENTS), LENGTHS))


def test_gather_dot_is_sampled_addmm(implementation):
    import torch

    columns = np.concatenate([np.arange(n) + n % 7 for n in LENGTHS])
    indices = torch.tensor(OFFSETS), torch.tensor(columns)
    pattern = torch.sparse_csr_tensor(*indices, torch.ones(ROWS), (SEGMENTS, NODES))
    rows = jaxops.Segments.from_offsets(OFFSETS)
    assert_same(
        torch,
        lambda x, y: jaxops.gather_dot(x, columns, y, rows, implementation=implementation),
        lambda x, y: torch.sparse.sampled_addmm(pattern, y, x.T, beta=0).values(),
        normal(0, NODES, 20),
        normal(1, SEGMENTS, 20),
    )


def test_segment_dense_is_hetero_linear(implementation):
    import torch
    from torch_geometric.nn import HeteroLinear

    ours = create("linen", "SegmentDense", SEGMENTS, 40, 30, implementation=implementation)
    theirs = HeteroLinear(40, 30, SEGMENTS)
    assert_same(
        torch,
        lambda x, w, b: apply(ours, x, IDS, params={"kernel": w, "bias": b}),
        lambda x, w, b: torch.func.functional_call(
            theirs, {"weight": w, "bias": b}, (x, torch.tensor(IDS))
        ),
        *(normal(0, ROWS, 40), normal(1, SEGMENTS, 40, 30), normal(2, SEGMENTS, 30)),
    )


def test_segment_norm_is_instance_norm(implementation):
    import torch
    from torch_geometric.nn import InstanceNorm

    ours = create("linen", "SegmentNorm", 5, implementation=implementation)
    theirs = InstanceNorm(5, affine=True)
    assert_same(
        torch,
        lambda x, w, b: apply(ours, x, IDS, params={"scale": w, "bias": b}),
        lambda x, w, b: torch.func.functional_call(
            theirs, {"weight": w, "bias": b}, (x, torch.tensor(IDS))
        ),
        *(normal(0, ROWS, 5), normal(1, 5), normal(2, 5)),
    )
