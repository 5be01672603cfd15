"""Traces the caller's function of an edge, once, and makes an `EdgeFunction` of it."""

import gc
import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import find_top_trace, jaxprs_in_params
from jax.interpreters import batching

from jaxops._arrays import expand, is_symbolic, where, wide_type
from jaxops._autodiff import varying
from jaxops._edges.blocks import map_blocks
from jaxops._edges.function import EdgeFunction, Port
from jaxops._edges.mixing import OPAQUE, check_edges_stay_apart
from jaxops._kernels import Results
from jaxops._options import Options

_WIDE = 1024  # the guess for a width that is symbolic
_INITIALIZE = "pass initializing=True while the model is initialised"
_STATEFUL = (
    "fn changes the state of an NNX module, as Dropout and BatchNorm do, but it sees only some "
    "edges at a time. For noise, pass jax.random.split(key, edges) in edge_data, and draw from "
    "those keys with jax.vmap. For statistics, apply segment_normalize to the rows of gather_map."
)


def checked(op: str, fn: Callable[..., Any], tree: Any, length: int) -> Callable[..., Any]:
    """`fn` as a function of the leaves of its arguments, which checks that it returns rows."""

    def of_leaves(*rows: jax.Array) -> Any:
        try:
            out = fn(*tree.unflatten(rows))
        except Exception as error:
            if type(error).__name__ == "TraceContextError":  # Flax's, which jaxops cannot import
                raise ValueError(f"{op}: {_STATEFUL}") from error
            error.add_note(
                f"{op} calls fn on {length} edges at a time, so an array with a row for each edge "
                "goes in edge_data."
            )
            raise
        for path, leaf in jax.tree.leaves_with_path(out):
            if np.shape(leaf)[:1] != (length,):
                raise ValueError(
                    f"{op}: fn must return one row for each edge, but when given {length} "
                    f"edges its result{jax.tree_util.keystr(path)} has shape {np.shape(leaf)}. "
                    "Keep the edges on the first axis, and treat each on its own."
                )
            if is_key(leaf):
                raise TypeError(
                    f"{op}: fn's result{jax.tree_util.keystr(path)} holds random keys. "
                    "Return jax.random.key_data of them."
                )
        return jax.tree.map(jnp.asarray, out)

    return of_leaves


