"""Adds a chunk's rows into a table in place, at a cost that does not depend on the table's size."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._backends import cpu
from jaxops._backends.indexing import scatter, take
from jaxops._dispatch import Context, registry
from jaxops._kernels import Grouping, Sortedness, total


class Sums(NamedTuple):
    """Rows with the same index are summed first. So a hub takes one addition for each chunk, which
    keeps it accurate, and no two additions race."""

    table: jax.Array
    directory: jax.Array  # for each row of the table, -1 between calls of `add`

    @classmethod
    def zeros(cls, shape: tuple[int, ...], dtype: np.dtype) -> Self:
        return cls(jnp.zeros(shape, dtype), jnp.full(shape[0], -1, np.int32))

    def add(self, ctx: Context, index: jax.Array, rows: jax.Array, order: Sortedness) -> "Sums":
        """`ctx` must be lowered. An index of -1 adds nothing."""
        table, directory = self
        groups = Grouping(ids=index, segments=index.size, order=order)
        if not jnp.issubdtype(table.dtype, jnp.inexact):  # these sums are exact in any order
            return Sums(scatter("sum", table, index, rows), directory)
        if ctx.devices == 1 and registry.choose(total(groups, rows), ctx) is cpu.CPU:
            return Sums(*cpu.add_rows(table, directory, index, rows.astype(table.dtype)))
        numbers = jnp.arange(index.size, dtype=np.int32)
        directory = scatter("max", directory, index, numbers)
        last = jnp.where(index < 0, -1, take(directory, index))
        (sums,) = ctx.run(total(groups.replace_keeping_order(ids=last), rows, dtype=table.dtype))
        index = jnp.where(last == numbers, index, -1 - numbers)
        table = scatter("sum", table, index, sums, unique_indices=True)
        cleared = scatter("min", directory, index, jnp.full_like(index, -1), unique_indices=True)
        return Sums(table, cleared)
