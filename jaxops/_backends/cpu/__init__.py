"""The CPU back end: the kernels as calls into C++."""

from jaxops._backends.cpu.calls import run
from jaxops._backends.cpu.choice import obstacle, pays
from jaxops._backends.cpu.library import check, problem

__all__ = ["check", "obstacle", "pays", "problem", "run"]
