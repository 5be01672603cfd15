"""Every op and its gradient, compiled for four GPUs: `pytest -m compilers`."""

import jax
import numpy as np
import pytest

import jaxops
from benchmarks import compilers, traffic
from tests.segment.sharding.programs import PROGRAMS, traced

pytestmark = pytest.mark.compilers


@pytest.mark.parametrize("name", PROGRAMS)
def test_only_the_overflow_check_makes_four_gpus_wait_for_the_host(name):
    mesh = jax.sharding.Mesh(compilers.h100s(4), ("d",))
    text = traced(name, mesh).lower().compile().as_text()
    assert "num_partitions=4" in text
    has_callback = "python_gpu_callback" in text
    assert has_callback == (" conditional(" in text) == (name == "overflow")


@pytest.mark.parametrize("collective", ["collective-permute", "all-to-all"])
def test_four_gpus_exchange_only_the_halos_of_a_partitioned_graph(collective):
    nodes = np.arange(4096)
    sources = (
        np.roll(nodes, 8) if collective == "collective-permute" else nodes % 4 * 1024 + nodes // 4
    )
    graph = jaxops.partition_graph(sources, nodes, 4096, 4)
    rows = jax.NamedSharding(jax.sharding.Mesh(compilers.h100s(4), ("d",)), jax.P("d"))
    text = traffic.in_parts(graph, rows).compile().as_text()
    assert {name for name in traffic.COLLECTIVES if f" {name}" in text} == {collective}
