"""Loads the compiled kernels, and says why if they cannot be used.

Importing this registers the handlers, so that a stored executable finds them, and starts no back
end. The trial call, which does, waits until a kernel is first wanted.
"""

import ctypes
import functools
import pathlib
import threading
import warnings
from collections.abc import Sequence

import jax
import numpy as np

from jaxops._backends import loading

_DIRECTORY = pathlib.Path(__file__).parent
_PATH = next(_DIRECTORY.glob("_native.so"), None)
_LOCK = threading.Lock()


def unavailable_reason() -> str | None:
    """Why the kernels cannot be used, or `None` once they have run."""
    if _PATH is None:
        return (
            f"jaxops was imported from {_DIRECTORY.parents[2]}, which has no compiled kernels. "
            "Install it with a C++17 compiler present; in a checkout, with `pip install -e .`"
        )
    with _LOCK:
        is_first, reason = _failure.cache_info().currsize == 0, _failure()
    if reason and is_first:
        warnings.warn(
            f"jaxops runs on XLA alone, which is slower on a CPU: {reason}.", stacklevel=2
        )
    return reason


def call(
    handler: str,
    results: Sequence[jax.ShapeDtypeStruct],
    operands: dict[str, jax.Array],
    aliases: dict[int, int] | None = None,
    /,
    **attributes: int | str,
) -> list[jax.Array]:
    """Calls a handler, which finds its operands and attributes by these names. See call.h.

    `aliases` maps the number of an operand to that of the result which is written over it.
    """
    typed = {name: v if isinstance(v, str) else np.int64(v) for name, v in attributes.items()}
    function = jax.ffi.ffi_call(f"jaxops_{handler}", results, input_output_aliases=aliases)
    return list(function(*operands.values(), handler=handler, operands=" ".join(operands), **typed))


def take_scratch_peak() -> int:
    """The most bytes that the kernels held at once since the last call. XLA does not see these."""
    if not isinstance(_LIBRARY, ctypes.CDLL):
        return 0
    return ctypes.CFUNCTYPE(ctypes.c_int64)(("jaxops_take_scratch_peak", _LIBRARY))()


@functools.cache
def _register(library: ctypes.CDLL) -> None:
    """All handlers share one entry point. Each gets a target of its own, for profiles to show."""
    names = ctypes.CFUNCTYPE(ctypes.c_char_p)(("jaxops_handler_names", library))().decode()
    for name in names.split():
        entry = jax.ffi.pycapsule(library.jaxops_execute)
        jax.ffi.register_ffi_target(f"jaxops_{name}", entry, platform="cpu")


@functools.cache
def _failure() -> str | None:
    error = _LIBRARY if isinstance(_LIBRARY, Exception) else loading.attempt(_trial)
    return f"{_PATH} cannot be used ({error}). Reinstall jaxops to rebuild it" if error else None


def _trial() -> None:
    device = jax.local_devices(backend="cpu")[0]
    _register(_LIBRARY)
    ids, rows = np.zeros(2, np.int32), np.ones((2, 1), np.int32)
    types = [jax.ShapeDtypeStruct(rows.shape, rows.dtype)]
    cumsum = functools.partial(call, "cumsum", types, segments=1, reverse=0)
    with jax.disable_jit(False), jax.transfer_guard("allow"):
        (out,) = jax.jit(cumsum)(jax.device_put({"ids": ids, "x": rows}, device))
        if out.tolist() != [[1], [2]]:
            raise RuntimeError("a trial call gave a wrong result")


_LIBRARY = None if _PATH is None else loading.load(_PATH, _register)
