"""The manual's TSM block on padded clips. `tests/peers` compares it with PyTorch and Paddle."""

import chex
import jax
import numpy as np
import pytest
from flax import nnx

from tests.vision.examples import definitions
from tests.vision.reference import normal

pytestmark = pytest.mark.usefixtures("quick_compiles")


def test_padding_frames_change_no_statistic_result_or_gradient():
    page = definitions("temporal-shift.md")
    block = nnx.eval_shape(
        lambda: page.TSMBlock(4, 8, 1, page.TemporalShift(None, 0.25, "NTHWC"), nnx.Rngs(0))
    )
    graph, parameters, statistics = nnx.split(block, nnx.Param, ...)
    parameters = jax.tree.map(lambda like: normal(like.shape), parameters)
    statistics = jax.tree.map(lambda like: jax.numpy.zeros(like.shape), statistics)

    def loss(parameters, x, real):
        block = nnx.merge(graph, parameters, statistics, copy=True)
        out = block(x, real)[:, :3]
        return (out * normal(out.shape, 1)).sum(), (out, nnx.state(block, nnx.BatchStat))

    train = jax.jit(jax.grad(loss, has_aux=True))
    x, real = normal((2, 5, 2, 2, 4)), np.tile(np.arange(5) < 3, (2, 1))
    x[~real] = np.nan
    with jax.numpy_dtype_promotion("standard"):
        padded, whole = train(parameters, x, real), train(parameters, x[:, :3], real[:, :3])
    chex.assert_tree_all_finite(padded)
    chex.assert_trees_all_close(padded, whole, atol=1e-4, rtol=1e-4)
    assert all(statistic.any() for statistic in jax.tree.leaves(padded[1][1]))
