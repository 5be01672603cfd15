"""Two processes on the loopback interface, each with two CPU devices."""

import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

WORKER = """
import sys
import jax, numpy as np

jax.config.update("jax_num_cpu_devices", 2)
address, process = sys.argv[1], int(sys.argv[2])
jax.distributed.initialize(
    address, 2, process, cluster_detection_method="deactivate", coordinator_bind_address=address,
    initialization_timeout=60,
)
import jaxops

rng = np.random.default_rng(0)
(sources, targets), owners = rng.integers(0, 24, (2, 80)), rng.integers(0, 4, 24)
x, expected = rng.normal(size=(24, 3)).astype(np.float32), np.zeros((24, 3))
np.add.at(expected, targets, x[sources])

mesh = jax.sharding.Mesh(jax.devices(), ("d",), (jax.sharding.AxisType.Explicit,))
rows = jax.NamedSharding(mesh, jax.P("d"))
put = lambda array: jax.make_array_from_callback(array.shape, rows, array.__getitem__)
graph = jax.tree.map(put, jaxops.partition_graph(sources, targets, 24, 4, owners=owners))

@jax.jit
@jax.shard_map(mesh=mesh, in_specs=jax.P("d"), out_specs=jax.P("d"))
def layer(graph, x):
    return jaxops.gather_reduce(graph.with_halo(x, "d"), graph.sources, graph.targets)

own = np.where(owners[:, None] // 2 == process, x, np.nan)  # it knows only its own rows
partitioned = graph.collect_nodes(layer(graph, graph.place_nodes(own)))
sharded = jaxops.gather_reduce(*map(put, (x, sources, targets)), 24)
for result in (partitioned, sharded):
    np.testing.assert_allclose(result, expected, atol=1e-5)
print("agreed")
"""


@pytest.mark.slow
def test_each_process_needs_only_its_own_rows_and_agrees_with_plain_sharding(python):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    with ThreadPoolExecutor(2) as pool:
        outputs = pool.map(lambda i: python("-c", WORKER, address, i, JAX_PLATFORMS="cpu"), "01")
        assert all("agreed" in output for output in outputs)
