"""Inputs large enough to be split into chunks of rows and tiles of columns."""

import functools

import jax
import numpy as np
import pytest

import jaxops
from tests.segment import catalogue
from tests.segment.catalogue import make_inputs

pytestmark = pytest.mark.slow

ROWS, SEGMENTS = 30_011, 503
NAMES = ("sum", "max", "softmax", "gather_sum", "gather_min")


def skewed(rng):
    return np.sort((SEGMENTS * rng.random(ROWS) ** 8).astype(int))


def with_padding(rng):
    ids = np.where(rng.random(ROWS) < 0.1, rng.choice([-1, SEGMENTS], ROWS), skewed(rng))
    ids[:50] = ids[9_000:19_000] = ids[-50:] = -1
    return ids


PATTERNS = {
    "skewed": skewed,
    "one giant segment": lambda rng: np.r_[0, np.full(ROWS - 2, 250), SEGMENTS - 1],
    "mostly empty": lambda rng: np.sort(rng.choice([7, 8, 300, 480], ROWS)),
    "short runs": lambda rng: np.r_[
        np.sort(rng.integers(SEGMENTS, size=3_000)), [-1] * (ROWS - 3_000)
    ],
    "sorted with padding": with_padding,
    "unsorted": lambda rng: rng.permutation(with_padding(rng)),
    # Every chunk is sorted in itself, and only one of the seams between chunks is not.
    "two sorted halves": lambda rng: np.roll(skewed(rng), 2**14),
    "last row out of order": lambda rng: np.r_[skewed(rng)[:-1], 0],
}


def large_inputs(pattern, width, dtype=np.float32):
    """Operands on a coarse grid: float32 sums of them are exact, and long segments have ties."""
    inputs = make_inputs(rows=ROWS, segments=SEGMENTS, width=width)
    ids = PATTERNS[pattern](np.random.default_rng(0)).astype(np.int32)
    floats = {
        field: (np.round(8 * array) / 8).astype(dtype)
        for field, array in inputs._asdict().items()
        if array.dtype == np.float32
    }
    return inputs._replace(ids=ids, **floats)


@functools.cache
def narrow_case(pattern, width):
    inputs = large_inputs(pattern, width)
    return inputs, catalogue.expected(NAMES, inputs)


def compare(inputs, desired, implementation):
    results = catalogue.compiled(tuple(desired), implementation=implementation)(inputs)
    catalogue.assert_results(results, desired, 1e-4)
    for name in desired.keys() - {"softmax"}:
        np.testing.assert_array_equal(results[name][0], desired[name][0], name)


@pytest.mark.parametrize("pattern", PATTERNS)
@pytest.mark.parametrize("width", [1, 8])
def test_narrow_rows(width, pattern, implementation):
    compare(*narrow_case(pattern, width), implementation)


@pytest.mark.parametrize(
    "width, pattern",
    [(3, "skewed"), (80, "sorted with padding"), (80, "unsorted"), (200, "one giant segment")],
)
def test_other_widths(width, pattern, implementation):
    inputs = large_inputs(pattern, width)
    compare(inputs, catalogue.expected(("sum", "max", "gather_sum"), inputs), implementation)


@pytest.mark.parametrize("pattern", ["one giant segment", "unsorted"])
def test_row_order_survives_chunking(pattern, implementation):
    inputs = large_inputs(pattern, 3)
    inputs = inputs._replace(x=np.round(inputs.x))
    options = {"tolerance": 0, "implementation": implementation}
    catalogue.check(("argmax", "cumsum", "count"), inputs, **options)
    catalogue.check(("min", "gather_max"), inputs, ties="first", **options)


@pytest.mark.parametrize("pattern", ["one giant segment", "unsorted"])
def test_partial_results_of_half_precision_are_not_rounded(pattern, implementation):
    inputs = large_inputs(pattern, 19, np.float16)
    names = ("sum", "pool_max", "gather_sum")
    results = catalogue.check(names, inputs, 2**-10, implementation=implementation)
    for name, (out, *_) in catalogue.expected(names, inputs).items():
        np.testing.assert_array_equal(results[name][0], np.float16(out), name)


@pytest.mark.parametrize("row", [1, 2**14, ROWS - 2])
def test_nan_survives_the_merging_of_chunks(row, implementation):
    inputs = large_inputs("one giant segment", 8)
    inputs.x[row, 5] = np.nan
    results = catalogue.compiled(NAMES, implementation=implementation)(inputs)
    desired = catalogue.expected(("sum", "max"), inputs)
    catalogue.assert_results({name: results[name] for name in desired}, desired)


def test_far_more_segments_than_rows(implementation):
    inputs = make_inputs(rows=50, segments=70_001)
    names = ("mean", "max", "gather_sum")
    for ids in (inputs.ids, np.sort(inputs.ids)):
        catalogue.check(names, inputs._replace(ids=ids), implementation=implementation)


