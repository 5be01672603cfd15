"""`segment_shift`, which must step over the gaps that `Segments.where` leaves."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import jaxops
from benchmarks.compilers import exported_for
from benchmarks.traffic import collectives
from jaxops import Segments
from tests.segment import catalogue, reference
from tests.segment.lowering import MOVING, both, lowered, operations, shaped, with_gradient
from tests.segment.meshes import both_kinds, make_mesh

pytestmark = pytest.mark.usefixtures("quick_compiles")
SHIFTS = (0, 1, -2, 17, -(2**40))
PACKED = np.int32([[1, 1, 1, 1, 2, 0], [1, 2, 2, 2, 2, 2]])
KEPT = np.array([[1, 0, 1, 1, 1, 1], [1, 1, 0, 0, 1, 1]], bool)
TOKENS = np.int32([[1, 2, 3, 4, 5, 6], [7, 8, 9, 10, 11, 12]])


def test_next_tokens_by_hand(backend):
    documents = Segments.from_packed(PACKED, padding=0)
    shift = functools.partial(jaxops.segment_shift, TOKENS, shift=-1, fill_value=-1, **backend)
    assert shift(documents).tolist() == [[2, 3, 4, -1, -1, -1], [-1, 9, 10, 11, 12, -1]]
    assert shift(documents.where(KEPT)).tolist() == [
        [3, -1, 4, -1, -1, -1],
        [-1, 11, -1, -1, 12, -1],
    ]


GROUPINGS = {
    "ids": lambda ids, keeps: Segments.from_ids(ids, 2).where(keeps),
    "contiguous": lambda ids, keeps: Segments.from_unsorted(ids, 2)[0],
    "gaps": lambda ids, keeps: Segments.from_unsorted(ids, 2)[0].where(keeps),
    "falsely sorted": lambda ids, keeps: Segments(ids, 2, True).where(keeps),
}


@functools.cache
def every_shift(kind, shifts, **options):
    def run(x, ids, keeps):
        segments = GROUPINGS[kind](ids, keeps)
        shift = functools.partial(jaxops.segment_shift, fill_value=9, **options)
        ops = (with_gradient(functools.partial(shift, shift=places)) for places in shifts)
        return segments.ids, [op(x, segments) for op in ops]

    return jax.jit(run)


def assert_shifts(shifts, x, ids, results):
    for places, (out, (gradient,)) in zip(shifts, results, strict=True):
        desired = reference.value("shift", x, ids, 2, shift=places, fill_value=9)
        np.testing.assert_array_equal(out, desired)
        np.testing.assert_array_equal(
            gradient, reference.gradient("shift", x, ids, 2, desired, shift=places)
        )


@pytest.mark.parametrize(
    "kind, shifts",  # the gradient of each shift is the opposite one
    [
        ("ids", (1, -17)),
        ("contiguous", SHIFTS),
        ("gaps", (0, -2, 2**40)),
        ("falsely sorted", (2,)),
    ],
    ids=GROUPINGS,
)
@pytest.mark.parametrize("implementation", ["xla", "native"], indirect=True)
@given(
    ids=arrays(np.int32, 40, elements=st.integers(-1, 2)),
    keeps=arrays(bool, 40, fill=st.just(True)),
)
def test_any_shift_of_any_grouping(kind, shifts, implementation, ids, keeps):
    x = np.arange(80, dtype=np.float32).reshape(40, 2)
    x[7] = np.nan, np.inf
    assert_shifts(
        shifts, x, *every_shift(kind, shifts, implementation=implementation)(x, ids, keeps)
    )


@pytest.mark.slow
@pytest.mark.parametrize("platform", ["cpu", "cuda", "tpu"])
@pytest.mark.parametrize("width", [(), (3,)], ids=str)
def test_the_scans_of_each_platform(platform, width):
    rng = np.random.default_rng(0)
    x, ids = np.float32(rng.standard_normal((601, *width))), rng.integers(-1, 2, 601, np.int32)
    arguments = x, ids, rng.random(601) < 0.7
    program = exported_for(platform, every_shift("gaps", SHIFTS), *arguments)
    assert_shifts(SHIFTS, x, *program(*arguments))


@pytest.mark.parametrize(
    "dtype", [bool, np.int8, np.uint32, jnp.float8_e4m3fn, jnp.bfloat16, np.complex64], ids=str
)
@pytest.mark.parametrize("implementation", [None, "xla"])
def test_values_move_unchanged(dtype, implementation):
    x = np.float32([-0.0, 3, 1, 5]).astype(dtype)
    segments = Segments(np.int32([0, -1, 0, 0]), 1, True)
    out = jaxops.segment_shift(x, segments, fill_value=1, implementation=implementation)
    assert (out.dtype, out.tobytes()) == (x.dtype, x[[2, 2, 0, 2]].tobytes())


def test_the_fill_has_a_gradient():
    def total(fill):
        return jaxops.segment_shift(np.ones(4, np.float32), [0, 0, 1, -1], fill_value=fill).sum()

    assert jax.grad(total)(0.0) == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [({"shift": 1.0}, "shift must be an integer"), ({"fill_value": -1}, "fill_value=-1")],
)
def test_bad_arguments(options, message):
    with pytest.raises((TypeError, ValueError), match=f"segment_shift: {message}"):
        jaxops.segment_shift(np.uint8([1, 2]), [0, 0], **options)


def on_a_batch(x, ids, keeps):
    documents = Segments.from_packed(ids, 3, padding=0, overflow="drop")
    return jaxops.segment_shift(x, documents) + jaxops.segment_shift(
        x, documents.where(keeps), shift=-2
    )


@both
def test_a_packed_batch_needs_no_index(platform):
    types = shaped(4, 600, 2), shaped(4, 600, dtype=np.int32), shaped(4, 600, dtype=bool)
    text = lowered(platform, with_gradient(on_a_batch), *types)
    assert not operations(text, ("gather", "scatter", "sort", "case"))


@both
def test_without_gaps_it_is_slices_alone(platform):
    segments = Segments.from_lengths([200, 400])
    shift = with_gradient(lambda x: jaxops.segment_shift(x, segments, shift=40))
    text = lowered(platform, shift, shaped(600, 8))
    assert not operations(text, (*MOVING, "optimization_barrier"))


@both_kinds
def test_a_sharded_batch_sends_nothing_and_gathers_nothing(kind):
    arrays = np.float32(TOKENS), PACKED, KEPT
    with jax.set_mesh(make_mesh(kind, (2,))):
        placed = jax.device_put(arrays, jax.P("d"))
        program = jax.jit(with_gradient(on_a_batch)).lower(*placed).compile()
    assert not collectives(program) and " gather(" not in program.as_text()
    jax.tree.map(catalogue.assert_close, program(*placed), with_gradient(on_a_batch)(*arrays))
