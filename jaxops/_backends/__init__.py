"""The ways to run a kernel, and the choice among them."""

from jaxops._backends.checks import Limit, enforce
from jaxops._backends.plain import in_plain_jax, plain_jax
from jaxops._backends.runner import Runner
from jaxops._backends.table import Implementation, available_implementations

__all__ = [
    "Implementation",
    "Limit",
    "Runner",
    "available_implementations",
    "enforce",
    "in_plain_jax",
    "plain_jax",
]
