"""The four kernels, with their derivatives, and the common ways to call them.

`contract` is a partial derivative of one form that is linear in each of three operands,

    sum over edges e of  gate[e] * weights[e] * x[sources[e]] * y[ids[e]].

Leaving out `y` gives a segment sum, `x` a broadcast or a sum onto the sources, and `weights` a dot
product per edge. So its tangents and transposes are `contract` again. `reduce` holds the reductions
that need a last step per segment or are not linear. `softmax` and `cumsum` are what they say.
"""

import dataclasses
import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._kernels.operands import Backend, Operands, Spec, accumulator, expand, in_range
from jaxops._kernels.primitive import Kernel, Results

Tangents = dict[str, jax.Array]


def contract(backend: Backend, o: Operands, missing: str, like: Any) -> jax.Array:
    """The derivative of the form by operand `missing`, with the shape and dtype of `like`."""
    spec = Spec(missing, like.shape, np.dtype(like.dtype), backend)
    return _contract(spec, o._replace(**{missing: None}))[0]


def total(backend: Backend, o: Operands, size: int) -> jax.Array:
    """Sums each of `size` segments."""
    like = jax.ShapeDtypeStruct(_with_rows(o, o.x, size), o.x.dtype)
    return contract(backend, o, "y", like)


def broadcast(backend: Backend, ids: jax.Array, y: jax.Array) -> jax.Array:
    """Gives each row its segment's value, and padding 0."""
    o = Operands(ids, y=y)
    like = jax.ShapeDtypeStruct(_with_rows(o, y, ids.shape[-1]), y.dtype)
    return contract(backend, o, "x", like)


def reduce(backend: Backend, o: Operands, kind: str, size: int, **options: Any) -> Results:
    """Returns the "mean", "max", "min" or "prod" of each segment, then its tally if asked.

    A mean's tally is the number of edges. That of a max or min is, per feature, the number of tied
    edges for `ties="split"`, and the first of them, or -1, for `ties="first"`.
    """
    return _reduce(Spec(kind, _with_rows(o, o.x, size), o.x.dtype, backend, **options), o)


def count(backend: Backend, o: Operands, size: int) -> jax.Array:
    """The number of edges in each segment: the tally of a mean of no features."""
    rows = o.ids.shape if o.sources is None else o.x.shape[: o.axis + 1]
    nothing = jnp.zeros_like(o.ids, np.float32, shape=(*rows, 0))
    return reduce(backend, Operands(o.ids, o.sources, nothing), "mean", size, tally=True)[1]


def softmax(backend: Backend, o: Operands, size: int) -> jax.Array:
    """The softmax of `x` within each of `size` segments.

    Given such a softmax as `weights`, it is instead the softmax's Jacobian times `x`. The Jacobian
    is symmetric, so this gives tangents and cotangents alike.
    """
    return _softmax(Spec("softmax", o.x.shape, o.x.dtype, backend, segments=size), o)[0]


def cumsum(backend: Backend, o: Operands, size: int, reverse: bool) -> jax.Array:
    """The running sum of `x` within each of `size` segments."""
    kind = "reverse" if reverse else "forward"
    return _cumsum(Spec(kind, o.x.shape, o.x.dtype, backend, segments=size), o)[0]


def needs_tally(kind: str, ties: str) -> bool:
    """Whether `linearise` needs the reduction's tally."""
    return kind == "mean" or ties != "all"


def linearise(kind: str, ties: str, o: Operands, results: Results) -> tuple[Operands, Any]:
    """Near `o`, a reduction is a gated sum over a divisor. Returns those operands and it."""
    if kind in ("sum", "mean"):
        return o, results[1] if kind == "mean" else None
    if ties == "first":
        return o._replace(gate_best=results[1]), None
    gated = o._replace(gate_x=o.x, gate_weights=o.weights, gate_best=results[0])
    return gated, results[1] if ties == "split" else None


def share(y: jax.Array, divisor: jax.Array | None) -> jax.Array:
    """Divides among the edges that `divisor` counts, without rounding to half precision."""
    if divisor is None:
        return y
    wide = accumulator(y.dtype)
    return y.astype(wide) / expand(jnp.maximum(divisor, 1).astype(wide), y.ndim)


