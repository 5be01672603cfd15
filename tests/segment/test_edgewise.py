"""`gather_map_reduce` and `gather_map` against one call of the function on the real edges."""

import functools
import gc
import weakref

import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops

from .catalogue import assert_close

pytestmark = pytest.mark.usefixtures("quick_compiles")

NODES, EDGES, WIDTH, CHUNK = 8, 24, 4, 7
FORMS = ("sum", "mean", "map")


def graph(seed=0, edges=EDGES):
    """Indices with padding of every kind, and float operands that hold NaN only there."""
    rng = np.random.default_rng(seed)
    sources = rng.integers(0, NODES, edges, np.int32)
    targets = (sources + rng.integers(1, NODES, edges, np.int32)) % NODES
    sources[0::9], targets[4::11], sources[7::13], targets[8::17] = -1, NODES, NODES, -2
    normal = functools.partial(rng.standard_normal, dtype=np.float32)
    lengths = np.where(is_real(sources, targets), 1 + rng.random(edges, np.float32), np.nan)
    floats = {"x": normal((NODES, WIDTH)), "w": normal((WIDTH, WIDTH)), "r": lengths}
    return sources, targets, floats


def is_real(sources, targets):
    return (sources >= 0) & (sources < NODES) & (targets >= 0) & (targets < NODES)


def message(w, source, target, edge):
    """It gives NaN on rows of zeros, and on equal ones."""
    apart = source["x"] - target
    distance = jnp.linalg.norm(apart, axis=1)
    scale = edge[1].astype(w.dtype) + source["kind"].astype(w.dtype)
    vectors = jnp.tanh(apart @ w) / (distance * edge[0])[:, None]
    return {"vector": vectors, "scalar": scale * jnp.log(distance * w[0, 0] ** 2), "count": edge[1]}


def operands(floats):
    numbers = jnp.arange(floats["r"].size, dtype=np.int32) % 3
    source = {"x": floats["x"], "kind": np.arange(NODES) % 2 == 0}
    return source, floats["x"], (floats["r"], numbers)


def chunked(form, sources, targets, floats, chunk_size=CHUNK, **options):
    data = dict(zip(("source_data", "target_data", "edge_data"), operands(floats), strict=True))
    fn, options = functools.partial(message, floats["w"]), data | options
    if form == "map":
        return jaxops.gather_map(fn, sources, targets, chunk_size=chunk_size, **options)
    options |= {"reduce": form, "chunk_size": chunk_size}
    return jaxops.gather_map_reduce(fn, sources, targets, NODES, **options)


def unchunked(form, sources, targets, floats):
    """Known indices let it leave the padding out, and put the rows in place by a matrix."""
    (real,) = np.nonzero(is_real(sources, targets))
    indices = sources[real], targets[real], real
    pairs = zip(operands(floats), indices, strict=True)
    rows = (jax.tree.map(lambda a, i=i: jnp.asarray(a)[i], tree) for tree, i in pairs)
    places = np.eye(len(sources))[:, real] if form == "map" else np.eye(NODES)[:, targets[real]]
    if form == "mean":
        places /= np.maximum(places.sum(1, keepdims=True), 1)
    out = message(floats["w"], *rows)
    return jax.tree.map(lambda a: places.astype(np.float32) @ a.astype(np.float32), out)


def derivatives(function, floats):
    """The value, and its first and second derivatives in every combination of modes."""

    def loss(floats):
        out = function(floats)
        return jnp.sum(jnp.sin(out["vector"])) + jnp.sum(jnp.cos(out["scalar"]))

    def slope(floats):
        return jax.jvp(loss, (floats,), (direction,))[1]

    def forces(floats):
        return sum(jnp.sum(g**2) for g in jax.grad(loss)(floats).values())

    direction = jax.tree.map(lambda a: jnp.cos(3 * a), floats)  # which is NaN in the padding
    second = jax.grad(forces)(floats), jax.jvp(jax.grad(loss), (floats,), (direction,))
    return function(floats), slope(floats), second, jax.grad(slope)(floats)


def gradients(function, floats):
    def loss(floats):
        out = function(floats)
        return jnp.sum(out["vector"] ** 2) + jnp.sum(out["scalar"] ** 2), out

    return jax.grad(loss, has_aux=True)(floats)


def assert_same(actual, desired, tolerance=2e-5):
    assert all(np.isfinite(np.asarray(a, float)).all() for a in jax.tree.leaves(actual))
    jax.tree.map(functools.partial(assert_close, tolerance=tolerance), actual, desired)


@functools.cache
def expected(form, measure=gradients, seed=0):
    sources, targets, floats = graph(seed)
    return jax.jit(lambda a: measure(lambda a: unchunked(form, sources, targets, a), a))(floats)


