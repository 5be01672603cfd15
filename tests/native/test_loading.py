"""When and how the kernels load, each in a process of its own."""

import pathlib
import pickle

import jax
import numpy as np
import pytest
from jax.experimental import serialize_executable

import jaxops

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("native")]

RUN_STORED = """
import pickle, sys, jax, jaxops, numpy as np
from jax.experimental.serialize_executable import deserialize_and_load
jax.config.update("jax_num_cpu_devices", 2)  # raises once a back end has started
with open(sys.argv[1], "rb") as file:
    total = deserialize_and_load(*pickle.load(file), execution_devices=jax.devices()[:1])
print(total(np.float32([1, 2, 4])).tolist())
"""

CALL_LATE = """
import threading, jaxops
def late():
    threading.main_thread().join()
    print(jaxops.segment_sum([1.0, 2.0], [0, 0], implementation="native").tolist())
threading.Thread(target=late).start()
"""

COUNT_ADVISED = """
import jax, jaxops, numpy as np
rows = jaxops.segment_broadcast(np.ones((1, 1024), np.float32), np.zeros(2**14, np.int32))
middle = rows.block_until_ready().unsafe_buffer_pointer() + rows.nbytes // 2
for line in open("/proc/self/smaps"):
    if "-" in (start := line.split()[0]):
        low, high = (int(address, 16) for address in start.split("-"))
    elif start == "VmFlags:" and low <= middle < high:
        print("hg" in line.split())
"""


def test_a_stored_executable_runs_after_an_import_that_starts_nothing(tmp_path, python):
    total = jax.jit(lambda x: jaxops.segment_sum(x, [1, 0, 1], implementation="native"))
    with open(tmp_path / "total", "wb") as file:
        pickle.dump(
            serialize_executable.serialize(total.lower(np.float32([0, 0, 0])).compile()), file
        )
    assert python("-c", RUN_STORED, tmp_path / "total") == "[2.0, 5.0]\n"


def test_a_first_call_from_a_thread_that_outlives_the_main_one(python):
    assert python("-c", CALL_LATE) == "[3.0]\n"


@pytest.mark.skipif(
    not pathlib.Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="needs huge pages"
)
@pytest.mark.parametrize("setting, advised", [("", True), ("0", False)])
def test_the_hint_for_huge_pages_can_be_turned_off(setting, advised, python):
    assert (
        python("-c", COUNT_ADVISED, JAXOPS_HUGE_PAGES=setting, GLIBC_TUNABLES="") == f"{advised}\n"
    )
