"""The machine that a run is on: its device, its cores and the peers installed there."""

import functools
import importlib
import os
import platform
import re
import sys
from pathlib import Path
from typing import Any

import jax

import jaxops

_PEERS = ("torch", "paddle", "torch_scatter", "torch_geometric", "jraph", "pandas", "onnxruntime")
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@functools.cache
def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


class Library:
    """Stands for a peer's module, and imports it on first use."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        value = getattr(_load(self._name), attribute)
        setattr(self, attribute, value)
        return value


@functools.cache
def _load(name: str) -> Any:
    # Paddle sets this to 1 where it is unset, which would leave it, and PyTorch after it, one core.
    os.environ.setdefault("OMP_NUM_THREADS", str(CORES))
    return importlib.import_module(name)


torch = Library("torch")
paddle = Library("paddle")
torch_scatter = Library("torch_scatter")
torch_geometric = Library("torch_geometric")
jraph = Library("jraph")
pandas = Library("pandas")
jax2onnx = Library("jax2onnx")
onnxruntime = Library("onnxruntime")


@functools.cache
def why_unusable(name: str) -> str | None:
    """Returns why the peer module `name` cannot take part, or `None` if it can."""
    try:
        _load(name)
    except Exception as error:  # A broken binary install raises more than ImportError.
        absent = isinstance(error, ModuleNotFoundError) and error.name == name
        return "not installed" if absent else f"fails to import with {type(error).__name__}"
    if not on_cpu() and name == "paddle":
        return "timed on CPU only"
    if not on_cpu() and name.startswith("torch") and not torch.cuda.is_available():
        return "has no GPU support"
    return None


def hardware() -> str:
    if not on_cpu():
        return jax.devices()[0].device_kind
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.+)", info.read_text()) if info.exists() else None
    return f"{model[1] if model else platform.processor()} ({platform.machine()}), {CORES} cores"


def versions() -> dict[str, str]:
    """Returns the versions of jaxops, Python, JAX and the peers that have been used."""
    found = {"jaxops": jaxops.__version__, "Python": platform.python_version()}
    found["JAX"] = jax.__version__
    for name in _PEERS:
        if name in sys.modules and not why_unusable(name):
            found[name] = str(sys.modules[name].__version__)
    return found


def release_memory() -> None:
    """Hands the GPU memory that PyTorch has cached back, so that JAX can have it."""
    if not on_cpu() and "torch" in sys.modules and not why_unusable("torch"):
        torch.cuda.empty_cache()
