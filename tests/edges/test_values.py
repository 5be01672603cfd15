"""The values and derivatives of `gather_map_reduce` and `gather_map`, padding included."""

import functools

import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops

from .cases import (
    CHUNK,
    EDGES,
    FORMS,
    NODES,
    WIDTH,
    assert_same,
    chunked,
    derivatives,
    expected,
    gradients,
    graph,
    is_real,
    program,
    unchunked,
)

pytestmark = pytest.mark.usefixtures("quick_compiles")


@pytest.mark.parametrize("form", FORMS)
def test_values_and_gradients(form, backend):
    assert_same(program(form, **backend)(*graph()), expected(form))


@pytest.mark.parametrize("form", ["mean", "map"])
@pytest.mark.parametrize("chunk_size", [CHUNK, None])
@pytest.mark.slow
def test_second_and_forward_derivatives(form, chunk_size):
    results = program(form, derivatives, chunk_size=chunk_size)(*graph())
    assert_same(results, expected(form, derivatives))


@hypothesis.given(st.data())
def test_integer_sums_on_any_graph(data):
    indices = st.lists(st.integers(-1, NODES), min_size=EDGES, max_size=EDGES)
    sources, targets = (np.array(data.draw(indices), np.int32) for _ in range(2))
    desired = np.zeros(NODES, int)
    for edge, (source, target) in enumerate(zip(sources, targets, strict=True)):
        if is_real(source, target):
            desired[target] += source * edge - target
    np.testing.assert_array_equal(integer_sums(sources, targets), desired)


@jax.jit
def integer_sums(sources, targets):
    data = {"source_data": np.arange(NODES), "target_data": np.arange(NODES)}
    options = data | {"edge_data": np.arange(EDGES), "chunk_size": CHUNK}
    return jaxops.gather_map_reduce(lambda s, t, e: s * e - t, sources, targets, **options)


@pytest.mark.parametrize("edges", [0, EDGES], ids=["no edges", "only padding"])
@pytest.mark.parametrize("form", ["mean", "map"])
def test_no_real_edge_gives_zeros(form, edges, backend):
    sources, targets, floats = graph(edges=edges)
    floats["r"][:] = np.nan
    slopes, out = program(form, **backend)(sources, np.full_like(targets, -1), floats)
    assert out["vector"].shape == (edges if form == "map" else NODES, WIDTH)
    assert not any(np.any(leaf) for leaf in jax.tree.leaves((slopes, out)))


@pytest.mark.parametrize("chunk_size", [2, None])
def test_a_mapped_graph_without_edges_spoils_no_gradient(chunk_size):
    def energy(w, scale, x, index):
        options = {"source_data": x, "chunk_size": chunk_size}
        fn = lambda s, t, e: jnp.log(w * scale * s)  # noqa: E731
        return jaxops.gather_map_reduce(fn, index, index, 1, **options)[0]

    def total(*arrays):
        return jax.vmap(energy, (None, 0, 0, 0))(*arrays, np.int32([[-1] * 3, [0, -1, 0]])).sum()

    arrays = np.float32(2), np.float32([0, 4]), np.float32([[np.nan], [8]])
    slopes = jax.jit(jax.grad(total, (0, 1, 2)))(*arrays)
    assert [slope.tolist() for slope in slopes] == [1, [0, 0.5], [[0], [0.25]]]
    none = np.float32(2), arrays[1][:0], arrays[2][:0], np.zeros((0, 3), np.int32)
    assert jax.eval_shape(jax.vmap(energy, (None, 0, 0, 0)), *none).shape == (0,)


@pytest.mark.parametrize("form", ["mean", "map"])
def test_bfloat16(form):
    sources, targets, floats = graph()
    narrow = jax.tree.map(lambda a: a.astype(jnp.bfloat16), floats)
    slopes, out = program(form)(sources, targets, narrow)
    assert {a.dtype for a in (*slopes.values(), out["vector"])} == {np.dtype(jnp.bfloat16)}
    assert out["count"].dtype == (np.float32 if form == "mean" else np.int32)
    assert_same((slopes, out), expected(form), tolerance=2**-4)


@pytest.mark.slow
@pytest.mark.parametrize("implementation", ["xla", "native"], indirect=True)  # CUDA gives NaN
def test_shuffled_segments_that_claim_to_be_sorted(implementation):
    ordered = jaxops.Segments.from_lengths([2000, 1000, 1000])
    order = np.random.default_rng(0).permutation(4000)
    targets = jax.tree.map(lambda ids: ids[order], ordered)
    options = {"edge_data": np.ones(4000), "chunk_size": 1500, "implementation": implementation}
    sums = jaxops.gather_map_reduce(lambda s, t, e: e, order, targets, **options)
    assert sums.tolist() == [2000, 1000, 1000]


MAPPED = {"indices": (0, 0, {"x": None, "w": None, "r": 0}), "w": (None, None, {"w": 0})}


@pytest.mark.slow
@pytest.mark.parametrize("form", ["sum", "map"])
@pytest.mark.parametrize("mapped", MAPPED)
@pytest.mark.parametrize("chunk_size", [CHUNK, None])
def test_gradient_of_vmap(chunk_size, mapped, form):
    axes = (*MAPPED[mapped][:2], dict.fromkeys("xwr") | MAPPED[mapped][2])

    def each(f, *trees):
        return jax.tree.map(f, axes, *trees, is_leaf=lambda axis: axis is None)

    batch = each(lambda axis, a, b: a if axis is None else np.stack([a, b]), graph(0), graph(1))

    def one_by_one(floats):
        whole = (*batch[:2], floats)
        items = (each(lambda axis, a, i=i: a if axis is None else a[i], whole) for i in range(2))
        return jax.tree.map(lambda *a: jnp.stack(a), *(unchunked(form, *item) for item in items))

    of_one = functools.partial(chunked, form, chunk_size=chunk_size)
    together = functools.partial(jax.vmap(of_one, axes), *batch[:2])
    results = (jax.jit(functools.partial(gradients, f))(batch[2]) for f in (together, one_by_one))
    assert_same(*results)


@pytest.mark.parametrize("chunk_size", [2, None])
def test_fn_may_have_only_a_custom_vjp_or_be_transposed(chunk_size):
    doubled = jax.custom_vjp(lambda x: x)
    doubled.defvjp(lambda x: (x, None), lambda _, g: (2 * g,))

    def sums(fn, x):
        options = {"source_data": x, "chunk_size": chunk_size}
        return jaxops.gather_map_reduce(lambda s, t, e: fn(s), [0, 0, 1], [1, 0, 1], 2, **options)

    x = np.float32([1, 10])
    assert jax.grad(lambda x: sums(doubled, x) @ x)(x).tolist() == [23, 31]
    transpose = jax.linear_transpose(functools.partial(sums, jnp.negative), x)
    assert transpose(x)[0].tolist() == [-11, -10]


@pytest.mark.parametrize("form", ["sum", "map"])
@pytest.mark.slow
def test_export_for_any_number_of_edges(form):
    shapes = ("e", "e", {"x": None, "w": None, "r": "e"})
    types = jax.export.symbolic_args_specs(graph(), shapes)
    saved = jax.export.export(program(form), platforms=("cpu", "cuda", "tpu"))(*types)
    assert "jaxops_" not in "".join(
        line for line in saved.mlir_module().splitlines() if "custom_call" in line
    )
    assert_same(saved.call(*graph()), expected(form))
    few = graph(edges=3)
    assert_same(saved.call(*few), gradients(lambda a: unchunked(form, *few[:2], a), few[2]))
