"""What XLA's GPU compiler makes of whole layers that run in chunks: `pytest -m compilers`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from benchmarks.suites import messages

from .compiling import cost

pytestmark = pytest.mark.compilers


def temporaries(model, graph, propagate):
    found = {}

    def arrays():
        problem, found["function"], *constants = model(graph)
        index = jnp.zeros(graph.rows, np.int32)
        return problem.inputs, problem.cotangent, (*constants, index, index)

    def with_backward(inputs, cotangent, constants):
        out, pullback = jax.vjp(lambda *a: found["function"](propagate, *a, *constants), *inputs)
        return out, pullback(cotangent)

    return cost("H100", with_backward, *jax.eval_shape(arrays)).temporaries


@pytest.mark.parametrize(
    "model, graph",
    [
        (messages.relu, messages.GRAPH),
        (messages.edge_mlp, messages.GRAPH),
        (messages.force_field, messages.CRYSTAL),
    ],
    ids=["relu", "edge MLP", "force field"],
)
def test_chunks_take_a_tenth_of_the_temporaries(model, graph):
    forms = jaxops.gather_map_reduce, messages.unchunked
    ours, plain = (temporaries(model, graph.times(10), form) for form in forms)
    assert ours < plain / 10
