"""An Adagrad step on an embedding table: the recipe of docs/recipes.md, beside the dense update."""

import functools
import re
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxops
from benchmarks.contestants import Contestant, Function
from benchmarks.data import noise
from benchmarks.harness import Cell, Workload
from benchmarks.report import ROOT

ROWS, FEATURES, BAGS, TOKENS = 1_000_000, 32, 1_024, 20


def workloads(scale: float) -> Iterator[Workload]:
    rows, bags = (max(round(size * scale), 1) for size in (ROWS, BAGS))
    cell = Cell("Adagrad step", functools.partial(_contestants, rows, bags), (1e-5, 1e-5))
    yield Workload("table", f"{rows:,} x {FEATURES}, {bags:,} bags of {TOKENS}", [cell])


def _contestants(rows: int, bags: int) -> list[Contestant]:
    tokens = jnp.asarray(np.random.default_rng(0).integers(rows, size=(bags, TOKENS)), np.int32)

    def gathered(params: Any, tokens: jax.Array) -> jax.Array:
        segments = jaxops.Segments.from_mask(tokens >= 0)
        return (jaxops.gather_reduce(params["embedding"], tokens, segments) ** 2).sum()

    def indexed(params: Any, tokens: jax.Array) -> jax.Array:
        return (params["embedding"][tokens].sum(1) ** 2).sum()

    return [
        Contestant(name, role, functools.partial(_Training, update, loss, rows, tokens), "optax")
        for name, role, update, loss in (
            ("jaxops", "ours", _sparse_update, gathered),
            ("jnp and optax", "peer", _dense_update, indexed),
            ("gather_reduce and optax", "peer", _dense_update, gathered),
        )
    ]


def _sparse_update(*arguments: Any) -> Any:
    page = (ROOT / "docs" / "recipes.md").read_text(encoding="utf-8")
    blocks = re.findall(r"^```python\n(.*?)^```", page, re.DOTALL | re.MULTILINE)
    names: dict[str, Any] = {"jax": jax, "jaxops": jaxops}
    exec(next(block for block in blocks if "def sparse_update" in block), names)
    return names["sparse_update"](*arguments)[1]


def _dense_update(loss: Function, optimiser: Any, params: Any, state: Any, tokens: Any) -> Any:
    updates, state = optimiser.update(jax.grad(loss)(params, tokens), state, params)
    return jax.tree.map(jnp.add, params, updates), state


class _Training:
    """A `Program` whose every call updates its own table and state in place."""

    def __init__(self, update: Function, loss: Function, rows: int, tokens: jax.Array) -> None:
        import optax

        optimiser, params = optax.adagrad(0.1), {"embedding": noise((rows, FEATURES), 0).copy()}
        self._held, self._tokens = (params, optimiser.init(params)), tokens
        step = jax.jit(functools.partial(update, loss, optimiser), donate_argnums=(0, 1))
        self._lowered = step.lower(*self._held, tokens)

    def compile(self) -> int | None:
        self._step = self._lowered.compile()
        return getattr(self._step.memory_analysis(), "temp_size_in_bytes", None)

    def call(self) -> Sequence[jax.Array]:
        self._held = self._step(*self._held, self._tokens)
        return jax.tree.leaves(self._held)

    def wait(self, outputs: Sequence[jax.Array]) -> None:
        jax.block_until_ready(outputs)

    def to_numpy(self, output: jax.Array) -> np.ndarray:
        return np.array(output)  # a copy, since the next call overwrites the buffer
