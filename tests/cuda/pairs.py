"""Segments of two rows, whose columns try how the kernels combine two values."""

import numpy as np

import jaxops


def reduced(dtype, op, firsts, seconds, in_order=True):
    """Reduces each pair of values as a segment's column."""
    x, ids = np.stack([firsts, seconds]).astype(dtype), np.zeros(2, np.int32)
    segments = jaxops.Segments(ids, 1, in_order)
    return np.asarray(getattr(jaxops, f"segment_{op}")(x, segments, implementation="native"))[0]


def check_a_nan_of_either_sign_wins(dtype, in_order):
    nans = np.copysign(np.float32(np.nan), np.float32([1, -1] * 4))
    assert np.signbit(nans.astype(dtype)).sum() == 4
    others = np.float32([1, -1, np.inf, np.inf, -np.inf, -np.inf, 0, -0.0])
    for op in ("max", "min"):
        assert np.isnan(np.float32(reduced(dtype, op, nans, others, in_order))).all()
        assert np.isnan(np.float32(reduced(dtype, op, others, nans, in_order))).all()


def check_a_direct_store_rounds_to_even(dtype):
    """The mean of neighbours is a tie, and sums with others fall between ties or overflow."""
    every = np.arange(2**16, dtype=np.uint16).view(dtype)
    for op, others in [("mean", np.roll(every, 1)), ("sum", np.roll(every, 1500))]:
        with np.errstate(all="ignore"):
            exact = (np.float32(every) + np.float32(others)) / np.float32(1 + (op == "mean"))
            desired = np.float32(exact.astype(dtype))
        np.testing.assert_array_equal(np.float32(reduced(dtype, op, every, others)), desired)
