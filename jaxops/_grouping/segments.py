"""`Segments`: a grouping of rows that knows its number of segments."""

import dataclasses
import json
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._arguments import ArrayLike, Overflow, concrete
from jaxops._arrays import eagerly_if_known, from_host, in_range, is_symbolic, where
from jaxops._common.indices import (
    as_hint,
    as_indices,
    as_mask,
    as_size,
    infer_num_segments,
    to_int32,
)
from jaxops._dispatch import Context
from jaxops._grouping import batches
from jaxops._grouping.keys import number_keys
from jaxops._grouping.offsets import by_lengths, by_offsets, by_starts
from jaxops._grouping.packed import number_runs
from jaxops._kernels import Argsort, Grouping, Results, Sortedness
from jaxops._options import in_plain_jax
from jaxops._sharding import meshes


class _Ids:
    """The field `Segments.ids`. It reads a whole batch's stored ids by where the rows stand."""

    def __set__(self, segments: "Segments", ids: Any) -> None:
        vars(segments)["ids"] = ids

    def __get__(self, segments: "Segments | None", _: type) -> jax.Array:
        if segments is None:
            raise AttributeError("ids")  # which tells `dataclass` that the field has no default
        stored = segments._stored
        may_have_moved = not segments._is_proved and segments._is_whole_batch
        return batches.renumbered(stored, segments.per_row) if may_have_moved else stored


