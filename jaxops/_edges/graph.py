"""Checks the edges of a call, and the arrays that they read."""

from typing import Any, NamedTuple

import jax

from jaxops._arguments import as_array
from jaxops._arrays import MAX_ROWS
from jaxops._common.indices import as_size
from jaxops._grouping.segments import Segments, as_segments, stored_grouping
from jaxops._kernels import Grouping


class Graph(NamedTuple):
    """The checked operands of `gather_map`. `segments` bounds each of the two indices."""

    sources: Grouping
    targets: Grouping
    data: tuple[Any, Any, Any]  # the pytrees with a row for each source, target and edge


def check_graph(
    op: str, sources: object, targets: object, num_segments: object, *trees: Any
) -> Graph:
    names = ("source_data", "target_data", "edge_data")
    by_source, by_target, by_edge = (_as_arrays(op, *p) for p in zip(names, trees, strict=True))
    starts = _as_index(op, "sources", sources, _rows(op, "source_data", by_source), None)
    ends = _as_index(op, "targets", targets, _rows(op, "target_data", by_target), num_segments)
    shape = ends.ids.shape
    if starts.ids.shape != shape:
        raise ValueError(
            f"{op}: sources of shape {starts.ids.shape} do not match targets of shape {shape}. "
            "Pass one of each per edge."
        )
    for path, leaf in jax.tree.leaves_with_path(by_edge):
        if leaf.shape[: len(shape)] != shape:
            raise ValueError(
                f"{op}: edge_data{jax.tree_util.keystr(path)} has shape {leaf.shape}, but the "
                f"edges have shape {shape}. Pass a row for each edge, and let fn close over "
                "anything that all edges share."
            )
    return Graph(starts, ends, (by_source, by_target, by_edge))


def _as_arrays(op: str, name: str, tree: Any) -> Any:
    """A list of Python numbers is one array, and not a pytree of scalars."""

    def is_array(node: Any) -> bool:
        leaves = jax.tree.leaves(node) if isinstance(node, list) else []
        return bool(leaves) and all(isinstance(leaf, int | float | complex) for leaf in leaves)

    def read(path: Any, leaf: Any) -> Any:
        return as_array(op, name + jax.tree_util.keystr(path), leaf)

    return jax.tree.map_with_path(read, tree, is_leaf=is_array)


def _rows(op: str, name: str, tree: Any) -> int | None:
    """The length that all leaves have, or `None` if there is no leaf."""
    shapes = {
        name + jax.tree_util.keystr(path): leaf.shape
        for path, leaf in jax.tree.leaves_with_path(tree)
    }
    lengths = {shape[:1] for shape in shapes.values()}
    if len(lengths) > 1 or () in lengths:
        listed = ", ".join(f"{leaf} has shape {shape}" for leaf, shape in shapes.items())
        raise ValueError(
            f"{op}: the leaves of {name} must all have the same number of rows, but {listed}. "
            "Pass a row for each node, and let fn close over anything that all nodes share."
        )
    return as_size(op, f"the number of rows of {name}", *lengths.pop()) if lengths else None


def _as_index(op: str, name: str, index: Any, rows: int | None, num_segments: Any) -> Grouping:
    """Without a table or a number of segments, only a negative index is out of range."""
    if num_segments is None and not isinstance(index, Segments):
        num_segments = MAX_ROWS if rows is None else rows
    found = as_segments(op, index, num_segments, name)
    if rows is not None and rows != found.num_segments:
        raise ValueError(
            f"{op}: {name[:-1]}_data has {rows} rows, but {name} have "
            f"num_segments={found.num_segments}. Pass one row per segment."
        )
    return stored_grouping(found, False)[0].replace_keeping_order(ids=found.ids)
