"""`segment_matmul`, on a CPU and in each of the forms that a GPU or TPU gets."""

import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import AxisType

import jaxops
from benchmarks import compilers, costs
from jaxops._backends.xla import matmul as xla_matmul
from jaxops._backends.xla import tuning
from tests.segment import reference
from tests.segment.catalogue import assert_close

from .products import assert_all_close, normal, with_gradients

# Enough products to be multiplied in blocks, and in several steps.
ROWS, SEGMENTS, IN, OUT = 3_000, 7, 96, 40


@functools.cache
def matmul(**options):
    return jax.jit(with_gradients(functools.partial(jaxops.segment_matmul, **options)))


def typed_rows(ids, dtype=np.float32):
    """Operands with NaN in the padding, and in the matrices of empty segments."""
    shapes = (ROWS, IN), (SEGMENTS, IN, OUT), (ROWS, OUT)
    x, matrices, probe = (normal(i, *shape, dtype=dtype) for i, shape in enumerate(shapes))
    padding = (ids < 0) | (ids >= SEGMENTS)
    x[padding] = probe[padding] = matrices[~np.isin(range(SEGMENTS), ids)] = np.nan
    return x, matrices, probe, ids.astype(np.int32)


SHUFFLED = np.random.default_rng(0).choice([-1, 0, 1, 1, 1, 1, 3, 6, SEGMENTS], ROWS)


@given(st.lists(st.tuples(st.integers(-1, SEGMENTS), st.integers(0, 900))), st.booleans())
def test_matmul_on_any_runs(implementation, runs, shuffle):
    ids = np.concatenate([*(np.full(n, i) for i, n in runs), np.full(ROWS, -1)])[:ROWS]
    operands = typed_rows(np.random.default_rng(0).permutation(ids) if shuffle else ids)
    actual = matmul(implementation=implementation)(*operands)
    assert_all_close(actual, reference.matmul(*operands))


@pytest.mark.usefixtures("quick_compiles")
def test_matmul_in_a_fixed_order():
    operands = typed_rows(SHUFFLED)
    actual = matmul(implementation="xla", deterministic=True)(*operands)
    assert_all_close(actual, reference.matmul(*operands))


def test_matmul_rounds_half_precision_once():
    operands = typed_rows(SHUFFLED, jnp.bfloat16)
    actual = matmul()(*operands)
    assert {array.dtype for array in actual} == {np.dtype(jnp.bfloat16)}
    for pair in zip(actual, reference.matmul(*operands), strict=True):
        np.testing.assert_allclose(np.float64(pair[0]), pair[1], rtol=2**-8, atol=1e-4)


@pytest.fixture(params=["few products", "loop", "ragged_dot"])
def accelerated(request, monkeypatch):
    """Makes a function into the program that a GPU or TPU gets, in one of its three forms."""
    platform = "tpu" if request.param == "ragged_dot" else "cuda"
    monkeypatch.setattr(tuning, "ACCELERATOR_CHUNK", 8 * IN * OUT)  # for several steps
    if request.param == "loop":
        monkeypatch.setattr(tuning, "HELD_MATRICES", 0)
    at_once = mock.Mock(wraps=xla_matmul._at_once)
    monkeypatch.setattr(xla_matmul, "_at_once", at_once)

    def program(function, *operands):
        exported = jax.jit(compilers.exported_for(platform, jax.jit(function), *operands))
        text = jax.jit(function).trace(*operands).lower(lowering_platforms=(platform,)).as_text()
        assert ("ragged_dot" in text) == (platform == "tpu")
        assert at_once.called == (request.param == "few products")
        return exported

    return program


def without_nan(operands):
    return tuple(np.where(np.isnan(a), 1, a).astype(a.dtype) for a in operands)


GAPPED = np.where(np.arange(ROWS) % 7, np.sort(SHUFFLED), -1)
ROUTINGS = [SHUFFLED, GAPPED, np.full(ROWS, 6), np.arange(ROWS) % SEGMENTS, np.full(ROWS, -1)]


