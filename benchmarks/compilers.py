"""XLA's compiler for an H100, on a machine that has no GPU. Nothing is run."""

import functools
import importlib.util
import os
import pathlib
from collections.abc import Callable
from typing import Any

import jax

H100 = """
platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3"
gpu_device_info {
  cuda_compute_capability { major: 9 } core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472 l2_cache_size: 52428800
  device_memory_size: 84942979072 memory_bandwidth: 3352320000000
  driver_version: "13.0.0" runtime_version: "13.0.0" compile_time_toolkit_version: "13.0.0"
  dnn_version: "9.10.0" cub_version: "3.1.2"
}"""


def h100() -> Any:
    return h100s(1)[0]


@functools.cache
def h100s(count: int) -> list[Any]:
    """Devices that can only be compiled for. They need the `compilers` extra."""
    from jax._src import xla_bridge  # the public call refuses a platform that has no device

    jax.devices()  # which registers the plugins
    nvidia = importlib.util.find_spec("nvidia")
    if nvidia is None or "cuda" not in xla_bridge._topology_factories:
        raise ImportError('JAX has no compiler for a GPU. Run: pip install -e ".[compilers]"')
    for folder in nvidia.submodule_search_locations or ():
        for ptxas in pathlib.Path(folder).glob("*/bin/ptxas"):
            os.environ["PATH"] = f"{ptxas.parent}{os.pathsep}{os.environ['PATH']}"
    make = xla_bridge._topology_factories["cuda"]
    return make("", target_config=H100, topology=f"1x1x{count}")._make_compile_only_devices()


def lowered_for(device: Any, function: Callable[..., Any], *arguments: Any) -> jax.stages.Lowered:
    """Lowers `function` for one device, given its arguments' shapes and dtypes."""
    sharding = jax.NamedSharding(jax.sharding.Mesh([device], ("device",)), jax.P())
    return jax.jit(function).lower(*types_on(sharding, arguments))


def exported_for(platform: str, jitted: Any, *arguments: Any) -> Callable[..., Any]:
    """The program that `jitted` is on `platform`, as a function that a CPU can run."""
    anywhere = [jax.export.DisabledSafetyCheck.platform()]
    export = jax.export.export(jitted, platforms=[platform], disabled_checks=anywhere)
    # A CPU has no instruction for `ragged_dot`, so JAX must expand it into a masked product.
    setting = "jax_ragged_dot_use_ragged_dot_instruction"
    before = jax.config.values[setting]
    jax.config.update(setting, False)
    try:
        return export(*arguments).call
    finally:
        jax.config.update(setting, before)


def types_on(sharding: jax.NamedSharding, tree: Any) -> Any:
    return jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=sharding), tree)
