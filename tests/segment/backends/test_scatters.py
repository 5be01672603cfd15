"""XLA's scatters: none in half precision, and none that race under `deterministic=True`."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxops._backends import indexing
from jaxops._backends.xla import combining, runs
from tests.segment import catalogue
from tests.segment.catalogue import BASIC, DISTINCT, EVERY_OP, make_inputs
from tests.segment.lowering import lowered

SCATTER = re.compile(r'"stablehlo\.scatter"(.*)\n\s*\^bb0\(%\w+: tensor<(\w+)')


def colliding_scatters(text):
    """The element types of the scatters whose indices may repeat."""
    return {dtype for head, dtype in SCATTER.findall(text) if "unique_indices = true" not in head}


def test_the_scatter_search_finds_those_of_jax_ops():
    inputs = make_inputs(dtype=jnp.bfloat16)
    text = lowered("cuda", lambda inputs: jax.ops.segment_sum(inputs.x, inputs.ids, 8), inputs)
    assert colliding_scatters(text) == {"bf16"}


@pytest.mark.parametrize(
    "names, rows, dtype", [(EVERY_OP, 24, jnp.bfloat16), (BASIC, 100_000, jnp.float16)]
)
@pytest.mark.slow
def test_half_precision_never_reaches_a_scatter(names, rows, dtype):
    text = lowered("cuda", catalogue.compiled(names), make_inputs(rows=rows, dtype=dtype))
    assert not {dtype for _, dtype in SCATTER.findall(text)} & {"f16", "bf16"}


@pytest.mark.parametrize(
    "names, rows, platform",
    [(EVERY_OP, 24, "cuda"), (BASIC, 100_000, "cuda"), (BASIC, 20_011, "cpu")],
)
@pytest.mark.slow
def test_deterministic_has_no_colliding_float_scatter(names, rows, platform):
    """The CPU lowers the same form, so that the tests below check what a GPU would run."""
    program = catalogue.compiled(names, deterministic=True, implementation="xla")
    found = colliding_scatters(lowered(platform, program, make_inputs(rows=rows)))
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
