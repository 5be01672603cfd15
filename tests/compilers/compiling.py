"""XLA's GPU and TPU compilers, on a machine that has neither device. Nothing is run."""

import functools
import importlib.util
import os
import re
from typing import NamedTuple

import jax
import pytest
from jax.experimental import topologies

from benchmarks import compilers

TPU_SETTINGS = {
    "TPU_SKIP_MDS_QUERY": "1",  # or libtpu asks a cloud's metadata server what machine this is
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_LOG_DIR": "disabled",
}


class Cost(NamedTuple):
    kernels: int
    scattered: list[int]  # how many values each scatter is given
    branches: int  # on a GPU, each makes the host wait
    loops: int
    temporaries: int  # in bytes
    text: str


def isolate():
    """Keeps JAX from looking for the devices. It must come before any back end starts."""
    os.environ.update(TPU_SETTINGS)
    jax.config.update("jax_platforms", "cpu")


@functools.cache
def device(name):
    if name == "v5e":
        if not importlib.util.find_spec("libtpu"):
            pytest.skip('needs the TPU compiler: pip install "jax[tpu]"')
        assert os.environ["TPU_SKIP_MDS_QUERY"] == "1"
        return topologies.get_topology_desc("v5e:2x2", "tpu").devices[0]
    return compilers.h100()


def cost(name, function, *arguments):
    """Compiles `function` for the "H100" or the "v5e", given its arguments' shapes and dtypes."""
    compiled = compilers.lowered_for(device(name), function, *arguments).compile()
    text = compiled.as_text()

    def count(op):
        return len(re.findall(rf" {op}\(", text))

    def size(value):
        shape = re.search(rf"{re.escape(value)} = \w+\[([\d,]*)\]", text)[1]
        return functools.reduce(int.__mul__, map(int, filter(None, shape.split(","))), 1)

    return Cost(
        kernels=count("fusion") + count("custom-call"),
        scattered=[size(rows) for rows in re.findall(r" scatter\(\S+ \S+ (%[\w.-]+)\)", text)],
        branches=count("conditional"),
        loops=count("while"),
        temporaries=compiled.memory_analysis().temp_size_in_bytes,
        text=text,
    )
