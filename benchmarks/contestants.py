"""Turns a function written in JAX, PyTorch, Paddle or NumPy into something the harness can time."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
import numpy as np

import jaxops
from benchmarks.machine import CORES, jax2onnx, on_cpu, onnxruntime, paddle, torch
from benchmarks.results import Role
from jaxops._backends.cuda import CUDA

Function = Callable[..., Any]


class Program(Protocol):
    """A function bound to its arguments."""

    def compile(self) -> int | None:
        """Gets ready, on any thread. Returns the bytes of temporaries, where they are known."""

    def call(self) -> Sequence[Any]:
        """Starts one call. Returns the value, then any gradients."""

    def wait(self, outputs: Sequence[Any]) -> None:
        """Returns once the outputs have been computed."""

    def to_numpy(self, output: Any) -> np.ndarray: ...


@dataclasses.dataclass(frozen=True)
class Contestant:
    """One way to compute a cell. `needs` names the module that it imports, if any."""

    name: str
    role: Role
    build: Callable[[], Program]
    needs: str | None = None


@dataclasses.dataclass(frozen=True)
class Problem:
    """The arrays that every contestant of a cell is given.

    Each method takes `function(*inputs, *constants)`. With a cotangent, the contestant returns the
    value and the gradient of every input. For PyTorch and Paddle, a constant is an array to convert
    or a function that builds it before the timing starts.
    """

    inputs: tuple[jax.Array, ...]
    cotangent: jax.Array | None = None

    def in_jax(
        self,
        name: str,
        function: Function,
        *constants: jax.Array,
        role: Role = "peer",
        needs: str | None = None,
        jit: bool = True,
    ) -> Contestant:
        return Contestant(name, role, lambda: _Jax(self, function, constants, jit), needs)

    def in_torch(
        self,
        name: str,
        function: Function,
        *constants: Any,
        role: Role = "peer",
        needs: str = "torch",
    ) -> Contestant:
        return Contestant(name, role, lambda: _Torch(self, function, constants), needs)

    def in_paddle(self, name: str, function: Function, *constants: Any) -> Contestant:
        return Contestant(name, "peer", lambda: _Paddle(self, function, constants), "paddle")

    def in_numpy(
        self, name: str, function: Function, *constants: jax.Array, needs: str | None = None
    ) -> Contestant:
        """For forward passes only."""
        return Contestant(name, "peer", lambda: _NumPy(function, (*self.inputs, *constants)), needs)

    def in_onnx(self, name: str, function: Function, role: Role) -> Contestant:
        """Converts a JAX function of one array inside `plain_jax()`, and runs it in onnxruntime."""

        def build() -> Program:
            with jaxops.plain_jax():
                model = jax2onnx.to_onnx(lambda x: function(x), [self.inputs[0].shape])
            options = onnxruntime.SessionOptions()
            options.intra_op_num_threads = CORES
            session = onnxruntime.InferenceSession(model.SerializeToString(), options)
            argument = session.get_inputs()[0].name
            return _NumPy(lambda x: session.run(None, {argument: x})[0], self.inputs)

        return Contestant(name, role, build, "jax2onnx")

    def ours(
        self, function: Function, *constants: jax.Array, xla: bool = False, sorted_into: int = 0
    ) -> list[Contestant]:
        """Returns jaxops by default, and again with the option worth showing on this device.

        `function` passes its keywords on to the op. `xla` asks for the portable path on CPU.
        Where the CUDA kernels are the default, that path is always shown. There `sorted_into`, the
        number of segments of the sorted ids that end `constants`, adds a call on their `Segments`.
        """
        entries = [self.in_jax("jaxops", function, *constants, role="ours")]
        if xla or not on_cpu():
            name = "jaxops xla" if on_cpu() else "jaxops deterministic"
            option = {"implementation": "xla"} if on_cpu() else {"deterministic": True}
            entries.append(
                self.in_jax(name, lambda *a: function(*a, **option), *constants, role="variant")
            )
        if not on_cpu() and CUDA.is_default():
            on_xla = functools.partial(function, implementation="xla")
            entries.append(self.in_jax("jaxops xla", on_xla, *constants, role="variant"))
        if sorted_into and CUDA.is_default():
            known: Any = jaxops.Segments(constants[-1], sorted_into, in_order=True)
            name = "jaxops on Segments"
            entries.append(self.in_jax(name, function, *constants[:-1], known, role="variant"))
        return entries


def to_torch(array: jax.Array) -> Any:
    """On CPU the tensor shares the array's memory, so that every library reads the same pages."""
    if on_cpu():
        return torch.from_dlpack(array)
    return torch.tensor(np.asarray(array), device="cuda")


