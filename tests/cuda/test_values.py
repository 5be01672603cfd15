"""The CUDA kernels against the NumPy loops, where their tiles, lanes and loads have seams."""

import mmap

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops._backends.cuda import tuning
from tests.segment import catalogue, reference
from tests.segment.catalogue import make_inputs

from . import emulator, pairs, seams

pytestmark = [pytest.mark.emulated, pytest.mark.usefixtures("cuda", "quick_compiles")]

SEGMENTS = 60
INT32 = np.iinfo(np.int32)
HOSTILE = np.int32([INT32.min, -1, SEGMENTS, INT32.max])


def id_patterns(rows):
    rng = np.random.default_rng(0)
    skewed = np.sort(SEGMENTS * rng.random(rows) ** 6).astype(np.int32)
    padding = rng.choice(HOSTILE, rows)
    yield skewed
    yield np.full(rows, SEGMENTS - 1, np.int32)
    yield np.where(rng.random(rows) < 0.4, padding, skewed)
    yield np.where(np.arange(rows) // (rows // 5) % 2, skewed, padding)  # whole tiles of padding
    yield np.where(rng.random(rows) < 0.1, padding, rng.permutation(skewed))
    yield np.repeat(rng.integers(0, 2, rows, np.int32), rng.integers(1, 40, rows))[:rows]
    yield padding


def on_a_grid(inputs):
    """Sums of these are exact, even in half precision's products, and they tie often."""
    return jax.tree.map(lambda a: a if a.dtype == np.int32 else np.round(a).astype(a.dtype), inputs)


def check_every_pattern(names, inputs, tolerance=1e-5, in_order=False, **options):
    """`in_order` keeps the patterns that are sorted, and passes them as sorted by construction."""
    for order, ids in enumerate(id_patterns(len(inputs.ids))):
        if in_order and (np.diff(ids[(ids >= 0) & (ids < SEGMENTS)]) < 0).any():
            continue
        case = jax.tree.map(np.copy, inputs._replace(ids=ids))
        is_padding = (ids < 0) | (ids >= SEGMENTS)
        case.x[is_padding] = case.weights[is_padding] = np.nan
        program = catalogue.compiled(names, implementation="native", **options)
        given = case._replace(ids=jaxops.Segments(ids, SEGMENTS, in_order))
        results = emulator.in_order(order, program, given)
        catalogue.assert_results(results, catalogue.expected(names, case, **options), tolerance)


@pytest.mark.parametrize(
    "width, rows", [(1, 8193), (2, 4096), (3, 2047), (4, 4099), (24, 777), (130, 257), (200, 2113)]
)
def test_each_way_to_share_a_row_among_lanes(width, rows):
    inputs = on_a_grid(make_inputs(rows=rows, segments=SEGMENTS, width=width))
    check_every_pattern(("mean", "min", "gather_sum"), inputs)


@pytest.mark.parametrize(
    "dtype, width, rows",
    [(jnp.bfloat16, 1, 4200), (jnp.float16, 4, 2100), (jnp.bfloat16, 72, 300)],
)
def test_half_precision_is_read_as_it_lies(dtype, width, rows):
    inputs = on_a_grid(make_inputs(rows=rows, segments=SEGMENTS, width=width, dtype=dtype))
    check_every_pattern(("sum", "max", "gather_sum"), inputs, float(jnp.finfo(dtype).eps))


@pytest.mark.parametrize("width, rows", [(1, 8193), (8, 4099), (132, 2113)])
def test_ids_that_are_sorted_by_construction(width, rows):
    inputs = on_a_grid(make_inputs(rows=rows, segments=SEGMENTS, width=width))
    names = ("sum", "mean", "min", "softmax", "var", "gather_mean", "gather_max")
    check_every_pattern(names, inputs, in_order=True)


@pytest.mark.parametrize("in_order", [False, True])
def test_a_join_of_many_levels(in_order, monkeypatch):
    """With one group to a tile, each level has half the tiles of the one below."""
    monkeypatch.setattr(tuning, "TILES", tuning.Tiles(threads=32, wide_rows=4))
    inputs = on_a_grid(make_inputs(rows=181, segments=SEGMENTS, width=132))
    check_every_pattern(("mean", "softmax"), inputs, in_order=in_order)


@pytest.mark.parametrize("in_order", [False, True])
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16])
def test_a_nan_of_either_sign_wins(dtype, in_order):
    pairs.check_a_nan_of_either_sign_wins(dtype, in_order)


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_a_direct_store_rounds_to_even(dtype):
    pairs.check_a_direct_store_rounds_to_even(dtype)


