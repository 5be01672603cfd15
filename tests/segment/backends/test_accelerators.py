"""The forms that XLA gets for a GPU or TPU: what they hold, and their values on a CPU."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from benchmarks import costs, everyday
from benchmarks.compilers import exported_for
from jaxops import Segments
from tests.segment import catalogue, reference
from tests.segment.catalogue import BASIC, make_inputs
from tests.segment.lowering import MOVING, both, lowered, operations, shaped, with_gradient


@both
@pytest.mark.parametrize("width", [(), (64,)], ids=str)
@pytest.mark.parametrize("in_order", [False, True])
def test_a_sum_of_65536_rows_is_one_scatter(in_order, width, platform):
    segments = Segments(shaped(65_536, dtype=np.int32), 4_096, in_order)
    text = lowered(platform, jaxops.segment_sum, shaped(65_536, *width), segments)
    assert operations(text) == ["scatter"]


@pytest.mark.slow
@both
def test_no_sum_is_in_double_precision(platform):
    program = catalogue.compiled(("sum", "pool_sum", "softmax", "gather_sum", "decayed"))
    inputs = jax.tree.map(lambda a: shaped(2**20, *a.shape[1:], dtype=a.dtype), make_inputs())
    inputs = inputs._replace(table=shaped(64, 3), segment_probe=shaped(64, 3))
    assert "f64" not in lowered(platform, program, inputs)


@both
@pytest.mark.parametrize("name", ["sum", "mean", "max", "std", "softmax", "normalize", "cumsum"])
def test_a_masked_batch_needs_no_index(name, platform):
    segments = jax.eval_shape(Segments.from_mask, shaped(16, 300, dtype=bool))
    op = with_gradient(getattr(jaxops, f"segment_{name}"))
    assert not operations(lowered(platform, op, shaped(16, 300, 8), segments), MOVING[:-1])


@both
def test_bags_are_a_gather_and_a_reduction(platform):
    def bags(table, tokens):
        return jaxops.gather_reduce(table, tokens, Segments.from_mask(tokens >= 0), reduce="mean")

    text = lowered(platform, bags, shaped(1000, 8), shaped(16, 30, dtype=np.int32))
    assert operations(text, MOVING[:-1]) == ["gather"]


@pytest.mark.slow
@both
@pytest.mark.parametrize("shape, per_row", [((4, 600), 5), ((2400,), 0)], ids=["packed", "lengths"])
def test_running_sums_of_sorted_ids_need_no_index(shape, per_row, platform):
    def running(x, segments):
        returns = jaxops.segment_cumsum(x, segments, decay=x, reverse=True)
        places = jaxops.segment_positions(segments).astype(x.dtype)
        return returns + places + jaxops.segment_cumsum(x, segments)

    segments = Segments(shaped(*shape, dtype=np.int32), 20, True, per_row)
    text = lowered(platform, with_gradient(running), shaped(*shape), segments)
    assert not operations(text, MOVING[:-1])


def promises_order(text):
    return "indices_are_sorted = true" in text


@pytest.mark.parametrize("name", ["normalize", "var", "softmax", "cumsum"])
def test_a_gradient_may_fuse_with_its_reader(name):
    op = functools.partial(getattr(jaxops, f"segment_{name}"), segment_ids=np.int32([0, 0, 1]))
    out, pullback = jax.vjp(op, jnp.ones(3, jnp.bfloat16))
    assert "optimization_barrier" not in str(jax.make_jaxpr(pullback)(out))


def test_a_gpu_is_told_of_an_order_only_where_a_false_one_does_no_harm():
    pool, ids = (
        jax.jit(lambda x, ids: jaxops.segment_pool(x, ids, "SUM", 512)),
        np.int32([0] * 8192),
    )
    is_harmless = jax.__version_info__ <= (0, 12, 1)
    assert promises_order(lowered("cuda", pool, shaped(8192, 1024), ids)) == is_harmless
    assert not promises_order(lowered("cuda", pool, shaped(8192, 4096), ids))
    exported = jax.export.export(pool, platforms=["cuda", "tpu"])(shaped(8192, 64), ids)
    assert not promises_order(exported.mlir_module())


def test_a_tpu_is_told_of_an_order_that_it_has_checked():
    x, ids = shaped(2**17, 8), shaped(2**17, dtype=np.int32)
    assert promises_order(lowered("tpu", jaxops.segment_sum, x, Segments(ids, 4096, True)))
    hinted = functools.partial(jaxops.segment_sum, num_segments=4096, indices_are_sorted=True)
    assert not promises_order(lowered("tpu", hinted, x, ids))


@pytest.mark.slow
@pytest.mark.parametrize("call", list(everyday.calls()), ids=lambda call: call.name)
def test_a_tpu_gets_few_more_indices_than_from_plain_jax(call):
    types = jax.eval_shape(call.arguments)
    ours, plain = (costs.tpu_indices(call.program(f), *types) for f in (call.ours, call.plain))
    # The backward pass of a dot product gathers again the rows that plain JAX has kept.
    assert ours <= (1.6 if call.op == "gather_dot" else 1.25) * plain


def run_as(platform, function, *arguments):
    """Unlike an export, this keeps the hints and branches that only this JAX may be given."""
    text = lowered(platform, function, *arguments)
    device = jax.devices("cpu")[0]
    options = jax.extend.backend.get_compile_options(num_replicas=1, num_partitions=1)
    executable = device.client.compile_and_load(text, [device], options)
    return executable.execute(jax.device_put(jax.tree.leaves(arguments), device))


@pytest.mark.slow
@pytest.mark.parametrize("order", ["sorted", "padded", "shuffled"])
def test_a_large_sum_of_sorted_segments_on_a_tpu(order):
    rng = np.random.default_rng(0)
    ids = np.sort(rng.integers(0, 4096, 2**17, np.int32))
    ids = {"padded": np.where(ids % 7, ids, -1), "shuffled": rng.permutation(ids)}.get(order, ids)
    ids[-9:], x = -1, np.float32(rng.integers(0, 9, 2**17))
    (out,) = run_as("tpu", jaxops.segment_sum, x, Segments(ids, 4096, True))
    np.testing.assert_array_equal(out, np.bincount(ids + 1, x, 4097)[1:])


@pytest.mark.slow
@both
@pytest.mark.usefixtures("quick_compiles")
@pytest.mark.parametrize("in_order", [False, True])
def test_values_and_gradients(in_order, platform):
    """There are rows enough for several levels of a scan, and for a GPU's dense reductions."""
    inputs = make_inputs(rows=1_203, segments=4)
    real = (inputs.ids >= 0) & (inputs.ids < 4)
    inputs.ids[real] = np.sort(inputs.ids[real]) if in_order else inputs.ids[real]
    names = (*BASIC, "normalize", "cumsum", "decayed", "positions")
    given = inputs._replace(ids=Segments(inputs.ids, 4, in_order))
    run = jax.jit(exported_for(platform, catalogue.compiled(names), given))
    catalogue.assert_results(run(given), catalogue.expected(names, inputs), 1e-4)


