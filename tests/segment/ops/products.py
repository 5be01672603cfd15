"""What the tests of `gather_dot` and `segment_matmul` share."""

import jax
import numpy as np

from tests.segment.catalogue import assert_close


def normal(seed, *shape, dtype=np.float32):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def with_gradients(function):
    def run(a, b, cotangent, *indices):
        out, pullback = jax.vjp(lambda a, b: function(a, b, *indices), a, b)
        return out, *pullback(cotangent)

    return run


def assert_all_close(actual, desired, tolerance=1e-5):
    for pair in zip(actual, desired, strict=True):
        assert_close(*pair, tolerance)
