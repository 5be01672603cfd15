"""What `gather_map_reduce` and `gather_map` accept and refuse, and how they call `fn`."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.segment.catalogue import assert_close

pytestmark = pytest.mark.usefixtures("quick_compiles")


@pytest.mark.parametrize("chunk_size", [2, None])
def test_an_eager_gradient_by_a_python_number_calls_fn_once(chunk_size):
    calls = []

    def total(scale):
        def fn(source, target, edge):
            calls.append(len(edge))
            return scale * edge

        options = {"edge_data": [1.0, 2.0, 4.0], "chunk_size": chunk_size}
        return jaxops.gather_map_reduce(fn, [0] * 3, [0] * 3, 1, **options)[0]

    assert jax.grad(total)(2.0) == 7
    assert calls == [chunk_size or 3]


@pytest.mark.slow
@pytest.mark.parametrize("chunk_size", [2, None])
def test_what_fn_closes_over_is_not_kept_alive(chunk_size):
    def total(w):
        options = {"edge_data": np.ones(3, np.float32), "chunk_size": chunk_size}
        return jaxops.gather_map(lambda s, t, e: w.sum() * e, [0] * 3, [0] * 3, **options).sum()

    w = jnp.ones(5)
    assert total(w) == 15
    alive = weakref.ref(w)
    del w
    gc.collect()
    assert alive() is None
    with jax.checking_leaks():
        jax.jit(total).trace(np.ones(5, np.float32))


def test_random_keys_as_leaves_and_closed_over():
    key, index = jax.random.key(0), np.zeros(5, np.int32)
    keys = jax.random.split(key, 5)

    def noise(_, __, keys):
        return jax.vmap(jax.random.normal)(keys) + jax.random.normal(key)

    out = jaxops.gather_map(noise, index, index, edge_data=keys, chunk_size=2)
    assert_close(out, noise(None, None, keys))


def test_lists_segments_and_edges_of_two_dimensions():
    targets = jaxops.Segments.from_mask([[1, 1, 0], [1, 0, 0]])
    given = {"source_data": [10, 20], "edge_data": [[1, 2, 3], [4, 5, 6]], "chunk_size": 4}
    arguments = (lambda s, t, e: s + e), [[0, 1, 1], [1, 0, 0]], targets
    assert jaxops.gather_map(*arguments, **given).tolist() == [[11, 22, 0], [24, 0, 0]]
    assert jaxops.gather_map_reduce(*arguments, reduce="Mean", **given).tolist() == [16.5, 24]


def test_a_function_is_traced_anew_for_each_call():
    state = {"scale": 1}

    def fn(source, target, edge):
        return state["scale"] * edge

    for state["scale"] in (2, 3):
        assert jaxops.gather_map(fn, [0], [0], edge_data=[5]).tolist() == [5 * state["scale"]]


ROWS = np.ones((3, 2), np.float32)
MISTAKES = {
    r"one row for each edge.*result has shape \(\)": {"fn": lambda s, t, e: e.sum()},
    r"one row for each edge.*result\['b'\]": {"fn": lambda s, t, e: {"a": e, "b": e[1:]}},
    "other edges, through reduce_sum": {"fn": lambda s, t, e: e.sum(0), "chunk_size": 2},
    "initializing='yes' is not": {"initializing": "yes"},
    "fn must be a function": {"fn": ROWS},
    r"same number of rows.*source_data\[1\] has shape \(2, 2\)": {"source_data": (ROWS, ROWS[1:])},
    r"edge_data\['u'\] has shape \(\).*close over": {"edge_data": {"e": ROWS, "u": 1.0}},
    "target_data has 3 rows.*num_segments=4": {"target_data": ROWS},
    r"sources of shape \(2,\) do not match": {"sources": [0, 1]},
    "sources must have an integer dtype": {"sources": [0.0, 1.0, 2.0]},
    "num_segments is required": {"num_segments": None},
    "chunk_size=0 is too small": {"chunk_size": 0},
    "chunk_size must be an integer": {"chunk_size": 2.5},
    "reduce='max' is not known": {"reduce": "max"},
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_are_named(message):
    good = {"fn": lambda s, t, e: e, "sources": [0, 1, 2], "targets": [0, 1, 1], "edge_data": ROWS}
    with pytest.raises((TypeError, ValueError), match=f"gather_map_reduce: .*{message}"):
        jaxops.gather_map_reduce(**good | {"num_segments": 4} | MISTAKES[message])
