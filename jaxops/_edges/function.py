"""`EdgeFunction`: a traced function of a chunk of edges, with its derivatives and batches."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import jax
from jax.sharding import AbstractMesh

from jaxops._kernels import Results

# What a whole array has a row for. A "shared" one, such as a parameter, has no rows: every chunk
# reads all of it, or adds to all of it.
Kind = Literal["shared", "source", "target", "edge"]


class Port(NamedTuple):
    """An input or an output of an `EdgeFunction`."""

    kind: Kind
    like: Any  # its type in a chunk of one block, as the function was traced with it

    def batched(self, size: int) -> "Port":
        own = self.like.sharding.spec
        sharding = self.like.sharding.update(spec=own.update(partitions=(None, *own.partitions)))
        return self._replace(like=self.like.update((size, *self.like.shape), sharding=sharding))


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class EdgeFunction:
    """Maps arrays to arrays. Those that are not shared have a row for each edge of a chunk.

    `call` takes any whole number of blocks, and a batch of any size. Its first input is false for
    padding, which gives rows of 0 and adds to no gradient.
    """

    call: Callable[..., Results]
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    block: int  # the number of edges that it was traced on
    width: int  # the most values that any of its arrays has for one edge
    footprint: int  # the bytes that all of them have for one edge
    effects: frozenset[Any]
    has_custom_vjp: bool  # whose backward rule may have other effects
    can_vmap: bool
    named_axes: frozenset[Any]  # the mesh axes that its shardings and collectives name
    local_axes: frozenset[Any]  # those of a `shard_map` along which devices never need each other
    mesh: AbstractMesh
    x64: bool
    # Of a pushforward: the function, and the inputs and outputs, that it is the derivative of.
    origin: tuple["EdgeFunction", Sequence[int], Sequence[int]] | None = None

    def __repr__(self) -> str:
        return "fn"

    @contextlib.contextmanager
    def as_traced(self) -> Iterator[None]:
        """Restores the settings that `call` was traced under, which its types depend on."""
        with jax.sharding.use_abstract_mesh(self.mesh), jax.enable_x64(self.x64):
            yield

    def pushforward(self, inputs: Sequence[int], outputs: Sequence[int]) -> "EdgeFunction":
        """The tangents of `outputs`, from all inputs followed by the tangents of `inputs`.

        It is not traced yet, so a function that has only a `custom_vjp` can pass through here on
        its way to `transposed`.
        """
        call = self._derivative(lambda f, x, t: jax.jvp(f, x, t)[1], inputs, outputs)
        given = self.inputs + tuple(self.inputs[i] for i in inputs)
        made, origin = tuple(self.outputs[i] for i in outputs), (self, inputs, outputs)
        return dataclasses.replace(self, call=call, inputs=given, outputs=made, origin=origin)

    def pullback(self, inputs: Sequence[int], outputs: Sequence[int]) -> "EdgeFunction":
        """The cotangents of `inputs`, from all inputs followed by the cotangents of `outputs`."""
        call = self._derivative(lambda f, x, g: jax.vjp(f, *x)[1](g), inputs, outputs)
        given = self.inputs + tuple(self.outputs[i] for i in outputs)
        made, effects = tuple(self.inputs[i] for i in inputs), self.effects
        if self.has_custom_vjp:
            with self.as_traced():
                effects = frozenset(jax.make_jaxpr(call)(*(port.like for port in given)).effects)
        can_vmap = self.can_vmap and effects <= self.effects
        changes: dict[str, Any] = {"effects": effects, "can_vmap": can_vmap, "origin": None}
        return dataclasses.replace(self, call=call, inputs=given, outputs=made, **changes)

    def transposed(self, inputs: Sequence[int], outputs: Sequence[int]) -> "EdgeFunction":
        """The transpose of `outputs` as a linear function of `inputs`.

        That of a pushforward is the pullback of its origin, and takes no tangents.
        """
        if self.origin is None or min(inputs) < len(self.origin[0].inputs):
            return self.pullback(inputs, outputs)
        function, its_inputs, its_outputs = self.origin
        wanted = [its_inputs[i - len(function.inputs)] for i in inputs]
        return function.pullback(wanted, [its_outputs[i] for i in outputs])

    def batched(self, size: int, mapped: Sequence[bool]) -> "EdgeFunction":
        """Adds a first axis to all arrays. It has size 1 in the inputs that are not `mapped`."""

        def call(*arrays: jax.Array) -> Results:
            own = (a if is_mapped else a[0] for a, is_mapped in zip(arrays, mapped, strict=True))
            return jax.vmap(self.call, [0 if is_mapped else None for is_mapped in mapped])(*own)

        given = map(Port.batched, self.inputs, [size if is_mapped else 1 for is_mapped in mapped])
        made = tuple(port.batched(size) for port in self.outputs)
        return dataclasses.replace(self, call=call, inputs=tuple(given), outputs=made, origin=None)

    def _derivative(self, mode: Any, inputs: Sequence[int], outputs: Sequence[int]) -> Any:
        """Applies `mode` to `call` from `inputs` to `outputs`, those inputs, and further arrays."""
        count = len(self.inputs)

        def call(*arrays: jax.Array) -> Results:
            def restricted(*moved: jax.Array) -> Results:
                changes = dict(zip(inputs, moved, strict=True))
                results = self.call(*(changes.get(i, a) for i, a in enumerate(arrays[:count])))
                return [results[i] for i in outputs]

            return mode(restricted, [arrays[i] for i in inputs], list(arrays[count:]))

        return call
