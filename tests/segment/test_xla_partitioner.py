"""Programs that XLA's own partitioner splits: those for several TPU chips, and exports."""

import functools

import jax
import numpy as np
import pytest
from jax import P
from jax.sharding import AbstractMesh, AxisType, NamedSharding

import jaxops

from . import catalogue
from .catalogue import EVERY_OP, make_inputs
from .test_overflow import every_op as checked_ops

INPUTS = make_inputs(rows=256, segments=16, width=4)


def vision(x):
    def block(x):
        shifted = jaxops.temporal_shift(x, 2)
        return jaxops.channel_shuffle(jaxops.pixel_shuffle(shifted, 2), 2)

    out, pullback = jax.vjp(block, x)
    return out, pullback(out)


# Every op and its gradient, several to a program.
PROGRAMS = {
    "+".join(names): (functools.partial(catalogue.evaluate, names), INPUTS)
    for names in (EVERY_OP[i : i + 8] for i in range(0, len(EVERY_OP), 8))
}
PROGRAMS["vision"] = vision, np.zeros((8, 16, 2, 2), np.float32)
PROGRAMS["overflow"] = jax.value_and_grad(checked_ops), INPUTS.weights, INPUTS.ids


def traced(name, mesh):
    """That program, with every argument split over its first axis."""
    function, *arguments = PROGRAMS[name]
    rows = NamedSharding(mesh, P("d"))
    types = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=rows), arguments)
    return jax.jit(function).trace(*types)


@pytest.mark.parametrize("name", PROGRAMS)
def test_only_the_overflow_check_calls_back_from_four_tpu_chips(name):
    mesh = AbstractMesh((4,), ("d",), (AxisType.Auto,))
    text = traced(name, mesh).lower(lowering_platforms=("tpu",)).as_text()
    assert "num_partitions = 4" in text
    assert "custom_call" not in text
    assert ("stablehlo.send" in text) == (name == "overflow")
