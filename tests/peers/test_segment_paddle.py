"""`segment_pool` and `gather_reduce` against PaddlePaddle's kernels, values and gradients."""

import jax
import numpy as np
import pytest

import jaxops
from tests.segment.catalogue import REDUCTIONS, assert_close

pytestmark = pytest.mark.peers
every_reduction = pytest.mark.parametrize("reduce", REDUCTIONS)

ROWS, SEGMENTS = 300, 41
# Gaps at the start and in the middle, and segments of 1 to 150 rows.
IDS = np.repeat([2, 3, 7, 8, 20, SEGMENTS - 1], [1, 150, 2, 40, 100, 7])


@pytest.fixture(scope="module")
def paddle():
    import paddle

    return paddle


def assert_same(paddle, ours, theirs, x, tolerance=1e-5):
    out, pullback = jax.vjp(ours, x)
    cotangent = np.random.default_rng(1).standard_normal(out.shape).astype(x.dtype)
    tensor = paddle.to_tensor(x, stop_gradient=False)
    desired = theirs(tensor)
    desired.backward(paddle.to_tensor(cotangent))
    assert out.dtype == desired.numpy().dtype
    assert_close(out, desired.numpy(), tolerance, "value")
    assert_close(pullback(cotangent)[0], tensor.grad.numpy(), tolerance, "gradient")


def pools(paddle, reduce, ids, implementation):
    """Our function and Paddle's, each of the data alone."""
    theirs = getattr(paddle.geometric, f"segment_{reduce}")
    return (
        lambda x: jaxops.segment_pool(x, ids, reduce.upper(), implementation=implementation),
        lambda x: theirs(x, paddle.to_tensor(ids)),
    )


@every_reduction
@pytest.mark.parametrize("shape", [(ROWS,), (ROWS, 3, 7)], ids=str)
@pytest.mark.parametrize("coarsen", [np.asarray, np.round], ids=["distinct", "ties"])
def test_float32_pool(paddle, reduce, shape, coarsen, implementation):
    x = coarsen(np.random.default_rng(0).standard_normal(shape, np.float32))
    assert_same(paddle, *pools(paddle, reduce, np.int32(IDS), implementation), x)


@every_reduction
def test_float64_pool_with_int64_ids(paddle, reduce, implementation, x64):
    x = np.random.default_rng(0).standard_normal((ROWS, 5)).round(1)
    assert_same(paddle, *pools(paddle, reduce, np.int64(IDS), implementation), x, 1e-13)


@every_reduction
@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_integer_pool(paddle, reduce, dtype, implementation, x64):
    x = np.random.default_rng(0).integers(-99, 99, (ROWS, 5), dtype)
    ours, theirs = pools(paddle, reduce, IDS, implementation)
    np.testing.assert_array_equal(ours(x), theirs(paddle.to_tensor(x)).numpy(), strict=True)


@pytest.mark.parametrize("reduce", ["sum", "max"])
def test_float16_pool(paddle, reduce, implementation):
    """Small integers, whose sums are exact however Paddle accumulates them."""
    x = np.random.default_rng(0).integers(-3, 4, (ROWS, 5)).astype(np.float16)
    assert_same(paddle, *pools(paddle, reduce, IDS, implementation), x, 0)


def test_both_refuse_unsorted_ids(paddle):
    ours, theirs = pools(paddle, "sum", np.int32([1, 0, 1]), None)
    for pool, x in [(ours, np.ones(3, np.float32)), (theirs, paddle.ones([3]))]:
        with pytest.raises(ValueError, match="sorted"):
            pool(x)


def test_only_paddle_loses_a_nan(paddle, implementation):
    ours, theirs = pools(paddle, "max", np.int32([0, 0, 0, 1, 1]), implementation)
    x = np.float32([8, np.nan, 2, 3, np.nan])
    np.testing.assert_array_equal(theirs(paddle.to_tensor(x)).numpy(), [2, np.nan])
    np.testing.assert_array_equal(ours(x), [np.nan, np.nan])


@every_reduction
def test_send_u_recv(paddle, reduce, implementation):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((SEGMENTS, 5), np.float32).round()
    edges = rng.integers(0, SEGMENTS, ROWS), rng.permutation(IDS)

    def ours(x):
        options = {"reduce": reduce, "ties": "all", "implementation": implementation}
        return jaxops.gather_reduce(x, *edges, len(x), **options)

    def theirs(x):
        return paddle.geometric.send_u_recv(x, *map(paddle.to_tensor, edges), reduce)

    assert_same(paddle, ours, theirs, x)
