"""`Variance`: how far each segment's rows lie from their mean."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._arrays import accumulator, divide_by_count, expand, materialize, where
from jaxops._kernels.contraction import broadcast, total
from jaxops._kernels.kernel import (
    Fill,
    Kernel,
    Linearised,
    Results,
    Run,
    Tangents,
    kernel_dataclass,
    parameter,
)
from jaxops._kernels.mean import Mean
from jaxops._kernels.split import Split


@kernel_dataclass
class Variance(Kernel):
    """Each segment's squared deviations over its rows less `ddof`, or 0 if none are left.

    `root` takes the square root, which is right even where the variance leaves the dtype's range.

    `with_mean` adds three results: `centre`, the float nearest the mean; `rest`, the mean less
    `centre`; and the number of rows. Subtracting the two parts in turn loses no digits to a large
    common offset, and equal rows deviate by exactly 0. An empty segment gives zeros.
    """

    SPLITS = ("edges", "segments", "features")

    x: jax.Array  # (rows, *features), floating-point
    ddof: int = parameter(default=0)
    root: bool = parameter(default=False)
    with_mean: bool = parameter(default=False)

    def invalid_reason(self) -> str | None:
        real = jnp.issubdtype(self.x.dtype, jnp.floating)
        return None if real else f"x must be floating-point, not {self.x.dtype}"

    def results(self) -> list[jax.ShapeDtypeStruct]:
        shape = self.table_shape(self.segments, self.x)
        table = jax.ShapeDtypeStruct(shape, accumulator(self.x.dtype))
        counts = jax.ShapeDtypeStruct(shape[: self.axis + 1], np.int32)
        return [table, table, table, counts] if self.with_mean else [table]

    def minus(self, run: Run, *tables: jax.Array) -> jax.Array:
        """The rows minus their segments' entries of each table in turn, and 0 for padding."""
        rows = self.x.astype(accumulator(self.x.dtype))
        for table in tables:
            rows -= run(broadcast(self, table, fusion="wanted"))[0]
        return where(self.real(rows.ndim), rows, 0)

    def mean(self, run: Run, rows: jax.Array) -> jax.Array:
        dtype = accumulator(rows.dtype)
        return run(Mean.on(self, x=rows, dtype=dtype, fill=Fill.of(0, dtype)))[0]

    def jvp(self, run: Run, tangents: Tangents) -> Linearised:
        """With d = x - mean, dvar = 2 sum(d * (dx - dmean)) / (rows - ddof).

        Since sum(d) = 0, dmean drops out. For the root, dstd = dvar / (2 std), or 0 where std is.
        """
        value, centre, rest, counts = results = run(self.replace(with_mean=True))
        deviations, dx = self.minus(run, centre, rest), tangents["x"]
        if self.root:
            freedom = expand((counts - np.int32(self.ddof)).astype(value.dtype), value.ndim)
            tangent = _inner(run, self, deviations, dx, value) / freedom.clip(1)
        else:
            tangent = _inner(run, self, 2 * deviations, dx, counts, self.ddof)
        return results[: len(self.results())], tangent

    def differentiate(self, run: Run, tangents: Tangents) -> tuple[Results, dict[int, jax.Array]]:
        """`centre` counts as a constant, so `rest` takes the mean's tangent."""
        results, moved = super().differentiate(run, tangents)
        if tangents and self.with_mean:
            moved[2] = self.mean(run, tangents["x"])
        return results, moved

    def combine_across_devices(self, split: Split) -> Results:
        """The variance is the mean of the devices' variances plus the variance of their means.

        Their means are taken relative to the largest `centre + std`, so equal rows still deviate
        by exactly 0. No mean or `std` then deviates by more than `offset` times the number of rows,
        up to the rounding of that pivot, which saves exchanging their sizes.
        """
        std, centre, rest, own = split.run(self.replace(ddof=0, root=True, with_mean=True))
        counts, has_rows = split.sum(own), expand(own > 0, std.ndim)
        share = divide_by_count(expand(own.astype(std.dtype), std.ndim), counts)
        limits = jnp.finfo(std.dtype)
        pivot = split.extreme("max", where(has_rows, centre + std, -jnp.inf).clip(max=limits.max))
        pivot = where(expand(counts > 0, std.ndim), pivot, 0)
        mean = where(has_rows, centre - pivot + rest, 0)
        offset = split.sum(share * mean)
        apart = where(has_rows, mean - offset, 0)
        unit = unit_for(jnp.maximum(jnp.abs(offset), jnp.abs(pivot) * limits.eps))
        scaled = split.sum(share * ((std / unit) ** 2 + (apart / unit) ** 2))
        freedom = counts - np.int32(self.ddof)
        scaled *= divide_by_count(expand(counts.astype(std.dtype), std.ndim), freedom)
        scaled = where(expand(freedom > 0, std.ndim), scaled, 0)
        result = jnp.sqrt(scaled) * unit if self.root else scaled * unit * unit
        # Without the barrier, XLA may simplify `centre - pivot` to `offset`.
        centre = materialize(pivot + offset)
        return [result, centre, offset - (centre - pivot), counts][: len(self.results())]


def unit_for(size: jax.Array) -> jax.Array:
    """What to divide numbers of this size by, so that their squares stay in range: mostly 1."""
    bound = 2.0 ** (jnp.finfo(size.dtype).maxexp // 4)
    is_extreme = (size > bound) | ((size > 0) & (size < 1 / bound))
    # XLA may divide by multiplying with the reciprocal, which must not be subnormal.
    return where(is_extreme, size.clip(bound**-3, bound**3), 1)


def _inner(
    run: Run, k: Variance, d: jax.Array, dx: jax.Array, table: jax.Array, offset: int = 0
) -> jax.Array:
    """Each segment's `sum(d / (table - offset) * dx)`, or 0 where that divisor is not positive."""
    # Dividing the rows, and not the sums, leaves one array for the backward pass to keep.
    (entries,) = run(broadcast(k, table, fusion="wanted"))
    divisor = expand((entries - offset).astype(d.dtype), d.ndim)
    slopes = where(divisor <= 0, 0, d / where(divisor <= 0, 1, divisor))
    return run(total(k, slopes * dx.astype(slopes.dtype)).replace(fusion="wanted"))[0]
