"""`Segments.where`, which turns rows into padding."""

import jax
import numpy as np
import pytest

import jaxops
from jaxops import Segments
from tests.segment import catalogue
from tests.segment.catalogue import EVERY_OP, ROWS, SEGMENTS, make_inputs

pytestmark = pytest.mark.usefixtures("quick_compiles")

PACKED = np.int32([[1, 1, 1, 1, 2, 0], [1, 2, 2, 2, 2, 2]])
KEPT = np.array([[1, 0, 1, 1, 1, 1], [1, 1, 0, 0, 1, 1]], bool)


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["known", "traced"])
def test_where_keeps_the_numbers_and_the_pytree(transform):
    documents = Segments.from_packed(PACKED, padding=0)
    kept = transform(Segments.where)(documents, KEPT)
    assert kept.ids.tolist() == [[0, -1, 0, 0, 1, -1], [2, 3, -1, -1, 3, 3]]
    assert jax.tree.structure(kept) == jax.tree.structure(documents)
    assert jaxops.segment_count(kept).tolist() == [3, 1, 1, 3]


def test_where_follows_a_shuffled_batch():
    flipped = jax.tree.map(lambda a: np.asarray(a)[::-1], Segments.from_packed(PACKED, padding=0))
    assert jaxops.segment_count(flipped.where(KEPT[::-1])).tolist() == [1, 3, 3, 1]


def test_masks_as_users_have_them():
    rows, batch = Segments.from_lengths([2, 1]), Segments.from_mask(KEPT)
    for mask in ([1, 0, 7], [[True], [False], [True]], np.uint8([1, 0, 1])):
        assert rows.where(mask).ids.tolist() == [0, -1, 1]
    assert jaxops.segment_count(batch.where([[False], [True]])).tolist() == [0, 4]
    with pytest.raises(ValueError, match=r"Segments.where: mask of shape \(2,\).*\(3,\)"):
        rows.where([True, False])
    with pytest.raises(ValueError, match=r"mask of shape \(6,\)"):
        batch.where(KEPT[0])
    with pytest.raises(TypeError, match=r"float32.*mask > 0"):
        rows.where(np.float32([0, -np.inf, 0]))


@pytest.mark.slow
def test_every_op_skips_what_where_has_masked(implementation):
    lengths, keeps = np.int32([3, 0, 7, 1, 2, 5, 2, 4]), np.arange(ROWS) % 3 != 1
    inputs = make_inputs()._replace(ids=np.where(keeps, np.arange(SEGMENTS).repeat(lengths), -1))
    inputs.x[~keeps] = np.nan

    @jax.jit
    def evaluate(inputs, lengths, keeps):
        segments = Segments.from_lengths(lengths, ROWS).where(keeps)
        return catalogue.evaluate(
            EVERY_OP, inputs._replace(ids=segments), implementation=implementation
        )

    catalogue.assert_results(evaluate(inputs, lengths, keeps), catalogue.expected(EVERY_OP, inputs))


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["known", "traced"])
def test_where_does_not_make_a_transposed_batch_look_shuffled(transform):
    transposed = jax.tree.map(np.transpose, Segments.from_mask(np.ones((2, 2), bool)))
    kept = transform(Segments.where)(transposed, np.array([[1, 0], [1, 0]]))
    assert kept.ids.tolist() == [[0, -1], [0, -1]]
    assert jaxops.segment_sum(np.float32([[1, 10], [100, 1000]]), kept).tolist() == [101, 0]


@pytest.mark.parametrize("spec", [jax.P("b"), jax.P(None, "a"), jax.P(None, "b")], ids=str)
def test_a_mask_may_be_sharded_otherwise_than_the_ids(spec):
    kinds = (jax.sharding.AxisType.Explicit,) * 2
    with jax.set_mesh(jax.make_mesh((2, 2), ("a", "b"), kinds, devices=jax.devices("cpu")[:4])):
        batch = Segments.from_mask(jax.device_put(PACKED > 0, jax.P("a")))
        kept = batch.where(jax.device_put(KEPT, spec))
        assert jax.typeof(kept.ids).sharding.spec[0] == "a"
    assert kept.ids.tolist() == [[0, -1, 0, 0, 0, -1], [1, 1, -1, -1, 1, 1]]
