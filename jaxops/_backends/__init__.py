"""The ways to compute a kernel. Importing a back end registers what it can run."""

from jaxops._backends import cpu, cuda, plain, xla
