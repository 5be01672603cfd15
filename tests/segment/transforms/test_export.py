"""Exported programs hold nothing of jaxops, and fit any number of rows."""

import os
import pickle
import subprocess
import sys

import jax
import numpy as np
import pytest
from jax import export

import jaxops
from tests.conftest import QUICK_COMPILES
from tests.segment import catalogue
from tests.segment.catalogue import EVERY_OP, Inputs, make_inputs

pytestmark = pytest.mark.usefixtures("quick_compiles")

PLATFORMS = ("cpu", "cuda", "tpu")
RUN_ELSEWHERE = """
import pickle, sys
import jax

program, calls = pickle.load(sys.stdin.buffer)
call = jax.jit(jax.export.deserialize(program).call)
results = [jax.device_get(call(*arguments)) for arguments in calls]
assert "jaxops" not in sys.modules
pickle.dump(results, sys.stdout.buffer)
"""


def export_ops(names, segments=str(catalogue.SEGMENTS), platforms=PLATFORMS, **options):
    """Exports the ops and their gradients with a symbolic number of rows."""
    table = f"{segments}, _"
    shapes = Inputs("rows, _", table, "rows", "rows", "rows", "rows, _", table)
    arguments = export.symbolic_args_specs(tuple(make_inputs()), tuple(shapes))
    program = jax.jit(lambda *arrays: catalogue.evaluate(names, Inputs(*arrays), **options))
    return export.export(program, platforms=platforms)(*arguments)


@pytest.mark.slow
def test_every_op_and_gradient_runs_in_a_process_without_jaxops(tmp_path):
    inputs = make_inputs(rows=37)
    calls = [inputs, inputs._replace(x=2 * inputs.x, ids=inputs.ids[::-1])]
    process = subprocess.run(
        [sys.executable, "-c", RUN_ELSEWHERE],
        input=pickle.dumps((export_ops(EVERY_OP).serialize(), [tuple(call) for call in calls])),
        capture_output=True,
        cwd=tmp_path,
        env={**os.environ, **QUICK_COMPILES, "JAX_PLATFORMS": "cpu"},
    )
    assert process.returncode == 0, process.stderr.decode()
    for results, call in zip(pickle.loads(process.stdout), calls, strict=True):
        catalogue.assert_results(results, catalogue.expected(EVERY_OP, call))


@pytest.mark.parametrize("name, deterministic", [("gather_mean", False), ("sum", True)])
@pytest.mark.slow
def test_one_export_fits_any_rows_and_segments(name, deterministic):
    call = jax.jit(export_ops([name], "segments", deterministic=deterministic).call)
    for inputs in (make_inputs(rows=1, segments=1), make_inputs(rows=20_011, segments=50)):
        catalogue.assert_results(call(*inputs), catalogue.expected([name], inputs))


def test_a_symbolic_batch_of_masked_sequences_and_its_saved_gradient():
    def pool(x, mask):
        return jaxops.segment_mean(x, jaxops.Segments.from_mask(mask))

    x, mask = np.float32([[1, 3], [5, 7], [9, 9]]), np.array([[1, 1], [0, 1], [0, 0]], bool)
    arguments = export.symbolic_args_specs((x, mask), "batch, tokens")
    saved = export.export(jax.jit(pool), platforms=PLATFORMS)(*arguments).serialize(vjp_order=1)
    out, pullback = jax.vjp(lambda x: export.deserialize(saved).call(x, mask), x)
    np.testing.assert_array_equal(out, [2, 7, 0])
    np.testing.assert_array_equal(pullback(np.float32([2, 3, 4]))[0], [[1, 1], [0, 3], [0, 0]])


def test_a_shuffled_packed_batch_with_a_symbolic_length():
    def sums(x, ids):
        batch = x, jaxops.Segments.from_packed(ids)
        return jaxops.segment_sum(*jax.tree.map(lambda a: a[::-1], batch))

    arrays = np.float32([[1, 2, 4], [10, 20, 40]]), np.int32([[1, 1, 1], [1, 2, 2]])
    saved = export.export(jax.jit(sums))(*export.symbolic_args_specs(arrays, "batch, tokens"))
    assert export.deserialize(saved.serialize()).call(*arrays).tolist() == [10, 60, 0, 7, 0, 0]


def test_lengths_with_symbolic_sizes():
    def total(x, lengths):
        return jaxops.segment_sum(x, jaxops.Segments.from_lengths(lengths, x.shape[0]))

    x, lengths = np.float32([1, 2, 4, 8]), np.int32([2, 0, 1])
    arguments = export.symbolic_args_specs((x, lengths), ("rows", "segments"))
    exported = export.export(jax.jit(total), platforms=PLATFORMS)(*arguments)
    np.testing.assert_array_equal(exported.call(x, lengths), [3, 0, 4])


def test_a_function_that_has_run_natively_still_exports():
    total = jax.jit(lambda x, ids: jaxops.segment_sum(x, ids, 2))
    x, ids = np.float32([1, 2, 4]), np.int32([0, 0, 1])
    out = total(x, ids)
    exported = export.export(total)(x, ids)
    assert "@jaxops_" not in exported.mlir_module()
    np.testing.assert_array_equal(exported.call(2 * x, ids), 2 * out)


@pytest.mark.parametrize("implementation", ["native"], indirect=True)
def test_native_under_export_raises(implementation):
    with pytest.raises(ValueError, match=r"native.*export"):
        export_ops(("sum",), platforms=("cpu",), implementation=implementation)
