"""What XLA's GPU and TPU compilers make of the ops: `pytest -m compilers`."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from benchmarks import compilers
from tests.segment import catalogue
from tests.segment.catalogue import EVERY_OP, GATHERS, INTEGER
from tests.segment.lowering import shaped

from .compiling import cost

pytestmark = pytest.mark.compilers

ROWS, SEGMENTS, WIDTH = 1_000_000, 100_000, 64
HUB_LAUNCHES = 5  # what each large sum may take to find its hubs and add in their spare rows
# The TPU's compiler takes half a minute over a scatter of a million rows.
TPU_ROWS, TPU_SEGMENTS = 16_384, 2_048


def inputs(rows=ROWS, segments=SEGMENTS, width=WIDTH, dtype=np.float32):
    x, table = shaped(rows, width, dtype=dtype), shaped(segments, width, dtype=dtype)
    index = shaped(rows, dtype=np.int32)
    return catalogue.Inputs(x, table, shaped(rows, dtype=dtype), index, index, x, table)


def plain(name, inputs, is_sorted=False):
    """The reduction as a user of `jax.ops` writes it."""
    rows = inputs.weights[:, None] * inputs.table[inputs.sources] if name in GATHERS else inputs.x
    op = getattr(jax.ops, f"segment_{name.rpartition('_')[2]}")
    return op(rows, inputs.ids, len(inputs.table), is_sorted)


def with_backward(op):
    def function(inputs):
        def of(x, table, weights):
            return op(inputs._replace(x=x, table=table, weights=weights))

        out, pullback = jax.vjp(of, inputs.x, inputs.table, inputs.weights)
        return out, pullback(inputs.segment_probe)

    return function


@pytest.mark.parametrize("name", EVERY_OP)
def test_no_op_or_gradient_makes_a_gpu_wait_for_the_host(name):
    compiled = cost("H100", catalogue.compiled((name,)), inputs())
    assert compiled.kernels > 0
    assert compiled.branches == 0
    assert compiled.loops == compiled.text.count('"known_trip_count"')
    assert compiled.loops == 0 or name in ("matmul", *catalogue.CHUNKED, "gather_max", "gather_min")


@pytest.mark.parametrize(
    "shape", [(ROWS, SEGMENTS, 1), (262_144, 256, 128)], ids=["narrow", "long"]
)
@pytest.mark.parametrize("deterministic", [False, True])
def test_nor_do_the_other_forms(shape, deterministic):
    program = catalogue.compiled(
        ("pool_sum", "pool_max", "gather_sum"), deterministic=deterministic
    )
    compiled = cost("H100", program, inputs(*shape))
    assert compiled.branches == 0
    assert compiled.loops == compiled.text.count('"known_trip_count"')


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
@pytest.mark.parametrize("is_sorted", [False, True], ids=["unsorted", "sorted"])
@pytest.mark.parametrize("name", ["sum", "max", "min", "pool_max", "gather_sum", "gather_max"])
def test_a_gpu_runs_few_kernels_more_than_for_plain_jax(name, is_sorted, dtype):
    hint = {} if "pool" in name else {"indices_are_sorted": is_sorted}
    ops = functools.partial(catalogue.call, name, **hint), lambda i: plain(name, i, is_sorted)
    is_sum, row_per_edge = name.endswith("sum"), ROWS * WIDTH * np.dtype(dtype).itemsize
    for wrap in (lambda op: op, with_backward)[: 1 + (is_sum and dtype == np.float32)]:
        sums = 2 if wrap is with_backward and name in GATHERS else 1
        ours, theirs = (cost("H100", wrap(op), inputs(dtype=dtype)) for op in ops)
        assert (ours.branches, ours.loops) == (0, 0)
        assert ours.kernels <= theirs.kernels + (1 + sums * HUB_LAUNCHES if is_sum else 2)
        assert ours.temporaries < row_per_edge / 2


@pytest.mark.parametrize("in_order", [False, True])
@pytest.mark.parametrize("width, dtype", [(1, np.float32), (128, np.float32), (64, jnp.bfloat16)])
def test_a_small_sum_has_the_launches_of_plain_jax(width, dtype, in_order):
    def ours(inputs):
        return jaxops.segment_sum(inputs.x, jaxops.Segments(inputs.ids, 4_096, in_order))

    def theirs(inputs):  # which also adds half precision in float32
        return plain("sum", inputs._replace(x=inputs.x.astype(np.float32)), in_order).astype(dtype)

    operands = inputs(65_536, 4_096, width, dtype)
    assert cost("H100", ours, operands).kernels == cost("H100", theirs, operands).kernels


def test_the_reader_of_a_large_sum_cuts_off_its_spare_rows():
    """So XLA holds the table and a few indices, and no copy of the table."""
    compiled = cost("H100", lambda inputs: catalogue.call("sum", inputs).sum(0), inputs())
    assert compiled.temporaries < 1.6 * SEGMENTS * WIDTH * 4


@pytest.mark.parametrize("width", [4_096, 25_088])
@pytest.mark.parametrize("name", ["pool_sum", "pool_mean", "pool_max"])
def test_wide_rows_take_no_local_memory(name, width, tmp_path):
    operands = inputs(8_192, 512, width)
    lowered = compilers.lowered_for(compilers.h100(), catalogue.compiled((name,)), operands)
    dumps = {"xla_dump_emitter_re": "ptx|llvm", "xla_gpu_dump_llvmir": True}
    lowered.compile({"xla_dump_to": str(tmp_path), **dumps})
    code = [file.read_text() for file in tmp_path.glob("*.ptx")]
    assert code and not any(".local" in text for text in code)


@pytest.mark.parametrize("ties", ["split", "first"])
@pytest.mark.parametrize("segments", [20_000, 100], ids=["short", "long"])
@pytest.mark.parametrize("name", GATHERS[:3])
def test_a_gpu_holds_no_row_per_edge(name, segments, ties):
    compiled = cost("H100", catalogue.compiled((name,), ties=ties), inputs(segments=segments))
    assert compiled.temporaries < ROWS * WIDTH * 4 / 8


def test_a_gpu_holds_no_operand_of_a_dot_for_each_row():
    assert cost("H100", catalogue.compiled(("dot",)), inputs()).temporaries < 2 * ROWS * WIDTH * 4


def matmul(rows, inner, outer, dtype, segments=8):
    def both_passes(x, matrices, ids, probe):
        out, pullback = jax.vjp(lambda *own: jaxops.segment_matmul(*own, ids), x, matrices)
        return out, pullback(probe)

    shapes = (rows, inner), (segments, inner, outer), (rows, outer)
    x, matrices, probe = (shaped(*shape, dtype=dtype) for shape in shapes)
    return cost("H100", both_passes, x, matrices, shaped(rows, dtype=np.int32), probe)


@pytest.mark.parametrize("outer", [WIDTH, 3])
@pytest.mark.parametrize("segments", [SEGMENTS, 8])
def test_a_gpu_holds_no_copy_of_the_narrow_rows_of_a_matmul(segments, outer):
    assert matmul(ROWS, WIDTH, outer, np.float32, segments).temporaries < ROWS * WIDTH * 4 / 4


@pytest.mark.parametrize("rows, products", [(64, 1), (16_384, 7)])
def test_a_gpu_multiplies_by_experts_in_a_few_products(rows, products):
    compiled = matmul(rows, 2_048, 4_096, jnp.bfloat16)
    assert (compiled.loops, compiled.branches) == (0, 0)
    assert compiled.kernels <= 3 * (3 * products + 5)
    matrices, both_sides = 8 * 2_048 * 4_096 * 2, rows * (2_048 + 4_096) * 2
    assert compiled.temporaries < matrices + 2 * both_sides


def test_a_gpu_stores_rows_of_half_precision_without_atomic_operations():
    compiled = matmul(ROWS, WIDTH, WIDTH, jnp.bfloat16)
    stores = re.findall(rf"bf16\[{ROWS},{WIDTH}\]\S* scatter\(.*", compiled.text)
    assert len(stores) == 2 and all("unique_indices=true" in store for store in stores)


def test_a_gpu_finds_the_winners_of_a_max_among_values_in_memory():
    def loss(x, ids):
        return jaxops.gather_reduce(x * x, ids, ids, SEGMENTS, reduce="max").sum()

    operands = inputs(dtype=jnp.bfloat16)
    text = cost("H100", jax.grad(loss), operands.table, operands.ids).text
    scatters = [body for body in text.split("\n\n") if " scatter(" in body]
    assert len(scatters) >= 3
    assert not any(re.search(r"= b?f\d+\S* multiply\(", body) for body in scatters)


@pytest.mark.parametrize("name", [name for name in EVERY_OP if not name.startswith("pool")])
def test_every_op_and_gradient_compiles_for_a_tpu(name):
    compiled = cost("v5e", catalogue.compiled((name,)), inputs(2_048, 256, 8))
    assert compiled.kernels > (name not in INTEGER)
    assert compiled.branches == 0 or name == "matmul"


@pytest.mark.parametrize("segments", [TPU_SEGMENTS, 16], ids=["short", "long"])
@pytest.mark.parametrize("name", ["sum", "prod", "max", "pool_min", "gather_sum"])
def test_a_tpu_scatters_the_rows_once(name, segments):
    operands = inputs(TPU_ROWS, segments, 128)
    ours = cost("v5e", functools.partial(catalogue.call, name), operands)
    theirs = cost("v5e", functools.partial(plain, name), operands)
    assert [size for size in ours.scattered if size >= TPU_ROWS] == [TPU_ROWS * 128]
    assert ours.temporaries <= theirs.temporaries + 2 * segments * 128 * 4


@pytest.mark.parametrize("device", ["H100", "v5e"])
@pytest.mark.parametrize("data_format", ["NCHW", "NHWC"])
def test_the_vision_ops_and_their_gradients_only_move_data(device, data_format):
    def both_passes(x, ids):
        def block(x):
            shifted = jaxops.temporal_shift(x, 8, data_format=data_format)
            packed = jaxops.temporal_shift(shifted, data_format=data_format, segment_ids=ids)
            return jaxops.channel_shuffle(
                jaxops.pixel_shuffle(packed, 2, data_format), 2, data_format
            )

        out, pullback = jax.vjp(block, x)
        return out, pullback(out)

    compiled = cost(device, both_passes, shaped(16, 32, 32, 32), shaped(16, dtype=np.int32))
    assert (compiled.scattered, compiled.branches, compiled.loops) == ([], 0, 0)
    assert " gather(" not in compiled.text
