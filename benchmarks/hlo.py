"""Reads the text of a compiled program, and adds up a cost over the instructions that run."""

import math
import re
from collections.abc import Callable
from typing import NamedTuple

_COMPUTATION = re.compile(r"^(?:ENTRY )?%([\w.\-]+) \(.*?\{\n(.*?)^\}", re.M | re.S)
_INSTRUCTION = re.compile(r"%([\w.\-]+) = (\(.*?\)|\S+) ([\w\-]+)\((.*?)\)(.*)")
_NAME = re.compile(r"%([\w.\-]+)")
_ARRAY = re.compile(r"\b[a-z]+(\d*)\w*\[([\d,]*)\]")


class Array(NamedTuple):
    itemsize: float
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return math.ceil(self.itemsize * self.size)


class Instruction(NamedTuple):
    op: str
    results: list[Array]
    operands: list[Array]
    attributes: str


class Module:
    def __init__(self, text: str) -> None:
        results = {name: _arrays(types) for name, types, *_ in _INSTRUCTION.findall(text)}

        def instruction(name: str, _: str, op: str, operands: str, rest: str) -> Instruction:
            given = [array for operand in _NAME.findall(operands) for array in results[operand]]
            return Instruction(op, results[name], given, rest)

        self.computations = {
            name: [instruction(*parts) for parts in _INSTRUCTION.findall(body)]
            for name, body in _COMPUTATION.findall(text)
        }
        self._entry = self.computations[re.findall(r"^ENTRY %([\w.\-]+)", text, re.M)[0]]

    def called(self, instruction: Instruction, key: str) -> list[list[Instruction]]:
        """The computations that the attribute `key` names."""
        value = re.findall(rf"\b{key}=(\{{.*?\}}|\S+)", instruction.attributes)[0]
        return [self.computations[name] for name in _NAME.findall(value)]

    def total(self, cost: Callable[[Instruction], float]) -> float:
        """A loop's body counts once for each trip, and a conditional as its cheapest branch."""

        def of_all(body: list[Instruction]) -> float:
            return sum(cost(instruction) + inside(instruction) for instruction in body)

        def inside(instruction: Instruction) -> float:
            if instruction.op == "call":
                return of_all(*self.called(instruction, "to_apply"))
            if instruction.op == "conditional":
                return min(map(of_all, self.called(instruction, "branch_computations")))
            if instruction.op == "while":
                each = of_all(*self.called(instruction, "body"))
                return each and each * _trips(instruction)
            return 0

        return of_all(self._entry)


def nbytes(*arrays: Array) -> int:
    return sum(array.nbytes for array in arrays)


def _arrays(types: str) -> list[Array]:
    return [
        Array(int(bits or 8) / 8, tuple(int(n) for n in shape.split(",") if n))
        for bits, shape in _ARRAY.findall(types)
    ]


def _trips(loop: Instruction) -> int:
    if trips := re.search(r'known_trip_count":\{"n":"(\d+)', loop.attributes):
        return int(trips[1])
    raise ValueError("the program has a loop with no fixed number of trips")
