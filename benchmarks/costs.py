"""What a function costs on devices that this machine lacks, from its arguments' shapes alone."""

import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax.extend.mlir import ir, passmanager

from benchmarks import compilers, hlo, traffic

DEVICES = 8

# Times are in microseconds. The two of a scatter are a fit to plain JAX's sums on an H200.
LAUNCH, HOST_SYNC = 2.0, 15.0
SCATTERED_ROW, SCATTERED_WORD = 30e-6, 1.6e-6
BYTES_PER_US = 3.35e6
TF32_FLOPS_PER_US = 4.0e8  # half precision has twice as many
# Autotuning needs a card. Without Triton, a product is one call of cuBLAS, which is easy to price.
_OPTIONS = {
    "xla_gpu_collect_cost_model_stats": True,
    "xla_gpu_enable_triton_gemm": False,
    "xla_gpu_autotune_level": 0,
}


class Estimate(NamedTuple):
    microseconds: float
    launches: int
    temporaries: int  # in bytes


def on_h100(function: Callable[..., Any], *arguments: Any) -> Estimate:
    """Prices the kernels that XLA compiles for an H100. It ignores queues of atomic operations."""
    compiled = compilers.lowered_for(compilers.h100(), function, *arguments).compile(_OPTIONS)
    module = hlo.Module(compiled.as_text())

    def microseconds(instruction: hlo.Instruction) -> float:
        launches, work = _kernels(module, instruction)
        return launches * LAUNCH + work + HOST_SYNC * (instruction.op == "conditional")

    launches = module.total(lambda instruction: _kernels(module, instruction)[0])
    temporaries = compiled.memory_analysis().temp_size_in_bytes
    return Estimate(module.total(microseconds), round(launches), temporaries)


def _kernels(module: hlo.Module, instruction: hlo.Instruction) -> tuple[float, float]:
    """How many kernels an instruction launches, and how long they run."""
    op, results, operands, attributes = instruction
    if op not in ("fusion", "copy", "custom-call", "sort"):
        return 0, 0
    parts = module.called(instruction, "calls")[0] if op == "fusion" else [instruction]
    for part in parts:
        target = "".join(re.findall(r'custom_call_target="(.*?)"', part.attributes)).lower()
        if "cublas" in target:
            return 1, _product(part)
        if part.op == "sort" or "sort" in target:
            # CUB's radix sort takes a pass for each byte of a key. XLA's own is a bitonic sort.
            bitonic = max(math.log2(max(operands[0].shape)) - 9, 1) ** 2 / 2
            passes = 4 if target else max(bitonic, 1)
            return passes, passes * 2 * hlo.nbytes(*part.operands) / BYTES_PER_US

    modelled = re.search(r'"exec_time_us":([\d.e+\-]+)', attributes)
    time = float(modelled[1]) if modelled else hlo.nbytes(*results, *operands) / BYTES_PER_US
    for part in parts:
        if part.op == "scatter":
            # XLA's model ignores atomic operations, and charges for rows that no index names.
            *_, indices, updates = part.operands
            untouched = max(hlo.nbytes(*results) - updates.nbytes, 0)
            atomics = indices.shape[0] * SCATTERED_ROW + updates.nbytes / 4 * SCATTERED_WORD
            time = max(time - 2 * untouched / BYTES_PER_US, atomics)
    return 1, time


def _product(call: hlo.Instruction) -> float:
    """The time of a cuBLAS call, which either its arithmetic or its memory traffic bounds."""
    (left, right, *_), out = call.operands, call.results[0]
    axes = re.findall(r'lhs_contracting_dimensions":\[(.*?)\]', call.attributes)[0]
    flops = 2 * out.size * math.prod(left.shape[int(axis)] for axis in re.findall(r"\d+", axes))
    moved = hlo.nbytes(left, right, out)
    return max(flops / (TF32_FLOPS_PER_US * 4 / left.itemsize), moved / BYTES_PER_US)


def tpu_indices(function: Callable[..., Any], *arguments: Any) -> int:
    """How many indices the program for a TPU gathers and scatters by.

    A loop's body counts once for each trip, and a conditional as its cheapest branch.
    """
    lowered = jax.jit(function).trace(*arguments).lower(lowering_platforms=("tpu",))
    module = lowered.compiler_ir()
    with module.context:  # XLA too would drop unused operations and merge equal ones
        passmanager.PassManager.parse("builtin.module(cse)").run(module.operation)
    functions = ir.SymbolTable(module.operation)

    def in_region(region: Any) -> int:
        return sum(in_op(op.operation) for op in region.blocks[0])

    def in_op(op: Any) -> int:
        if op.name in ("stablehlo.gather", "stablehlo.scatter"):
            shape = ir.ShapedType(op.operands[len(op.results)].type).shape
            vector = re.search(r"index_vector_dim = (\d+)", op.get_asm(use_local_scope=True))
            axis = int(vector[1]) if vector else 0  # MLIR does not print a field that is 0
            return math.prod(shape[:axis] + shape[axis + 1 :])
        if op.name == "func.call":
            return in_region(functions[op.attributes["callee"].value].regions[0])
        if op.name == "stablehlo.while":
            each = in_region(op.regions[1])
            return each and each * _trips(op)
        return (min if op.name == "stablehlo.case" else sum)(map(in_region, op.regions))

    return in_region(functions["main"].regions[0])


def _trips(loop: Any) -> int:
    """Those of a `scan`, whose condition is that a counter from 0 is less than a constant."""
    *_, end = loop.regions[0].blocks[0]
    test = end.operands[0].owner
    if getattr(test, "name", "") == "stablehlo.compare":
        bound = test.operands[1].owner
        if getattr(bound, "name", "") == "stablehlo.constant":
            return ir.DenseIntElementsAttr(bound.attributes["value"])[0]
    raise ValueError("the program has a loop with no fixed number of trips")


def bytes_sent(function: Callable[..., Any], *arguments: Any) -> float:
    """What each of `DEVICES` sends, if every argument and result is split over its first axis.

    The program is exported for a TPU and compiled for CPU devices, so XLA's partitioner splits it.
    """
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:DEVICES], ("d",))
    by_rows = jax.NamedSharding(mesh, jax.P("d"))
    types = compilers.types_on(by_rows, arguments)
    exported = compilers.exported_for("tpu", jax.jit(function, out_shardings=by_rows), *types)
    lowered = jax.jit(exported, out_shardings=by_rows).lower(*types)
    return traffic.bytes_sent(lowered.compile({"xla_backend_optimization_level": 0}))
