"""`Spread`: how far each segment's rows lie from their mean."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._arrays import accumulator, expand, in_range, share, where
from jaxops._kernels.contract import broadcast, total
from jaxops._kernels.kernel import Fill, Kernel, Linearised, Run, Tangents, parameter, signature
from jaxops._kernels.mean import Mean


@signature
class Spread(Kernel):
    """Each segment's squared deviations over its rows less `ddof`, or 0 if none are left.

    `root` takes the square root, which is right even where the variance leaves the dtype's range.
    `with_mean` adds the mean as two parts, and the number of rows. The parts are a number near the
    mean, the centre, and the rest of the way. Equal rows deviate by exactly 0, and neither a common
    offset nor a far row costs digits. An empty segment gives zeros.
    """

    x: jax.Array  # (rows, *features), floating-point
    ddof: int = parameter(default=0)
    root: bool = parameter(default=False)
    with_mean: bool = parameter(default=False)

    def flaw(self) -> str | None:
        real = jnp.issubdtype(self.x.dtype, jnp.floating)
        return None if real else f"x must be floating-point, not {self.x.dtype}"

    def results(self) -> list[jax.ShapeDtypeStruct]:
        shape = self.table_shape(self.segments, self.x)
        table = jax.ShapeDtypeStruct(shape, accumulator(self.x.dtype))
        counts = jax.ShapeDtypeStruct(shape[: self.axis + 1], np.int32)
        return [table, table, table, counts] if self.with_mean else [table]

    def per_freedom(self, values: jax.Array, counts: jax.Array) -> jax.Array:
        freedom = counts - np.int32(self.ddof)
        return where(expand(freedom > 0, values.ndim), share(values, freedom), 0)

    def less(self, run: Run, *tables: jax.Array) -> jax.Array:
        """The rows less their segments' entries of each table in turn, and 0 for padding."""
        rows = self.x.astype(accumulator(self.x.dtype))
        for table in tables:
            rows -= run(broadcast(self.ids, table).replace(inline=True))[0]
        return where(expand(in_range(self.ids, self.segments), rows.ndim), rows, 0)

    def mean(self, run: Run, rows: jax.Array) -> jax.Array:
        dtype = accumulator(rows.dtype)
        fill = Fill.of(0, dtype)
        return run(Mean(ids=self.ids, segments=self.segments, x=rows, dtype=dtype, fill=fill))[0]

    def standardised(self, run: Run) -> tuple[jax.Array, ...]:
        """The rows less their segments' means, the standard deviations and the numbers of rows."""
        std, centre, rest, counts = run(self.replace(root=True, with_mean=True))
        return _deviations(run, self, centre, rest), jax.lax.stop_gradient(std), counts

    def covariance(
        self, run: Run, deviations: jax.Array, moved: jax.Array, divisor: jax.Array
    ) -> jax.Array:
        """Each segment's sum of `deviations * moved`, over its entry of the table `divisor`."""
        # Dividing the rows, and not the sums, leaves one array for the backward pass to keep.
        (divisor,) = run(broadcast(self.ids, divisor).replace(inline=True))
        slopes = where(divisor <= 0, 0, deviations / where(divisor <= 0, 1, divisor))
        sums = total(self.ids, self.segments, slopes * moved.astype(slopes.dtype))
        return run(sums.replace(inline=True))[0]

    def jvp(self, run: Run, tangents: Tangents) -> Linearised:
        """With d = x - mean, dvar = 2 sum(d dx) / (rows - ddof), and dstd = dvar / (2 std)."""
        spread, centre, rest, counts = results = run(self.replace(with_mean=True))
        freedom = expand((counts - np.int32(self.ddof)).astype(spread.dtype), spread.ndim)
        deviations = _deviations(run, self, centre, rest)
        if self.root:
            tangent = self.covariance(run, deviations, tangents["x"], spread) / freedom.clip(1)
        else:
            tangent = self.covariance(run, deviations, tangents["x"], freedom / 2)
        return results[: len(self.results())], tangent


def unit_for(size: jax.Array) -> jax.Array:
    """What to divide numbers of this size by, so that their squares stay in range: mostly 1."""
    bound = 2.0 ** (jnp.finfo(size.dtype).maxexp // 4)
    is_extreme = (size > bound) | ((size > 0) & (size < 1 / bound))
    # XLA may divide by multiplying with the reciprocal, which must not be subnormal.
    return where(is_extreme, size.clip(bound**-3, bound**3), 1)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _deviations(run: Run, k: Spread, centre: jax.Array, rest: jax.Array) -> jax.Array:
    return k.less(run, centre, rest)


@_deviations.defjvp
def _moved_deviations(
    run: Run,
    primals: tuple[Spread, jax.Array, jax.Array],
    tangents: tuple[Spread, jax.Array, jax.Array],
) -> tuple[jax.Array, jax.Array]:
    """The mean moves with the rows, which the parts that stand for it do not show."""
    moved = primals[0].replace(x=tangents[0].x)
    return _deviations(run, *primals), moved.less(run, moved.mean(run, moved.x))
