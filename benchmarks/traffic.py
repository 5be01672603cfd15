"""Prints what each device sends and holds, from programs compiled for many devices and not run."""

import functools
import itertools
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxops
from benchmarks import graphs, hlo

DEVICES = (8, 64, 512)
SIDE, FEATURES = 128, 64
NODES = SIDE**3
COLLECTIVES = ("all-gather", "all-reduce", "all-to-all", "reduce-scatter", "collective-permute")


def collectives(compiled: Any) -> list[tuple[str, int]]:
    """Each collective of a compiled program, with the bytes of its result on one device."""
    return [
        (instruction.op, result.nbytes)
        for body in hlo.Module(compiled.as_text()).computations.values()
        for instruction in body
        if instruction.op in COLLECTIVES
        for result in instruction.results
    ]


def bytes_sent(compiled: Any) -> float:
    """What one device sends, if each collective is a ring of all the devices. Each trip counts."""
    n = jax.tree.leaves(compiled.input_shardings)[0].num_devices
    shares = dict.fromkeys(COLLECTIVES, (n - 1) / n)
    shares |= {"all-reduce": 2 * (n - 1) / n, "reduce-scatter": n - 1, "collective-permute": 1}
    module = hlo.Module(compiled.as_text())
    return module.total(lambda one: shares.get(one.op, 0) * hlo.nbytes(*one.results))


def _gradient(op: Callable[..., jax.Array], by_rows: jax.NamedSharding, *arrays: Any) -> Any:
    """Lowers the gradient of `op` by its first array. Only the arrays' shapes are used."""
    shapes = jax.tree.map(
        lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=by_rows), arrays
    )
    return jax.jit(jax.grad(lambda *a: jnp.square(op(*a)).sum())).lower(*shapes)


def _bags(by_rows: jax.NamedSharding) -> Any:
    def op(table: jax.Array, tokens: jax.Array) -> jax.Array:
        segments = jaxops.Segments.from_mask(tokens >= 0)
        return jaxops.gather_reduce(table, tokens, segments, out_sharding=by_rows)

    table = jax.ShapeDtypeStruct((2**26, FEATURES), np.float32)
    return _gradient(op, by_rows, table, jax.ShapeDtypeStruct((2**14, 32), np.int32))


def _sharded(by_rows: jax.NamedSharding) -> Any:
    def op(x: jax.Array, sources: jax.Array, targets: jax.Array) -> jax.Array:
        return jaxops.gather_reduce(x, sources, targets, NODES, out_sharding=by_rows)

    x = jax.ShapeDtypeStruct((NODES, FEATURES), np.float32)
    edges = jax.ShapeDtypeStruct((NODES * graphs.DEGREE,), np.int32)
    return _gradient(op, by_rows, x, edges, edges)


def in_parts(graph: jaxops.GraphPartition, by_rows: jax.NamedSharding) -> Any:
    """The lowered gradient of one `gather_reduce` on a partitioned graph."""

    @jax.shard_map(mesh=by_rows.mesh, in_specs=by_rows.spec, out_specs=by_rows.spec)
    def op(x: jax.Array, graph: jaxops.GraphPartition) -> jax.Array:
        return jaxops.gather_reduce(graph.with_halo(x, "d"), graph.sources, graph.targets)

    x = jax.ShapeDtypeStruct((len(graph.node_ids), FEATURES), np.float32)
    return _gradient(op, by_rows, x, graph)


def _partitioned(edges: tuple[np.ndarray, np.ndarray], by_rows: jax.NamedSharding) -> Any:
    return in_parts(jaxops.partition_graph(*edges, NODES, by_rows.num_devices), by_rows)


def main() -> None:
    jax.config.update("jax_num_cpu_devices", max(DEVICES))
    lattice, power_law = graphs.lattice(SIDE), graphs.power_law(NODES, NODES * graphs.DEGREE)
    programs = {
        "embedding table": _bags,
        "either graph, sharded": _sharded,
        "lattice, partitioned": functools.partial(_partitioned, lattice),
        "power law, partitioned": functools.partial(_partitioned, power_law),
    }
    print("| on each device | devices | MB sent | inputs and gradient | temporaries | compile, s |")
    print("| --- | --- | --- | --- | --- | --- |")
    for (name, program), devices in itertools.product(programs.items(), DEVICES):
        mesh = jax.sharding.Mesh(jax.devices("cpu")[:devices], ("d",))
        lowered, start = program(jax.NamedSharding(mesh, jax.P("d"))), time.process_time()
        step, seconds = lowered.compile(), time.process_time() - start
        memory = step.memory_analysis()
        held = memory.argument_size_in_bytes + memory.output_size_in_bytes
        sizes = (n / 1e6 for n in (bytes_sent(step), held, memory.temp_size_in_bytes))
        cells = (f"{size:,.{int(size < 10)}f}" for size in sizes)
        print(f"| {name} | {devices} | {' | '.join(cells)} | {seconds:.1f} |", flush=True)


if __name__ == "__main__":
    main()
