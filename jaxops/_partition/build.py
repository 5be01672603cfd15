"""`partition_graph`, in NumPy. A part's *rows* are its nodes and then its padding."""

from typing import Any

import numpy as np

from jaxops._arguments import as_int, concrete
from jaxops._arrays import MAX_ROWS
from jaxops._calls.call import Ids
from jaxops._common.indices import as_indices, as_size
from jaxops._grouping.segments import Segments
from jaxops._partition.exchange import Plan, halo_size, plan_exchange
from jaxops._partition.graph import GraphPartition

_OP = "partition_graph"


def partition_graph(
    sources: Ids, targets: Ids, num_nodes: int, parts: int, *, owners: Ids | None = None
) -> GraphPartition:
    """Splits a graph's nodes over `parts` devices. Each edge goes with its target.

    It runs on the host, once for a graph, and touches no device. The same arguments give the same
    result in every process.

    Args:
        sources: the node that each edge reads, or `Segments`.
        targets: the node that each edge leads to, in any order, or `Segments`. An edge whose source
            or target is out of range is padding, and is dropped.
        num_nodes: the number of nodes.
        parts: the size of the mesh axis that will split the graph.
        owners: each node's part. By default each part owns the next `ceil(num_nodes / parts)`.

    Returns:
        A `GraphPartition` whose leaves are NumPy arrays. Put it on the mesh with
        `jax.device_put(graph, NamedSharding(mesh, P(axis)))`, and placed data follows it there.

    Examples:
        >>> graph = jaxops.partition_graph([0, 1, 2, 3], [1, 2, 3, 4], num_nodes=5, parts=2)
        >>> graph.place_nodes([10, 11, 12, 13, 14]).reshape(2, -1).tolist()
        [[10, 11, 12], [13, 14, 0]]
        >>> graph.sources.reshape(2, -1).tolist()  # the second part gets node 2 as its row 3
        [[0, 1], [3, 0]]
    """
    num_nodes = as_size(_OP, "num_nodes", num_nodes)
    parts = as_int(_OP, "parts", parts, minimum=1)
    sources = _on_host("sources", sources, "num_nodes", num_nodes)
    targets = _on_host("targets", targets, "num_nodes", num_nodes)
    if sources.shape != targets.shape:
        raise ValueError(
            f"{_OP}: sources of shape {sources.shape} do not match targets of shape "
            f"{targets.shape}. Pass one of each per edge."
        )
    node_ids = _lay_out_nodes(num_nodes, parts, owners)
    rows = node_ids.shape[1]
    node_rows = np.full(node_ids.size, -1, np.int32)
    node_rows[node_ids[node_ids >= 0]] = np.flatnonzero(node_ids >= 0)

    edge_ids, source_rows, target_ids = _lay_out_edges(
        sources.ravel(), targets.ravel(), node_rows[:num_nodes], parts, rows
    )
    plan, sends = _number_halos(source_rows, rows)
    is_in_order = np.array_equal(node_rows[:num_nodes], np.arange(num_nodes))
    return GraphPartition(
        sources=source_rows.ravel(),
        targets=Segments(target_ids.ravel(), rows, in_order=True),
        node_ids=node_ids.ravel(),
        edge_ids=edge_ids.ravel(),
        _sends=sends.ravel(),
        _node_rows=None if is_in_order else node_rows,
        num_nodes=num_nodes,
        parts=parts,
        edges_per_part=edge_ids.shape[1],
        _edge_shape=sources.shape,
        _plan=plan,
    )


def _on_host(name: str, value: Any, size_name: str, size: int) -> np.ndarray:
    if isinstance(value, Segments):
        if value.num_segments != size:
            raise ValueError(
                f"{_OP}: {size_name}={size} contradicts the {value.num_segments} segments of "
                f"{name}. Pass Segments with {size} segments, or their ids."
            )
        value = value.ids
    if (values := concrete(as_indices(_OP, name, value))) is None:
        raise ValueError(
            f"{_OP}: it runs on the host and needs the values of {name}, which are traced here or "
            "lie in other processes. Call it outside jit, on whole arrays, and pass its result in."
        )
    return values


