"""`EmbeddingBag` against `torch.nn.EmbeddingBag`: values and gradients."""

import jax
import numpy as np
import pytest

import jaxops
from tests.layers.flavours import apply, both, create

pytestmark = pytest.mark.peers

STARTS = np.array([0, 0, 7, 8, 30, 30, 48])  # Empty bags come first, in the middle and last.


@both
@pytest.mark.parametrize("ragged", [False, True])
@pytest.mark.parametrize("padding_idx", [None, 2, -1])
@pytest.mark.parametrize(
    ("mode", "weighted"), [("sum", False), ("sum", True), ("mean", False), ("max", False)]
)
def test_embedding_bag(flavour, implementation, ragged, padding_idx, mode, weighted):
    import torch

    rng = np.random.default_rng(0)
    table = rng.integers(-2, 3, (9, 5)).astype(np.float32)  # Few values, so that maxima tie.
    tokens = rng.integers(9, size=(8, 6))
    tokens[1], tokens[2] = 2, 8  # Bags that hold nothing but a padding token.
    tokens = tokens.ravel() if ragged else tokens
    weights = rng.normal(size=tokens.shape).astype(np.float32) if weighted else None

    layer = create(flavour, "EmbeddingBag", 9, 5, mode, padding_idx, implementation=implementation)
    bags = jaxops.Segments.from_starts(STARTS, len(tokens)) if ragged else None
    out, pullback = jax.vjp(
        lambda t, w: apply(layer, tokens, bags, params={"embedding": t}, weights=w), table, weights
    )
    cotangent = rng.normal(size=out.shape).astype(np.float32)
    of_table, of_weights = pullback(cotangent)

    peer = torch.nn.EmbeddingBag.from_pretrained(
        torch.tensor(table), freeze=False, mode=mode, padding_idx=padding_idx
    )
    peer_weights = torch.tensor(weights, requires_grad=True) if weighted else None
    expected = peer(torch.tensor(tokens), torch.tensor(STARTS) if ragged else None, peer_weights)
    expected.backward(torch.tensor(cotangent))

    np.testing.assert_allclose(out, expected.detach().numpy(), atol=1e-5)
    np.testing.assert_allclose(of_table, peer.weight.grad.numpy(), atol=1e-5)
    if weighted:
        np.testing.assert_allclose(of_weights, peer_weights.grad.numpy(), atol=1e-5)
