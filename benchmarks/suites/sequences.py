"""Running sums in a packed batch, beside `associative_scan` under `vmap`."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxops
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
    is_return = op == "discounted return"

    def ours(x: jax.Array, ids: jax.Array, **options: Any) -> jax.Array:
        documents = jaxops.Segments.from_packed(ids, 64)
        if op == "positions":
            return jaxops.segment_positions(documents, **options)
        options |= {"decay": 0.99, "reverse": True} if is_return else {}
        return jaxops.segment_cumsum(x, documents, **options)

    def scanned(x: jax.Array, ids: jax.Array) -> jax.Array:
        def join(a: Any, b: Any) -> Any:
            return a[0] * b[0], b[1] + b[0] * a[1]

        x = jnp.ones_like(ids) if op == "positions" else x
        goes_on = jnp.pad(ids[1:] == ids[:-1], (0, 1) if is_return else (1, 0)).astype(x.dtype)
        pair = (0.99 * goes_on if is_return else goes_on, x)
        sums = jax.lax.associative_scan(join, pair, reverse=is_return)[1]
        return sums - 1 if op == "positions" else sums

    starts = np.random.default_rng(0).random(shape) < 1 / DOCUMENT
    ids = jnp.asarray(starts.cumsum(1), np.int32)
    problem = Problem((noise(shape, 0),), noise(shape, 2) if backward else None)
    return [
        *problem.ours(ours, ids, xla=True),
        problem.in_jax("lax.associative_scan", jax.vmap(scanned), ids),
    ]