def test_vmap_over_ids_of_many_chunks(implementation):
    names = ("max", "gather_sum")
    items = [narrow_case(pattern, 8) for pattern in ("skewed", "unsorted")]
    inputs = items[0][0]

    def evaluate(ids):
        return catalogue.evaluate(names, inputs._replace(ids=ids), implementation=implementation)

    results = jax.jit(jax.vmap(evaluate))(np.stack([inputs.ids for inputs, _ in items]))
    desired = catalogue.stack([{name: arrays[name] for name in names} for _, arrays in items])
    catalogue.assert_results(results, desired)


@functools.cache
def lowered_for_cuda(width):
    """The compositions take another form on accelerators. It is portable, so it runs here too."""
    anywhere = [jax.export.DisabledSafetyCheck.platform()]
    program = jax.jit(
        lambda *arrays: catalogue.evaluate(
            NAMES, catalogue.Inputs(*arrays), indices_are_sorted=width < 16
        )
    )
    export = jax.export.export(program, platforms=["cuda"], disabled_checks=anywhere)
    return jax.jit(export(*large_inputs("skewed", width)).call)


@pytest.mark.parametrize("pattern", PATTERNS)
def test_the_form_for_accelerators(pattern):
    inputs, desired = narrow_case(pattern, 8)
    x = np.where(inputs.ids[:, None] < 0, np.nan, inputs.x)
    catalogue.assert_results(lowered_for_cuda(8)(*inputs._replace(x=x)), desired, 1e-4)


@pytest.mark.parametrize("pattern", ["skewed", "one giant segment", "sorted with padding"])
def test_the_form_for_wide_rows_on_a_gpu(pattern):
    """One scatter, with spare rows for long segments."""
    inputs = large_inputs(pattern, 144)
    inputs.ids[-70:], inputs.x[-70:] = -1, np.nan
    inputs = inputs._replace(sources=np.arange(ROWS, dtype=np.int32) % SEGMENTS)
    desired = catalogue.expected(NAMES, inputs)
    catalogue.assert_results(lowered_for_cuda(144)(*inputs), desired, 1e-4)


@pytest.mark.parametrize("pattern", ["skewed", "sorted with padding"])
def test_nan_wins_in_a_long_segment(pattern, implementation):
    inputs = large_inputs(pattern, 144)
    inputs.x[[100, 101, 20_000], [0, 1, 143]] = np.nan
    catalogue.check(("max",), inputs, implementation=implementation)


def check_each_loop(inputs):
    """The kernels have a plain loop, a counted one, one for tied rows and one for first rows."""
    names = ("sum", "mean", "pool_min", "max", "argmax")
    tolerance = max(1e-5, float(np.finfo(inputs.x.dtype).eps))
    catalogue.check(names, inputs, tolerance, implementation="native")


@pytest.mark.parametrize("width, dtype", [(1, np.float32), (7, np.float16)])
@pytest.mark.parametrize("flaw", [None, "padding", "disorder", "no source"])
def test_very_short_runs(flaw, width, dtype, native):
    inputs = make_inputs(rows=5_003, segments=2_400, width=width, dtype=dtype)
    ids, sources = np.sort(inputs.ids.clip(3, 2_399)), inputs.sources.clip(0, 2_399)
    if flaw:
        spoilt = sources if flaw == "no source" else ids
        spoilt[700::1_300] = 5 if flaw == "disorder" else -1
    inputs = inputs._replace(ids=ids, sources=sources, x=np.round(inputs.x))
    check_each_loop(inputs)
    catalogue.check(("gather_mean",), inputs, 2**-9, implementation="native")


@pytest.mark.parametrize(
    "pattern", ["sorted with padding", "one giant segment", "last row out of order"]
)
def test_wide_rows_beyond_the_cache(pattern, native):
    check_each_loop(large_inputs(pattern, 211))


@pytest.mark.parametrize("pattern", ["unsorted", "two sorted halves", "sorted with padding"])
def test_a_false_promise_of_order_does_no_harm(pattern):
    """On a GPU the promise reaches XLA's scatter, so this must pass there for each new JAX."""
    inputs = large_inputs(pattern, 80)
    options = {"indices_are_sorted": True, "implementation": "xla"}
    catalogue.check(("sum", "max", "gather_sum"), inputs, **options)


@pytest.mark.parametrize("width", [*range(1, 10), 16, 17, 71])
def test_unsorted_rows_into_a_table_beyond_the_cache(native, width):
    rng = np.random.default_rng(width)
    segments = 400_000 // width
    ids = rng.integers(-2, segments + 2, ROWS, np.int32)
    ids[rng.integers(ROWS, size=100)] = rng.choice([-(2**31), 2**31 - 1], 100)
    x = rng.integers(-99, 99, (ROWS, width)).astype(np.float32)
    real = (ids >= 0) & (ids < segments)
    for op, combine, start in [
        (jaxops.segment_sum, np.add, 0),
        (jaxops.segment_min, np.minimum, np.inf),
    ]:
        desired = np.full((segments, width), start, np.float32)
        combine.at(desired, ids[real], x[real])
        np.testing.assert_array_equal(op(x, ids, segments, implementation="native"), desired)
