"""The `custom_vjp` rules: what each op saves, and how the gradient falls.

Every op here takes rows along axis 0 and flat int32 ids. The other ops are made of these.
"""

from typing import Any, NamedTuple

import jax

from jaxops import _kernels as kernels
from jaxops._autodiff import Op, differentiable
from jaxops._kernels import Operands
from jaxops._segment.call import Plan


class _Reduction(NamedTuple):
    plan: Plan
    kind: str
    fill: Any
    ties: str


def reduce(
    plan: Plan,
    kind: str,
    x: jax.Array,
    ids: jax.Array,
    sources: jax.Array | None = None,
    weights: jax.Array | None = None,
    *,
    fill: Any = 0,
    ties: str = "all",
) -> jax.Array:
    """The "sum", "mean", "max" or "min" of each segment. An empty sum is 0 whatever `fill` is."""
    return _reduce(_Reduction(plan, kind, fill, ties), ids, sources, x, weights)


def _reduce_kernel(r: _Reduction, o: Operands, tally: bool) -> Any:
    backend, size = r.plan
    if r.kind == "sum":
        return [kernels.total(backend, o, size)]
    return kernels.reduce(backend, o, r.kind, size, fill=r.fill, ties=r.ties, tally=tally)


def _reduce_body(r: _Reduction, ids: Any, sources: Any, x: Any, weights: Any) -> jax.Array:
    return _reduce_kernel(r, Operands(ids, sources, x, weights=weights), False)[0]


def _reduce_fwd(r: _Reduction, ids: Any, sources: Any, x: Any, weights: Any) -> Any:
    # One pass gives the result and its tally. The kernel's own derivative has the same tie rule.
    o = Operands(ids, sources, x, weights=weights)
    results = _reduce_kernel(r, o, kernels.needs_tally(r.kind, r.ties))
    return results[0], kernels.linearise(r.kind, r.ties, o, results)


def _reduce_bwd(r: _Reduction, saved: Any, cotangent: jax.Array) -> tuple[Any, ...]:
    o, divisor = saved
    o = o._replace(y=kernels.share(cotangent, divisor))
    backend = r.plan.backend
    of_weights = None if o.weights is None else kernels.contract(backend, o, "weights", o.weights)
    return None, None, kernels.contract(backend, o, "x", o.x), of_weights


_reduce = differentiable(_reduce_body, _reduce_fwd, _reduce_bwd)

broadcast: Op = differentiable(
    lambda plan, values, ids: kernels.broadcast(plan.backend, ids, values),
    lambda plan, values, ids: (broadcast(plan, values, ids), ids),
    lambda plan, ids, cotangent: (
        kernels.total(plan.backend, Operands(ids, x=cotangent), plan.size),
        None,
    ),
)


def _cumsum_body(static: tuple[Plan, bool], x: jax.Array, ids: jax.Array) -> jax.Array:
    plan, reverse = static
    return kernels.cumsum(plan.backend, Operands(ids, x=x), plan.size, reverse)


cumsum: Op = differentiable(
    _cumsum_body,
    lambda static, x, ids: (cumsum(static, x, ids), ids),
    lambda static, ids, cotangent: (_cumsum_body((static[0], not static[1]), cotangent, ids), None),
)


def _product_body(plan: Plan, x: jax.Array, ids: jax.Array) -> jax.Array:
    return kernels.reduce(plan.backend, Operands(ids, x=x), "prod", plan.size)[0]


def _product_bwd(plan: Plan, saved: Any, cotangent: jax.Array) -> tuple[Any, ...]:
    x, ids = saved
    others = kernels.product_of_others(plan.backend, ids, x, plan.size)
    return others * kernels.broadcast(plan.backend, ids, cotangent), None


product: Op = differentiable(
    _product_body, lambda plan, x, ids: (product(plan, x, ids), (x, ids)), _product_bwd
)


def _softmax_kernel(plan: Plan, x: jax.Array, ids: jax.Array, shares: Any = None) -> jax.Array:
    return kernels.softmax(plan.backend, Operands(ids, x=x, weights=shares), plan.size)


def _softmax_fwd(plan: Plan, x: jax.Array, ids: jax.Array) -> Any:
    out = softmax(plan, x, ids)
    return out, (ids, out)


softmax: Op = differentiable(
    lambda plan, x, ids: _softmax_kernel(plan, x, ids),
    _softmax_fwd,
    lambda plan, saved, cotangent: (_softmax_kernel(plan, cotangent, *saved), None),
)