@functools.cache
def program(form, measure=gradients, **options):
    return jax.jit(lambda s, t, a: measure(lambda a: chunked(form, s, t, a, **options), a))


@pytest.mark.parametrize("form", FORMS)
def test_values_and_gradients(form, backend):
    assert_same(program(form, **backend)(*graph()), expected(form))


@pytest.mark.parametrize("form", ["mean", "map"])
@pytest.mark.parametrize("chunk_size", [CHUNK, None])
@pytest.mark.slow
def test_second_and_forward_derivatives(form, chunk_size):
    results = program(form, derivatives, chunk_size=chunk_size)(*graph())
    assert_same(results, expected(form, derivatives))


def test_few_edges_are_one_chunk_that_computes_nothing_twice():
    step = program("mean", chunk_size=None)
    assert_same(step(*graph()), expected("mean"))
    text = str(step.trace(*graph()).jaxpr)
    assert (text.count(" tanh "), text.count("jaxops_chunks")) == (1, 0)


def blocks_of(x, w, sources, targets, **options):
    def fn(source, target, _):
        return jnp.tanh((source - 2 * target) @ w)

    out = jaxops.gather_map_reduce(fn, sources, targets, source_data=x, target_data=x, **options)
    return (out**2).sum()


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


@pytest.mark.slow
@pytest.mark.parametrize("chunk_size", [None, 1, 8, 23, 24, 1000])
@pytest.mark.parametrize("form", ["sum", "map"])
def test_any_chunk_size(form, chunk_size):
    compiled = program(form, chunk_size=chunk_size).lower(*graph())
    assert ("while" in compiled.as_text()) == (chunk_size in (1, 8, 23))
    assert_same(compiled.compile()(*graph()), expected(form))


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


@pytest.mark.parametrize("chunk_size", [16, None])
def test_mapped_graphs_share_one_gradient_of_a_parameter(chunk_size):
    def total(w, x, ends):
        each = functools.partial(blocks_of, chunk_size=chunk_size)
        return jax.vmap(each, (0, None, 0, 0))(x, w, ends, ends).sum()

    w, x = (jax.ShapeDtypeStruct(s, np.float32) for s in ((512, 512), (64, 8, 512)))
    compiled = jax.jit(jax.grad(total)).lower(w, x, np.zeros((64, 32), np.int32)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 64 * w.size * 4 / 2


@pytest.mark.parametrize("form", ["mean", "map"])
def test_bfloat16(form):
    sources, targets, floats = graph()
    narrow = jax.tree.map(lambda a: a.astype(jnp.bfloat16), floats)
    slopes, out = program(form)(sources, targets, narrow)
    assert {a.dtype for a in (*slopes.values(), out["vector"])} == {np.dtype(jnp.bfloat16)}
    assert out["count"].dtype == (np.float32 if form == "mean" else np.int32)
    assert_same((slopes, out), expected(form), tolerance=2**-4)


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
@pytest.mark.parametrize("implementation", ["xla", "native"], indirect=True)  # CUDA gives NaN
def test_shuffled_segments_that_claim_to_be_sorted(implementation):
    ordered = jaxops.Segments.from_lengths([2000, 1000, 1000])
    order = np.random.default_rng(0).permutation(4000)
    targets = jax.tree.map(lambda ids: ids[order], ordered)
    options = {"edge_data": np.ones(4000), "chunk_size": 1500, "implementation": implementation}
    sums = jaxops.gather_map_reduce(lambda s, t, e: e, order, targets, **options)
    assert sums.tolist() == [2000, 1000, 1000]


@pytest.mark.slow
def test_a_hub_of_ten_million_edges(implementation):
    def total(x):
        index, options = jnp.zeros(10**7, np.int32), {"implementation": implementation}
        fn = lambda s, t, e: 0.1 * s  # noqa: E731
        return jaxops.gather_map_reduce(fn, index, index, 1, source_data=x, **options)[0]

    out = jax.jit(jax.value_and_grad(total))(np.ones(1, np.float32))
    np.testing.assert_allclose(np.hstack(out), 1e6, rtol=2e-4)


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


def test_ordered_effects_run_once_for_each_chunk():
    seen = []

    def fn(source, target, edge):
        jax.debug.callback(lambda rows: seen.append(rows.tolist()), edge, ordered=True)
        return edge

    jaxops.gather_map(fn, [0] * 4, [0] * 4, edge_data=[1, 2, 3, 4], chunk_size=2)
    jax.effects_barrier()
    assert seen == [[1, 2], [3, 4]]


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