@dataclasses.dataclass(frozen=True, eq=False)
class Segments:
    """Which rows belong to which segment. It goes wherever `segment_ids` goes.

    It is a pytree whose `num_segments` is static, so it passes through `jit` as an ordinary
    argument. Make one with a `from_*` method. Rows that no segment covers are padding.

    `jax.tree.map` may rearrange it beside its data. A shuffled batch from `from_mask` or
    `from_packed` then gives its results in the new order. Anything else goes by its `ids`.

    Attributes:
        ids (Array): each row's segment, as int32, and -1 for padding.
        num_segments: the number of segments, empty ones included.
        in_order: whether the ids were sorted by construction, which saves ops a sort.
        per_row: for `(batch, tokens)` ids, how many consecutive segments each row of the batch has
            to itself, or 0 if rows may share one. Devices that split such a batch send nothing.

    Examples:
        >>> segments = jaxops.Segments.from_lengths([2, 1, 0], num_rows=4)
        >>> jax.jit(jaxops.segment_sum)(jnp.array([1, 2, 3, 99]), segments)
        Array([3, 3, 0], dtype=int32)
        >>> segments.mask
        Array([ True,  True,  True, False], dtype=bool)
    """

    ids: _Ids = _Ids()
    num_segments: int  # type: ignore[misc]
    in_order: bool = False
    per_row: int = 0

    # Set by the constructors that sort. A pytree's round trip may rearrange the ids, and drops it.
    _is_proved = False
    _is_contiguous = False  # whether, beyond that, no padding stands within a segment

    def __repr__(self) -> str:
        stored, facts = self._stored, [f"num_segments={self.num_segments}"]
        if not isinstance(stored, jax.Array | np.ndarray):  # such as a sharding
            return f"Segments({facts[0]}, ids={stored!r})"
        if not isinstance(stored, jax.core.Tracer | np.ndarray) and stored.is_deleted():
            return f"Segments({facts[0]}, deleted)"
        facts.append(f"num_rows={self.num_rows}")
        shown, is_sorted = jax.typeof(stored).str_short(), self.in_order
        if (values := concrete(stored)) is not None:
            ids = np.asarray(dataclasses.replace(self, ids=values).ids)
            real = ids[(ids >= 0) & (ids < self.num_segments)]
            facts.append(f"padding={ids.size - real.size}")
            is_sorted &= bool(np.all(real[:-1] <= real[1:]))
            shown = " ".join(np.array2string(ids, threshold=20, formatter={"int": str}).split())
        facts += ["sorted"] * is_sorted + [f"per_row={self.per_row}"] * bool(self.per_row)
        return f"Segments({', '.join(facts)}, ids={shown})"

    @property
    def _stored(self) -> Any:
        """The pytree's leaf."""
        return vars(self)["ids"]

    @property
    def _is_whole_batch(self) -> bool:
        stored = self._stored  # a tree of shardings or of shapes has other leaves
        holds_ids = isinstance(stored, jax.Array | np.ndarray) and stored.dtype.kind in "iu"
        return holds_ids and batches.is_whole(stored.shape, self.num_segments, self.per_row)

    @property
    def num_rows(self) -> int:
        """The number of rows, padding included."""
        return self._stored.size

    @property
    def mask(self) -> jax.Array:
        """True for the rows that are not padding."""
        return in_range(self._stored, self.num_segments)

    def where(self, mask: ArrayLike) -> "Segments":
        """Makes padding of the rows where `mask` is false, which splits no segment.

        The segments keep their numbers, and all that is known of their order. `mask` is shaped like
        the ids, or has size 1 on some of their axes.

        Examples:
            >>> jaxops.Segments.from_lengths([3, 1]).where([True, False, True, True])
            Segments(num_segments=2, num_rows=4, padding=1, sorted, ids=[0 -1 0 1])
        """
        op = "Segments.where"
        found, keeps = as_segments(op, self, None), as_mask(op, mask)
        ids, shape = found._stored, found._stored.shape
        keeps = keeps.reshape(shape) if keeps.shape == (*shape, 1) else keeps
        fits = keeps.ndim == ids.ndim and all(keeps.shape[i] in (1, n) for i, n in enumerate(shape))
        if keeps.ndim and not fits:
            raise ValueError(
                f"{op}: mask of shape {keeps.shape} does not match ids of shape {shape}. Pass an "
                "entry for each id. For one per segment, pass segment_broadcast(mask, segments)."
            )
        xp = np if isinstance(ids, np.ndarray) and isinstance(keeps, np.ndarray) else jnp
        keeps = keeps if xp is np else meshes.fitted_to(ids, keeps)
        if found._is_proved:
            ids = xp.where(keeps, ids, np.int32(-1))
            return _proved(ids, found.num_segments, found.per_row, is_contiguous=False)
        padding = batches.padding_for(xp, ids, found.per_row) if found._is_whole_batch else -1
        return dataclasses.replace(self, ids=xp.where(keeps, ids, padding))

    @classmethod
    def from_ids(
        cls,
        segment_ids: "ArrayLike | Segments",
        num_segments: int | None = None,
        indices_are_sorted: bool = False,
    ) -> "Segments":
        """Groups by one id per row. The order is found out as the rows are read."""
        op = "Segments.from_ids"
        as_hint(op, "indices_are_sorted", indices_are_sorted)
        found = as_segments(op, segment_ids, num_segments)
        ids, size = found.ids, found.num_segments
        if is_symbolic(size):
            ids = _marked(ids, size)
        elif isinstance(ids, np.ndarray):  # so that a loader's changing shapes compile nothing
            ids = from_host(np.where((ids >= 0) & (ids < size), ids, np.int32(-1)))
        else:
            ids = eagerly_if_known(lambda ids: _marked(ids, size), ids)
        return dataclasses.replace(found, ids=ids)

    @classmethod
    def from_lengths(cls, lengths: ArrayLike, num_rows: int | None = None) -> "Segments":
        """Groups consecutive rows, `lengths[i]` of them into segment `i`."""
        return _proved(*by_lengths("Segments.from_lengths", lengths, num_rows))

    @classmethod
    def from_offsets(cls, offsets: ArrayLike, num_rows: int | None = None) -> "Segments":
        """Groups rows `offsets[i]` up to `offsets[i + 1]` into segment `i`, as CSR does."""
        return _proved(*by_offsets("Segments.from_offsets", offsets, num_rows))

    @classmethod
    def from_starts(cls, starts: ArrayLike, num_rows: int) -> "Segments":
        """Groups by each segment's first row, as PyTorch's `EmbeddingBag` does."""
        return _proved(*by_starts("Segments.from_starts", starts, num_rows))

    @classmethod
    def from_mask(cls, mask: ArrayLike) -> "Segments":
        """Groups the true entries of each row of a `(batch, tokens)` mask into one segment."""
        array = as_mask("Segments.from_mask", mask)
        if array.ndim != 2:
            raise ValueError(
                f"Segments.from_mask: mask has shape {array.shape}. Pass one of (batch, tokens)."
            )
        xp = np if isinstance(array, np.ndarray) else jnp
        ids = xp.where(array, xp.arange(array.shape[0], dtype=np.int32)[:, None], np.int32(-1))
        return _proved(from_host(ids) if xp is np else ids, array.shape[0], 1, is_contiguous=False)

    @classmethod
    def from_packed(
        cls,
        ids: ArrayLike,
        max_per_row: int | None = None,
        *,
        padding: int | None = None,
        overflow: Overflow = "error",
    ) -> "Segments":
        """Groups each run of equal ids in each row of a packed batch, such as a document.

        Run `j` of row `i` is segment `i * max_per_row + j`.

        Args:
            ids: `(batch, tokens)` integers, which each row may number anew.
            max_per_row: static. By default the most runs that a row has or, if the ids are traced,
                the number of tokens.
            padding: the id that marks padding, as negative ids do. Padding ends a run.
            overflow: what more runs in a row do. With `"error"` they raise, if traced when the
                program runs. With `"drop"` the last runs become padding.

        Examples:
            >>> segments = jaxops.Segments.from_packed([[1, 1, 2, 0], [1, 1, 1, 1]], padding=0)
            >>> segments.ids.tolist(), segments.num_segments
            ([[0, 0, 1, -1], [2, 2, 2, 2]], 4)
        """
        numbered, per_row = number_runs(ids, max_per_row, padding, overflow)
        return _proved(numbered, numbered.shape[0] * per_row, per_row)

    @classmethod
    def from_unsorted(
        cls, segment_ids: "ArrayLike | Segments", num_segments: int | None = None
    ) -> tuple["Segments", jax.Array]:
        """Sorts the rows by id once, so that the ops that follow need not scatter or sort.

        Returns:
            The segments of `rows[order]`, and `order`: the stable int32 permutation that sorts the
            rows by id, padding last.

        Examples:
            >>> segments, order = jaxops.Segments.from_unsorted(jnp.array([2, -1, 0, 2]), 3)
            >>> order.tolist(), segments.ids.tolist()
            ([2, 0, 3, 1], [0, 2, 2, -1])
        """
        op = "Segments.from_unsorted"
        found = as_segments(op, segment_ids, num_segments)
        if found.ids.ndim != 1:
            raise ValueError(
                f"{op}: segment_ids has shape {found.ids.shape}. Pass segment_ids.ravel(), and "
                "flatten the rows alike."
            )
        order, ids = _argsort(Context(op, plain=in_plain_jax()), found.num_segments, found.ids)
        return _proved(ids, found.num_segments), order

    @classmethod
    def from_keys(
        cls,
        keys: ArrayLike,
        num_segments: int | None = None,
        *,
        mask: ArrayLike | None = None,
        overflow: Overflow = "error",
    ) -> tuple["Segments", jax.Array]:
        """Groups the rows that have equal keys, numbering the segments in ascending key order.

        Args:
            keys: any integers, negative ones too, of shape `(rows,)` or `(rows, parts)`.
            num_segments: static. By default the number of distinct keys, which traced keys cannot
                give.
            mask: false for the rows that are padding.
            overflow: what more distinct keys than that do. With `"error"` they raise, if traced
                when the program runs. With `"drop"` the rows of the largest become padding.

        Returns:
            The segments, and the key of each: `num_segments` entries, -1 for unused segments.

        Examples:
            >>> segments, keys = jaxops.Segments.from_keys(jnp.array([70, -5, 70]), 3)
            >>> segments.ids.tolist(), keys.tolist()
            ([1, 0, 1], [-5, 70, -1])
        """
        ids, size, unique_keys = number_keys(keys, num_segments, mask, overflow)
        return cls(ids, size), unique_keys


