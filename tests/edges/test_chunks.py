"""How edges are cut into chunks: when there is a loop, what it holds, and how it adds."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops

from .cases import (
    assert_same,
    blocks_of,
    expected,
    graph,
    program,
)

pytestmark = pytest.mark.usefixtures("quick_compiles")


def test_few_edges_are_one_chunk_that_computes_nothing_twice():
    step = program("mean", chunk_size=None)
    assert_same(step(*graph()), expected("mean"))
    text = str(step.trace(*graph()).jaxpr)
    assert (text.count(" tanh "), text.count("jaxops_chunks")) == (1, 0)


@pytest.mark.parametrize("edges, width, loops", [(200_000, 3, False), (20_000, 128, True)])
def test_a_cpu_loops_over_wide_rows_that_would_fit_one_chunk(edges, width, loops):
    x, w = (jax.ShapeDtypeStruct((n, width), np.float32) for n in (500, width))
    index = jax.ShapeDtypeStruct((edges,), np.int32)
    assert ("jaxops_chunks" in str(jax.make_jaxpr(blocks_of)(x, w, index, index))) == loops


@pytest.mark.parametrize(
    "edges, width", [(5003, 4), pytest.param(300_007, 32, marks=pytest.mark.slow)]
)
def test_a_prime_number_of_edges_in_several_blocks(edges, width):
    rng = np.random.default_rng(0)
    x, w = (rng.standard_normal((n, width), np.float32) / 4 for n in (500, width))
    sources, targets = rng.integers(-1, 500, (2, edges), np.int32)
    s, t = (index[(sources >= 0) & (targets >= 0)] for index in (sources, targets))

    def plain(x, w):
        return (jax.ops.segment_sum(jnp.tanh((x[s] - 2 * x[t]) @ w), t, 500) ** 2).sum()

    step = jax.jit(jax.grad(blocks_of, (0, 1)))
    assert ("jaxops_chunks" in str(step.trace(x, w, sources, targets).jaxpr)) == (width == 32)
    for ours, theirs in zip(
        step(x, w, sources, targets), jax.grad(plain, (0, 1))(x, w), strict=True
    ):
        np.testing.assert_allclose(ours, theirs, atol=2e-5 * np.abs(theirs).max())


def test_one_chunk_compiles_nothing_for_a_second_eager_call(caplog):
    sources, targets, floats = graph()
    step = functools.partial(jax.grad(blocks_of), floats["x"])
    step(floats["w"], sources, targets)
    with jax.log_compiles():
        step(2 * floats["w"], sources, targets)
    assert "Compiling" not in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("chunk_size", [None, 1, 8, 23, 24, 1000])
@pytest.mark.parametrize("form", ["sum", "map"])
def test_any_chunk_size(form, chunk_size):
    compiled = program(form, chunk_size=chunk_size).lower(*graph())
    assert ("while" in compiled.as_text()) == (chunk_size in (1, 8, 23))
    assert_same(compiled.compile()(*graph()), expected(form))


@pytest.mark.parametrize("chunk_size", [16, None])
def test_mapped_graphs_share_one_gradient_of_a_parameter(chunk_size):
    def total(w, x, ends):
        each = functools.partial(blocks_of, chunk_size=chunk_size)
        return jax.vmap(each, (0, None, 0, 0))(x, w, ends, ends).sum()

    w, x = (jax.ShapeDtypeStruct(s, np.float32) for s in ((512, 512), (64, 8, 512)))
    compiled = jax.jit(jax.grad(total)).lower(w, x, np.zeros((64, 32), np.int32)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 64 * w.size * 4 / 2


def test_a_hub_and_a_parameter_add_up_in_float32():
    def total(x, w):
        index = jnp.zeros(3000, np.int32)
        return jaxops.gather_map_reduce(
            lambda s, t, e: s * w, index, index, 1, source_data=x, chunk_size=4
        )[0]

    one = np.ones(1, jnp.bfloat16)
    out = jax.jit(jax.value_and_grad(total, (0, 1)))(one, one)
    assert [leaf.item() for leaf in jax.tree.leaves(out)] == [3008] * 3  # which is 3000, rounded


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("features", [(), (0,), (3,), (2, 19)])
def test_chunks_are_added_into_their_table(features, dtype, native, x64):
    rng = np.random.default_rng(0)
    rows = rng.integers(-4, 5, (9000, *features)).astype(dtype)
    targets = (703 * rng.random(9000) ** 4).astype(np.int32) - 1  # with hubs, and both paddings
    desired = np.zeros((703, *features), dtype)
    np.add.at(desired, targets, rows)
    options = {"edge_data": rows, "chunk_size": 4000, "implementation": "native"}
    sums = jaxops.gather_map_reduce(lambda s, t, e: e, 0 * targets, targets, 700, **options)
    np.testing.assert_array_equal(sums, desired[:700], strict=True)


@pytest.mark.slow
def test_a_hub_of_ten_million_edges(implementation):
    def total(x):
        index, options = jnp.zeros(10**7, np.int32), {"implementation": implementation}
        fn = lambda s, t, e: 0.1 * s  # noqa: E731
        return jaxops.gather_map_reduce(fn, index, index, 1, source_data=x, **options)[0]

    out = jax.jit(jax.value_and_grad(total))(np.ones(1, np.float32))
    np.testing.assert_allclose(np.hstack(out), 1e6, rtol=2e-4)


def test_ordered_effects_run_once_for_each_chunk():
    seen = []

    def fn(source, target, edge):
        jax.debug.callback(lambda rows: seen.append(rows.tolist()), edge, ordered=True)
        return edge

    jaxops.gather_map(fn, [0] * 4, [0] * 4, edge_data=[1, 2, 3, 4], chunk_size=2)
    jax.effects_barrier()
    assert seen == [[1, 2], [3, 4]]


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_temporaries_do_not_grow_with_the_edges_at_second_order(dtype):
    def forces(x, w, e, sources, targets):
        def energy(x):
            fn = lambda s, t, e: jnp.tanh((s - t) @ w) * e  # noqa: E731
            data = {"source_data": x, "target_data": x, "edge_data": e}
            return jnp.sum(jaxops.gather_map_reduce(fn, sources, targets, **data) ** 2)

        return jnp.sum(jax.grad(energy)(x) ** 2)

    def temporaries(edges):
        floats = [jax.ShapeDtypeStruct(s, dtype) for s in ((1000, 128), (128, 128), (edges, 1))]
        index = jax.ShapeDtypeStruct((edges,), np.int32)
        compiled = jax.jit(jax.grad(forces, (0, 1))).lower(*floats, index, index).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert temporaries(2**22) < 2**22 * 128 * 4 / 30
