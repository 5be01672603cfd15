"""Any function of an edge, run over chunks of edges."""

from collections.abc import Callable
from typing import Any, Literal

import jax

from jaxops._arguments import Implementation, as_array, as_choice, as_flag, as_int, spells_array
from jaxops._arrays import MAX_ROWS
from jaxops._calls.call import Ids
from jaxops._common.indices import as_size
from jaxops._dispatch import Context
from jaxops._edges.running import KINDS, Graph, map_edges
from jaxops._grouping.segments import Segments, as_segments, stored_grouping
from jaxops._kernels import Grouping
from jaxops._options import Sharding
from jaxops._sharding import meshes


def gather_map_reduce(
    fn: Callable[[Any, Any, Any], Any],
    sources: Ids,
    targets: Ids,
    num_segments: int | None = None,
    *,
    source_data: Any = None,
    target_data: Any = None,
    edge_data: Any = None,
    reduce: Literal["sum", "mean"] = "sum",
    chunk_size: int | None = None,
    initializing: bool = False,
    implementation: Implementation | None = None,
    deterministic: bool = False,
    out_sharding: Sharding = None,
) -> Any:
    """Computes a message for each edge with `fn`, and combines the messages by target.

    The result is that of calling `fn` once on all edges. But where its intermediate values
    would be large, only one chunk's are ever held, in derivatives of any order too, each of which
    computes them anew. Gradients reach the three pytrees, and whatever `fn` closes over.

    Args:
        fn: takes `source_data[sources]`, `target_data[targets]` and `edge_data` for some of the
            edges, which lie on the first axis, and returns a pytree with a row for each. It is
            traced once, so it may make Linen or Haiku modules. If it mixes edges, or draws their
            noise from one key, the call raises `ValueError`.
        sources: each edge's row of `source_data`, or `Segments`.
        targets: each edge's segment, in any order, or `Segments`. An edge whose source or target
            is out of range is padding: it adds nothing, and causes no NaN.
        num_segments: required, unless `target_data` or `Segments` gives it.
        source_data: a pytree with a row for each source, of any dtypes, or `None`.
        target_data: the same for each segment.
        edge_data: the same for each edge.
        reduce: `"sum"` or `"mean"`. A segment with no edge gives 0.
        chunk_size: the most edges in a chunk. By default it suits the platform and `fn`'s rows.
        initializing: calls `fn` directly on all edges, so that it can create parameters. Pass
            `self.is_initializing()` in Linen, or `hk.running_init()` in Haiku.
        out_sharding: that of every leaf of the result.

    The other arguments are those of `segment_sum`.

    Returns:
        A pytree like that of `fn`, with `num_segments` rows.

    Examples:
        >>> x, sources, targets = jnp.array([1.0, 4.0]), jnp.array([0, 1, 1]), jnp.array([1, 0, 1])
        >>> message = lambda source, target, edge: edge * (source - target) ** 2
        >>> data = {"source_data": x, "target_data": x, "edge_data": jnp.array([1.0, 2.0, 3.0])}
        >>> jaxops.gather_map_reduce(message, sources, targets, **data)
        Array([18.,  9.], dtype=float32)
    """
    op = "gather_map_reduce"
    ctx = Context.checked(op, implementation, deterministic, out_sharding)
    kind = as_choice(op, "reduce", reduce, ("sum", "mean"))
    if num_segments is None and not (isinstance(targets, Segments) or jax.tree.leaves(target_data)):
        raise ValueError(
            f"{op}: num_segments is required, since inferring it would drop the last segments if "
            "they have no edge. Pass it (for message passing, the number of nodes), or Segments."
        )
    graph = _check_graph(op, sources, targets, num_segments, source_data, target_data, edge_data)
    return map_edges(ctx, fn, graph, kind, *_check_options(ctx, fn, chunk_size, initializing))