def _static(segments: Segments) -> tuple[int, bool, int]:
    return segments.num_segments, segments.in_order, segments.per_row


def _from_leaves(static: tuple[int, bool, int], leaves: Any) -> Segments:
    return Segments(leaves[0], *static)


jax.tree_util.register_pytree_with_keys(
    Segments,
    lambda segments: ([(jax.tree_util.GetAttrKey("ids"), segments._stored)], _static(segments)),
    _from_leaves,
    lambda segments: ([segments._stored], _static(segments)),
)


class _Unrecorded(int):
    """The `per_row` of a program that was exported without one. It takes `Segments` with any."""

    def __eq__(self, other: object) -> bool:
        return True

    __hash__ = int.__hash__


jax.export.register_pytree_node_serialization(
    Segments,
    serialized_name="jaxops.Segments",
    serialize_auxdata=lambda static: json.dumps(static).encode(),
    deserialize_auxdata=lambda text: (*json.loads(text), _Unrecorded())[:3],
)


def as_segments(
    op: str, segment_ids: Any, num_segments: Any, name: str = "segment_ids"
) -> Segments:
    """Checks either way of giving a grouping. The ids stay a NumPy array if they came as one."""
    size = None if num_segments is None else as_size(op, "num_segments", num_segments)
    facts: tuple[Any, ...] = ()
    if isinstance(segment_ids, Segments):
        if size is not None and size != segment_ids.num_segments:
            raise ValueError(
                f"{op}: num_segments={size} contradicts the {segment_ids.num_segments} segments "
                "of the Segments given. Leave num_segments out."
            )
        if segment_ids._is_proved:
            return segment_ids
        facts = segment_ids.in_order, segment_ids.per_row or 0  # a plain 0 for `_Unrecorded`
        size = as_size(op, "num_segments", segment_ids.num_segments)
        segment_ids = segment_ids._stored
    ids = as_indices(op, name, segment_ids)
    size = infer_num_segments(op, ids) if size is None else size
    return Segments(to_int32(ids, size), size, *facts)


