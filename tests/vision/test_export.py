"""Saving the vision ops with `jax.export` and `pickle`."""

import os
import subprocess
import sys

import chex
import jax
import numpy as np
import pytest

import jaxops
from tests.vision import reference
from tests.vision.catalogue import OPS, SHAPE, every_op
from tests.vision.reference import assert_same_bits, normal

pytestmark = pytest.mark.usefixtures("quick_compiles")

RUN_SAVED = """
import pathlib, sys, jax, numpy as np
folder = pathlib.Path(sys.argv[1])
saved = jax.export.deserialize(bytearray((folder / "program").read_bytes()))
np.save(folder / "out.npy", saved.call(np.load(folder / "x.npy")))
assert "jaxops" not in sys.modules
"""

# Each function as release 0.1.0 pickled it, loaded by a process that has not imported jaxops.
LOAD = r"""
import pickle
modules = {
    "channel_shuffle": "_shuffle",
    "channel_unshuffle": "_shuffle",
    "temporal_shift": "_shift",
    "temporal_shift_step": "_stream",
    "init_shift_cache": "_stream",
}
loaded = {n: pickle.loads(f"cjaxops.{m}\n{n}\n.".encode()) for n, m in modules.items()}
import jaxops
assert loaded == {name: getattr(jaxops, name) for name in modules}
"""


def export(function, *shapes):
    scope = jax.export.SymbolicScope()
    shapes = [jax.export.symbolic_shape(shape, scope=scope) for shape in shapes]
    arguments = [jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes]
    return jax.export.export(jax.jit(function), platforms=("cpu", "cuda", "tpu"))(*arguments)


@pytest.mark.slow
@every_op
def test_values_and_gradients_with_a_symbolic_batch(op):
    saved = export(op.call, "2*clips, 12, 2, 12").serialize(vjp_order=1)
    call = jax.export.deserialize(saved).call
    for batch in (2, 6):
        x, cotangent = normal((2, batch, *SHAPE[1:]))
        out, pullback = jax.vjp(call, x)
        expected = op.expected(x), op.transposed(cotangent)
        chex.assert_trees_all_equal((out, *pullback(cotangent)), expected)


@pytest.mark.slow
def test_a_process_without_jaxops_runs_the_saved_program(tmp_path):
    saved = export(lambda x: [op.call(x) for op in OPS.values()], "2*clips, 12, 2, 12")
    (tmp_path / "program").write_bytes(saved.serialize())
    np.save(tmp_path / "x.npy", x := normal(SHAPE))
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    subprocess.run([sys.executable, "-c", RUN_SAVED, tmp_path], check=True, env=environment)
    assert_same_bits(np.load(tmp_path / "out.npy"), [op.expected(x) for op in OPS.values()])


def test_a_symbolic_clip_length():
    saved = export(lambda x: jaxops.temporal_shift(x, data_format="NTC"), "batch, frames, 4")
    for frames in (1, 3):
        x = normal((2, frames, 4))
        assert_same_bits(saved.call(x), reference.shift(x, frames, [-1, 1], 1, 2))


def test_symbolic_channels_shuffle():
    x = normal((2, 6))
    saved = export(lambda x: jaxops.channel_shuffle(x, 2, "NC"), "batch, 2*size")
    assert_same_bits(saved.call(x), reference.shuffle(x, 2, 1))


@pytest.mark.parametrize(
    ("shape", "message"),
    [("batch, 4, 1, 1", r'such as "2\*clips"'), ("2, channels, 1, 1", "a fixed size")],
)
def test_sizes_that_the_shift_must_know(shape, message):
    with pytest.raises(ValueError, match=message):
        export(lambda x: jaxops.temporal_shift(x, 2), shape)


@pytest.mark.slow
def test_a_released_pickle_of_each_function_loads():
    subprocess.run([sys.executable, "-c", LOAD], check=True)
