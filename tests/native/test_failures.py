"""What happens when the kernels are missing, unusable or out of memory."""

import sys

import pytest

from jaxops._backends import loading
from jaxops._backends.cpu import library

pytestmark = pytest.mark.slow

FALLS_BACK = """
import warnings
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    import jaxops
    assert jaxops.available_implementations() == ("xla",)
    assert jaxops.segment_sum([1.0, 2.0, 4.0], [1, 0, 1]).tolist() == [2, 5]
    try:
        jaxops.segment_sum([1.0], [0], implementation="native")
    except ValueError as error:
        print(error)
print(*(warning.message for warning in caught), sep="\\n", end="")
"""

OUT_OF_MEMORY = """
import resource, jax, jaxops, numpy as np
x, ids = jax.device_put((np.ones((2**12, 2**13), np.float32), np.arange(2**12)))
run = jax.jit(lambda x, ids: jaxops.segment_cumsum(x, ids, 2**13, implementation="native"))
run(x, ids).block_until_ready()
size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (size + 2 * x.nbytes, resource.RLIM_INFINITY))
try:
    run(x, ids).block_until_ready()  # the running totals are four times the size of x
except Exception as error:
    print(error)
"""


def test_missing_kernels_name_the_directory_and_do_not_warn(unbuilt_copy, python):
    (message,) = python("-c", FALLS_BACK, cwd=unbuilt_copy, JAX_PLATFORMS="cpu").splitlines()
    assert f"from {unbuilt_copy}," in message
    assert "pip install -e ." in message


def test_a_broken_library_warns_once_with_the_loaders_reason(unbuilt_copy, python):
    (unbuilt_copy / "jaxops/_backends/cpu/_native.so").write_text("not a library")
    error, warning = python("-c", FALLS_BACK, cwd=unbuilt_copy, JAX_PLATFORMS="cpu").splitlines()
    assert "Reinstall" in error
    assert "XLA alone" in warning
    assert ("file too short" if sys.platform == "linux" else "_native") in warning


def test_kernels_built_for_a_newer_jaxlib_are_refused(native, monkeypatch):
    monkeypatch.setattr(loading, "_ffi_version", lambda: (0, 1))
    assert "built for FFI version" in str(loading.load(library._PATH, library._register))


@pytest.mark.skipif(sys.platform != "linux", reason="uses /proc")
def test_a_failed_allocation_is_a_python_error(native, python):
    assert "jaxops: out of memory" in python("-c", OUT_OF_MEMORY)


@pytest.mark.huge
@pytest.mark.skipif(sys.platform != "linux", reason="uses /proc")
def test_so_is_one_inside_a_task(native, python):
    """A sort reserves five times the size of its segment."""
    script = OUT_OF_MEMORY.replace("segment_cumsum(x, ids, 2**13,", "segment_median(x, ids, 2,")
    script = script.replace("(2**12, 2**13)", "2**25").replace(
        "np.arange(2**12)", "np.arange(2**25) * 0"
    )
    assert "jaxops: out of memory" in python("-c", script)
