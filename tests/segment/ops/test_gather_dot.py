"""`gather_dot`: heads, tables of two sizes, dtypes and memory."""

import jax
import numpy as np
import pytest

import jaxops
from tests.segment import reference

from .products import assert_all_close, normal, with_gradients


@pytest.mark.parametrize("heads", [(), (4,), (2, 3)])
@pytest.mark.usefixtures("quick_compiles")
def test_dot_with_heads_and_tables_of_two_sizes(heads, backend):
    x, y, probe = normal(0, 50, *heads, 19), normal(1, 30, *heads, 19), normal(2, 20, 15, *heads)
    sources, targets = np.random.default_rng(3).integers((1, -2), (53, 32), (20, 15, 2)).T
    sources, targets, x[0] = sources.T, targets.T, np.nan  # which only padding could read
    dot = with_gradients(lambda x, y, i, j: jaxops.gather_dot(x, i, y, j, **backend))
    out, *gradients = jax.jit(dot)(x, y, probe, sources, targets)
    desired = reference.dot(x, y, probe.reshape(300, *heads), sources.ravel(), targets.ravel())
    assert out.shape == probe.shape
    assert_all_close([out.reshape(300, *heads), *gradients], desired)


@pytest.mark.usefixtures("quick_compiles")
def test_dot_shares_a_head_and_promotes(backend):
    x, y = np.int8([[[100, 100]]]), np.float16([[[1, 2], [0.5, 0]]])
    out = jaxops.gather_dot(x, [0, 1], y, jaxops.Segments.from_lengths([2]), **backend)
    assert (out.dtype, out.tolist()) == (np.float16, [[300, 50], [0, 0]])


@pytest.mark.usefixtures("quick_compiles")
def test_dot_takes_segments_on_both_sides():
    sources, targets = jaxops.Segments.from_ids([1, 0, 2], 2), jaxops.Segments.from_lengths([3])
    assert jaxops.gather_dot([[1, 2], [3, 4]], sources, [[10, 1]], targets).tolist() == [34, 12, 0]


def test_dot_holds_no_row_per_edge(implementation, quick_compiles):
    table, index = np.zeros((1000, 128), np.float32), np.zeros(2**18, np.int32)
    dot = with_gradients(
        lambda x, y, i: jaxops.gather_dot(x, i, y, i, implementation=implementation)
    )
    program = jax.jit(dot).lower(table, table, np.float32(index), index).compile()
    assert program.memory_analysis().temp_size_in_bytes < index.size * table[0].nbytes / 10


@pytest.mark.parametrize(("dtype", "wide"), [(np.int8, np.int32), (np.uint8, np.uint32)])
def test_a_narrow_dot_product_does_not_wrap(dtype, wide):
    out = jaxops.gather_dot(np.full((1, 2), 100, dtype), [0], np.full((1, 2), 3, dtype), [0])
    assert (out.dtype, out.item()) == (wide, 600)
