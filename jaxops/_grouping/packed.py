"""Numbers the runs of a packed batch, for `Segments.from_packed`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._arguments import as_int, concrete
from jaxops._arrays import from_host, is_symbolic, keeping_64_bits
from jaxops._common import steps
from jaxops._common.indices import as_indices, as_slots, may_overflow
from jaxops._dispatch import Context
from jaxops._kernels import Check, Cumsum
from jaxops._options import in_plain_jax
from jaxops._sharding import meshes

_OP = "Segments.from_packed"


def number_runs(
    ids: object, max_per_row: object, padding: object, overflow: object
) -> tuple[jax.Array, int]:
    """Returns each token's segment, and how many segments each row has."""
    array = as_indices(_OP, "ids", ids)
    if array.ndim != 2:
        fix = " For one sequence, pass ids[None]." if array.ndim == 1 else ""
        raise ValueError(f"{_OP}: ids has shape {array.shape}. Pass (batch, tokens).{fix}")
    batch, tokens = array.shape
    mark = -1 if padding is None else as_int(_OP, "padding", padding)
    unused = mark if 0 <= mark <= jnp.iinfo(array.dtype).max else None

    values = concrete(array)
    counts = None if values is None else _runs(np, values, unused)[1].max(1, initial=0)
    if max_per_row is None:
        max_per_row = tokens if counts is None else int(counts.max(initial=0))
    size = as_slots(_OP, "max_per_row", max_per_row, batch)
    checks = may_overflow(_OP, overflow, tokens, size) and array.size != 0
    if counts is not None and not is_symbolic(size):
        if checks and counts.max() > size:
            check = _check(counts.max(), size, f"row {counts.argmax()}")
            raise ValueError(check.message(_OP, counts.max()))
        if isinstance(array, np.ndarray):  # so that a data loader's changing shapes compile nothing
            return from_host(_segments(np, _runs(np, array, unused)[0], size)), size
        checks = False
    return _number_traced(Context(_OP, plain=in_plain_jax()), size, unused, checks, array), size


def _runs(xp: Any, ids: Any, padding: int | None, cumsum: Any = None) -> tuple[Any, Any]:
    """Each token's run in its row or -1, and a column of the rows' counts. `xp` is np or jnp."""
    real = ids >= 0 if padding is None else (ids >= 0) & (ids != np.array(padding, ids.dtype))
    changes = xp.pad(ids[:, 1:] != ids[:, :-1], [(0, 0), (1, 0)], constant_values=True)
    starts = (real & changes[:, : ids.shape[1]]).astype(np.int32)
    counts = cumsum(starts) if cumsum else xp.cumsum(starts, axis=1, dtype=np.int32)
    return xp.where(real, counts - 1, np.int32(-1)), counts[:, -1:]


def _segments(xp: Any, runs: Any, size: int) -> Any:
    limit = xp.asarray(size, np.int32)
    firsts = xp.arange(runs.shape[0], dtype=np.int32)[:, None] * limit
    return xp.where((runs >= 0) & (runs < limit), firsts + runs, np.int32(-1))


def _check(count: Any, size: int, holder: str = "a row") -> Check:
    return Check(ids=count, segments=size, name="max_per_row", holder=holder, units="segments")


@jax.jit(static_argnums=(0, 1, 2, 3))
def _number_traced(
    ctx: Context, size: int, padding: int | None, checks: bool, ids: jax.Array
) -> jax.Array:
    def cumsum(starts: jax.Array) -> jax.Array:
        """On a CPU, the compiled kernel is several times as fast as `jnp.cumsum`."""
        return ctx.run(Cumsum(ids=jnp.zeros_like(starts), segments=1, x=starts))[0]

    def number(ids: jax.Array) -> jax.Array:
        runs, counts = _runs(jnp, ids, padding, None if ctx.plain else cumsum)
        if checks:
            runs += steps.enforce(ctx, _check(counts.max(), size))
        return _segments(jnp, runs, size)

    with keeping_64_bits(ids):
        return meshes.on_mesh(_OP, number, [ids], None, lambda: jax.P(*meshes.partitions(ids)))
