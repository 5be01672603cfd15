"""`Context`: how one public call runs its kernels."""

import contextlib
import dataclasses
from typing import Any, Literal, Self

import jax
from jax.sharding import NamedSharding, PartitionSpec

from jaxops._arguments import as_choice, as_flag
from jaxops._dispatch import partitioner, primitives
from jaxops._kernels import Kernel, Results

Sharding = NamedSharding | PartitionSpec | None
_SETTING = jax.make_user_context(default_value=False)


@dataclasses.dataclass(frozen=True)
class Context:
    """The options of a public call and, once it is lowered, the program that it is part of."""

    op: str  # the name that starts an error message
    implementation: Literal["native", "xla"] | None = None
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
            implementation = as_choice(op, "implementation", implementation, ("xla", "native"))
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

    def run(self, kernel: Kernel) -> Results:
        return primitives.bind(self, kernel)

    def replace(self, **fields: Any) -> Self:
        return dataclasses.replace(self, **fields)

    def lowered(self, module: Any, platform: str | None) -> Self:
        """Adds what the lowering's `mlir.ModuleContext` says about the program."""
        # A CPU always adds in the same order, so the default needs no slower form for that.
        is_free = platform == "cpu" and self.implementation is None
        return self.replace(
            platform=platform,
            platforms=tuple(module.platforms),
            devices=partitioner.device_count(module),
            exported=module.lowering_parameters.for_export,
            deterministic=self.deterministic and not is_free,
        )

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
