"""`Options`: how one public call runs its kernels. `plain_jax` sets one of them for all calls."""

import contextlib
import dataclasses
from typing import Any, Self, get_args

import jax
from jax.sharding import NamedSharding, PartitionSpec

from jaxops._arguments import Implementation, as_choice, as_flag

Sharding = NamedSharding | PartitionSpec | None
_SETTING = jax.make_user_context(default_value=False)


@dataclasses.dataclass(frozen=True)
class Options:
    """The options of a public call and, once it is lowered, the program that it is part of."""

    op: str  # the name that starts an error message
    implementation: Implementation | None = None
    deterministic: bool = False
    out_sharding: Sharding = None
    plain: bool = False  # whether the call is traced inside `plain_jax()`

    platform: str | None = None  # where the kernel runs: "cpu", "cuda", "tpu", or else None
    platforms: tuple[str, ...] = ()  # of the whole program, which may offload a part to its host
    devices: int = 1  # over how many the kernel may be split
    in_parts: bool = False  # whether it has a batch entry for each of those, as parts.py gives it
    exported: bool = False
    prefers_dense: bool = False  # whether a GPU should reduce without atomics, whatever the shapes

    @classmethod
    def checked(
        cls, op: str, implementation: Any, deterministic: object, out_sharding: object
    ) -> Self:
        """Checks the options that every segment op takes."""
        if implementation is not None:
            choices = get_args(Implementation)
            implementation = as_choice(op, "implementation", implementation, choices)
        if implementation == "native" and in_plain_jax():
            raise ValueError(
                f'{op}: implementation="native" cannot run inside plain_jax(), which traces only '
                "stock JAX operations. Leave implementation unset."
            )
        if not isinstance(out_sharding, Sharding):
            raise TypeError(
                f"{op}: out_sharding={out_sharding!r} is not a sharding. "
                "Pass a PartitionSpec or a NamedSharding."
            )
        deterministic = as_flag(op, "deterministic", deterministic)
        return cls(op, implementation, deterministic, out_sharding, in_plain_jax())

    def replace(self, **fields: Any) -> Self:
        return dataclasses.replace(self, **fields)

    @property
    def on_cpu(self) -> bool:
        return self.platform == "cpu"


def plain_jax() -> contextlib.AbstractContextManager[None]:
    """Traces every op and layer inside it as stock JAX operations, for converters such as jax2onnx.

    Values, gradients, padding, ties and NaN are the same. Bounded memory and the accuracy of very
    long sums are not promised, and `implementation="native"` raises. The setting is part of `jit`'s
    cache key. Shuffles and shifts take their literal forms here, which other runtimes run faster
    than those tuned for XLA.

    Examples:
        >>> with jaxops.plain_jax():
        ...     jaxpr = jax.make_jaxpr(lambda x: jaxops.segment_sum(x, [0, 0, 1]))(jnp.ones(3))
        >>> "scatter-add" in str(jaxpr)
        True
    """
    return _SETTING(True)


def in_plain_jax() -> bool:
    return _SETTING.value
