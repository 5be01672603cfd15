"""Every op and its gradient, compiled for four GPUs: `pytest -m compilers`."""

import jax
import pytest

from benchmarks import compilers
from tests.segment.test_xla_partitioner import PROGRAMS, traced

pytestmark = pytest.mark.compilers


@pytest.mark.parametrize("name", PROGRAMS)
def test_only_the_overflow_check_makes_four_gpus_wait_for_the_host(name):
    mesh = jax.sharding.Mesh(compilers.h100s(4), ("d",))
    text = traced(name, mesh).lower().compile().as_text()
    assert "num_partitions=4" in text
    has_callback = "python_gpu_callback" in text
    assert has_callback == (" conditional(" in text) == (name == "overflow")
