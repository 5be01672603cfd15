"""Sets what must be set before the libraries load, then runs the command."""

import os
import sys
import warnings

if __name__ == "__main__":
    # JAX would otherwise take three quarters of the GPU's memory, which PyTorch shares.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    warnings.filterwarnings("ignore", module="torch|paddle")
    warnings.filterwarnings("ignore", message="Sparse ")

    from benchmarks.cli import main

    sys.exit(main(sys.argv[1:]))