@pytest.mark.slow
@pytest.mark.usefixtures("quick_compiles")
@pytest.mark.parametrize("options", [{}, {"decay": 0.9, "reverse": True}], ids=["sum", "return"])
def test_a_gpu_scans_scalars_in_blocks(options):
    rng = np.random.default_rng(0)
    ids = np.where(rng.random(601) < 0.9, np.sort(rng.integers(0, 9, 601)), -1).astype(np.int32)
    arguments = np.float32(rng.standard_normal(601)), Segments(ids, 9, True)
    sums = jax.jit(functools.partial(jaxops.segment_cumsum, **options))
    desired = reference.value("decayed" if options else "cumsum", arguments[0], ids, 9, **options)
    catalogue.assert_close(exported_for("cuda", sums, *arguments)(*arguments), desired)


@pytest.mark.slow
@pytest.mark.parametrize("platform", ["cpu", "cuda", "tpu"])
@pytest.mark.usefixtures("quick_compiles")
def test_running_sums_of_any_length(platform):
    def returns(x, ids):
        return jaxops.segment_cumsum(x, Segments(ids, 9, True), decay=0.9, reverse=True)

    types = jax.export.symbolic_args_specs((np.float32([0]), np.int32([0])), "rows")
    run = jax.jit(exported_for(platform, jax.jit(returns), *types))
    for rows in (1, 600):
        x, ids = np.cos(np.arange(rows, dtype=np.float32)), np.arange(rows, dtype=np.int32) // 70
        ids[5::13] = -1
        desired = reference.value("decayed", x, ids, 9, decay=0.9, reverse=True)
        catalogue.assert_close(run(x, ids), desired)


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16, np.int32])
@pytest.mark.usefixtures("quick_compiles")
def test_a_cpu_scans_long_batches_in_blocks(dtype):
    """The shared tests have too few rows for that."""
    rng = np.random.default_rng(0)
    tokens = np.sort(rng.integers(1, 6, (2, 301)), 1) * (rng.random((2, 301)) < 0.99)
    segments, x = Segments.from_packed(tokens, padding=0), rng.integers(-1, 2, (2, 301, 2))
    out = jaxops.segment_cumsum(x.astype(dtype), segments, reverse=True, implementation="xla")
    flat = x.reshape(-1, 2), np.ravel(segments.ids), segments.num_segments
    desired = reference.value("cumsum", *flat, reverse=True)
    np.testing.assert_array_equal(np.float32(out).reshape(-1, 2), desired)
