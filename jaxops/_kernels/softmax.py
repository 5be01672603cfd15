"""`Softmax`: each row's share of its segment. `SoftmaxJacobian` is its derivative."""

import abc

import jax
import jax.numpy as jnp

from jaxops._arrays import where
from jaxops._kernels.contraction import broadcast, total
from jaxops._kernels.extremum import extreme
from jaxops._kernels.kernel import (
    Kernel,
    Linearised,
    Results,
    RowKernel,
    Run,
    Tangents,
    kernel_dataclass,
)
from jaxops._kernels.split import Split


@kernel_dataclass
class _Normalising(RowKernel):
    """A kernel that scales or shifts each row by reductions of its segment."""

    SPLITS = ("edges", "features")

    @abc.abstractmethod
    def in_steps(self, run: Run) -> Results:
        """The results from reductions and broadcasts."""

    def spans(self) -> set[str | None]:
        return {"edges"}

    def combine_across_devices(self, split: Split) -> Results:
        def run(step: Kernel) -> Results:
            return (
                step.combine_across_devices(split)
                if step.rows_of(None) == "segments"
                else split.run(step)
            )

        return self.in_steps(run)


def _for_each_row(reduction: Kernel, run: Run) -> jax.Array:
    """Gives each row its segment's result."""
    return run(broadcast(reduction, run(reduction)[0]))[0]


@kernel_dataclass
class Softmax(_Normalising):
    """The softmax of `x` within each segment. Padding gives 0, as does a segment of only -inf."""

    def invalid_reason(self) -> str | None:
        real = jnp.issubdtype(self.x.dtype, jnp.floating)
        return super().invalid_reason() if real else f"x must be floating-point, not {self.x.dtype}"

    def in_steps(self, run: Run) -> Results:
        limits = jnp.finfo(self.x.dtype)
        peak = _for_each_row(extreme("max", self, self.x), run).clip(limits.min, limits.max)
        # Padding is masked last: with a `where` by row, XLA's CPU loop for exp is not vectorised.
        powers = jnp.exp(jnp.minimum(self.x, limits.max) - peak)
        sums = _for_each_row(total(self, powers), run)
        # The peak's own power is 1, so only padding and segments of -inf have a smaller sum.
        return [where(self.real(self.x.ndim), powers / where(sums < 1, 1, sums), 0)]

    def jvp(self, run: Run, tangents: Tangents) -> Linearised:
        (shares,) = results = run(self)
        slope = SoftmaxJacobian.on(self, x=tangents["x"], shares=shares)
        return results, run(slope)[0]


@kernel_dataclass
class SoftmaxJacobian(_Normalising):
    """The Jacobian of the softmax that gave the shares s, times x: `s * (x - sum(s * x))`.

    From s = exp(z) / sum(exp(z)), ds = s * dz - s * sum(s * dz), with sums over the segment. That
    matrix is symmetric, so this gives tangents and cotangents alike. Where s is 0, x is ignored,
    even if it is infinite.
    """

    shares: jax.Array  # like x, and 0 for padding

    def invalid_reason(self) -> str | None:
        fits = jnp.issubdtype(self.x.dtype, jnp.floating) and self.shares.dtype == self.x.dtype
        return (
            super().invalid_reason() if fits else "x and shares must have one floating-point dtype"
        )

    def in_steps(self, run: Run) -> Results:
        weighted = self.shares * where(self.shares == 0, 0, self.x)
        return [weighted - self.shares * _for_each_row(total(self, weighted), run)]

    def jvp(self, run: Run, tangents: Tangents) -> Linearised:
        """It is linear in x. By s, the tangent is `ds * (x - sum(s * x)) - s * sum(ds * x)`."""

        def over_segment(rows: jax.Array) -> jax.Array:
            return _for_each_row(total(self, rows), run)

        tangent = run(self.replace(x=tangents["x"]))[0] if "x" in tangents else None
        if (moved := tangents.get("shares")) is not None:
            shares, x = self.shares, where(self.shares == 0, 0, self.x)
            term = moved * (x - over_segment(shares * x)) - shares * over_segment(moved * x)
            tangent = term if tangent is None else tangent + term
        return run(self), tangent

    def transpose(
        self, run: Run, name: str, like: jax.ShapeDtypeStruct, cotangent: jax.Array
    ) -> jax.Array | None:
        return run(self.replace(x=cotangent))[0] if name == "x" else None