def as_long(array: jax.Array) -> Callable[[], Any]:
    """Returns a constant for the PyTorch functions that take only int64 indices."""
    return lambda: to_torch(array).long()


class _Jax:
    def __init__(
        self, problem: Problem, function: Function, constants: Sequence[Any], jit: bool
    ) -> None:
        count = len(problem.inputs)

        def forward(*arrays: jax.Array) -> tuple[jax.Array, ...]:
            out = function(*arrays)
            return out if isinstance(out, tuple) else (out,)

        def with_backward(cotangent: jax.Array, *arrays: jax.Array) -> tuple[jax.Array, ...]:
            out, pullback = jax.vjp(lambda *a: function(*a, *arrays[count:]), *arrays[:count])
            return out, *pullback(cotangent)

        self._function: Function = forward
        self._arguments = (*problem.inputs, *constants)
        if problem.cotangent is not None:
            self._function = with_backward
            self._arguments = (problem.cotangent, *self._arguments)
        self._lowered = jax.jit(self._function).lower(*self._arguments) if jit else None

    def compile(self) -> int | None:
        if self._lowered is None:
            return None
        self._function = compiled = self._lowered.compile()
        return getattr(compiled.memory_analysis(), "temp_size_in_bytes", None)

    def call(self) -> Sequence[Any]:
        return self._function(*self._arguments)

    def wait(self, outputs: Sequence[Any]) -> None:
        for output in outputs:
            output.block_until_ready()

    def to_numpy(self, output: Any) -> np.ndarray:
        return np.asarray(output)


class _NumPy:
    def __init__(self, function: Function, arguments: Sequence[jax.Array]) -> None:
        self._function, self._arguments = function, [np.asarray(array) for array in arguments]

    def compile(self) -> None:
        return None

    def call(self) -> Sequence[Any]:
        return [self._function(*self._arguments)]

    def wait(self, outputs: Sequence[Any]) -> None:
        pass

    def to_numpy(self, output: Any) -> np.ndarray:
        return output


class _Eager:
    """What PyTorch and Paddle have in common."""

    def __init__(self, problem: Problem, function: Function, constants: Sequence[Any]) -> None:
        backward = problem.cotangent is not None
        self._function = function
        self._inputs = [self._convert(x, backward) for x in problem.inputs]
        self._constants = [c() if callable(c) else self._convert(c, False) for c in constants]
        self._cotangent = self._convert(problem.cotangent, False) if backward else None

    def _convert(self, array: Any, differentiate: bool) -> Any:
        raise NotImplementedError

    def _gradients(self, out: Any) -> Sequence[Any]:
        raise NotImplementedError

    def compile(self) -> None:
        return None

    def call(self) -> Sequence[Any]:
        out = self._function(*self._inputs, *self._constants)
        outputs = out if isinstance(out, tuple) else (out,)
        if self._cotangent is not None:
            outputs = (out, *self._gradients(out))
        # A strided view would leave the work to whoever reads it.
        return [output.contiguous() for output in outputs]

    def wait(self, outputs: Sequence[Any]) -> None:
        if not on_cpu():
            torch.cuda.synchronize()

    def to_numpy(self, output: Any) -> np.ndarray:
        return output.detach().cpu().numpy()


class _Torch(_Eager):
    def _convert(self, array: Any, differentiate: bool) -> Any:
        return to_torch(array).requires_grad_(differentiate)

    def _gradients(self, out: Any) -> Sequence[Any]:
        return torch.autograd.grad(out, self._inputs, self._cotangent)


class _Paddle(_Eager):
    def _convert(self, array: Any, differentiate: bool) -> Any:
        tensor = paddle.from_dlpack(array)
        tensor.stop_gradient = not differentiate
        return tensor

    def _gradients(self, out: Any) -> Sequence[Any]:
        return paddle.grad(out, self._inputs, self._cotangent)
