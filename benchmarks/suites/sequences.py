"""Running sums in a packed batch, beside `associative_scan` under `vmap`."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxops
from benchmarks import plain
from benchmarks.contestants import Contestant, Problem
from benchmarks.data import enlarged, noise, op_name
from benchmarks.harness import Cell, Workload

BATCH, TOKENS, DOCUMENT = 64, 8_192, 512


def workloads(scale: float) -> Iterator[Workload]:
    shape = (max(round(BATCH * enlarged(scale, 4 * BATCH * TOKENS)), 1), TOKENS)
    cells = [
        Cell(op_name(op, backward), functools.partial(_contestants, shape, op, backward))
        for op in ("cumsum", "discounted return")
        for backward in (False, True)
    ]
    cells.append(Cell("positions", functools.partial(_contestants, shape, "positions", False)))
    yield Workload("packed", f"{shape[0]:,} x {TOKENS:,}, documents of about {DOCUMENT}", cells)


def _contestants(shape: tuple[int, int], op: str, backward: bool) -> list[Contestant]:
    how: dict[str, Any] = {"decay": 0.99, "reverse": True} if op == "discounted return" else {}

    def ours(x: jax.Array, ids: jax.Array, **options: Any) -> jax.Array:
        documents = jaxops.Segments.from_packed(ids, 64)
        if op == "positions":
            return jaxops.segment_positions(documents, **options)
        return jaxops.segment_cumsum(x, documents, **how, **options)

    def scanned(x: jax.Array, ids: jax.Array) -> jax.Array:
        if op == "positions":
            return plain.cumsum(jnp.ones_like(ids), ids) - 1
        return plain.cumsum(x, ids, **how)

    starts = np.random.default_rng(0).random(shape) < 1 / DOCUMENT
    ids = jnp.asarray(starts.cumsum(1), np.int32)
    problem = Problem((noise(shape, 0),), noise(shape, 2) if backward else None)
    return [
        *problem.ours(ours, ids, xla=True),
        problem.in_jax("lax.associative_scan", jax.vmap(scanned), ids),
    ]