def test_a_fused_softmax_of_values_that_are_not_finite():
    inf, nan, top = np.inf, np.nan, np.finfo(np.float32).max
    firsts, seconds = (
        [-inf, -inf, inf, inf, top, nan, 0, -top],
        [-inf, 0, 0, inf, -top, 0, nan, -top],
    )
    shares = pairs.reduced(np.float32, "softmax", firsts, seconds)
    np.testing.assert_array_equal(shares, [0, 0, 1, 0.5, 1, nan, nan, 0.5])


@pytest.mark.parametrize("ties", ["all", "split", "first"])
def test_ties_across_tiles(ties):
    inputs = on_a_grid(make_inputs(rows=700, segments=SEGMENTS, width=32))
    check_every_pattern(("max", "gather_min"), inputs, ties=ties)


@pytest.mark.parametrize("reduce", ["sum", "max"])
@pytest.mark.parametrize("features, rank", [((3, 8), 1), ((4, 3), 1), ((2, 132), 1), ((3, 8), 2)])
def test_weights_for_heads(features, rank, reduce):
    rng, edges = np.random.default_rng(0), 600
    x, probe = rng.standard_normal((2, SEGMENTS, *features), np.float32)
    weights = rng.standard_normal((edges, *features[:rank]), np.float32)
    sources, ids = rng.integers(-1, SEGMENTS + 1, (2, edges), np.int32)

    @jax.jit
    def program(x, weights):
        def gather(x, weights):
            options = {"reduce": reduce, "weights": weights, "implementation": "native"}
            return jaxops.gather_reduce(x, sources, ids, SEGMENTS, **options)

        out, pullback = jax.vjp(gather, x, weights)
        return out, *pullback(probe)

    operands, options = (x, sources, ids, SEGMENTS), {"reduce": reduce, "weights": weights}
    out = reference.gather_reduce(*operands, **options)
    desired = out, *reference.gather_reduce_gradient(*operands, probe, **options)
    catalogue.assert_results({reduce: program(x, weights)}, {reduce: desired})


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_a_max_keeps_every_half_precision_number(dtype):
    x = np.arange(2**16, dtype=np.uint16).view(dtype).reshape(-1, 64)
    out = np.asarray(jaxops.segment_min(x, np.arange(len(x)), implementation="native"))
    # XLA rounds the result, and on a CPU flushes what is subnormal in float32.
    values = x.astype(np.float32)
    keep = ~np.isnan(values) & ((np.abs(values) >= np.finfo(np.float32).tiny) | (values == 0))
    np.testing.assert_array_equal(out.view(np.uint16)[keep], x.view(np.uint16)[keep])
    assert np.isnan(out.astype(np.float32)[np.isnan(values)]).all()


def test_on_every_device_inside_shard_map():
    names, mesh = ("max", "gather_sum"), jax.sharding.Mesh(jax.devices(), ("d",))
    parts = [make_inputs(seed, rows=700, width=32) for seed in range(mesh.size)]
    evaluate = catalogue.compiled(names, implementation="native")
    program = jax.shard_map(evaluate, mesh=mesh, in_specs=jax.P("d"), out_specs=jax.P("d"))
    desired = catalogue.stack([catalogue.expected(names, part) for part in parts], np.concatenate)
    catalogue.assert_results(jax.jit(program)(catalogue.stack(parts, np.concatenate)), desired)


def test_other_tile_sizes(monkeypatch):
    tiles = tuning.Tiles(threads=64, lanes=4, wide_rows=4, edges_per_entry=2)
    monkeypatch.setattr(tuning, "TILES", tiles)
    check_every_pattern(("gather_sum",), on_a_grid(make_inputs(0, 501, SEGMENTS, width=40)))


def test_a_table_of_more_than_2_to_the_31_elements():
    """The untouched pages of the table take no memory."""
    rows, width = 2**21 + 2, 2**10
    table = np.frombuffer(mmap.mmap(-1, 2 * rows * width), np.float16).reshape(rows, width)
    table[-1], table[1] = np.arange(width), 7
    sources, ids, weights = np.int32([rows - 1, 1, rows - 1]), np.int32([0, 1, 1]), np.ones(3, "f2")

    @jax.jit
    def program(table, weights):
        def gather(weights):
            return jaxops.gather_reduce(
                table, sources, ids, 2, weights=weights, implementation="native"
            )

        out, pullback = jax.vjp(gather, weights)
        return out, *pullback(jnp.zeros_like(out).at[:, 5].set(1))

    out, gradient = program(jax.device_put(jnp.from_dlpack(table), jax.devices()[0]), weights)
    np.testing.assert_array_equal(out, [np.arange(width), np.arange(width) + 7])
    np.testing.assert_array_equal(gradient, [5, 7, 5])


@pytest.mark.skipif("not emulator.on_card()", reason="test_faults.py emulates these under ASan")
def test_every_seam():
    seams.main([])
