"""Loads the launcher, and calls it.

A handler that JAX's CUDA plugin refuses stops the plugin, so nothing is loaded until it is wanted.
"""

import ctypes
import functools
import hashlib
import os
import pathlib
from typing import NamedTuple

import jax
import numpy as np

from jaxops._backends import loading
from jaxops._backends.cuda.errors import Unusable
from jaxops._backends.cuda.variants import argument_names

HANDLER = "jaxops_launch"
STAGES = ("initialize", "execute")
_MOST_BLOCKS = 2**31 - 1
_DIRECTORY = pathlib.Path(__file__).parent
_PATH = next(_DIRECTORY.glob("_launcher.so"), None)


class Image(NamedTuple):
    """A kernel's machine code. It travels inside the program, so a stored one needs no compiler."""

    key: str
    code: bytes

    @classmethod
    def of(cls, code: bytes) -> "Image":
        return cls(hashlib.sha256(code).hexdigest(), code)


def launcher() -> ctypes.CDLL:
    if _PATH is None:
        raise Unusable(
            f"jaxops was imported from {_DIRECTORY.parents[2]}, which has no CUDA launcher. "
            "Install it on Linux with a C++17 compiler present; in a checkout, `pip install -e .`"
        )
    if isinstance(library := _load(_PATH), Exception):
        raise Unusable(f"{_PATH} cannot be used ({library}). Reinstall jaxops to rebuild it")
    return library


def driver_version() -> int:
    """The newest major version of CUDA that the driver serves, or 0 with no driver."""
    return launcher().jaxops_driver_version() // 1000


def launch_count() -> int:
    """How many kernels this process has launched."""
    if _PATH is None:
        return 0
    count = launcher().jaxops_launches
    count.restype = ctypes.c_int64
    return count()


def launch(
    image: Image,
    blocks: int,
    threads: int,
    operands: dict[str, jax.Array],
    results: dict[str, jax.ShapeDtypeStruct],
    numbers: dict[str, int],
) -> dict[str, jax.Array]:
    """Names are fields of `Arguments` in terms.cuh. An operand that is also a result is aliased."""
    if blocks > _MOST_BLOCKS:
        raise Unusable(f"the call needs {blocks} blocks of threads, and a GPU takes 2^31 - 1")
    aliases = {i: list(results).index(name) for i, name in enumerate(operands) if name in results}
    arrays = jax.ffi.ffi_call(HANDLER, list(results.values()), input_output_aliases=aliases)(
        *operands.values(),
        key=image.key,
        image=image.code,
        blocks=np.int64(blocks),
        threads=np.int64(threads),
        words=np.array([numbers.get(name, 0) for name in argument_names()], np.int64),
        places=np.array([argument_names().index(name) for name in (*operands, *results)], np.int64),
    )
    return dict(zip(results, arrays, strict=True))


@functools.cache
def register(library: ctypes.CDLL) -> None:
    handlers = {stage: jax.ffi.pycapsule(getattr(library, f"jaxops_{stage}")) for stage in STAGES}
    jax.ffi.register_ffi_target(HANDLER, handlers, platform="CUDA")


@functools.cache
def _load(path: pathlib.Path) -> ctypes.CDLL | Exception:
    return loading.load(path, register)


if _PATH and os.environ.get("JAXOPS_CUDA") == "1":
    _load(_PATH)  # for a stored executable, which is run without being lowered
