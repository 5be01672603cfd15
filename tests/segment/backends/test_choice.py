"""Which back end a call is lowered to."""

import os
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest
from jax.experimental import compute_on

import jaxops
from jaxops._backends.cpu import CPU
from tests.segment import catalogue
from tests.segment.catalogue import EVERY_OP, GATHERS, POOLS, REDUCTIONS, SORTING, make_inputs
from tests.segment.lowering import lowered

only_native = pytest.mark.parametrize("implementation", ["native"], indirect=True)
on_the_cpu = pytest.mark.parametrize("implementation", ["xla", "native"], indirect=True)


def kernels(text):
    return re.findall(r"custom_call @(jaxops_\w+)", text)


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

    assert bool(kernels(lowered("cpu", value, make_inputs()))) == (implementation == "native")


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
    text = lowered("cpu", lambda pullback: pullback(catalogue.cotangent(name, inputs)), pullback)
    assert bool(kernels(text)) == (implementation == "native")


@pytest.mark.slow
def test_xla_holds_no_native_kernel_in_any_op():
    assert not kernels(
        lowered("cpu", catalogue.compiled(EVERY_OP, implementation="xla"), make_inputs())
    )


@only_native
@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16, jnp.float32])
def test_the_default_is_native_on_the_cpu_only(dtype, implementation):
    inputs = make_inputs(rows=4096, width=32, dtype=dtype)
    program = catalogue.compiled(("pool_sum", "max", "gather_sum"))
    assert kernels(lowered("cpu", program, inputs))
    assert not kernels(lowered("cuda", program, inputs))


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_native_off_the_cpu_raises(platform):
    with pytest.raises(ValueError, match="native"):
        lowered(platform, catalogue.compiled(("sum",), implementation="native"), make_inputs())


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_host_offload_brings_no_cpu_handler_into_another_program(platform):
    offload = getattr(compute_on, "compute_on2", compute_on.compute_on)  # renamed in JAX 0.12
    on_host = offload(compute_type="device_host", out_memory_spaces=jax.memory.Space.Device)
    offloaded = on_host(lambda inputs: catalogue.call("sum", inputs))
    assert not kernels(lowered(platform, offloaded, make_inputs(rows=4096)))
