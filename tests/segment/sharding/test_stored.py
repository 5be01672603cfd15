"""Sharded programs in JAX's persistent cache, and as stored executables."""

import jax
import pytest
from jax.experimental import serialize_executable
from jax.experimental.compilation_cache import compilation_cache
from jax.sharding import AxisType

from jaxops._sharding.annotations import without_annotations
from tests.segment import catalogue
from tests.segment.catalogue import make_inputs
from tests.segment.meshes import make_mesh, place

from .programs import PARTITIONED

pytestmark = pytest.mark.usefixtures("quick_compiles")


def test_an_executable_for_several_devices_can_be_stored():
    mesh, inputs = make_mesh(AxisType.Auto, (2,)), make_inputs()
    placed = place(inputs, mesh)
    stored = serialize_executable.serialize(catalogue.compiled(PARTITIONED).lower(placed).compile())
    program = serialize_executable.deserialize_and_load(*stored, None, list(mesh.devices))
    catalogue.assert_results(program(placed), catalogue.expected(PARTITIONED, inputs))


@pytest.fixture
def cache_that_ignores_callbacks(tmp_path):
    settings = {
        "jax_compilation_cache_dir": str(tmp_path),
        "jax_persistent_cache_min_compile_time_secs": 0,
        "jax_remove_custom_partitioning_ptr_from_cache_key": True,
    }
    before = {name: jax.config.values[name] for name in settings}

    def apply(values):
        compilation_cache.reset_cache()
        for name, value in values.items():
            jax.config.update(name, value)

    apply(settings)
    yield tmp_path
    apply(before)


def test_the_persistent_cache_tells_kernels_apart(cache_that_ignores_callbacks):
    inputs = make_inputs()
    placed = place(inputs, make_mesh(AxisType.Auto, (2,)))
    for name in ("max", "min", "sum", "mean"):
        out = jax.jit(lambda inputs, name=name: catalogue.call(name, inputs))(placed)
        catalogue.assert_close(out, catalogue.expected([name], inputs)[name][0])
    assert len(list(cache_that_ignores_callbacks.iterdir())) >= 4


CACHED = """
import jax, jaxops, numpy as np
jax.monitoring.register_event_listener(lambda event, **_: print(event))
rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), ("d",)), jax.P("d"))
x, ids = jax.device_put((np.ones((4096, 2), np.float32), np.arange(4096) % 4), rows)
step = jax.jit(jax.grad(lambda x, ids: jaxops.gather_reduce(x, ids, ids, 4).sum()))
print(np.asarray(step(x, ids))[0])
"""


@pytest.mark.slow
def test_a_second_process_finds_the_program_in_the_persistent_cache(python, tmp_path):
    settings = {
        "JAX_PLATFORMS": "cpu",
        "JAX_NUM_CPU_DEVICES": "2",
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    first, second = (python("-c", CACHED, **settings) for _ in range(2))
    assert "cache_misses" in first and "cache_hits" in second and "cache_misses" not in second
    assert first.endswith("[1024. 1024.]\n") and second.endswith("[1024. 1024.]\n")


def test_a_devices_part_keeps_no_source_location():
    for finish, kept in [(list, True), (without_annotations, False)]:
        lowered = jax.jit(lambda x, finish=finish: finish([jax.lax.cos(x)])).lower(1.0)
        cosine, *_ = lowered.compiler_ir().body.operations[0].entry_block.operations
        assert cosine.operation.name == "stablehlo.cosine"
        assert (__file__ in str(cosine.location)) == kept