def _padded(parts: int, size: int, what: str) -> np.ndarray:
    """Room for `size` entries in each part. None is empty, since Orbax cannot store such arrays."""
    if parts * size > MAX_ROWS:
        raise ValueError(
            f"{_OP}: one part has {size} {what}, and padding all {parts} parts to that is above "
            "the limit of 2^31 - 1. Pass owners that balance them, or fewer parts."
        )
    return np.full((parts, max(size, 1)), -1, np.int32)


def _lay_out_nodes(num_nodes: int, parts: int, owners: Any) -> np.ndarray:
    """Returns the node in each row of each part."""
    if owners is None:
        node_ids = _padded(parts, -(-num_nodes // parts), "nodes")
        node_ids.ravel()[:num_nodes] = np.arange(num_nodes, dtype=np.int32)
        return node_ids
    owners = _on_host("owners", owners, "parts", parts)
    if owners.shape != (num_nodes,):
        raise ValueError(
            f"{_OP}: owners has shape {owners.shape}, but num_nodes={num_nodes}. "
            "Pass one part for each node."
        )
    if (stray := np.flatnonzero((owners < 0) | (owners >= parts))).size:
        raise ValueError(
            f"{_OP}: owners[{stray[0]}] = {owners[stray[0]]} is out of range for parts={parts}. "
            f"Pass parts from 0 to {parts - 1}."
        )
    owners = owners.astype(np.min_scalar_type(parts))  # NumPy sorts 16 bits in linear time
    sizes = np.bincount(owners, minlength=parts)
    node_ids = _padded(parts, int(sizes.max()), "nodes")
    node_ids[np.arange(node_ids.shape[1]) < sizes[:, None]] = np.argsort(owners, kind="stable")
    return node_ids


def _lay_out_edges(
    sources: np.ndarray, targets: np.ndarray, node_rows: np.ndarray, parts: int, rows: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns each part's edges, their sources among all rows, and their targets among its own."""
    nodes = len(node_rows)
    keys = np.flatnonzero((sources >= 0) & (sources < nodes) & (targets >= 0) & (targets < nodes))
    # Sorting (target's row, edge) as one integer is stable, and far faster than a stable argsort.
    keys |= np.left_shift(node_rows[targets[keys]], 32, dtype=np.int64)
    keys.sort()
    ends = np.searchsorted(keys, np.arange(parts + 1) * rows << 32)
    edge_ids, source_rows, target_ids = (
        _padded(parts, int(np.diff(ends).max()), "edges") for _ in range(3)
    )
    for part, own in enumerate(np.split(keys, ends[1:-1])):
        edges = own & 0xFFFFFFFF
        edge_ids[part, : len(own)] = edges
        source_rows[part, : len(own)] = node_rows[sources[edges]]
        target_ids[part, : len(own)] = (own >> 32) - part * rows
    return edge_ids, source_rows, target_ids


def _number_halos(source_rows: np.ndarray, rows: int) -> tuple[Plan, np.ndarray]:
    """Renumbers each part's sources, in place, as rows of its own table and halo.

    Returns:
        The plan of the exchange, and the rows that each part sends in it.
    """
    parts = len(source_rows)
    halos = [
        _distinct(read[(read >= 0) & (read // rows != part)])
        for part, read in enumerate(source_rows)
    ]
    counts = np.stack([np.bincount(halo // rows, minlength=parts) for halo in halos], axis=1)
    plan, in_sent, in_halo = plan_exchange(counts)
    sends = _padded(parts, halo_size(plan, parts), "rows in its halo")

    # Where each row is in one reader's table. The last entry maps padding to padding.
    places = np.full(parts * rows + 1, -1, np.int32)
    for reader, halo in enumerate(halos):
        senders, sent = np.divmod(halo, rows)
        ranks = np.arange(len(halo)) - (counts[:, reader].cumsum() - counts[:, reader])[senders]
        sends[senders, in_sent[senders, reader] + ranks] = sent
        places[halo] = rows + in_halo[senders, reader] + ranks
        places[reader * rows : (reader + 1) * rows] = np.arange(rows)
        source_rows[reader] = places[source_rows[reader]]
    return plan, sends


def _distinct(values: np.ndarray) -> np.ndarray:
    """`np.unique`, which since NumPy 2.3 hashes, and takes many times as long as this sort."""
    values.sort()
    return values[np.diff(values, prepend=np.int32(-1)) > 0]