def stored_grouping(segments: Segments, is_hinted: bool) -> tuple[Grouping, int]:
    """The stored ids and what is known of their order, and `per_row` if they are a whole batch."""
    order: Sortedness = "sorted" if segments.in_order else "hinted" if is_hinted else "unknown"
    groups = Grouping(
        ids=segments._stored,
        segments=segments.num_segments,
        order="proved" if segments._is_proved else order,
    )
    return groups, segments.per_row * segments._is_whole_batch


def _proved(
    ids: jax.Array, num_segments: int, per_row: int = 0, is_contiguous: bool = True
) -> Segments:
    segments = Segments(ids, num_segments, True, per_row)
    vars(segments).update(_is_proved=True, _is_contiguous=is_contiguous)
    return segments


@jax.jit(static_argnums=1)
def _marked(ids: jax.Array, size: int) -> jax.Array:
    return where(in_range(ids, size), ids, -1)


@jax.jit(static_argnums=(0, 1))
def _argsort(ctx: Context, size: int, ids: jax.Array) -> Results:
    def sort(ids: jax.Array) -> Results:
        order, ids = ctx.run(Argsort(ids=ids, segments=size))
        return order, _marked(ids, size)

    return meshes.on_mesh(ctx.op, sort, [ids], None, lambda: jax.P(*meshes.partitions(ids)))
