"""Prints what each device sends and holds, from programs compiled for many devices and not run."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxops
from benchmarks import hlo

DEVICES = (8, 64, 512)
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


def _programs(devices: int) -> Iterator[tuple[str, Any]]:
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:devices], ("d",))
    by_rows = jax.NamedSharding(mesh, jax.P("d"))

    def sharded(dtype: type, *shape: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=by_rows)

    def bags(table: jax.Array, tokens: jax.Array) -> jax.Array:
        segments = jaxops.Segments.from_mask(tokens >= 0)
        return jaxops.gather_reduce(table, tokens, segments, out_sharding=by_rows)

    def graph(nodes: jax.Array, sources: jax.Array, targets: jax.Array) -> jax.Array:
        return jaxops.gather_reduce(nodes, sources, targets, len(nodes), out_sharding=by_rows)

    edges = sharded(np.int32, 2**28)
    for name, op, arrays in [
        ("embedding table", bags, (sharded(np.float32, 2**26, 64), sharded(np.int32, 2**14, 32))),
        ("graph", graph, (sharded(np.float32, 2**23, 64), edges, edges)),
    ]:
        step = jax.grad(lambda *a, op=op: jnp.square(op(*a)).sum())
        yield name, jax.jit(step).lower(*arrays).compile()


def main() -> None:
    jax.config.update("jax_num_cpu_devices", max(DEVICES))
    print("| MB on each device | devices | sent | inputs and gradient | temporaries |")
    print("| --- | --- | --- | --- | --- |")
    rows = [(name, devices, step) for devices in DEVICES for name, step in _programs(devices)]
    for name, devices, step in sorted(rows, key=lambda row: row[:2]):
        memory = step.memory_analysis()
        held = memory.argument_size_in_bytes + memory.output_size_in_bytes
        sizes = (f"{n / 1e6:,.0f}" for n in (bytes_sent(step), held, memory.temp_size_in_bytes))
        print(f"| {name} | {devices} | {' | '.join(sizes)} |")


if __name__ == "__main__":
    main()
