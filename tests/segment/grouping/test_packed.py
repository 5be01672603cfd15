"""`Segments.from_packed`, and the ops on a packed batch."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import jaxops
from benchmarks.traffic import collectives
from jaxops import Segments
from tests.segment.catalogue import assert_close
from tests.segment.meshes import both_kinds, make_mesh

pytestmark = pytest.mark.usefixtures("quick_compiles")


PACKED = np.array([[1, 1, 2, 2, 1, 0], [0, 5, 5, -1, 5, 5], [0, 0, 0, 0, 0, 0]])
NUMBERED = [[0, 0, 1, 1, 2, -1], [-1, 3, 3, -1, 4, 4], [-1] * 6]
packed = jax.jit(Segments.from_packed, static_argnames=("max_per_row", "padding", "overflow"))


@pytest.mark.parametrize("convert", [np.int64, np.ndarray.tolist, jnp.int8, lambda a: a * 2**40])
def test_known_packed_ids(convert):
    segments = Segments.from_packed(convert(PACKED), padding=0)
    assert (segments.ids.tolist(), segments.num_segments) == (NUMBERED, 9)


@given(arrays(np.int32, (3, 6), elements=st.integers(-1, 2)))
def test_traced_packed_ids(ids):
    desired = np.full(ids.shape, -1)
    for row, tokens in enumerate(ids):
        runs = itertools.groupby(range(6), tokens.__getitem__)
        for run, places in enumerate(list(places) for key, places in runs if key in (0, 1)):
            desired[row, places] = 6 * row + run
    segments = packed(ids, padding=2)
    assert (segments.ids.tolist(), segments.num_segments) == (desired.tolist(), 18)


def test_surplus_runs_raise_unless_they_are_dropped():
    for make in (Segments.from_packed, packed):
        with pytest.raises(Exception, match=r"has 3 segments.*max_per_row=2.*overflow"):
            jax.block_until_ready(make(PACKED, 2, padding=0))
        kept = make(PACKED, 2, padding=0, overflow="drop").ids
        assert kept[:2].tolist() == [[0, 0, 1, 1, -1, -1], [-1, 2, 2, -1, 3, 3]]
    with pytest.raises(ValueError, match=r"shape \(6,\).*ids\[None\]"):
        Segments.from_packed(PACKED[0])


@pytest.mark.parametrize("shape", [(0, 4), (2, 0)])
def test_an_empty_packed_batch(shape):
    for make in (Segments.from_packed, packed):
        segments = make(np.zeros(shape, int), 3)
        assert jaxops.segment_sum(np.ones(shape), segments).tolist() == [0] * 3 * shape[0]


def packed_ops(x, ids, **placed):
    segments = Segments.from_packed(ids, 3, padding=0, overflow="drop")
    dense, _ = jaxops.segment_to_dense(x, segments, max_length=6, **placed)
    ends = jaxops.segment_first(x, segments, **placed) - jaxops.segment_last(x, segments, **placed)
    return (
        jaxops.segment_cumsum(x, segments),
        jaxops.segment_cumsum(x, segments, decay=x, reverse=True),
        jaxops.segment_positions(segments).astype(x.dtype),
        jaxops.segment_from_dense(dense, segments),
        jaxops.segment_broadcast(ends, segments),
        jaxops.segment_normalize(x, segments, ddof=1),
    )


def with_gradient(x, ids, **placed):
    out, pullback = jax.vjp(lambda x: packed_ops(x, ids, **placed), x)
    return out, pullback(out)


@pytest.mark.parametrize("platform", ["cpu", "cuda", "tpu"])
def test_ids_sorted_by_construction_need_no_sort(platform):
    exported = jax.export.export(jax.jit(with_gradient), platforms=[platform])
    assert "stablehlo.sort" not in exported(np.float32(PACKED), np.int32(PACKED)).mlir_module()


@both_kinds
@pytest.mark.slow
def test_a_sharded_packed_batch_sends_nothing(kind):
    x, ids = np.float32(np.cos(np.arange(24))).reshape(4, 6), np.int32(PACKED[[0, 1, 2, 0]])
    with jax.set_mesh(make_mesh(kind, (4,))):
        placed = jax.device_put((x, ids), jax.P("d"))
        function = functools.partial(with_gradient, out_sharding=jax.P("d"))
        program = jax.jit(function).lower(*placed).compile()
    assert not collectives(program)
    jax.tree.map(assert_close, program(*placed), jax.jit(with_gradient)(x, ids))
