"""Opens a library of FFI handlers, and tries it out."""

import concurrent.futures
import ctypes
import pathlib
import re
import threading
from collections.abc import Callable

import jax

# XLA drops old FFI versions in time. If it refuses a handler that was registered before it started,
# all of JAX fails. So on a jaxlib with a newer FFI than this, registering waits for the trial call.
_NEWEST_TESTED = (0, 6)


def load(path: pathlib.Path, register: Callable[[ctypes.CDLL], None]) -> ctypes.CDLL | Exception:
    """Returns the library, or why it is of no use. Registers its handlers if that is safe yet."""
    try:
        library = ctypes.CDLL(str(path))
        built, installed = divmod(library.jaxops_ffi_version(), 1000), _ffi_version()
        if built > installed:
            raise RuntimeError(f"it was built for FFI version {built}, and jaxlib has {installed}")
        if installed <= _NEWEST_TESTED:
            register(library)
    except Exception as error:
        return error
    return library


def attempt(trial: Callable[[], None]) -> BaseException | None:
    """Returns what `trial` raises. Some mismatches show only in a call."""
    outcome: concurrent.futures.Future[None] = concurrent.futures.Future()

    def run() -> None:
        try:
            trial()
            outcome.set_result(None)
        except Exception as error:
            outcome.set_exception(error)

    try:
        # A new thread is outside whatever trace, mesh or config context the caller is in.
        threading.Thread(target=run).start()
    except RuntimeError:  # early releases of Python 3.12 start none once the main thread has ended
        run()
    return outcome.exception()


def _ffi_version() -> tuple[int, ...]:
    header = (pathlib.Path(jax.ffi.include_dir()) / "xla/ffi/api/c_api.h").read_text()
    return tuple(map(int, re.findall(r"#define XLA_FFI_API_M(?:AJ|IN)OR (\d+)", header)))
