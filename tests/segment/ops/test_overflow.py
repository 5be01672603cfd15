"""No real row is dropped unless the caller asks, however the program is transformed."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify, serialize_executable
from jax.sharding import AxisType

import jaxops
from jaxops import Segments
from jaxops._dispatch import registry
from jaxops._kernels import Check
from tests.segment.checked import OPS, every_op, to_dense
from tests.segment.meshes import both_kinds, make_mesh

pytestmark = pytest.mark.usefixtures("quick_compiles")

X = np.float32([1, 2, 3, 4])
FITS, OVERFLOWS = np.int32([0, 0, 1, 1]), np.int32([0, 0, 0, 1])
FAILURE = (ValueError, jax.errors.JaxRuntimeError)
each_op = pytest.mark.parametrize("op", OPS)


@pytest.fixture(params=["native", "xla"])
def each_check(request, monkeypatch):
    """Runs a test with each form of the check. `from_keys` has no `implementation` to choose it."""
    if request.param == "native":
        request.getfixturevalue("native")
    else:
        monkeypatch.delitem(registry._REGISTRY, (Check, "cpu"))


def assert_checks(function, *others):
    """The fitting ids pass, the others raise, and the program still works afterwards."""
    function = jax.jit(function)
    expected = function(X, FITS, *others)
    with pytest.raises(
        FAILURE, match=r'has 3 .*(max_length|num_segments|max_per_row)=2.*overflow="drop"'
    ):
        jax.block_until_ready(function(X, OVERFLOWS, *others))
    np.testing.assert_array_equal(function(X, FITS, *others), expected)
    return expected


@each_op
def test_under_jit_and_grad(op):
    assert assert_checks(op) == 10
    assert assert_checks(jax.grad(op)).tolist() == [1, 1, 1, 1]


@each_op
def test_under_vmap_and_scan(op):
    def batches(ids):
        return jnp.stack([FITS, ids, FITS])

    assert_checks(lambda x, ids: jax.vmap(op, (None, 0))(x, batches(ids)))
    assert_checks(lambda x, ids: jax.lax.map(lambda ids: op(x, ids), batches(ids)))


def test_with_no_compiled_kernel():
    assert assert_checks(functools.partial(to_dense, implementation="xla")) == 10


def test_under_vmap_with_no_jit():
    with pytest.raises(FAILURE, match="3 rows"):
        jax.vmap(to_dense, (None, 0))(X, np.stack([FITS, OVERFLOWS])).block_until_ready()


@both_kinds
@pytest.mark.parametrize("implementation", [None, "xla"])
def test_on_a_mesh(kind, implementation):
    def sharded(x, ids):
        place = jax.reshard if kind == AxisType.Explicit else jax.lax.with_sharding_constraint
        return to_dense(*place((x, ids), jax.P("d")), implementation=implementation)

    with jax.set_mesh(make_mesh(kind)):
        assert assert_checks(sharded) == 10


def repeated(trips, x, ids):
    return jax.lax.fori_loop(0, trips, lambda _, total: total + every_op(x, ids), 0 * x[0])


def test_devices_may_reach_the_check_unequally_often(each_check):
    program = jax.pmap(lambda *arrays: repeated(*arrays))
    arguments = np.int32([1, 2]), np.stack([X, X]), np.stack([FITS, FITS])
    assert "all_reduce" not in program.lower(*arguments).as_text()  # which would hang
    assert program(*arguments).tolist() == [50, 100]


def test_a_loop_that_does_not_run_does_not_check(each_check):
    program = jax.jit(lambda *arrays: repeated(*arrays))
    assert program(0, X, OVERFLOWS) == 0
    assert program(2, X, FITS) == 100
    with pytest.raises(FAILURE, match="has 3"):
        program(1, X, OVERFLOWS).block_until_ready()


def test_nor_does_one_on_a_mesh(each_check):
    rows = jax.NamedSharding(make_mesh(AxisType.Auto, (2,)), jax.P("d"))

    @jax.jit(in_shardings=rows)
    def guarded(x, ids):
        def fits(total):
            return (total < 20) & (ids.sum() == 2)

        return jax.lax.while_loop(fits, lambda total: total + to_dense(x, ids), np.float32(0))

    assert (guarded(X, FITS), guarded(X, OVERFLOWS)) == (20, 0)


def test_nor_does_the_gradient_of_a_scan_of_no_steps(each_check):
    def loss(x, ids):
        return jax.lax.scan(lambda x, _: (x * to_dense(x, ids), None), x, length=0)[0].sum()

    assert jax.jit(jax.grad(loss))(X, OVERFLOWS).tolist() == [1, 1, 1, 1]


def test_a_device_that_fails_alone_also_prints_why(each_check, capfd):
    """Others may be waiting for it in a collective, where XLA ends the process."""
    program, x = jax.pmap(lambda x, ids: to_dense(x, ids)), np.stack([X, X])
    assert program(x, np.stack([FITS, FITS])).tolist() == [10, 10]
    assert not capfd.readouterr().err
    with pytest.raises(FAILURE, match="has 3 rows"):
        program(x, np.stack([FITS, OVERFLOWS])).block_until_ready()
    assert "has 3 rows, which overflows max_length=2" in capfd.readouterr().err


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_the_check_lowers_for_a_device_that_is_absent(platform):
    lowered = jax.jit(every_op).trace(X, FITS).lower(lowering_platforms=(platform,))
    assert {"cuda": "python_gpu_callback", "tpu": "stablehlo.send"}[platform] in lowered.as_text()


def test_a_tpu_cannot_check_in_a_partly_manual_mesh():
    mesh = make_mesh(AxisType.Auto, (2, 2), ("a", "b"))
    program = jax.shard_map(
        to_dense, mesh=mesh, in_specs=jax.P(), out_specs=jax.P(), axis_names={"a"}
    )
    with pytest.raises(ValueError, match=r'tpu.*overflow="drop"'):
        jax.jit(program).trace(X, FITS).lower(lowering_platforms=("tpu",))


def test_only_the_compiled_check_can_be_stored(native):
    stored = serialize_executable.serialize(jax.jit(to_dense).lower(X, FITS).compile())
    program = serialize_executable.deserialize_and_load(*stored, None, jax.devices()[:1])
    assert program(X, FITS) == 10
    with pytest.raises(FAILURE, match="has 3 rows"):
        program(X, OVERFLOWS).block_until_ready()
    on_xla = jax.jit(functools.partial(to_dense, implementation="xla")).lower(X, FITS).compile()
    with pytest.raises(ValueError, match=r'stored executable.*overflow="drop"'):
        serialize_executable.serialize(on_xla)


@each_op
def test_where_no_check_can_run_tracing_refuses(op):
    with pytest.raises(ValueError, match=r'exported.*overflow="drop"'):
        jax.export.export(jax.jit(op))(X, FITS)
    with jaxops.plain_jax(), pytest.raises(ValueError, match=r'plain_jax.*overflow="drop"'):
        jax.make_jaxpr(op)(X, FITS)
    exported = jax.export.export(jax.jit(functools.partial(op, overflow="drop")))(X, FITS)
    assert exported.call(X, FITS) == 10


def test_shapes_that_rule_an_overflow_out_need_no_check():
    def program(x, ids):
        dense, _ = jaxops.segment_to_dense(x, ids, 2, max_length=x.shape[0])
        return jaxops.segment_from_dense(dense, ids), Segments.from_keys(ids, x.shape[0])[1]

    assert "jaxops_check" not in str(jax.make_jaxpr(program)(X, FITS))
    types = jax.export.symbolic_args_specs((X, FITS), "rows")
    assert jax.export.export(jax.jit(program))(*types).call(X, OVERFLOWS)[0].tolist() == X.tolist()


def test_the_compiled_check_leaves_a_program_cacheable(native):
    assert "callback" not in jax.jit(to_dense).lower(X, FITS).as_text()


@pytest.mark.parametrize(
    ("make", "fine", "faulty"),
    [
        (Segments.from_lengths, [1, 3], [[2, 3], [0, 9], [-1, 2]]),
        (Segments.from_offsets, [0, 4], [[0, 5], [3, 2], [-1, 2]]),
        (Segments.from_starts, [0, 4], [[0, 5], [3, 2]]),
    ],
)
def test_checkify_reports_what_is_clipped(make, fine, faulty):
    checked = jax.jit(checkify.checkify(lambda array: make(array, 4)))
    assert checked(np.int32(fine))[0].get() is None
    for array in faulty:
        assert make.__name__ in checked(np.int32(array))[0].get()


def test_checkify_reports_it_for_a_batch_too():
    checked = checkify.checkify(jax.jit(jax.vmap(lambda array: Segments.from_lengths(array, 4))))
    assert checked(np.int32([[1, 3], [2, 2]]))[0].get() is None
    assert "num_rows=4" in checked(np.int32([[1, 3], [2, 3]]))[0].get()


def test_a_program_with_traced_lengths_can_be_stored():
    total = jax.jit(lambda lengths: jaxops.segment_sum(X, Segments.from_lengths(lengths, 4)))
    stored = jax.export.export(total)(np.int32([1, 3])).serialize()
    assert jax.export.deserialize(stored).call(np.int32([1, 3])).tolist() == [1, 9]


@pytest.mark.parametrize(
    "call",
    [
        lambda ids: jaxops.segment_to_dense(X, ids, 2, max_length=0),
        lambda ids: jaxops.segment_from_dense(np.zeros((2, 0)), ids),
        lambda ids: Segments.from_keys(ids, 0),
    ],
)
def test_a_limit_of_zero_is_refused(call):
    with pytest.raises(ValueError, match=r'=0.*overflow="drop"'):
        jax.jit(call)(FITS)