def product_of_others(backend: Backend, ids: jax.Array, x: jax.Array, size: int) -> jax.Array:
    """For each row, the product of the other rows of its segment: the derivative of the product.

    Dividing the product by the row fails at zeros and where the product has underflowed. So the
    two most extreme factors are kept out of it and multiplied in afterwards, which also keeps
    second derivatives right at zeros.
    """
    aside = one = jnp.ones_like(x)
    x = jnp.where(expand(in_range(ids, size), x.ndim), x, one)
    row = jax.lax.broadcasted_iota(np.int32, x.shape, ids.ndim - 1)
    for _ in range(2):
        distance = Operands(ids, x=jnp.abs(jnp.log(jnp.abs(jax.lax.stop_gradient(x)))))
        farthest = reduce(backend, distance, "max", size, ties="first", tally=True)[1]
        chosen = broadcast(backend, ids, farthest) == row
        factor = total(backend, Operands(ids, x=jnp.where(chosen, x, 0)), size)
        aside *= jnp.where(chosen, one, broadcast(backend, ids, factor))
        x = jnp.where(chosen, one, x)
    rest = broadcast(backend, ids, reduce(backend, Operands(ids, x=x), "prod", size)[0])
    rest = jnp.where(jnp.isinf(rest) & (aside == 0), 0, rest)  # a zero outweighs an overflow
    return rest / jnp.where(x == 0, one, x) * aside


def _with_rows(o: Operands, table: jax.Array, rows: int) -> tuple[int, ...]:
    return (*o.ids.shape[:-1], rows, *table.shape[o.axis + 1 :])


def _add(terms: Results) -> Any:
    return functools.reduce(operator.add, terms) if terms else None


def _not_linear(spec: Spec) -> TypeError:
    return TypeError(f"{spec.backend.op} is not linear, so it has no transpose. Use jax.vjp.")


def _contract_tangent(spec: Spec, o: Operands, tangents: Tangents) -> Any:
    return _add([_contract(spec, o._replace(**{name: t}))[0] for name, t in tangents.items()])


def _contract_jvp(spec: Spec, o: Operands, tangents: Tangents) -> tuple[Results, Any]:
    return _contract(spec, o), _contract_tangent(spec, o, tangents)


def _contract_transpose(spec: Spec, o: Operands, name: str, like: Any, ct: Any) -> jax.Array:
    return contract(spec.backend, o._replace(**{spec.kind: ct}), name, like)


def _reduce_jvp(spec: Spec, o: Operands, tangents: Tangents) -> tuple[Results, Any]:
    if not tangents:
        return _reduce(spec, o), None
    if spec.kind == "prod":
        size = spec.shape[o.axis]
        slope = product_of_others(spec.backend, o.ids, o.x, size)
        return _reduce(spec, o), total(spec.backend, o._replace(x=slope * tangents["x"]), size)
    tallied = dataclasses.replace(spec, tally=needs_tally(spec.kind, spec.ties))
    results = _reduce(tallied, o)
    gated, divisor = linearise(spec.kind, spec.ties, o, results)
    summed = Spec("y", spec.shape, accumulator(spec.dtype), spec.backend)
    tangent = share(_contract_tangent(summed, gated, tangents), divisor).astype(spec.dtype)
    return results[: 1 + spec.tally], tangent


def _reduce_transpose(spec: Spec, o: Operands, name: str, like: Any, ct: Any) -> jax.Array:
    if spec.kind != "mean":
        raise _not_linear(spec)
    edges = count(spec.backend, o._replace(**{name: like}), spec.shape[o.axis])
    return contract(spec.backend, o._replace(y=share(ct, edges)), name, like)


def _softmax_jvp(spec: Spec, o: Operands, tangents: Tangents) -> tuple[Results, Any]:
    def segment_total(rows: jax.Array) -> jax.Array:
        sums = total(spec.backend, Operands(o.ids, x=rows), spec.segments)
        return broadcast(spec.backend, o.ids, sums)

    results = _softmax(spec, o)
    terms: list[jax.Array] = []
    shares = results[0] if o.weights is None else o.weights
    if "x" in tangents:
        terms += _softmax(spec, Operands(o.ids, x=tangents["x"], weights=shares))
    if "weights" in tangents:
        x, moved = jnp.where(shares == 0, 0, o.x), tangents["weights"]
        terms.append(moved * (x - segment_total(shares * x)) - shares * segment_total(moved * x))
    return results, _add(terms)


def _softmax_transpose(spec: Spec, o: Operands, name: str, like: Any, ct: Any) -> jax.Array:
    if o.weights is None:
        raise _not_linear(spec)
    return _softmax(spec, o._replace(x=ct))[0]


def _cumsum_jvp(spec: Spec, o: Operands, tangents: Tangents) -> tuple[Results, Any]:
    return _cumsum(spec, o), _cumsum(spec, o._replace(**tangents))[0] if tangents else None


def _cumsum_transpose(spec: Spec, o: Operands, name: str, like: Any, ct: Any) -> jax.Array:
    return cumsum(spec.backend, o._replace(x=ct), spec.segments, spec.kind == "forward")


_contract = Kernel("contract", _contract_jvp, _contract_transpose)
_reduce = Kernel("reduce", _reduce_jvp, _reduce_transpose)
_softmax = Kernel("softmax", _softmax_jvp, _softmax_transpose)
_cumsum = Kernel("cumsum", _cumsum_jvp, _cumsum_transpose)
