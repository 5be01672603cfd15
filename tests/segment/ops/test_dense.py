"""`segment_to_dense` and `segment_from_dense`, beyond what the shared tests ask of every op."""

import jax
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxops
from tests.segment.meshes import make_mesh

pytestmark = pytest.mark.usefixtures("quick_compiles")


IDS = np.int32([2, 0, -1, 2, 9, 2])


@pytest.mark.parametrize("dtype", [np.float32, np.bool_, np.complex64])
def test_a_dense_batch_and_back_bit_for_bit(dtype):
    x = np.float32([1, -0.0, 7, np.nan, 7, 0]).astype(dtype)

    @jax.jit
    def results(x):
        dense, mask = jaxops.segment_to_dense(x, IDS, 3, fill_value=1)
        return dense, mask, jaxops.segment_from_dense(dense, IDS)

    dense, mask, back = jax.device_get(results(x))
    assert mask.tolist() == [[True, False, False], [False] * 3, [True] * 3]
    assert dense.tobytes() == np.array([[x[1], 1, 1], [1, 1, 1], x[[0, 3, 5]]], dtype).tobytes()
    assert back.tobytes() == np.array([*x[:2], 0, x[3], 0, x[5]], dtype).tobytes()


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["known", "traced"])
def test_ids_that_may_overflow_lose_their_last_rows(transform):
    @transform
    def results(x, ids):
        dense, mask = jaxops.segment_to_dense(x, ids, 3, max_length=2, overflow="drop", axis=1)
        return dense[0], mask, jaxops.segment_from_dense(dense, ids, overflow="drop", axis=1)[0]

    dense, mask, back = results(np.arange(1, 7).reshape(1, 2, 3), IDS.reshape(2, 3))
    assert dense.tolist() == [[2, 0], [0, 0], [1, 4]]
    assert mask.tolist() == [[True, False], [False, False], [True, True]]
    assert back.tolist() == [[1, 2, 0], [4, 0, 0]]


def test_a_batch_of_only_padding_has_no_length():
    dense, mask = jaxops.segment_to_dense(np.ones((2, 3)), [-1, 5], 2)
    assert (dense.shape, mask.shape) == ((2, 0, 3), (2, 0))


def test_further_axes_keep_their_sharding():
    with jax.set_mesh(make_mesh(AxisType.Explicit, (2, 2), ("d", "f"))):
        x = jax.device_put(np.ones((2, 6, 2), np.float32), P("d", None, "f"))

        def results(x):
            dense, _ = jaxops.segment_to_dense(x, IDS, 4, axis=1)
            return (
                dense,
                jaxops.segment_from_dense(dense, IDS, axis=1),
                *jaxops.segment_top_k(x, IDS, 4, k=2, axis=1),
                jaxops.segment_quantile(x, IDS, 4, q=[0.5], axis=1),
                *jaxops.segment_to_dense(x, IDS, 4, axis=1, out_sharding=P(None, "d")),
            )

        specs = [out.sharding.spec for out in jax.jit(results).eval_shape(x)]
    slots = P("d", None, None, "f")
    assert specs[:5] == [slots, P("d", None, "f"), slots, slots, P(None, "d", None, "f")]
    assert specs[5:] == [P(None, "d", None, None), P("d", None)]
