"""Identities that hold for any ids and data."""

import jax
import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from tests.segment import catalogue
from tests.segment.catalogue import (
    EVERY_OP,
    GATHERS,
    PER_ROW,
    ROWS,
    SEGMENTS,
    WIDTH,
    assert_close,
    make_inputs,
)


@st.composite
def any_inputs(draw):
    """Small integers as data, so that ties and zeros are common."""
    indices = arrays(np.int32, ROWS, elements=st.integers(-2, SEGMENTS + 1))
    order = draw(st.sampled_from([np.asarray, np.sort]))

    def numbers(*shape):
        return np.float32(draw(arrays(np.int8, shape, elements=st.integers(-2, 2))))

    return make_inputs(draw(st.integers(0, 99)))._replace(
        x=numbers(ROWS, WIDTH),
        table=numbers(SEGMENTS, WIDTH),
        weights=numbers(ROWS),
        ids=order(draw(indices)),
        sources=draw(indices),
    )


def run(inputs, implementation):
    program = catalogue.compiled(EVERY_OP, implementation=implementation)
    return jax.tree.map(np.float64, program(inputs))


@given(inputs=any_inputs())
def test_every_op_matches_the_reference(inputs, implementation):
    catalogue.check(EVERY_OP, inputs, implementation=implementation)


@given(inputs=any_inputs())
def test_adjoint_identity(inputs, implementation):
    """<A x, y> = <x, A^T y>, for each operand that an op is linear in."""
    results = run(inputs, implementation)
    for name in ("sum", "mean", "cumsum", "broadcast", "pool_mean", "gather_sum", "gather_mean"):
        out, *gradients = results[name]
        left = np.vdot(out, catalogue.cotangent(name, inputs))
        for field, gradient in zip(catalogue.operand_names(name), gradients, strict=True):
            right = np.vdot(getattr(inputs, field), gradient)
            np.testing.assert_allclose(left, right, rtol=1e-5, atol=1e-4, err_msg=name)


@given(inputs=any_inputs(), order=st.permutations(range(ROWS)))
def test_the_order_of_rows_does_not_matter(inputs, order, implementation):
    fields = ("x", "weights", "ids", "sources", "row_probe")
    shuffled = inputs._replace(**{field: getattr(inputs, field)[order] for field in fields})
    before, after = run(inputs, implementation), run(shuffled, implementation)
    for name in set(EVERY_OP) - {
        "argmax",
        "argmin",
        "cumsum",
        "decayed",
        "rank",
        *catalogue.PLACING,
    }:
        out = before[name][0]
        assert_close(after[name][0], out[order] if name in PER_ROW else out, label=name)


@given(inputs=any_inputs())
def test_gather_reduce_equals_gathering_and_then_reducing(inputs, implementation):
    real = (inputs.sources >= 0) & (inputs.sources < SEGMENTS)
    messages = inputs.weights[:, None] * inputs.table[inputs.sources % SEGMENTS]
    unfused = inputs._replace(x=messages, ids=np.where(real, inputs.ids, -1))
    fused, pooled = run(inputs, implementation), run(unfused, implementation)
    for gather, pool in zip(GATHERS, (*catalogue.POOLS, "std", "sum"), strict=True):
        assert_close(fused[gather][0], pooled[pool][0], label=gather)
