"""NaN and infinity: where they must spread, and where they must not."""

import itertools

import jax
import numpy as np
import pytest

import jaxops
from tests.segment import catalogue
from tests.segment.catalogue import (
    EVERY_OP,
    GATHERS,
    PER_ROW,
    POOLS,
    ROWS,
    SEGMENTS,
    check,
    make_inputs,
)

EXTREMES = ("max", "min", "argmax", "argmin", "pool_max", "pool_min")
MOVING = (*catalogue.SORTING, *catalogue.PLACING)
SORTED = np.repeat(np.arange(SEGMENTS, dtype=np.int32), ROWS // SEGMENTS)
both_orders = pytest.mark.parametrize(
    "ids", [SORTED, SORTED.reshape(SEGMENTS, -1).T.ravel()], ids=["sorted", "interleaved"]
)


def run(inputs, implementation):
    return catalogue.compiled(EVERY_OP, implementation=implementation)(inputs)


def check_some(names, inputs, implementation):
    """Checks `names` only, but shares the program that holds every op."""
    results = run(inputs, implementation)
    actual = {name: results[name] for name in names}
    catalogue.assert_results(actual, catalogue.expected(names, inputs))


def outside(indices):
    return (indices < 0) | (indices >= SEGMENTS)


@pytest.mark.parametrize("poison", [np.nan, np.inf, -np.inf])
def test_padding_adds_nothing_and_gets_exactly_no_gradient(poison, implementation):
    inputs = make_inputs()
    rows, edges = outside(inputs.ids), outside(inputs.ids) | outside(inputs.sources)
    inputs.x[rows] = inputs.weights[edges] = poison
    results = check(EVERY_OP, inputs, implementation=implementation)
    for name, arrays in results.items():
        if catalogue.operand_names(name) == ("x",):
            np.testing.assert_array_equal(np.asarray(arrays[1])[rows], 0, name)
        if name in GATHERS:
            np.testing.assert_array_equal(np.asarray(arrays[2])[edges], 0, name)


@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_cotangents_of_padding_and_of_empty_segments_go_nowhere(poison, implementation):
    inputs = make_inputs()
    inputs.row_probe[outside(inputs.ids)] = inputs.segment_probe[2] = poison
    check(EVERY_OP, inputs, implementation=implementation)


@pytest.mark.parametrize("row", [0, SEGMENTS - 1])
def test_a_table_row_that_only_padding_names_is_never_read(row, implementation):
    inputs = make_inputs()
    inputs.ids[inputs.ids == row] = inputs.sources[inputs.sources == row] = 1
    inputs.sources[outside(inputs.ids)] = row
    inputs.table[row] = np.nan
    check(EVERY_OP, inputs, implementation=implementation)


@both_orders
@pytest.mark.parametrize("places", [[0], [1], [2], [0, 2]], ids=str)
def test_nan_spreads_and_wins_wherever_it_stands(places, ids, implementation):
    inputs = make_inputs()._replace(ids=ids)
    inputs.x[np.flatnonzero(ids == 4)[places], 1] = np.nan
    check_some(("sum", "mean", *EXTREMES, *POOLS, *MOVING), inputs, implementation)


@both_orders
def test_nan_in_the_table_spreads_along_its_edges(ids, implementation):
    inputs = make_inputs()._replace(ids=ids)
    inputs.table[inputs.sources[0], 1] = np.nan
    check_some((*GATHERS, "broadcast"), inputs, implementation)


@both_orders
@pytest.mark.parametrize("poison", [np.nan, np.inf])
@pytest.mark.parametrize("segment", [0, 4, SEGMENTS - 1])
def test_other_segments_do_not_notice_a_bad_one(segment, poison, ids, implementation):
    inputs = make_inputs()._replace(ids=ids)
    clean = run(inputs, implementation)
    x = np.where((ids == segment)[:, None], np.float32(poison), inputs.x)
    dirty = run(inputs._replace(x=x), implementation)
    for name in EVERY_OP:
        if catalogue.operand_names(name) == ("x",):
            owners = (ids if name in PER_ROW else np.arange(SEGMENTS), ids)
            for a, b, owner in zip(dirty[name], clean[name], owners, strict=True):
                others = owner != segment
                catalogue.assert_close(np.asarray(a)[others], np.asarray(b)[others], label=name)


@pytest.mark.parametrize("name", ["max", "min"])
def test_extreme_of_nan_in_every_order(name, implementation):
    x = np.float32(list(itertools.permutations([2, np.nan, 8])))
    ids = np.repeat(np.arange(len(x)), 3)
    out = getattr(jaxops, f"segment_{name}")(x.ravel(), ids, implementation=implementation)
    np.testing.assert_array_equal(out, [np.nan] * 6)


@both_orders
@pytest.mark.parametrize("infinity", [np.inf, -np.inf])
def test_an_infinite_extreme_is_not_an_empty_segment(infinity, ids, implementation):
    inputs = make_inputs()._replace(ids=ids)
    inputs.x[ids == 4] = infinity
    check_some(("sum", "mean", "cumsum", *EXTREMES, *POOLS, *MOVING), inputs, implementation)


@pytest.mark.parametrize("reduce", ["max", "min"])
def test_an_infinite_gathered_extreme_is_not_an_empty_segment(reduce, implementation):
    x, edges = np.float32([np.inf, -np.inf]), np.int32([0, 1])
    out = jaxops.gather_reduce(x, edges, edges, 3, reduce=reduce, implementation=implementation)
    np.testing.assert_array_equal(out, [np.inf, -np.inf, 0])


@both_orders
def test_masking_with_minus_infinity(ids, implementation):
    inputs = make_inputs()._replace(ids=ids)
    inputs.x[ids == 4] = inputs.x[0] = -np.inf
    check_some(("softmax", "log_softmax", "logsumexp"), inputs, implementation)


@both_orders
def test_large_logits_keep_their_digits(ids, implementation):
    inputs = make_inputs()._replace(ids=ids)
    inputs.x[ids == 4] += 1e4
    inputs.x[ids == 5] -= 1e4
    check_some(("softmax", "log_softmax", "logsumexp"), inputs, implementation)


def test_logsumexp_of_infinity_is_infinity(implementation):
    inputs = make_inputs()._replace(ids=SORTED)
    inputs.x[0] = np.inf
    np.testing.assert_array_equal(run(inputs, implementation)["logsumexp"][0][0], np.inf)


@both_orders
def test_zeros_and_equal_rows(ids, implementation):
    inputs = make_inputs()._replace(ids=ids)
    inputs.x[ids == 4] = inputs.x[0] = inputs.weights[::2] = 0
    inputs.x[np.flatnonzero(ids == 5)[:2]] = -0.0
    inputs.x[ids == 6] = 3
    check(EVERY_OP, inputs, implementation=implementation)


@both_orders
def test_std_of_equal_rows_is_zero_even_where_their_mean_rounds(ids, implementation):
    inputs = make_inputs()._replace(ids=ids)
    out, gradient = run(inputs._replace(x=inputs.table[ids]), implementation)["std"]
    np.testing.assert_array_equal(out, 0)
    np.testing.assert_array_equal(gradient, 0)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["softmax", "log_softmax", "std", "prod"])
@pytest.mark.usefixtures("quick_compiles")
def test_second_derivatives_of_degenerate_segments_are_finite(name, implementation):
    x = np.float32([0, 0, 1, 2, np.nan])
    x[:2] = -np.inf if "softmax" in name else 0
    function = getattr(jaxops, f"segment_{name}")

    def loss(x):
        out = function(x, np.int32([0, 0, 2, 2, -1]), 3, implementation=implementation)
        return (jax.numpy.where(out > -np.inf, out, 0) ** 2).sum()

    direction = np.float32([1, 2, 3, 4, 5])
    assert np.isfinite(jax.jit(lambda x: jax.jvp(jax.grad(loss), (x,), (direction,)))(x)).all()


def test_rows_at_infinity_share_the_gradient(backend):
    @jax.jit
    def gradients(x):
        ops = (jaxops.segment_logsumexp, jaxops.segment_log_softmax)
        return [jax.grad(lambda x, op=op: op(x, [0, 0, 0], 1, **backend)[0])(x) for op in ops]

    results = gradients(np.float32([np.inf, 1, np.inf]))
    assert [array.tolist() for array in results] == [[0.5, 0, 0.5], [0.5, 0, -0.5]]
