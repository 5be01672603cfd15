"""Lowers a function to a call that XLA's partitioner hands back, once it knows how arrays lie.

This builds on `jax.experimental.custom_partitioning`, and adds three things that it lacks: it needs
no devices at lowering, it works inside a partly manual `shard_map`, and it leaves no address in the
program, so that JAX's persistent cache still hits and an executable can be stored.
"""

import functools
import hashlib
import inspect
import math
import pathlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.custom_partitioning import ArrayMapping, SdyShardingRule, custom_partitioning
from jax.extend.mlir import ir
from jax.extend.sharding import GSPMDSharding
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, AxisType, NamedSharding

from jaxops._arrays import would_narrow
from jaxops._kernels import Axes
from jaxops._sharding.annotations import without_annotations
from jaxops._sharding.splitting import Spec
from jaxops._sharding.tiles import decode

# From the sizes of the mesh's axes and the specs of the operands and results, to the function that
# each device runs, and the specs that it takes and gives.
Planner = Callable[[dict[str, int], list[Spec]], tuple[Callable[..., Any], list[Spec]]]

# JAX's table of callbacks, by the key that a program holds. It is private, as is the method that
# gives a sharding in XLA's form. Without either, XLA's own partitioner splits the composition.
_CALLBACKS = getattr(inspect.getmodule(custom_partitioning), "_sharding_callbacks", None)
_TO_XLA = getattr(GSPMDSharding, "_to_xla_hlo_sharding", None)

# The compilers that are known to call back into this process. libtpu does not (jax-ml/jax#38196),
# and nor does a runtime that compiles on another machine, such as Pathways.
_PLATFORMS = {"cpu", "cuda", "rocm"}
_LOCAL_RUNTIMES = {"pjrt_ifrt", "compile_only_runtime"}


def can_split(lowering: Any) -> bool:
    """Whether a call's program is partitioned, and XLA may call back into jaxops for it.

    XLA calls back on another thread. There JAX would cut 64-bit arrays to 32 bits, if only a `with`
    block enabled them.
    """
    module = lowering.module_context
    with jax.enable_x64(jax.enable_x64.get_global()):
        if would_narrow(lowering.avals_in, lowering.avals_out):
            return False
    has_callbacks = None not in (_CALLBACKS, _TO_XLA) and _uses_shardy()
    is_local = module.backend is None or module.backend.runtime_type in _LOCAL_RUNTIMES
    calls_back = has_callbacks and is_local and _PLATFORMS.issuperset(module.platforms)
    return device_count(module) > 1 and calls_back and not module.lowering_parameters.for_export


def lower(
    lowering: Any, values: Sequence[Any], axes: Sequence[Axes], planner: Planner, identity: object
) -> Sequence[Any]:
    """`axes` names the axes of the operands, then of the results.

    The `repr` of `identity` must tell planners apart, and be the same in every process.
    """
    module, operands = lowering.module_context, len(values)
    given, made = list(map(bare, lowering.avals_in)), list(map(bare, lowering.avals_out))
    devices, outer = device_count(module), _partly_manual_mesh(module)
    if outer is not None:
        probe, like = _probe(lowering, outer)
        values, given = [*values, probe], [*given, like]
        axes = [*axes[:operands], (None,) * like.ndim, *axes[operands:]]

    def partition(_: Any, arguments: Any, results: Any) -> Any:
        assert _TO_XLA is not None
        shardings = [(_TO_XLA(a.sharding, a.ndim), a.ndim) for a in (*arguments, *results)]
        mesh, specs = decode(shardings, devices)
        probes = specs[operands : len(given)]
        function, specs = planner(mesh, specs[:operands] + specs[len(given) :])
        specs[operands:operands] = probes
        placed = [
            NamedSharding(_abstract(mesh), jax.P(*(names or None for names in spec)))
            for spec in specs
        ]

        def on_device(*arrays: jax.Array) -> list[jax.Array]:
            with jax.sharding.use_abstract_mesh(_abstract({})):
                return without_annotations(function(*arrays[:operands]))

        whole = mesh if outer is None else _with_manual_axes(mesh, outer, *probes)
        return _abstract(whole), on_device, placed[len(given) :], tuple(placed[: len(given)])

    factors = [
        ArrayMapping(*((axis or f"own {i} {j}").replace(" ", "_") for j, axis in enumerate(names)))
        for i, names in enumerate(axes)
    ]
    rule = SdyShardingRule(tuple(factors[: len(given)]), tuple(factors[len(given) :]))
    # Only the types of this function's results are used.
    call = custom_partitioning(lambda *_: [jnp.zeros(a.shape, a.dtype) for a in made])
    call.def_partition(partition, decode_shardings=False, sharding_rule=rule)

    program = mlir.ShardingContext(devices, (jax.local_devices()[0],) * devices)  # only counted
    inner = module.replace(axis_context=program, keepalives=[])  # `_rename` keeps the callback
    with jax.sharding.use_abstract_mesh(_abstract({})):
        types = {"avals_in": given, "avals_out": made}
        results = mlir.lower_fun(call)(lowering.replace(module_context=inner, **types), *values)
    _rename(results[0].owner, module, (identity, given, made, devices, outer, module.platforms))
    return results


