"""Changes to the jaxpr of an edge function, after differentiating it and before lowering it."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Primitive, Var
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, AxisType, get_abstract_mesh, use_abstract_mesh


def rewritten(change: Callable[[Any], Any], node: Any) -> Any:
    """Changes every equation in a jaxpr, or in a parameter of one. The rest is not copied."""
    if isinstance(node, Jaxpr):
        eqns = []
        for eqn in node.eqns:
            params = {key: rewritten(change, value) for key, value in eqn.params.items()}
            is_same = all(map(operator.is_, params.values(), eqn.params.values()))
            eqns.append(change(eqn if is_same else eqn.replace(params=params)))
        return node if all(map(operator.is_, eqns, node.eqns)) else node.replace(eqns=eqns)
    if isinstance(node, ClosedJaxpr):
        inner = rewritten(change, node.jaxpr)
        return node if inner is node.jaxpr else node.replace(jaxpr=inner)
    if type(node) is tuple and node and isinstance(node[0], Jaxpr | ClosedJaxpr):
        return tuple(rewritten(change, branch) for branch in node)
    return node


def with_auto_axes(names: Sequence[str], jaxpr: Jaxpr) -> Jaxpr:
    """Copies a jaxpr whose shardings do not name these mesh axes, and makes the axes automatic."""

    @functools.cache
    def variable(var: Var) -> Var:
        return type(var)(copied(var.aval))

    def copied(node: Any) -> Any:
        match node:
            case AbstractMesh():
                kinds = {name: AxisType.Auto for name in names if name in node.explicit_axes}
                return node.update_axis_types(kinds) if kinds else node
            case jax.NamedSharding():
                return node.update(mesh=copied(node.mesh.abstract_mesh))
            case jax.core.ShapedArray():
                return node.update(sharding=copied(node.sharding))
            case Var():
                return variable(node)
            case Literal():
                return Literal(node.val, copied(node.aval))
            case JaxprEqn():
                with node.ctx.manager, use_abstract_mesh(copied(get_abstract_mesh())):
                    ctx = type(node.ctx)()  # which records the current settings
                params = {key: copied(value) for key, value in node.params.items()}
                return node.replace(
                    copied(node.invars), copied(node.outvars), params=params, ctx=ctx
                )
            case Jaxpr():
                fields = "constvars", "invars", "outvars", "eqns"
                return node.replace(**{field: copied(getattr(node, field)) for field in fields})
            case ClosedJaxpr():
                return node.replace(jaxpr=copied(node.jaxpr))
        return type(node)(map(copied, node)) if type(node) in (list, tuple) else node

    return copied(jaxpr)


def without_sums(axes: frozenset[Any], eqn: Any) -> Any:
    """In `shard_map` a pullback would sum a parameter's gradient over the devices for every chunk.

    The loop's operands were cast to vary over `axes`, and that cast's transpose sums it once.
    """
    if eqn.primitive.name != "psum_invariant":
        return eqn
    others = tuple(name for name in eqn.params["axes"] if name not in axes)
    return eqn.replace(params=eqn.params | {"axes": others})


def with_flat_product(eqn: Any) -> Any:
    """Joins the axes that a weight's gradient sums over, which spares XLA on a CPU a transpose.

    `map_blocks` does so for all but the products inside a `jit`, a `checkpoint` or a `vmap`.
    """
    if eqn.primitive.name != "dot_general":
        return eqn
    (left, right), (batch, _) = eqn.params["dimension_numbers"]
    leads = len(left) > 1 and tuple(left) == tuple(right) == tuple(range(len(left)))
    return eqn.replace(primitive=_flat_product_p) if leads and not batch else eqn


def _flat_product(*operands: jax.Array, dimension_numbers: Any, **params: Any) -> jax.Array:
    flat = (jax.lax.collapse(array, 0, len(dimension_numbers[0][0])) for array in operands)
    return jax.lax.dot_general_p.bind(*flat, dimension_numbers=(((0,), (0,)), ((), ())), **params)


_flat_product_p = Primitive("jaxops_flat_product")
_flat_product_p.def_effectful_abstract_eval(jax.lax.dot_general_p.abstract_eval)
mlir.register_lowering(_flat_product_p, mlir.lower_fun(_flat_product, multiple_results=False))