@pytest.mark.slow
@pytest.mark.parametrize("in_order", [False, True])
def test_matmul_on_accelerators_in_any_order_whatever_it_claims(
    in_order, accelerated, quick_compiles
):
    def product(x, matrices, ids):
        return jaxops.segment_matmul(x, matrices, jaxops.Segments(ids, SEGMENTS, in_order))

    program = accelerated(with_gradients(product), *typed_rows(SHUFFLED))
    for ids in ROUTINGS:
        for operands in (typed_rows(ids), without_nan(typed_rows(ids))):
            assert_all_close(program(*operands), reference.matmul(*operands))

    x, matrices, probe, ids = without_nan(typed_rows(SHUFFLED))
    matrices[3, 0, 0] = x[np.argmax(ids == 0), 0] = np.inf  # which only their segments may see
    with np.errstate(invalid="ignore"):
        desired = reference.matmul(x, matrices, probe, ids)
    for pair in zip(program(x, matrices, probe, ids), desired, strict=True):
        np.testing.assert_allclose(*pair, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("deterministic", [False, True])
def test_matmul_on_accelerators_rounds_half_precision_once(deterministic, accelerated):
    operands = without_nan(typed_rows(SHUFFLED, jnp.bfloat16))
    product = functools.partial(jaxops.segment_matmul, deterministic=deterministic)
    actual = accelerated(with_gradients(product), *operands)(*operands)
    assert {array.dtype for array in actual} == {np.dtype(jnp.bfloat16)}
    for pair in zip(actual, reference.matmul(*operands), strict=True):
        np.testing.assert_allclose(np.float64(pair[0]), pair[1], rtol=2**-8, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("segments", [4, 2**12, 2**19])
def test_a_popular_matrix_has_an_accurate_gradient_on_accelerators(platform, segments):
    x, ids = np.full((2**20, 1), 0.1, np.float32), np.ones(2**20, np.int32)
    slope = jax.jit(jax.grad(lambda *a: jaxops.segment_matmul(a[1], a[0], a[2]).sum()))
    operands = np.ones((segments, 1, 1), np.float32), x, ids
    out = compilers.exported_for(platform, slope, *operands)(*operands)
    np.testing.assert_allclose(out.ravel(), 0.1 * np.bincount(ids, minlength=segments), rtol=1e-3)


@pytest.mark.parametrize("in_order, per_row", [(False, 5), (True, 0)])
def test_a_tpu_moves_the_rows_of_a_matmul_only_to_sort_them(in_order, per_row):
    """Two gathers go forward, and three backward, of which one repeats the first."""

    def product(x, matrices, ids):
        return jaxops.segment_matmul(x, matrices, jaxops.Segments(ids, SEGMENTS, in_order))

    assert costs.tpu_indices(with_gradients(product), *typed_rows(SHUFFLED)) == per_row * ROWS


def check_under_vmap(axes, one, compile):
    other = tuple(a if axis is None else a[::-1] for a, axis in zip(one, axes, strict=True))
    mapped = [
        a if i is None else np.stack([a, b]) for a, b, i in zip(one, other, axes, strict=True)
    ]
    actual = compile(jax.vmap(with_gradients(jaxops.segment_matmul), axes), *mapped)(*mapped)
    for i, operands in enumerate((one, other)):
        assert_all_close([array[i] for array in actual], reference.matmul(*operands))


MAPPINGS = [(0, None, 0, 0), (None, 0, 0, None)]


@pytest.mark.parametrize("axes", MAPPINGS)
def test_matmul_under_vmap(axes, quick_compiles):
    check_under_vmap(axes, typed_rows(SHUFFLED), lambda function, *_: jax.jit(function))


@pytest.mark.slow
@pytest.mark.parametrize("axes", MAPPINGS)
def test_matmul_on_accelerators_under_vmap(axes, accelerated, quick_compiles):
    check_under_vmap(axes, without_nan(typed_rows(SHUFFLED)), accelerated)


def test_matmul_keeps_sharded_rows_where_they_are(quick_compiles):
    x, matrices, probe, ids = operands = typed_rows(SHUFFLED)
    mesh = jax.make_mesh((4,), ("d",), (AxisType.Explicit,), devices=jax.devices("cpu"))
    with jax.set_mesh(mesh):
        x, probe, ids = jax.device_put((x, probe, ids), jax.P("d"))
        program = matmul().lower(x, matrices, probe, ids).compile()
        actual = program(x, matrices, probe, ids)
    assert "all-gather" not in program.as_text() and actual[0].sharding.spec[0] == "d"
    assert_all_close(actual, reference.matmul(*operands))


@pytest.mark.parametrize("outer", [64, 3])
def test_matmul_holds_no_copy_of_the_rows_however_many_segments(outer, quick_compiles):
    x, matrices = (jax.ShapeDtypeStruct(s, np.float32) for s in [(2**18, 64), (256, 64, outer)])
    ids = jax.ShapeDtypeStruct((2**18,), np.int32)
    memory = jax.jit(jaxops.segment_matmul).lower(x, matrices, ids).compile().memory_analysis()
    assert memory.temp_size_in_bytes < x.size * 4 / 4


@pytest.mark.usefixtures("quick_compiles")
def test_matmul_of_other_dtypes_and_ranks(backend):
    x, matrices = np.int8([[[100, 100]], [[1, 2]]]), np.int8([[[1], [0]], [[100], [100]]])
    run = functools.partial(jaxops.segment_matmul, segment_ids=[1, 0], **backend)
    assert run(x, matrices, preferred_element_type="int32").tolist() == [[[20_000]], [[1]]]
    assert run(x, matrices / np.float32(2), precision="HIGHEST").tolist() == [[[10_000]], [[0.5]]]
    assert run(x > 1, matrices > 0).tolist() == [[[2]], [[0]]]


def test_matmul_of_float8_into_a_wider_result(backend):
    x, matrices = (np.array(a, jax.numpy.float8_e4m3fn) for a in ([[16, 1]], [[[16], [1]]]))

    def total(x):
        wide = {"preferred_element_type": np.float32}
        return jaxops.segment_matmul(x, matrices, [0], **wide, **backend).sum()

    value, slope = jax.value_and_grad(total)(x)
    assert (value, slope.dtype, slope.tolist()) == (257, x.dtype, [[16, 1]])


@pytest.mark.usefixtures("quick_compiles")
def test_matmul_along_a_later_axis(backend):
    x, matrices, ids = normal(0, 2, 3, 2, 5), normal(1, 4, 5, 3), np.int32([[3, 0], [0, 1], [2, 3]])
    out = jaxops.segment_matmul(x, matrices, ids, axis=1, **backend)
    assert_close(out, np.einsum("bsti,stio->bsto", x, matrices[ids]))


def test_matmul_exports_for_any_number_of_rows_and_segments(quick_compiles):
    shapes = jax.export.symbolic_args_specs(
        operands := typed_rows(SHUFFLED), ("n,_", "k,_,_", "n,_", "n")
    )
    assert_all_close(
        jax.export.export(matmul())(*shapes).call(*operands), reference.matmul(*operands)
    )


@pytest.mark.slow
@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_matmul_on_accelerators_exports_for_any_sizes(platform, quick_compiles):
    operands = typed_rows(SHUFFLED)
    shapes = jax.export.symbolic_args_specs(operands, ("n,_", "k,_,_", "n,_", "n"))
    program = compilers.exported_for(platform, matmul(), *shapes)
    assert_all_close(program(*operands), reference.matmul(*operands))


def test_matmul_follows_the_default_precision():
    with jax.default_matmul_precision("highest"):
        traced = jax.jit(jaxops.segment_matmul).trace(
            np.ones((1, 2)), np.ones((1, 2, 2)), np.int32([0])
        )
    assert "HIGHEST" in traced.lower().as_text()
