"""Opt-in checks of size, threads and memory: `pytest -m slow`."""

import concurrent.futures
import os
import pathlib
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops

pytestmark = [
    pytest.mark.huge,
    pytest.mark.usefixtures("native"),
    pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's affinity and /proc"),
]


@jax.jit
def everything(x, ids, sources, weights):
    """Values and gradients that go through each kernel, for 3,000 segments."""

    def outputs(x, weights):
        gather = {"x": x, "sources": sources, "segment_ids": ids, "weights": weights}
        return (
            jaxops.segment_sum(x, ids, 3000),
            jaxops.segment_mean(x[:, 0], ids, 3000),
            jaxops.segment_max(x, ids, 3000, fill_value=0),
            jaxops.segment_max(x[:, 0].round(), ids, 3000),
            jaxops.segment_softmax(x, ids, 3000),
            jaxops.segment_softmax(x[:, 0], jnp.arange(len(x)) // 5, len(x)),
            jaxops.segment_cumsum(x, ids, 3000),
            jax.vmap(lambda x: jaxops.segment_cumsum(x, ids, 3000, decay=0.9))(x[:, :4].T),
            jaxops.segment_median(x[:, :2], ids, 3000),
            jaxops.gather_reduce(**gather, num_segments=3000),
            jaxops.gather_reduce(**gather, num_segments=3000, reduce="max"),
        )

    out, pullback = jax.vjp(outputs, x, weights)
    return *out, *pullback(out)


def inputs(seed, rows=200_000):
    """Skewed ids, sorted for even seeds."""
    rng = np.random.default_rng(seed)
    ids = (3000 * rng.random(rows) ** 6).astype(np.int32)
    sources = rng.integers(0, rows // 100 + 1, rows, np.int32)
    x, weights = (rng.standard_normal(shape, np.float32) for shape in ((rows, 24), rows))
    return x, ids if seed % 2 else np.sort(ids), sources, weights


@pytest.mark.parametrize("order", ["sorted", "unsorted"])
def test_more_than_2_to_the_31_elements(order):
    rows, width = 2**21 + 8, 1024
    ids = np.zeros(rows, np.int32)
    ids[-3:] = [1, 2, 2] if order == "sorted" else [2, 1, 2]
    x = jax.jit(lambda: jnp.zeros((rows, width), jnp.bfloat16).at[-1].set(7).at[-5].set(3))()
    assert x.size > 2**31

    out, pullback = jax.vjp(lambda x: jaxops.segment_max(x, ids, 3, implementation="native"), x)
    np.testing.assert_array_equal(out, np.repeat([[3], [0], [7]], width, 1))
    gradient = np.asarray(pullback(out)[0])
    np.testing.assert_array_equal(gradient[-6:, -1], [0, 3, 0, 0, 0, 7])
    assert not gradient[:-6].view(np.uint16).any()
    picked = jaxops.gather_reduce(x, [rows - 1, rows - 5], [0, 0], 1, implementation="native")
    np.testing.assert_array_equal(picked, np.full((1, width), 10))


def test_the_same_bits_on_one_core_and_on_all(python):
    cores = sorted(os.sched_getaffinity(0))
    if len(cores) < 2:
        pytest.skip("needs two cores")
    script = """
import hashlib, os
os.sched_setaffinity(0, {cores})
from tests.native.test_stress import everything, inputs
print([hashlib.sha1(bytes(a)).hexdigest() for seed in (0, 1) for a in everything(*inputs(seed))])
"""
    assert python("-c", script.format(cores=cores[:1])) == python("-c", script.format(cores=cores))


def test_eight_python_threads_at_once():
    problems = [inputs(seed, 50_000) for seed in range(8)]
    alone = [jax.device_get(everything(*problem)) for problem in problems]

    def repeat(problem, truth):
        for _ in range(25):
            jax.tree.map(np.testing.assert_array_equal, everything(*problem), truth)

    with concurrent.futures.ThreadPoolExecutor(8) as threads:
        list(threads.map(repeat, problems, alone))


def test_memory_is_flat_over_100_000_calls():
    # Every twentieth call is large enough to use the thread pool.
    problems = [jax.device_put(inputs(seed, 4000 if seed < 2 else 16)) for seed in range(40)]
    step = jax.jit(jax.grad(lambda x, ids, *_: jaxops.segment_max(x, ids, 100).clip(0).sum()))

    def resident_after(calls):
        for i in range(calls):
            step(*problems[i % 40]).block_until_ready()
        return int(pathlib.Path("/proc/self/statm").read_text().split()[1]) * os.sysconf(
            "SC_PAGESIZE"
        )

    before = resident_after(10_000)
    assert resident_after(100_000) - before < 2 << 20  # 21 bytes a call
