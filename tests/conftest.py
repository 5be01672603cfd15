"""Settings and fixtures shared by every test: JAX at its strictest, on eight CPU devices.

`JAX_NUM_CPU_DEVICES=1` runs the tests that need no mesh as a user with one device does.
"""

import contextlib
import gc
import os
import pathlib
import subprocess
import sys
from unittest import mock

import hypothesis
import jax
import jax.extend.backend
import pytest

import jaxops
from jaxops._backends.cuda import library
from tests.compilers import compiling
from tests.cuda import emulator

ROOT = pathlib.Path(__file__).parents[1]
# "native" once more, as the CUDA kernels: on the GPU if there is one, and otherwise emulated.
CUDA = pytest.param("cuda", marks=pytest.mark.emulated)

# The tests already use every core, so splitting a program to compile it in parallel only adds work.
os.environ["XLA_FLAGS"] = f"--xla_cpu_parallel_codegen_split_count=1 {os.getenv('XLA_FLAGS', '')}"
jax.config.update("jax_num_cpu_devices", int(os.getenv("JAX_NUM_CPU_DEVICES", "8")))
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")

# JAX 0.10 still has XLA's older code generator, which takes the same optimised program and compiles
# it over twice as fast. Later versions ignore the option.
OLDER_GENERATOR = "xla_cpu_disable_new_fusion_emitters"
# What `quick_compiles` does, for a new process.
QUICK_COMPILES = {
    "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",
    "XLA_FLAGS": f"{os.environ['XLA_FLAGS']} --xla_backend_extra_options={OLDER_GENERATOR}",
}

# An example's time is mostly compilation, so deadlines and speed checks would only be noise.
hypothesis.settings.register_profile(
    "jaxops",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=25,
    suppress_health_check=[
        hypothesis.HealthCheck.too_slow,
        hypothesis.HealthCheck.function_scoped_fixture,
    ],
)
hypothesis.settings.load_profile("jaxops")


def pytest_configure(config):
    if config.option.markexpr == "compilers":  # collecting other tests may start a back end
        compiling.isolate()
    if config.getoption("dist", None) == "load":  # neighbours share programs, so keep them together
        config.option.dist = "worksteal"


def pytest_collection_modifyitems(items):
    """The comparisons with peers have no CUDA round, so that each marker needs only its own."""
    items[:] = [i for i in items if not all(map(i.get_closest_marker, ("peers", "emulated")))]


def pytest_collection_finish():
    """Tracing makes many objects, and the garbage collector would scan every module's each time."""
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture(scope="session")
def native():
    if "native" not in jaxops.available_implementations() or jax.default_backend() != "cpu":
        pytest.skip("needs the native kernels, and the CPU as the default device")


def is_cuda_round(test):
    options = getattr(getattr(test, "callspec", None), "params", {})
    names_cuda = any(options.get(name) == "cuda" for name in ("implementation", "backend", "ctx"))
    return names_cuda and test.get_closest_marker("emulated")


@pytest.fixture(autouse=True)
def _on_cuda(request):
    """The CUDA round of a shared test, in which XLA takes the kernels that CUDA refuses."""
    with contextlib.ExitStack() as stack:
        if is_cuda_round(request.node):
            stack.enter_context(emulator.cuda_where_it_can())
            # A GPU would multiply matrices in TF32, and XLA's code for a CPU is not on trial here.
            on_card = emulator.on_card()
            precision = jax.default_matmul_precision("highest")
            stack.enter_context(precision if on_card else unoptimised(older_generator=False))
        yield


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """A CUDA round in which no kernel was launched is skipped, so that it does not count as one."""
    if not is_cuda_round(item):
        return (yield)
    before = library.launch_count()
    yield
    if library.launch_count() == before:
        pytest.skip("XLA ran all of it")


@pytest.fixture(scope="session", params=["xla", "native", CUDA])
def implementation(request):
    """Each implementation of the segment ops that can run on the default device."""
    if request.param == "native":
        request.getfixturevalue("native")
    return request.param.replace("cuda", "native")


@pytest.fixture(params=["xla", "native", "plain", CUDA])
def backend(request):
    """The keywords for each implementation, and none inside `plain_jax`."""
    if request.param == "native":
        request.getfixturevalue("native")
    is_plain = request.param == "plain"
    with jaxops.plain_jax() if is_plain else contextlib.nullcontext():
        yield {} if is_plain else {"implementation": request.param.replace("cuda", "native")}


@pytest.fixture
def x64():
    """Enables 64-bit types for one test."""
    with jax.enable_x64(True):
        yield


def _with_older_generator(*arguments, **keywords):
    """Python has no setter for `xla_backend_extra_options`, so this adds to the serialised form."""
    added = OLDER_GENERATOR.encode()
    # The protobuf tags of key, xla_backend_extra_options, debug_options, executable_build_options.
    for tag in (b"\x0a", b"\xa2\x1f", b"\x1a", b"\x1a"):
        added = tag + bytes([len(added)]) + added
    options = jax.extend.backend.get_compile_options(*arguments, **keywords)
    return options.ParseFromString(options.SerializeAsString() + added)


@contextlib.contextmanager
def unoptimised(older_generator=True):
    """The older generator needs over 18 GB for the CUDA round's program of every op."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    try:
        with contextlib.ExitStack() as stack:
            if older_generator and jax.__version_info__ < (0, 11):
                patch = mock.patch("jax._src.compiler.get_compile_options", _with_older_generator)
                stack.enter_context(patch)
            yield
    finally:
        jax.config.update("jax_disable_most_optimizations", before)


@pytest.fixture
def quick_compiles(request):
    """Compiles faster by leaving machine code unoptimised, also in what `python` starts.

    It is for tests of a program's structure. Tests of rounding keep the code that users run.
    """
    with unoptimised(older_generator=not is_cuda_round(request.node)):
        yield


@pytest.fixture
def python(request):
    """Runs Python in a process of its own, and returns what it printed."""

    quick = QUICK_COMPILES if "quick_compiles" in request.fixturenames else {}

    def run(*arguments, cwd=ROOT, **environment):
        command, environment = [sys.executable, *arguments], {**os.environ, **quick, **environment}
        done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run
