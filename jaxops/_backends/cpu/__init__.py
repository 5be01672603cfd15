"""The CPU back end: the kernels as calls into the C++ of `csrc/cpu`."""

from jaxops._backends.cpu.rules import CPU, add_rows