def device_count(module: Any) -> int:
    """Over how many devices XLA partitions this part of a `mlir.ModuleContext`'s program."""
    axes = module.axis_context
    if not hasattr(axes, "manual_axes"):
        return getattr(axes, "num_devices", 1)
    return math.prod(n for name, n in axes.mesh.shape.items() if name not in axes.manual_axes)


def _uses_shardy() -> bool:
    """Only JAX before 0.12 can turn it off, and the older partitioner reads no sharding rule."""
    return jax.config.values.get("jax_use_shardy_partitioner", True)


def bare(array: Any) -> Any:
    """An array's type without its sharding, and without how it varies inside `shard_map`."""
    return jax.core.ShapedArray(array.shape, array.dtype)


def _abstract(mesh: dict[str, int]) -> AbstractMesh:
    return AbstractMesh(tuple(mesh.values()), tuple(mesh))


def _partly_manual_mesh(module: Any) -> AbstractMesh | None:
    axes = module.axis_context
    if not getattr(axes, "manual_axes", None):
        return None
    shape = dict(axes.mesh.shape)
    kinds = tuple(AxisType.Manual if name in axes.manual_axes else AxisType.Auto for name in shape)
    return AbstractMesh(tuple(shape.values()), tuple(shape), kinds)


def _probe(lowering: Any, outer: AbstractMesh) -> tuple[Any, Any]:
    """An array with an axis for each automatic axis of the mesh, and sharded along it.

    Inside a partly manual `shard_map`, XLA numbers the other devices anew for each call, while
    collectives go by the program's numbers. The probe's tiles show how the two relate.
    """
    like = jax.core.ShapedArray(tuple(outer.shape[name] for name in outer.auto_axes), np.int32)

    def probe() -> list[jax.Array]:
        zeros = jnp.zeros(like.shape, like.dtype)
        return [jax.lax.with_sharding_constraint(zeros, jax.P(*outer.auto_axes))]

    with jax.sharding.use_abstract_mesh(outer):
        return mlir.lower_fun(probe)(lowering.replace(avals_in=[], avals_out=[like]))[0], like


def _with_manual_axes(mesh: dict[str, int], outer: AbstractMesh, probe: Spec) -> dict[str, int]:
    """All devices in the program's order, with `mesh` in place of the automatic axes."""
    parts = dict(zip(outer.auto_axes, probe, strict=True))
    whole: dict[str, int] = {}
    for i, (name, size) in enumerate(outer.shape.items()):
        whole |= {own: mesh[own] for own in parts[name]} if name in parts else {f"manual{i}": size}
    return whole


def _rename(call: Any, module: Any, identity: object) -> None:
    """Replaces the address by which a call names its callback with a hash of what it will do."""
    assert _CALLBACKS is not None
    callback = _CALLBACKS[ir.StringAttr(call.attributes["backend_config"]).value.encode()]
    key = hashlib.sha256(repr((identity, _source_hash())).encode()).hexdigest()
    # The table is weak, so every program that holds the key keeps its first callback alive.
    module.add_keepalive(_KeptAlive(_CALLBACKS.setdefault(key.encode(), callback)))
    # `jax_remove_custom_partitioning_ptr_from_cache_key` blanks `backend_config` before the program
    # is hashed. The second attribute then keeps the cache from taking one kernel for another.
    call.attributes["backend_config"] = call.attributes["jaxops.key"] = ir.StringAttr.get(key)


class _KeptAlive:
    """Holds a callback, and pickles as `()`: a stored executable is already partitioned."""

    def __init__(self, callback: object) -> None:
        self.callback = callback

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return tuple, ()


@functools.cache
def _source_hash() -> str:
    """A program does not show what a callback will add, so any other jaxops must miss the cache."""
    files = sorted(pathlib.Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
