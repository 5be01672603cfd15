"""Every op and its gradient as a few sharded programs, to compile for absent devices."""

import functools

import jax
import numpy as np
from jax import P
from jax.sharding import NamedSharding

import jaxops
from tests.segment import catalogue
from tests.segment.catalogue import EVERY_OP, make_inputs
from tests.segment.checked import every_op as checked_ops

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


# Between them these use the partitioner for a kernel, a table's gradient and a loop over chunks.
PARTITIONED = ("sum", "gather_sum", "gather_chunked")
