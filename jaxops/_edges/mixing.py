"""Refuses a function whose result for an edge would depend on how the edges are cut into blocks.

It follows the axis of edges through the jaxpr. Sizes would mislead, since a row may be as wide as a
block is long. Only the results count, so a `debug.print` or a loop's condition may read all edges.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal

from jaxops._edges.axes import reordered_axes, result_axis

# Code that a jaxpr does not show. It is trusted to keep edges apart if its results keep their axis.
OPAQUE = {"custom_partitioning", "ffi_call", "io_callback", "pallas_call", "pure_callback"}
_VIEWS = {"broadcast_in_dim", "convert_element_type", "pvary", "reshape", "squeeze"}
_INSTEAD = {
    "cum": "segment_cumsum",
    "sort": "segment_rank or segment_quantile",
    "top_k": "segment_top_k",
    "arg": "segment_argmax or segment_argmin",
    "reduce": "segment_softmax, segment_normalize, or a reduction such as segment_sum, "
    "segment_mean or segment_max with segment_broadcast",
}
_IF_APART = "If fn does keep edges apart, write it for one edge and pass jax.vmap of that."


class _Mark(NamedTuple):
    """Says that an array's values differ with `i // stride % size`, at place `i` along `axis`.

    Only a reshape makes `size` less than the whole axis. Axis -1 is the steps of an enclosing scan.
    """

    cause: str  # "edge", "closure", or the primitive that made the values differ
    axis: int
    size: int
    stride: int = 1

    @property
    def period(self) -> int:
        return self.stride * self.size


# An array's marks or, once it depends on other edges or on an edge's place, the cause of that.
_State = frozenset[_Mark] | str


def check_edges_stay_apart(op: str, traced: Any, block: int) -> list[Any]:
    """Checks a function of `block` edges. Returns the types of its values for each edge."""
    walk, rows = _Walk(), frozenset([_Mark("edge", 0, block)])
    for state in walk.through(traced, [rows] * len(traced.in_avals)):
        if isinstance(cause := _joined("transpose", state, rows), str):
            raise ValueError(f"{op}: {_complaint(cause)}")
    return [*traced.in_avals, *(var.aval for var in walk.per_edge)]


def _complaint(cause: str) -> str:
    if cause.startswith(("random", "rng")):
        return (
            "fn draws noise for each edge from a key that all edges share, so every chunk of edges "
            "would get the same noise. Pass jax.random.split(key, edges) in edge_data, and draw "
            "from those keys with jax.vmap."
        )
    if cause == "first key":
        return (
            "fn draws from an rbg key for each edge. Under vmap JAX uses only the first of those, "
            "so chunks of edges could get the same noise. Pass threefry keys in edge_data: "
            'jax.random.wrap_key_data(jax.random.bits(key, (edges, 2)), impl="threefry2x32").'
        )
    if cause in ("iota", "closure"):
        what = "counts the edges (iota)" if cause == "iota" else "closes over a row for each edge"
        return (
            f"fn {what}, but it sees only some edges at a time. Pass that array in edge_data. "
            + _IF_APART
        )
    name = cause.removeprefix("jaxops_")
    instead = next((ops for kind, ops in _INSTEAD.items() if name.startswith(kind)), None)
    return (
        f"fn's result for one edge depends on other edges, through {cause}, but fn sees only some "
        "edges at a time. Return the rows with gather_map, and combine them outside fn with "
        f"{instead or 'a segment op, such as segment_sum, segment_softmax or segment_cumsum'}. "
        + _IF_APART
    )


class _Walk:
    """Gives each variable of a jaxpr, and of those that it calls, its `_State`."""

    def __init__(self) -> None:
        self.per_edge: set[Any] = set()  # the variables that need memory for each edge
        self.makers: dict[Any, Any] = {}  # each variable's equation, or its constant value

    def through(self, closed: Any, arguments: Sequence[_State]) -> list[_State]:
        jaxpr, consts = getattr(closed, "jaxpr", closed), getattr(closed, "consts", ())
        self.makers.update(zip(jaxpr.constvars, consts, strict=True))
        states = dict(zip(jaxpr.invars, arguments, strict=True))

        def read(var: Any) -> _State:
            if isinstance(var, Literal):
                return _of_constant(var.val)
            return states[var] if var in states else _of_constant(self.makers[var])

        for eqn in jaxpr.eqns:
            given = list(map(read, eqn.invars))
            if (made := self._of_call(eqn, given)) is None:
                iotas = self._find_iotas(eqn, given, read)
                made = [_of_result(eqn, given, var.aval, iotas) for var in eqn.outvars]
                if eqn.primitive.name not in _VIEWS and any(map(_edge_marks, made)):
                    self.per_edge.update(eqn.outvars)
            states.update(zip(eqn.outvars, made, strict=True))
            self.makers.update(dict.fromkeys(eqn.outvars, eqn))
        return list(map(read, jaxpr.outvars))

    def _of_call(self, eqn: Any, given: list[_State]) -> list[_State] | None:
        """The results of control flow, or of a call such as `jit`. `None` for anything else."""
        name, p = eqn.primitive.name, eqn.params
        if name in ("optimization_barrier", "device_put"):
            return given
        if name == "scan":
            return self._of_scan(eqn, given)
        if name == "cond":
            branches = (self.through(branch, given[1:]) for branch in p["branches"])
            return [_joined(name, given[0], *own) for own in zip(*branches, strict=True)]
        if name == "while":
            return self._of_while(p, given)
        if name == "custom_linear_solve":
            lengths = p["const_lengths"]
            consts = given[lengths.matvec + lengths.vecmat :][: lengths.solve]
            return self.through(p["jaxprs"].solve, consts + given[sum(lengths) :])
        for inner in p.values():
            if hasattr(inner, "expand"):  # one of JAX's high-level primitives, such as searchsorted
                types = inner.in_tree.unflatten(var.aval for var in eqn.invars)
                return self.through(jax.make_jaxpr(inner.expand)(*types), given)
            if isinstance(inner, Jaxpr | ClosedJaxpr) and name not in (*OPAQUE, "reduce"):
                jaxpr = getattr(inner, "jaxpr", inner)
                if (len(jaxpr.invars), len(jaxpr.outvars)) == (len(given), len(eqn.outvars)):
                    own = map(self._maker, eqn.invars)
                    self.makers.update(zip(jaxpr.invars, own, strict=True))
                    return self.through(inner, given)
        return None

    def _of_while(self, p: dict[str, Any], given: list[_State]) -> list[_State]:
        """A loop may run until all rows have converged, but not for a total that it is given."""
        first, start = p["cond_nconsts"], p["body_nconsts"]

        def run(given: list[_State]) -> tuple[list[_State], _State]:
            count = len(given) - first - start
            carry = self._until_stable("while", p["body_jaxpr"], given[first:], start, count)
            return carry, self.through(p["cond_jaxpr"], given[:first] + carry)[0]

        carry, goes_on = run(given)
        if isinstance(goes_on, str):
            _, own = run([frozenset() if isinstance(state, str) else state for state in given])
            if not (isinstance(own, str) or _edge_marks(own)):
                return [goes_on] * len(carry)
        return [_joined("while", state, _edge_marks(goes_on)) for state in carry]

    def _of_scan(self, eqn: Any, given: list[_State]) -> list[_State]:
        """A scan may step through the edges, as `lax.map` does, if no result reads its carry."""
        body = eqn.params["jaxpr"]
        sliced = [v.aval.ndim > a.ndim for v, a in zip(eqn.invars, body.in_avals, strict=True)]
        stacked = [v.aval.ndim > a.ndim for v, a in zip(eqn.outvars, body.out_avals, strict=True)]
        inside = [_shifted(s, -1, whole) for s, whole in zip(given, sliced, strict=True)]
        count, end = stacked.count(False), sliced.count(False)
        if any(mark.axis == -1 for state in inside for mark in _edge_marks(state)):
            inside[end - count : end] = ["scan"] * count
        carry = self._until_stable("scan", body, inside, end - count, count)
        # The carry differs from step to step, as a counter does, and so may the rows made from it.
        steps = frozenset([_Mark("scan", -1, eqn.params["length"])])
        moving = [_joined("scan", state, steps) for state in carry]
        rows = self.through(body, [*inside[: end - count], *moving, *inside[end:]])[count:]
        return [_shifted(s, 1, whole) for s, whole in zip(carry + rows, stacked, strict=True)]

    def _until_stable(
        self, name: str, body: Any, given: list[_State], start: int, count: int
    ) -> list[_State]:
        """The `count` states from `start` on, once `body` has carried them any number of times."""
        carry = given[start : start + count]
        while True:
            made = self.through(body, [*given[:start], *carry, *given[start + count :]])
            before, carry = carry, list(map(functools.partial(_joined, name), carry, made))
            if carry == before:
                return carry

    def _find_iotas(self, eqn: Any, given: list[_State], read: Any) -> dict[int, int]:
        """Recognises `x[jnp.arange(len(x)), labels]`, in which each edge reads or writes its row.

        Returns the `iotas` of `result_axis`, and takes those columns out of the indices' state.
        """
        if not eqn.primitive.name.startswith(("gather", "scatter")):
            return {}
        indexed, (array, indices) = eqn.params["dimension_numbers"][2], eqn.invars[:2]
        maker = self._maker(indices)
        columns = maker.invars if _name(maker) == "concatenate" else [indices]
        if len(columns) != len(indexed):
            return {}
        iotas, others = dict[int, int](), []
        for axis, column in zip(indexed, columns, strict=True):
            state = read(column)
            mark = min(state) if self._is_iota(column) and len(state) == 1 else None
            is_whole = mark and (mark.size, mark.stride) == (array.aval.shape[axis], 1)
            if mark and is_whole and mark.axis not in iotas.values():
                iotas[axis] = mark.axis
            else:
                others.append(state)
        given[1] = _joined(eqn.primitive.name, *others)
        return iotas

    def _maker(self, var: Any) -> Any:
        return var.val if isinstance(var, Literal) else self.makers.get(var)

    def _is_iota(self, var: Any) -> bool:
        maker = self._maker(var)
        if _name(maker) in _VIEWS:
            return self._is_iota(maker.invars[0])
        if _name(maker) == "select_n" and not isinstance(maker.invars[0], Literal):
            test: Any = self.makers.get(maker.invars[0])  # indexing wraps negative indices
            if _name(test) == "lt":
                is_sign = np.array_equal(getattr(test.invars[1], "val", 1), 0)
                return is_sign and all(map(self._is_iota, (test.invars[0], maker.invars[1])))
            return (
                isinstance(test, np.ndarray) and not test.any() and self._is_iota(maker.invars[1])
            )
        if isinstance(maker, np.ndarray):
            return np.array_equal(maker.ravel(), np.arange(maker.size))
        return _name(maker) == "iota"


def _name(maker: Any) -> str | None:
    return maker.primitive.name if hasattr(maker, "primitive") else None


def _of_constant(value: Any) -> _State:
    def differs(axis: int) -> bool:
        if not isinstance(value, np.ndarray):
            return True
        # Bits are compared, so that rows of NaN count as equal.
        return value.tobytes() != value.take([0] * value.shape[axis], axis).tobytes()

    sizes = enumerate(np.shape(value))
    return frozenset(_Mark("closure", i, n) for i, n in sizes if n not in (0, 1) and differs(i))


def _of_result(eqn: Any, given: list[_State], like: Any, iotas: dict[int, int]) -> _State:
    name = eqn.primitive.name
    if 0 in like.shape:  # such as what `jnp.pad` makes for an axis that it does not pad
        return frozenset()
    if causes := [state for state in given if isinstance(state, str)]:
        return causes[0]
    if (
        name in ("random_bits", "random_gamma")
        and "rbg" in str(eqn.invars[0].aval.dtype)
        and _edge_marks(given[0])
    ):
        return "first key"
    marks = [_Mark(name, i, like.shape[i]) for i in reordered_axes(eqn, like.shape, iotas)]
    if name == "concatenate" and not jax.export.is_symbolic_dim(like.size):
        axis = eqn.params["dimension"]
        stride = math.gcd(*(var.aval.shape[axis] for var in eqn.invars))
        marks.append(_Mark(name, axis, like.shape[axis] // stride, stride))
    for operand, state in enumerate(given):
        for mark in _edge_marks(state) if name in OPAQUE else state:
            assert isinstance(mark, _Mark)
            moved = [mark] if mark.axis < 0 else _moved(eqn, operand, mark, like.shape, iotas)
            if mark.cause == "edge" and [own.size for own in moved] != [mark.size]:
                return name
            marks += moved
    return _joined(name, frozenset(mark for mark in marks if mark.size != 1))


def _moved(
    eqn: Any, operand: int, mark: _Mark, shape: tuple[int, ...], iotas: dict[int, int]
) -> list[_Mark]:
    """What becomes of an operand's mark in a result of this shape."""
    name, p, before = eqn.primitive.name, eqn.params, eqn.invars[operand].aval.shape
    if name == "reshape":
        order = list(p["dimensions"] or range(len(before)))
        inner = math.prod(before[i] for i in order[order.index(mark.axis) + 1 :])
        return _reshaped(mark._replace(stride=mark.stride * inner), shape)
    axis = result_axis(eqn, operand, mark.axis, iotas)
    if axis is None or axis >= len(shape):
        return []
    size = shape[axis]
    if size == before[mark.axis]:
        return [mark._replace(axis=axis)]
    # Whole repeats of a mark can be joined and cut apart, as in `split(f(concatenate([a, b])), 2)`.
    cuts = [before[mark.axis], *p.get("sizes", ())]
    if name == "slice":
        cuts += [p["start_indices"][axis], size, (p["strides"] or [1] * len(shape))[axis] - 1]
    is_cut = name in ("concatenate", "slice", "split", "tile")
    if is_cut and all(cut % mark.period == 0 for cut in cuts):
        return [mark._replace(axis=axis)]
    stride = mark.stride if is_cut and all(cut % mark.stride == 0 for cut in cuts) else 1
    return [] if mark.cause == "edge" else [_Mark(mark.cause, axis, size // stride, stride)]


def _reshaped(flat: _Mark, shape: tuple[int, ...]) -> list[_Mark]:
    """Divides a mark of a flattened array among the axes of `shape`."""
    marks = []
    for axis, size in enumerate(shape):
        inner = math.prod(shape[axis + 1 :])
        low = jax.core.max_dim(flat.stride, inner)
        high = jax.core.min_dim(flat.period, inner * size)
        if not _at_most(high, low):
            is_exact = high % low == 0 and low % inner == 0 and (inner * size) % high == 0
            part = (high // low, low // inner) if is_exact else (size, 1)
            marks.append(_Mark(flat.cause, axis, *part))
    return marks


def _joined(name: str, *states: _State) -> _State:
    """The state of an array that primitive `name` makes from these, place by place."""
    if causes := [state for state in states if isinstance(state, str)]:
        return causes[0]
    marks: Any = frozenset().union(*states)
    for edge in _edge_marks(marks):
        for other in sorted(marks - {edge}, key=lambda mark: mark.cause):
            if other.cause == "edge":
                return name
            is_apart = _at_most(edge.period, other.stride) or _at_most(other.period, edge.stride)
            if other.axis == edge.axis and not is_apart:
                return other.cause
    return marks


def _edge_marks(state: _State) -> frozenset[_Mark]:
    return frozenset(() if isinstance(state, str) else (m for m in state if m.cause == "edge"))


def _shifted(state: _State, by: int, whole: bool) -> _State:
    """Renumbers the axes on entering or leaving a scan: all, or else only those of outer scans."""
    if isinstance(state, str):
        return state
    kept = (mark for mark in state if whole or by < 0 or mark.axis != -1)
    return frozenset(m._replace(axis=m.axis + by * (whole or m.axis < 0)) for m in kept)


def _at_most(a: int, b: int) -> bool:
    """`a <= b`, and false where symbolic sizes leave that open."""
    return jax.core.max_dim(a, b) == b
