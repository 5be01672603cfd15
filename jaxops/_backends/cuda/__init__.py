"""The CUDA back end: the kernels of `csrc/cuda`, which NVRTC compiles when a call is lowered."""

from jaxops._backends.cuda.choice import CUDA
