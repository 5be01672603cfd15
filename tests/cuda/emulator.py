"""Runs the CUDA back end on the CPU: its own source, lowering and launcher, on a stand-in driver.

The product knows nothing of this. The launcher finds the stand-in under the driver's name, g++
takes NVRTC's place, and programs for the CPU are said to be for CUDA.
"""

import contextlib
import ctypes
import functools
import hashlib
import os
import pathlib
import subprocess
from unittest import mock

import jax
import pytest

from jaxops._backends.cuda import CUDA, choice, library, nvrtc, toolchain, trial, tuning
from jaxops._backends.cuda.errors import Unusable
from jaxops._dispatch import Context, registry

HERE = pathlib.Path(__file__).parent
BUILT = HERE.parents[1] / "build/emulated"
SANITIZED = "libasan" in os.environ.get("LD_PRELOAD", "")
FLAGS = ["-std=c++17", "-Og", "-fno-strict-aliasing", "-fno-gnu-unique", "-shared", "-fPIC"]
if SANITIZED:
    FLAGS += ["-g1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
ENTRY = """
extern "C" void run_thread(const Arguments* a) { jaxops_kernel(*a); }
"""

_REMEMBERED = {toolchain: "compiler _compiled", trial: "_missing _fault warn"}
# Part of jit's cache key, so that no program is shared with the world outside.
_INSIDE = jax.make_user_context(default_value=None)
_LENIENT = jax.make_user_context(default_value=False)


def on_card():
    return jax.default_backend() == "gpu"


def build(source, *options):
    """Compiles a library, unless an earlier run has left it."""
    command = ["g++", *FLAGS, "-xc++", "-", *options]
    path = BUILT / f"{hashlib.sha256(repr((command, source)).encode()).hexdigest()[:24]}.so"
    if not path.exists():
        BUILT.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(f".{os.getpid()}")
        environment = {**os.environ, "LD_PRELOAD": ""}
        done = subprocess.run(
            [*command, "-o", draft], input=source, text=True, capture_output=True, env=environment
        )
        if done.returncode:
            raise Unusable(f"g++ failed to compile a kernel: {done.stderr}")
        draft.rename(path)
    return path


class Compiler:
    """Stands for NVRTC. `edit` changes the source first, to plant a fault."""

    name, architectures = "g++", (90,)

    def __init__(self, edit=lambda source: source):
        self.edit, self.sources = edit, []

    def compile(self, source, architecture):
        self.sources.append(source)
        path = build((HERE / "device.h").read_text() + self.edit(source) + ENTRY)
        return nvrtc.Compiled(bytes(path) + bytes(range(256)), "", "")


@functools.cache
def driver():
    """Loads the stand-in, and hands the launcher to XLA's CPU client."""
    assert not on_card(), "the stand-in would hide the real driver"
    source = (HERE / "driver.cc").read_text()
    stand_in = ctypes.CDLL(build(source, "-O2", "-Wl,-soname,libcuda.so.1"), ctypes.RTLD_GLOBAL)
    adapter = ctypes.CDLL(build((HERE / "handler.cc").read_text(), f"-I{jax.ffi.include_dir()}"))
    for stage in library.STAGES:
        real = ctypes.cast(getattr(library.launcher(), f"jaxops_{stage}"), ctypes.c_void_p)
        ctypes.c_void_p.in_dll(adapter, f"emulator_{stage}").value = real.value
    handler = jax.ffi.pycapsule(adapter.emulator_handler)
    jax.ffi.register_ffi_target(library.HANDLER, handler, platform="cpu")
    return stand_in


def in_order(order, function, *arguments):
    """Calls with threads running forwards (0), backwards (1), or shuffled by a seed."""
    if on_card():  # which picks an order of its own each time
        return function(*arguments)
    setting = ctypes.c_uint.in_dll(driver(), "emulator_order")
    setting.value = order
    try:
        return jax.block_until_ready(function(*arguments))
    finally:
        setting.value = 0


class Machine:
    """A machine on which the back end has not been used yet. It has jit caches of its own."""

    def __init__(self, compiler=None, architecture=90, devices=1):
        self.compiler = compiler or Compiler()
        self._patches = {
            (module, name): functools.cache(getattr(module, name).__wrapped__)
            for module, names in _REMEMBERED.items()
            for name in names.split()
        }
        gpus = toolchain.Gpus(jax.devices("cpu")[:devices], architecture)
        self._patches[toolchain, "gpus"] = lambda: gpus
        self._patches[nvrtc, "find"] = lambda major: self.compiler if major == 13 else None

    @contextlib.contextmanager
    def running(self):
        with contextlib.ExitStack() as stack:
            for (module, name), value in self._patches.items():
                stack.enter_context(mock.patch.object(module, name, value))
            stack.enter_context(_INSIDE(self))
            yield self


@functools.cache
def _usual():
    return Machine()


@contextlib.contextmanager
def emulating(machine=None):
    """Inside, a program for the CPU is lowered as if for CUDA, and its kernels are emulated."""
    driver()
    lowered = Context.lowered

    def lowered_as_cuda(ctx, module, platform):
        if tuple(module.platforms) != ("cpu",):
            return lowered(ctx, module, platform)
        return lowered(ctx, module, "cuda").replace(platforms=("cuda",))

    with (
        mock.patch.object(Context, "lowered", lowered_as_cuda),
        # Only small calls are quick enough to emulate.
        mock.patch.object(tuning, "TILES", tuning.TILES._replace(small_call=0)),
        (machine or _usual()).running(),
    ):
        yield


def card_or_emulator():
    return contextlib.nullcontext() if on_card() else emulating()


@contextlib.contextmanager
def cuda_where_it_can():
    """`"native"` is the CUDA kernels, but XLA for the dtypes and kernels that they refuse."""
    choose = registry.choose

    def choose_leniently(kernel, ctx):
        if ctx.platform != "cuda":  # as a test's mesh of CPUs is, beside a real card
            pytest.skip("the program is not for the GPU")
        is_taken = CUDA.has(kernel) and not choice.unsupported_dtype_reason(kernel)
        return choose(kernel, ctx if is_taken else ctx.replace(implementation="xla"))

    with (
        card_or_emulator(),
        mock.patch.object(registry, "choose", choose_leniently),
        _LENIENT(True),
    ):
        yield
