"""Whether the kernels work on this machine: a small call on a GPU must give XLA's result."""

import functools
import threading
import warnings
from collections.abc import Sequence

import jax
import numpy as np

from jaxops._backends import loading
from jaxops._backends.cuda import library, rules, toolchain
from jaxops._backends.xla import XLA
from jaxops._dispatch import Context
from jaxops._kernels import Grouping, total

_LOCK = threading.Lock()


def unavailable_reason() -> str | None:
    """Why the kernels cannot be used, or `None` once they have run."""
    reason, is_fault = verdict()
    if reason and is_fault:
        warn(reason)
    return reason


def verdict() -> tuple[str | None, bool]:
    """The reason, and whether it is a fault of the kernels rather than something missing."""
    with _LOCK:
        if missing := _missing():
            return missing, False
        faults = map(_fault, in_use(toolchain.gpus().devices))
        fault = next(filter(None, faults), None)
    return fault, fault is not None


def in_use(devices: Sequence[jax.Device]) -> Sequence[jax.Device]:
    """Those that have held an array, or else the default one.

    JAX takes most of a GPU's memory with its first array, so a trial must leave the others alone.
    An allocator that keeps no count takes only what it needs.
    """
    used = [d for d in devices if (d.memory_stats() or {}).get("peak_bytes_in_use", 1)]
    return used or [d for d in devices if d == jax.default_device.value] or devices[:1]


@functools.cache
def warn(reason: str) -> None:
    """Gives each reason once."""
    warnings.warn(f"jaxops is not using its CUDA kernels: {reason}.", stacklevel=2)


@functools.cache
def _missing() -> str | None:
    def find() -> None:
        launcher = library.launcher()  # first, since looking for GPUs starts JAX's back ends
        toolchain.compiler()
        library.register(launcher)

    error = loading.attempt(find)
    return None if error is None else str(error)


@functools.cache
def _fault(device: jax.Device) -> str | None:
    if (error := loading.attempt(functools.partial(_trial, device))) is None:
        return None
    return f"a trial call failed ({error}). Please report it with `python -m jaxops`'s output"


def _trial(device: jax.Device) -> None:
    # Whole numbers sum exactly. The ids have long runs, lone rows and padding, in several tiles.
    rng, edges, segments = np.random.default_rng(0), 3000, 40
    ids = rng.integers(-1, segments + 1, edges, np.int32)
    ids[: edges // 2].sort()
    rows = rng.integers(-9, 10, (edges, 24)).astype(np.float32)
    ctx = Context("trial", platform="cuda", platforms=("cuda",))

    @jax.jit
    def both(ids: jax.Array, rows: jax.Array) -> list[jax.Array]:
        kernel = total(Grouping(ids=ids, segments=segments), rows)
        return [rule(kernel, ctx)[0] for rule in (rules.contraction, XLA.compute)]

    with jax.disable_jit(False), jax.transfer_guard("allow"), jax.default_device(device):
        ours, theirs = jax.device_get(both(*jax.device_put((ids, rows), device)))
    if not np.array_equal(ours, theirs):
        raise RuntimeError(f"its result on {device} differs from XLA's")
