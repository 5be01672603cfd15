"""Traces the caller's function of an edge, for chunks of a suitable length."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._arrays import is_symbolic, wide_type
from jaxops._autodiff import vary_over, varying
from jaxops._chunks import EdgeFunction, Kind, Port, equations
from jaxops._dispatch import Context
from jaxops._kernels import Results
from jaxops._segment import meshes
from jaxops._segment.edges import Graph

# How many values a chunk's widest array has: a cache's worth on a CPU, a full launch elsewhere.
_CPU_VALUES = 2**18
_ACCELERATOR_VALUES = 2**22
# Each chunk adds to the gradient of every parameter. In shorter chunks that cost would dominate.
_SHORTEST = 1024
# The length at which a function is traced to see its rows. No other axis is likely to have it.
_PROBE = 1009

_KINDS: tuple[Kind, ...] = ("source", "target", "edge")


def trace(
    ctx: Context, fn: Callable[..., Any], graph: Graph, reduces: bool, chunk_size: int | None
) -> tuple[EdgeFunction, Results, Any]:
    """Returns `fn` as a function of a list of arrays, the whole arrays, and its results' types.

    The list begins with what `fn` closes over, so that gradients can reach that.
    """
    on_chunk = functools.partial(_jaxpr, ctx.op, fn, graph)
    length, leaves = _length(ctx, on_chunk, graph, chunk_size), jax.tree.leaves(graph.data)
    # Inside `shard_map`, a pullback sums a parameter's gradient over the devices if the rows vary
    # and it does not. That must not happen for every chunk. So the loop traces `fn` on rows that do
    # not vary, unless `fn` has values of its own that do. `plain_jax` has no loop.
    axes = varying(graph.sources.ids, graph.targets.ids, *leaves) if ctx.plain else frozenset()
    traced, results = on_chunk(length, axes)
    if not (found := varying(*_types(traced.jaxpr))) <= axes:
        traced, results = on_chunk(length, axes := axes | found)
    jaxpr, count = traced.jaxpr, len(traced.consts)
    arrays = [*traced.consts, *leaves]
    generators = [jax.random.key_impl(a) if _is_key(a) else None for a in arrays]

    def call(*arrays: jax.Array) -> Results:
        pairs = zip(arrays, generators, strict=True)
        given = [a if impl is None else jax.random.wrap_key_data(a, impl=impl) for a, impl in pairs]
        out = map(jnp.asarray, jax.core.eval_jaxpr(jaxpr, given[:count], *given[count:]))
        return [vary_over(axes, a.astype(wide_type(a.dtype) if reduces else a.dtype)) for a in out]

    inputs = _result_types(_key_data, *(var.aval for var in (*jaxpr.constvars, *jaxpr.invars)))
    kinds: list[Kind] = ["shared"] * count
    kinds += [k for k, data in zip(_KINDS, graph.data, strict=True) for _ in jax.tree.leaves(data)]
    function = EdgeFunction(
        call,
        tuple(map(Port, kinds, inputs)),
        tuple(Port("target" if reduces else "edge", a) for a in _result_types(call, *inputs)),
        length,
        frozenset(jaxpr.effects),
        jax.sharding.get_abstract_mesh(),
        jax.dtypes.canonicalize_dtype(float) == "float64",
    )
    return function, _key_data(*arrays), results


def _jaxpr(
    op: str, fn: Callable[..., Any], graph: Graph, length: int, axes: frozenset[Any] = frozenset()
) -> tuple[Any, Any]:
    """Traces `fn` on `length` rows, which vary over these axes of a `shard_map`."""

    def chunk_type(rank: int, array: Any) -> Any:
        like = jax.typeof(array)
        mesh = jax.sharding.get_abstract_mesh() if axes else like.sharding.mesh
        spec = jax.P(None, *like.sharding.spec.partitions[rank:])
        return like.update(
            (length, *like.shape[rank:]),
            sharding=like.sharding.update(mesh=mesh, spec=spec),
            manual_axis_type=like.manual_axis_type.update(varying=axes),
        )

    def checked(*rows: Any) -> Any:  # a new function each time, or JAX would reuse stale closures
        out = fn(*rows)
        for path, leaf in jax.tree.leaves_with_path(out):
            if np.shape(leaf)[:1] != (length,):
                raise ValueError(
                    f"{op}: fn must return one row for each edge, but when traced on {length} "
                    f"edges its result{jax.tree_util.keystr(path)} has shape {np.shape(leaf)}. "
                    "Keep the edges on the first axis, and treat each on its own."
                )
            if _is_key(leaf):
                raise TypeError(
                    f"{op}: fn's result{jax.tree_util.keystr(path)} holds random keys. "
                    "Return jax.random.key_data of them."
                )
        return out

    ranks = zip((1, 1, graph.targets.ids.ndim), graph.data, strict=True)
    types = (jax.tree.map(functools.partial(chunk_type, rank), data) for rank, data in ranks)
    traced, results = jax.make_jaxpr(checked, return_shape=True)(*types)
    if not all(isinstance(var.aval, jax.core.ShapedArray) for var in traced.jaxpr.constvars):
        raise TypeError(f"{op}: fn closes over a mutable Ref. Read it first, with ref[...].")
    return traced, results


def _length(ctx: Context, on_chunk: Callable[[int], Any], graph: Graph, size: int | None) -> int:
    """The number of edges in a chunk. It is at most one device's share of them, and at least 1."""
    edges = graph.targets.ids.size
    # A trial shows how wide the rows are. It is made even where that is not needed, since a second
    # length exposes a result that has a chunk's number of rows only by chance.
    types = _types(on_chunk(_PROBE + (size == _PROBE))[0].jaxpr)
    if ctx.plain:
        return jax.core.max_dim(edges, 1)
    longest = size or _default_length(types)
    if is_symbolic(edges, longest):
        return longest
    operands = (graph.sources.ids, graph.targets.ids, *jax.tree.leaves(graph.data))
    edges = max(math.ceil(edges / meshes.device_count(operands)), 1)
    # By default the chunks are of equal length, so that none is mostly padding.
    return min(size, edges) if size else math.ceil(edges / math.ceil(edges / longest))


def _default_length(types: Iterator[Any]) -> int:
    sizes = (a.size for a in types if not is_symbolic(a.size) and a.size % _PROBE == 0)
    width = max(max(sizes, default=0) // _PROBE, 1)
    values = _CPU_VALUES if jax.default_backend() == "cpu" else _ACCELERATOR_VALUES
    return max(values // width, _SHORTEST)


def _types(jaxpr: Any) -> Iterator[Any]:
    """Those of all arrays in a jaxpr, and in the ones that it calls."""
    made = (var for equation in equations(jaxpr) for var in equation.outvars)
    types = (var.aval for var in (*jaxpr.constvars, *jaxpr.invars, *made))
    return (like for like in types if isinstance(like, jax.core.ShapedArray))


def _result_types(function: Callable[..., Results], *types: Any) -> list[Any]:
    return jax.make_jaxpr(function)(*types).out_avals


def _is_key(array: Any) -> bool:
    return jnp.issubdtype(jax.typeof(array).dtype, jax.dtypes.prng_key)


def _key_data(*arrays: Any) -> Results:
    """Replaces random keys with the integers that they are made of."""
    return [jax.random.key_data(array) if _is_key(array) else array for array in arrays]
