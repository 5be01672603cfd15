"""What the lowered program holds: which kernels, and which scatters."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops

from . import catalogue
from .catalogue import BASIC, DISTINCT, EVERY_OP, GATHERS, POOLS, REDUCTIONS, make_inputs

only_native = pytest.mark.parametrize("implementation", ["native"], indirect=True)
SCATTER = re.compile(r'"stablehlo\.scatter"(.*)\n\s*\^bb0\(%\w+: tensor<(\w+)')


def lower(function, inputs, platform="cpu"):
    return jax.jit(function).trace(inputs).lower(lowering_platforms=(platform,)).as_text()


def kernels(text):
    return re.findall(r"custom_call @(jaxops_\w+)", text)


def colliding_scatters(text):
    """The element types of the scatters whose indices may repeat."""
    return {dtype for head, dtype in SCATTER.findall(text) if "unique_indices = true" not in head}


def test_xla_is_always_available():
    assert set(jaxops.available_implementations()) in ({"xla"}, {"xla", "native"})


@pytest.mark.parametrize("name", [*REDUCTIONS, "std", "softmax", "argmax", *POOLS, *GATHERS])
def test_the_requested_implementation_runs(name, implementation):
    def value(inputs):
        return catalogue.call(name, inputs, implementation=implementation)

    assert bool(kernels(lower(value, make_inputs()))) == (implementation == "native")


@pytest.mark.parametrize("name", ["pool_sum", "pool_max", "broadcast", "gather_sum", "gather_max"])
def test_the_requested_implementation_runs_backward(name, implementation):
    inputs = make_inputs()
    inputs.ids.sort()
    function, operands = catalogue.as_function(name, inputs, implementation=implementation)
    pullback = jax.eval_shape(lambda: jax.vjp(function, *operands)[1])
    text = lower(lambda pullback: pullback(catalogue.cotangent(name, inputs)), pullback)
    assert bool(kernels(text)) == (implementation == "native")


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
def test_half_precision_never_reaches_a_scatter(names, rows, dtype):
    text = lower(catalogue.compiled(names), make_inputs(rows=rows, dtype=dtype), "cuda")
    assert not {dtype for _, dtype in SCATTER.findall(text)} & {"f16", "bf16"}


@pytest.mark.parametrize(
    "names, rows, platform",
    [(EVERY_OP, 24, "cuda"), (BASIC, 100_000, "cuda"), (BASIC, 20_011, "cpu")],
)
def test_deterministic_has_no_colliding_float_scatter(names, rows, platform):
    """The CPU lowers the same form, so that the tests below check what a GPU would run."""
    program = catalogue.compiled(names, deterministic=True, implementation="xla")
    found = colliding_scatters(lower(program, make_inputs(rows=rows), platform))
    assert not {dtype for dtype in found if not re.fullmatch(r"u?i\d+", dtype)}


@pytest.mark.parametrize("order", [np.asarray, np.sort], ids=["unsorted", "sorted"])
@pytest.mark.parametrize("names, rows", [(DISTINCT, 24), (BASIC, 20_011)], ids=["short", "long"])
@pytest.mark.usefixtures("quick_compiles")
def test_deterministic_values(names, rows, order):
    inputs = make_inputs(rows=rows)
    inputs = inputs._replace(ids=order(inputs.ids))
    inputs.x[inputs.ids < 0] = np.nan
    catalogue.check(names, inputs, deterministic=True, implementation="xla")


@pytest.mark.usefixtures("quick_compiles")
def test_deterministic_gives_the_same_bits_every_run(implementation):
    program = catalogue.compiled(BASIC, deterministic=True, implementation=implementation)
    inputs = make_inputs(rows=20_011)
    runs = [[np.asarray(a).tobytes() for a in jax.tree.leaves(program(inputs))] for _ in range(5)]
    assert runs[1:] == runs[:-1]
