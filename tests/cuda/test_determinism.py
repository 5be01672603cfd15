"""Which calls give the same bits whatever order the threads run in."""

import functools

import jax
import numpy as np
import pytest

import jaxops
from jaxops._calls.call import check_call
from jaxops._common import steps
from jaxops._dispatch import Context
from jaxops._kernels import total
from tests.segment import catalogue
from tests.segment.catalogue import make_inputs

from . import emulator

pytestmark = [pytest.mark.emulated, pytest.mark.usefixtures("cuda", "quick_compiles")]

SEGMENTS = 12
sizes = pytest.mark.parametrize("rows, width", [(13_000, 1), (3_000, 128)])


def is_repeatable(program, *arguments):
    def bits(order):
        results = emulator.in_order(order, program, *arguments)
        return tuple(np.asarray(array).tobytes() for array in jax.tree.leaves(results))

    return len(set(map(bits, range(4)))) == 1


@sizes
def test_sorted_ids_with_padding_anywhere(rows, width):
    inputs, rng = make_inputs(rows=rows, segments=SEGMENTS, width=width), np.random.default_rng(0)
    ids = np.sort(SEGMENTS * rng.random(rows) ** 4).astype(np.int32)
    ids[rng.random(rows) < 0.3], ids[100 : rows // 3] = -1, SEGMENTS
    names = ("sum", "mean", "var", "softmax", "gather_sum")
    program = jax.jit(lambda i: [catalogue.call(n, i, implementation="native") for n in names])
    assert is_repeatable(program, inputs._replace(ids=ids))
    assert is_repeatable(program, inputs._replace(ids=jaxops.Segments(ids, SEGMENTS, True)))


@sizes
def test_deterministic_with_any_ids_even_under_a_false_hint(rows, width):
    inputs = make_inputs(rows=rows, segments=SEGMENTS, width=width)
    inputs.x[inputs.ids < 0] = np.nan
    names = ("sum", "max", "var", "softmax", "broadcast", "gather_mean", "gather_max")
    options = {"implementation": "native", "deterministic": True}
    catalogue.check(names, inputs, **options)
    assert is_repeatable(catalogue.compiled(names, **options), inputs)
    hinted = catalogue.compiled(("sum",), indices_are_sorted=True, **options)
    assert is_repeatable(hinted, inputs)


def test_the_order_shows_in_an_unsorted_sum(no_card):
    """Otherwise the tests above would prove nothing."""
    inputs = make_inputs(rows=3_000, segments=SEGMENTS, width=128)
    assert not is_repeatable(catalogue.compiled(("sum",), implementation="native"), inputs)


REPEATABLE = {"implementation": "native", "deterministic": True}
SORTED = make_inputs(width=4)._replace(ids=jaxops.Segments.from_lengths([9, 0, 5, *[1] * 5], 24))


def sorts(function, *arguments):
    return "stablehlo.sort" in jax.jit(function).lower(*arguments).as_text()


def test_deterministic_is_free_for_segments_that_are_sorted_by_construction():
    def program(i):
        names = ("sum", "mean", "std", "logsumexp", "softmax", "log_softmax", "broadcast")
        options = {"reduce": "weighted_mean", "weights": i.weights, **REPEATABLE}
        return (
            catalogue.evaluate(names, i, **REPEATABLE),
            jax.grad(lambda x: jaxops.segment_normalize(x, i.ids, **REPEATABLE).sum())(i.x),
            jaxops.segment_sum(i.x.T, i.ids, axis=1, **REPEATABLE),
            jaxops.gather_reduce(i.table, i.sources, i.ids, **options),
        )

    assert not sorts(program, SORTED)
    assert sorts(
        lambda i: catalogue.call("sum", i, **REPEATABLE), SORTED._replace(ids=SORTED.ids.ids)
    )


@pytest.mark.parametrize(
    "body, is_other",
    [
        (steps.total, False),
        (lambda ctx, x, g: steps.total(ctx, x, g.replace(ids=g.ids % 2)), True),
        (lambda ctx, x, g: ctx.run(total(g, x))[0], False),
        (lambda ctx, x, g: ctx.run(total(g, x).replace(ids=g.ids % 2))[0], True),
    ],
)
def test_an_op_on_other_ids_sorts_them_without_being_told(body, is_other):
    def op(x, segments):
        return check_call(Context("op", **REPEATABLE), x, segments, None).apply(body)

    assert sorts(op, SORTED.x, SORTED.ids) == is_other


def test_clipped_ids_are_sorted_anew():
    """Padding moves into the first segment, wherever it stood."""
    assert sorts(functools.partial(catalogue.call, "sum", mode="clip", **REPEATABLE), SORTED)


def test_segments_that_a_caller_has_shuffled_give_right_and_accurate_sums_from_their_ids():
    rows = 2**16
    ids = jaxops.Segments.from_lengths([rows // 2] * 2).ids
    shuffled = jaxops.Segments.from_ids(ids[np.arange(rows).reshape(2, -1).T.ravel()], 2)
    sums = jaxops.segment_sum(np.full(rows, 0.1, np.float32), shuffled, **REPEATABLE)
    np.testing.assert_allclose(sums, [0.1 * rows / 2] * 2, rtol=1e-5)
