"""`EdgeFunction`: a traced function of one chunk of edges, and its derivatives."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import jax
from jax.extend.core import jaxprs_in_params
from jax.sharding import AbstractMesh

from jaxops._autodiff import varying
from jaxops._kernels import Results

# What a whole array has a row for. A "shared" one, such as a parameter, has no rows: every chunk
# reads all of it, or adds to all of it.
Kind = Literal["shared", "source", "target", "edge"]
Mode = Literal["jvp", "vjp", "transpose"]


class Port(NamedTuple):
    """An input or an output of an `EdgeFunction`."""

    kind: Kind
    like: Any  # its type in one chunk, with the sharding that the function was traced with
    is_cotangent: bool = False  # such an input is 0 for padding, which then adds to no gradient


class Origin(NamedTuple):
    """Which derivative of `function` another one is: that of some `outputs` by some `inputs`."""

    function: "EdgeFunction"
    mode: Mode
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class EdgeFunction:
    """Maps arrays to arrays. Those that are not shared have a row for each of `length` edges."""

    call: Callable[..., Results]
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    length: int
    effects: frozenset[Any]
    mesh: AbstractMesh
    x64: bool
    origin: Origin | None = None

    def __repr__(self) -> str:
        return "fn" if self.origin is None else f"{self.origin.mode}({self.origin.function!r})"

    def summed_axes(self, port: Port) -> frozenset[Any]:
        """The axes of a `shard_map` over which a pullback itself sums this port's gradient.

        There are none, unless the function closes over arrays of which some vary and some do not.
        """
        return varying(*(own.like for own in self.inputs + self.outputs)) - varying(port.like)

    @contextlib.contextmanager
    def as_traced(self) -> Iterator[None]:
        """Restores the settings that `call` was traced under, which its types depend on."""
        with jax.sharding.use_abstract_mesh(self.mesh), jax.enable_x64(self.x64):
            yield

    def derivative(
        self, mode: Mode, inputs: Sequence[int], outputs: Sequence[int]
    ) -> "EdgeFunction":
        """A function of all inputs, followed by the tangents or cotangents that it is linear in.

        Nothing is traced until it is lowered. So a function that has only a `custom_vjp` can pass
        through `"jvp"` on its way to `"vjp"`.
        """
        count = len(self.inputs)

        def call(*arrays: jax.Array) -> Results:
            def restricted(*moved: jax.Array) -> Results:
                changes = dict(zip(inputs, moved, strict=True))
                results = self.call(*(changes.get(i, a) for i, a in enumerate(arrays[:count])))
                return [results[i] for i in outputs]

            primals, linear = [arrays[i] for i in inputs], list(arrays[count:])
            if mode == "jvp":
                return jax.jvp(restricted, primals, linear)[1]
            if mode == "vjp":
                return jax.vjp(restricted, *primals)[1](linear)
            return jax.linear_transpose(restricted, *primals)(linear)

        given = tuple(self.inputs[i] for i in inputs)
        made = tuple(self.outputs[i] for i in outputs)
        if mode != "jvp":
            given, made = tuple(port._replace(is_cotangent=True) for port in made), given
        origin = Origin(self, mode, tuple(inputs), tuple(outputs))
        ports: dict[str, Any] = {"inputs": self.inputs + given, "outputs": made}
        return dataclasses.replace(self, call=call, origin=origin, **ports)

    def transposed(self, inputs: Sequence[int], outputs: Sequence[int]) -> "EdgeFunction":
        """The transpose of `outputs` as a linear function of `inputs`.

        A pushforward and a pullback are each other's transposes. Such a result takes only the
        inputs of the function that both derive from.
        """
        if self.origin is None or min(inputs) < len(self.origin.function.inputs):
            return self.derivative("transpose", inputs, outputs)
        function, mode, its_inputs, its_outputs = self.origin
        linear = [i - len(function.inputs) for i in inputs]
        if mode == "jvp":
            wanted, given = [its_inputs[i] for i in linear], [its_outputs[i] for i in outputs]
            return function.derivative("vjp", wanted, given)
        given, wanted = [its_inputs[i] for i in outputs], [its_outputs[i] for i in linear]
        return function.derivative("jvp", given, wanted)


def equations(jaxpr: Any) -> Iterator[Any]:
    """Those of a jaxpr, and of all that it calls."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from equations(inner)
