"""Takes a kernel call to the back end that computes it."""

from jaxops._dispatch.primitives import Context
from jaxops._dispatch.registry import Backend, Rule