def gather_map(
    fn: Callable[[Any, Any, Any], Any],
    sources: Ids,
    targets: Ids,
    *,
    source_data: Any = None,
    target_data: Any = None,
    edge_data: Any = None,
    chunk_size: int | None = None,
    initializing: bool = False,
    implementation: Implementation | None = None,
    deterministic: bool = False,
    out_sharding: Sharding = None,
) -> Any:
    """Returns the rows that `fn` computes for each edge, such as scores from wide features.

    Padding gives 0. An index with neither data nor `Segments` to bound it is out of range only if
    it is negative. The arguments are those of `gather_map_reduce`.

    Examples:
        >>> x, sources, targets = jnp.array([1.0, 4.0]), jnp.array([0, 1, 1]), jnp.array([1, 0, -1])
        >>> jaxops.gather_map(lambda a, b, _: a / b, sources, targets, source_data=x, target_data=x)
        Array([0.25, 4.  , 0.  ], dtype=float32)
    """
    ctx = Context.checked("gather_map", implementation, deterministic, out_sharding)
    graph = _check_graph(ctx.op, sources, targets, None, source_data, target_data, edge_data)
    return map_edges(ctx, fn, graph, None, *_check_options(ctx, fn, chunk_size, initializing))


def _check_options(ctx: Context, fn: Any, chunk_size: Any, initializing: Any) -> tuple[Any, bool]:
    if not callable(fn):
        raise TypeError(
            f"{ctx.op}: fn must be a function, got {fn!r:.80}. Pass one of (source_rows, "
            "target_rows, edge_rows) as the first argument."
        )
    if meshes.unreduced_axes(ctx.out_sharding):
        raise ValueError(
            f"{ctx.op}: out_sharding={ctx.out_sharding} is unreduced, but the devices always "
            "add up their parts of this op. Pass a sharding without unreduced axes."
        )
    size = None if chunk_size is None else as_int(ctx.op, "chunk_size", chunk_size, minimum=1)
    return size, as_flag(ctx.op, "initializing", initializing)


def _check_graph(op: str, sources: Ids, targets: Ids, num_segments: Any, *trees: Any) -> Graph:
    read = (_read(op, f"{kind}_data", tree) for kind, tree in zip(KINDS, trees, strict=True))
    data, shapes = zip(*read, strict=True)
    starts = _as_index(op, "source", sources, shapes[0], None)
    ends = _as_index(op, "target", targets, shapes[1], num_segments)
    edges = ends.ids.shape
    if starts.ids.shape != edges:
        raise ValueError(
            f"{op}: sources of shape {starts.ids.shape} do not match targets of shape {edges}. "
            "Pass one of each per edge."
        )
    for leaf, shape in shapes[2].items():
        if shape[: len(edges)] != edges:
            raise ValueError(
                f"{op}: {leaf} has shape {shape}, but the edges have shape {edges}. Pass a row for "
                "each edge, and let fn close over anything that all edges share."
            )
    return Graph(starts, ends, data)


def _read(op: str, name: str, tree: Any) -> tuple[Any, dict[str, Any]]:
    """Returns a pytree of arrays, and the shape of each by its name in an error."""
    leaves, structure = jax.tree.flatten_with_path(tree, spells_array)
    names = [name + jax.tree_util.keystr(path) for path, _ in leaves]
    arrays = [as_array(op, own, leaf) for own, (_, leaf) in zip(names, leaves, strict=True)]
    shapes = {own: array.shape for own, array in zip(names, arrays, strict=True)}
    return jax.tree.unflatten(structure, arrays), shapes


def _as_index(op: str, end: str, index: Ids, shapes: dict[str, Any], size: Any) -> Grouping:
    """Without a table of these `shapes` or a `size`, only a negative index is out of range."""
    lengths = {shape[:1] for shape in shapes.values()}
    if len(lengths) > 1 or () in lengths:
        listed = ", ".join(f"{leaf} has shape {shape}" for leaf, shape in shapes.items())
        raise ValueError(
            f"{op}: the leaves of {end}_data must all have the same number of rows, but {listed}. "
            "Pass a row for each node, and let fn close over anything that all nodes share."
        )
    rows = as_size(op, f"the number of rows of {end}_data", *lengths.pop()) if shapes else MAX_ROWS
    if size is None and not isinstance(index, Segments):
        size = rows
    found = as_segments(op, index, size, f"{end}s")
    if shapes and rows != found.num_segments:
        raise ValueError(
            f"{op}: {end}_data has {rows} rows, but {end}s have "
            f"num_segments={found.num_segments}. Pass one row per segment."
        )
    return stored_grouping(found, False)[0].replace_keeping_order(ids=found.ids)
