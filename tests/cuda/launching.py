"""Runs a module as `python -m` does, and fails unless the module launched a CUDA kernel.

Usage: `python -m tests.cuda.launching card|emulator MODULE [ARGUMENT ...]`.
"""

import contextlib
import runpy
import sys
import warnings

from jaxops._backends.cuda import library, trial

from . import emulator


def main(device, module, *arguments):
    with emulator.emulating() if device == "emulator" else contextlib.nullcontext():
        if reason := trial.verdict()[0]:
            sys.exit(f"The CUDA kernels cannot run: {reason}.")
        warnings.filterwarnings("error", "jaxops is not using")  # or XLA would take that call
        before, sys.argv = library.launch_count(), [module, *arguments]
        try:
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        except SystemExit as end:
            if end.code:
                raise
        if library.launch_count() == before:
            sys.exit(f"{module} launched no CUDA kernel, so it says nothing about them.")


if __name__ == "__main__":
    main(*sys.argv[1:])
