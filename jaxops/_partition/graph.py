"""`GraphPartition`: a graph laid out part after part, for `shard_map`."""

import dataclasses
import functools
import json
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._arguments import Implementation, check_fits
from jaxops._dispatch import Context
from jaxops._grouping.segments import Segments
from jaxops._options import Sharding
from jaxops._partition import rows
from jaxops._partition.exchange import Axes, Plan, exchange, halo_size
from jaxops._segment.rows import look_up

Array = jax.Array | np.ndarray
_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class GraphPartition:
    """A graph in parts, one for each device. `partition_graph` makes it.

    It is a pytree whose leaves all split over their first axis, so it goes into `shard_map` with
    `P(axis)`, as do the arrays that it has placed. Inside, each array is that of the device's own
    part, and every op is local once `with_halo` has fetched the rows that its edges read.

    Every part is padded to the size of the largest. Its nodes keep their order, its edges are in
    the order of their targets, and padding comes last.

    Attributes:
        sources: each edge's row of the table that `with_halo` returns, or -1 for padding.
        targets: each edge's node within its part, as `Segments` that are sorted by construction.
        node_ids: each row's node in the whole graph, or -1 for padding.
        edge_ids: each edge's place in the flattened edge list of the whole graph, or -1.
        num_nodes: the number of nodes in the whole graph.
        parts: the number of parts.
        edges_per_part: the number of edges in each part, padding included.
    """

    sources: Array
    targets: Segments
    node_ids: Array
    edge_ids: Array
    _sends: Array  # the rows that each part sends, in the order of `_plan`, or -1
    _node_rows: Array | None  # each node's placed row, or None where that is its own number
    num_nodes: int = dataclasses.field(metadata=_STATIC)
    parts: int = dataclasses.field(metadata=_STATIC)
    edges_per_part: int = dataclasses.field(metadata=_STATIC)
    _edge_shape: tuple[int, ...] = dataclasses.field(metadata=_STATIC)
    _plan: Plan = dataclasses.field(metadata=_STATIC)

    @property
    def node_mask(self) -> Array:
        """True for the rows that are nodes. Leave the others out of a loss."""
        return self.node_ids >= 0

    @property
    def nodes_per_part(self) -> int:
        """The number of rows in each part, padding included."""
        return self.targets.num_segments

    @property
    def halo_per_part(self) -> int:
        """The number of rows that `with_halo` adds to each part, padding included."""
        return halo_size(self._plan, self.parts)

    def __repr__(self) -> str:
        names = "num_nodes", "parts", "nodes_per_part", "edges_per_part", "halo_per_part"
        return f"GraphPartition({', '.join(f'{n}={getattr(self, n)}' for n in names)})"

    def place_nodes(self, tree: Any, *, out_sharding: Sharding = None) -> Any:
        """Lays out data with a row for each node, part after part, padded with zeros.

        Call it outside `shard_map`. NumPy arrays stay on the host as long as the graph is there.
        Once the graph is on devices, or with a `NamedSharding`, each process reads only the rows of
        its own devices and puts them there, so the array may be a memory map. JAX arrays are
        rearranged by JAX, under any transformation.

        Args:
            tree: a pytree of arrays of any dtype, random keys included. A list of numbers counts
                as an array. `Segments` are padded with -1.
            out_sharding: that of every leaf of the result. By default rows lie as the graph does.
        """
        ctx = self._checked_outside("place_nodes", out_sharding)
        place = functools.partial(rows.place, ctx, self.node_ids, 1, self._node_rows is None)
        fix = "Pass a row for each node of the whole graph."
        return rows.map_rows(ctx.op, place, tree, (self.num_nodes,), fix)

    def place_edges(self, tree: Any, *, out_sharding: Sharding = None) -> Any:
        """`place_nodes` for data with a row for each edge that `partition_graph` was given."""
        ctx = self._checked_outside("place_edges", out_sharding)
        place = functools.partial(rows.place, ctx, self.edge_ids, len(self._edge_shape), False)
        fix = "Pass a row for each edge that partition_graph was given, padding edges included."
        return rows.map_rows(ctx.op, place, tree, self._edge_shape, fix)

    def collect_nodes(self, tree: Any, *, out_sharding: Sharding = None) -> Any:
        """Undoes `place_nodes`: gives a row for each node, in the order of the whole graph.

        On an explicit mesh the rows are replicated, unless `out_sharding` says otherwise.
        """
        ctx = self._checked_outside("collect_nodes", out_sharding)
        collect = functools.partial(rows.collect, ctx, self._node_rows, self.num_nodes)
        fix = f"Pass the rows of all {self.parts} parts, as place_nodes or shard_map returns them."
        return rows.map_rows(ctx.op, collect, tree, self.node_ids.shape, fix)

    def with_halo(
        self,
        tree: Any,
        axis_name: Hashable,
        *,
        implementation: Implementation | None = None,
        deterministic: bool = False,
    ) -> Any:
        """Appends to this device's rows those of other devices that its edges read.

        Call it inside `shard_map`, on every device. `sources` indexes the result. The gradient of
        a row goes back to its owner, where half precision is added up in float32.

        Args:
            tree: a pytree with a row for each of this device's nodes, as in `place_nodes`.
            axis_name: the mesh axis that splits the graph, or a tuple of them, in the order that
                `in_specs` has.

        The other arguments are those of `segment_sum`, for the sum in the gradient.

        Returns:
            A pytree like `tree`, with `nodes_per_part + halo_per_part` rows.
        """
        ctx = Context.checked("GraphPartition.with_halo", implementation, deterministic, None)
        axes = tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)
        self._check_inside(ctx.op, axis_name, axes)

        def extended(array: Any) -> jax.Array:
            check_fits(ctx.op, "tree", array)
            return _with_halo(ctx, self._plan, axes, array, self._sends)

        fix = "Pass this device's rows: lay data out with place_nodes, and split it as the graph."
        return rows.map_rows(ctx.op, extended, tree, (self.nodes_per_part,), fix)

    def _checked_outside(self, method: str, out_sharding: Sharding) -> Context:
        ctx = Context.checked(f"GraphPartition.{method}", None, False, out_sharding)
        if self.node_ids.shape != (whole := (self.parts * self.nodes_per_part,)):
            raise ValueError(
                f"{ctx.op}: this graph has rows of shape {self.node_ids.shape}, where all "
                f"{self.parts} parts have {whole}. Call it outside shard_map, on the whole graph."
            )
        return ctx

    def _check_inside(self, op: str, axis_name: object, axes: Axes) -> None:
        try:
            size = jax.lax.axis_size(axes)
        except NameError:
            raise ValueError(
                f"{op}: axis_name={axis_name!r} is not a manual axis here. Call it inside "
                "shard_map, with the name of the mesh axis that splits the graph."
            ) from None
        if size != self.parts:
            raise ValueError(
                f"{op}: the mesh axis {axis_name!r} has size {size}, but the graph has "
                f"parts={self.parts}. Pass parts={size} to partition_graph, or name an axis of "
                f"size {self.parts}."
            )
        # With `check_vma=False`, or under `vmap`, types do not say over which axes an array varies.
        varying = jax.typeof(self._sends).manual_axis_type.varying
        manual = set(axes) & set(jax.sharding.get_abstract_mesh().manual_axes)
        is_elsewhere = varying and any(jax.lax.axis_size(name) > 1 for name in manual - varying)
        if is_elsewhere or self.node_ids.shape != (self.nodes_per_part,):
            raise ValueError(
                f"{op}: the graph is not split over axis_name={axis_name!r}. Pass it to shard_map "
                f"as an argument with the spec P({axis_name!r}), and use the graph that comes in."
            )


@jax.jit(static_argnums=(0, 1, 2))
def _with_halo(ctx: Context, plan: Plan, axes: Axes, own: jax.Array, sends: jax.Array) -> jax.Array:
    if not any(plan):
        return own
    # One look-up serves all the collectives, so its gradient is one sum, which is rounded once.
    return jnp.concatenate([own, *exchange(look_up(ctx, own, sends), plan, axes)])


def _as_tuples(value: Any) -> Any:
    return tuple(map(_as_tuples, value)) if isinstance(value, list) else value


jax.export.register_pytree_node_serialization(
    GraphPartition,
    serialized_name="jaxops.GraphPartition",
    serialize_auxdata=lambda static: json.dumps(static).encode(),
    deserialize_auxdata=lambda text: _as_tuples(json.loads(text)),
)