def trace(
    ctx: Options, fn: Callable[..., Any], real: Port, rows: Sequence[Port], reduces: bool
) -> tuple[EdgeFunction, Results, Any]:
    """Returns `fn` as an `EdgeFunction`, the arrays that it closes over, and its results' types.

    The function takes the mask `real`, those arrays, the row that stands in for padding in each of
    `rows`, and `rows`. Random keys among them are passed as their integers.
    """
    block, likes = real.like.shape[0], [port.like for port in rows]
    traced, results = _make_jaxpr(ctx.op, fn, likes)
    steps = list(equations(traced.jaxpr))
    # jax2onnx traces with primitives of its own, such as "jax.numpy.matmul", whose axes the check
    # cannot follow. In `plain_jax` all edges are one block, so no result depends on blocks.
    is_foreign = ctx.plain and any("." in step.primitive.name for step in steps)
    per_edge = likes if is_foreign else check_edges_stay_apart(ctx.op, traced, block)
    widths = [_WIDE if is_symbolic(a.size // block) else a.size // block for a in per_edge]
    closed_over, jaxpr = list(map(key_data, traced.consts)), traced.jaxpr
    # A jaxpr that kept its constants would keep them alive in JAX's caches.
    jaxpr = jaxpr.replace(constvars=[], invars=[*jaxpr.constvars, *jaxpr.invars])
    count, types = len(closed_over), [var.aval for var in jaxpr.invars]

    def call(real: jax.Array, *arrays: jax.Array) -> Results:
        given = filled(real, arrays[count : count + len(rows)], arrays[count + len(rows) :])
        typed = list(map(with_keys, [*arrays[:count], *given], types))
        out = map_blocks(jaxpr, real.shape[0] // block, typed[:count], typed[count:])
        return [finished(real, jnp.asarray(array), reduces) for array in out]

    inputs = [real, *(Port("shared", key_data_type(like)) for like in types[:count])]
    rows = [port._replace(like=key_data_type(port.like)) for port in rows]
    inputs += [Port("shared", port.like.update((1, *port.like.shape[1:]))) for port in rows] + rows
    made = jax.make_jaxpr(lambda real, out: [finished(real, a, reduces) for a in out])
    outputs = made(real.like, traced.out_avals).out_avals
    named = _named_axes(steps, types)
    function = EdgeFunction(
        call,
        tuple(inputs),
        tuple(Port("target" if reduces else "edge", like) for like in outputs),
        block,
        width=max([1, *widths]),
        footprint=sum(n * like.dtype.itemsize for n, like in zip(widths, per_edge, strict=True)),
        effects=frozenset(jaxpr.effects),
        has_custom_vjp=any(step.primitive.name.startswith("custom_vjp") for step in steps),
        can_vmap=all(map(_can_vmap, steps)),
        named_axes=named,
        local_axes=frozenset.intersection(varying(*outputs), *map(varying, outputs)) - named,
        mesh=jax.sharding.get_abstract_mesh(),
        x64=jax.dtypes.canonicalize_dtype(float) == "float64",
    )
    return function, closed_over, results


def filled(real: jax.Array, stand_ins: Results, leaves: Results) -> Results:
    """Gives padding each leaf's row that stands in for it."""
    pairs = zip(leaves, stand_ins, strict=True)
    return [where(expand(real, rows.ndim), rows, stand_in) for rows, stand_in in pairs]


def finished(real: jax.Array, rows: jax.Array, reduces: bool) -> jax.Array:
    """A result's rows, with 0 for padding, and in the dtype in which they are summed."""
    rows = rows.astype(wide_type(rows.dtype)) if reduces else rows
    return where(expand(real, rows.ndim), rows, jnp.zeros((), rows.dtype))


def _make_jaxpr(op: str, fn: Callable[..., Any], likes: Sequence[Any]) -> tuple[Any, Any]:
    traces = []

    def watched(*rows: jax.Array) -> Any:
        traces.append(weakref.ref(find_top_trace(rows)))
        return fn(*rows)

    # JAX quotes this name if a parameter that `fn` has created is used later.
    watched.__name__ = watched.__qualname__ = f"{op}'s fn (to create parameters, {_INITIALIZE})"
    traced, results = jax.make_jaxpr(watched, return_shape=True)(*likes)
    if not all(isinstance(var.aval, jax.core.ShapedArray) for var in traced.jaxpr.constvars):
        raise TypeError(f"{op}: fn closes over a mutable Ref. Read it first, with ref[...].")
    # Random numbers, and a tracer that outlives its trace, are the signs of a new parameter.
    if (alive := traces[0]()) and any(e.primitive.name == "random_bits" for e in equations(traced)):
        kept = (jax.typeof(a) for a in gc.get_referrers(alive) if isinstance(a, jax.core.Tracer))
        rows = {like.shape[:1] for like in likes}
        if any(jnp.issubdtype(a.dtype, jnp.inexact) and a.shape[:1] not in rows for a in kept):
            raise ValueError(
                f"{op}: fn creates parameters, which it cannot do while it is traced. So "
                f"{_INITIALIZE}: self.is_initializing() in Linen, or hk.running_init() in Haiku."
            )
    return traced, results


def equations(jaxpr: Any) -> Iterator[Any]:
    """Those of a jaxpr, and of all that it calls."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from equations(inner)


def _can_vmap(eqn: Any) -> bool:
    """`vmap` would refuse a call of the host, or take it out of order."""
    name = eqn.primitive.name
    if name in OPAQUE or name.startswith("debug_"):
        return False
    is_leaf = eqn.invars and not any(True for _ in jaxprs_in_params(eqn.params))
    return not is_leaf or eqn.primitive in batching.fancy_primitive_batchers


def _named_axes(steps: Sequence[Any], types: Sequence[Any]) -> frozenset[Any]:
    found = [*types, *(var.aval for step in steps for var in step.outvars)]
    names = [like.sharding.spec.partitions for like in found if hasattr(like, "sharding")]
    for step in steps:
        p = step.params
        if step.primitive.name == "shard_map":
            names.append(p["mesh"].axis_names)
        elif step.primitive.name not in ("pvary", "axis_index"):
            spec = getattr(p.get("sharding"), "spec", jax.P())
            names += [p.get("axes"), p.get("axis_name"), spec.partitions]
    return frozenset(name for name in jax.tree.leaves(names) if isinstance(name, str))


def is_key(array: Any) -> bool:
    return jnp.issubdtype(getattr(array, "dtype", bool), jax.dtypes.prng_key)


def key_data(array: jax.Array) -> jax.Array:
    return jax.random.key_data(array) if is_key(array) else jnp.asarray(array)


def key_data_type(like: Any) -> Any:
    return jax.make_jaxpr(key_data)(like).out_avals[0] if is_key(like) else like


def with_keys(array: jax.Array, like: Any) -> jax.Array:
    """Undoes `key_data`, for an array of the dtype of `like`."""
    return jax.random.wrap_key_data(array, dtype=like.dtype) if is_key(like) else array


def block_length(edges: int) -> int:
    """On how many of a device's edges to trace: about 1,024, and if possible a divisor of them."""
    if is_symbolic(edges):
        return 1024
    if edges <= 4096:
        return edges
    # Devices that the types do not show can share the blocks, if those are a multiple of 8.
    divisors = [n for n in range(256, 2049) if edges % n == 0]
    even = math.ceil(edges / math.ceil(edges / 1024))
    return min(divisors, key=lambda n: (-math.gcd(edges // n, 8), abs(n - 1024)), default=even)
