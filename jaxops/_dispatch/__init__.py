"""Takes a kernel call to the back end that computes it."""

from jaxops._dispatch.context import Context, Sharding, in_plain_jax, plain_jax
from jaxops._dispatch.devices import is_partitioned
from jaxops._dispatch.registry import Backend, available_implementations
from jaxops._dispatch.tables import keep_sharding

__all__ = [
    "Backend",
    "Context",
    "Sharding",
    "available_implementations",
    "in_plain_jax",
    "is_partitioned",
    "keep_sharding",
    "plain_jax",
]
