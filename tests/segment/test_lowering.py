"""What the lowered program holds: which kernels, and which scatters."""

import os
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import compute_on

import jaxops
from jaxops._backends import indexing
from jaxops._backends.cpu import CPU
from jaxops._backends.xla import combining, runs

from . import catalogue
from .catalogue import BASIC, DISTINCT, EVERY_OP, GATHERS, POOLS, REDUCTIONS, SORTING, make_inputs

only_native = pytest.mark.parametrize("implementation", ["native"], indirect=True)
on_the_cpu = pytest.mark.parametrize("implementation", ["xla", "native"], indirect=True)
SCATTER = re.compile(r'"stablehlo\.scatter"(.*)\n\s*\^bb0\(%\w+: tensor<(\w+)')


def lower(function, inputs, platform="cpu"):
    return jax.jit(function).trace(inputs).lower(lowering_platforms=(platform,)).as_text()


def kernels(text):
    return re.findall(r"custom_call @(jaxops_\w+)", text)


def colliding_scatters(text):
    """The element types of the scatters whose indices may repeat."""
    return {dtype for head, dtype in SCATTER.findall(text) if "unique_indices = true" not in head}


def test_the_kernels_work_wherever_a_compiler_could_have_built_them():
    """Without this, a failed build would only make the tests of the kernels skip."""
    compilers = [os.environ["CXX"]] if "CXX" in os.environ else ["c++", "g++", "clang++"]
    if any(map(is_compiler, compilers)) and sys.platform != "win32":
        assert CPU.unavailable_reason() is None
    built = CPU.unavailable_reason() is None
    assert jaxops.available_implementations() == (("native", "xla") if built else ("xla",))


def is_compiler(command):
    return not subprocess.run(f"{command} --version", shell=True, capture_output=True).returncode


@pytest.mark.parametrize("name", [*REDUCTIONS, "std", "softmax", "argmax", *POOLS, *GATHERS])
def test_the_requested_implementation_runs(name, implementation):
    def value(inputs):
        return catalogue.call(name, inputs, implementation=implementation)

    assert bool(kernels(lower(value, make_inputs()))) == (implementation == "native")


@pytest.mark.parametrize("name", SORTING)
@on_the_cpu
def test_the_requested_implementation_sorts(name, implementation):
    test_the_requested_implementation_runs(name, implementation)


@pytest.mark.parametrize("name", ["pool_sum", "pool_max", "broadcast", "gather_sum", "gather_max"])
@on_the_cpu
def test_the_requested_implementation_runs_backward(name, implementation):
    inputs = make_inputs()
    inputs.ids.sort()
    function, operands = catalogue.as_function(name, inputs, implementation=implementation)
    pullback = jax.eval_shape(lambda: jax.vjp(function, *operands)[1])
    text = lower(lambda pullback: pullback(catalogue.cotangent(name, inputs)), pullback)
    assert bool(kernels(text)) == (implementation == "native")


@pytest.mark.slow
def test_xla_holds_no_native_kernel_in_any_op():
    assert not kernels(lower(catalogue.compiled(EVERY_OP, implementation="xla"), make_inputs()))


@only_native
@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16, jnp.float32])
def test_the_default_is_native_on_the_cpu_only(dtype, implementation):
    inputs = make_inputs(rows=4096, width=32, dtype=dtype)
    program = catalogue.compiled(("pool_sum", "max", "gather_sum"))
    assert kernels(lower(program, inputs))
    assert not kernels(lower(program, inputs, "cuda"))


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_native_off_the_cpu_raises(platform):
    with pytest.raises(ValueError, match="native"):
        lower(catalogue.compiled(("sum",), implementation="native"), make_inputs(), platform)


def test_the_scatter_search_finds_those_of_jax_ops():
    inputs = make_inputs(dtype=jnp.bfloat16)
    text = lower(lambda inputs: jax.ops.segment_sum(inputs.x, inputs.ids, 8), inputs, "cuda")
    assert colliding_scatters(text) == {"bf16"}


@pytest.mark.parametrize(
    "names, rows, dtype", [(EVERY_OP, 24, jnp.bfloat16), (BASIC, 100_000, jnp.float16)]
)
@pytest.mark.slow
def test_half_precision_never_reaches_a_scatter(names, rows, dtype):
    text = lower(catalogue.compiled(names), make_inputs(rows=rows, dtype=dtype), "cuda")
    assert not {dtype for _, dtype in SCATTER.findall(text)} & {"f16", "bf16"}


@pytest.mark.parametrize(
    "names, rows, platform",
    [(EVERY_OP, 24, "cuda"), (BASIC, 100_000, "cuda"), (BASIC, 20_011, "cpu")],
)
@pytest.mark.slow
def test_deterministic_has_no_colliding_float_scatter(names, rows, platform):
    """The CPU lowers the same form, so that the tests below check what a GPU would run."""
    program = catalogue.compiled(names, deterministic=True, implementation="xla")
    found = colliding_scatters(lower(program, make_inputs(rows=rows), platform))
    assert not {dtype for dtype in found if not re.fullmatch(r"u?i\d+", dtype)}


@pytest.mark.parametrize("order", [np.asarray, np.sort], ids=["unsorted", "sorted"])
@pytest.mark.parametrize("names, rows", [(DISTINCT, 24), (BASIC, 20_011)], ids=["short", "long"])
@pytest.mark.usefixtures("quick_compiles")
@pytest.mark.slow
def test_deterministic_values(names, rows, order):
    inputs = make_inputs(rows=rows)
    inputs = inputs._replace(ids=order(inputs.ids))
    inputs.x[inputs.ids < 0] = np.nan
    catalogue.check(names, inputs, deterministic=True, implementation="xla")


@pytest.mark.parametrize("deterministic", [True, False])
@pytest.mark.usefixtures("quick_compiles")
@pytest.mark.slow
def test_deterministic_gives_the_same_bits_however_scatters_are_ordered(deterministic, monkeypatch):
    """A CPU never races, so this stands in for a GPU by running every scatter backwards."""
    inputs, forwards = make_inputs(rows=2_011), indexing.scatter

    def backwards(op, table, index, rows, **promises):
        return forwards(op, table, jnp.flip(index, -1), jnp.flip(rows, index.ndim - 1))

    def bits():
        options = {"deterministic": deterministic, "implementation": "xla"}
        program = jax.jit(
            lambda inputs: catalogue.evaluate(("sum", "gather_sum"), inputs, **options)
        )
        return [np.asarray(array).tobytes() for array in jax.tree.leaves(program(inputs))]

    first = bits()
    for module in (combining, runs):
        monkeypatch.setattr(module, "scatter", backwards)
    assert (bits() == first) == deterministic


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_host_offload_brings_no_cpu_handler_into_another_program(platform):
    offload = getattr(compute_on, "compute_on2", compute_on.compute_on)  # renamed in JAX 0.12
    on_host = offload(compute_type="device_host", out_memory_spaces=jax.memory.Space.Device)
    offloaded = on_host(lambda inputs: catalogue.call("sum", inputs))
    assert not kernels(lower(offloaded, make_inputs(rows=4096), platform))
