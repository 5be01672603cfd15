"""Everyday calls on a GPU or TPU, each beside the plain JAX that a careful user would write.

Such a user passes `indices_are_sorted` where it is true, adds half precision in float32, and masks
padding where `jax.ops` does not drop it. `python -m benchmarks.estimate` compiles these calls, and
the suite `everyday` runs them.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxops
from benchmarks import plain
from benchmarks.data import noise, op_name
from jaxops import Segments

Function = Callable[..., Any]
CAPACITY_FACTOR = 1.25  # an expert's padded group, over the mean one


class Call(NamedTuple):
    """`ours` and `plain` take the arrays that `make` returns. `ours` passes on its keywords."""

    workload: str
    shape: str
    op: str
    make: Callable[[], tuple[Any, ...]]
    ours: Function
    plain: Function
    gradients: int = 0  # how many of the leading arrays are differentiated

    @property
    def name(self) -> str:
        return f"{self.workload}/{op_name(self.op, self.gradients > 0)}"

    def arguments(self) -> tuple[Any, ...]:
        """Those of `program`: a cotangent or `None`, then the arrays."""
        arrays = self.make()
        out = jax.eval_shape(self.plain, *arrays)
        return noise(out.shape, 9).astype(out.dtype) if self.gradients else None, *arrays

    def program(self, form: Function) -> Function:
        """Returns the value and gradients of `form`, each read by an elementwise operation.

        In a model something reads them too, and a last slice or cast fuses with that reader.
        """

        def read(cotangent: Any, *arrays: Any, **options: Any) -> tuple[jax.Array, ...]:
            moving, fixed = arrays[: self.gradients], arrays[self.gradients :]
            out, pullback = jax.vjp(lambda *own: form(*own, *fixed, **options), *moving)
            return tuple(map(jnp.abs, (out, *(pullback(cotangent) if moving else ()))))

        return read


def calls(scale: float = 1.0, most_values: float = math.inf) -> Iterator[Call]:
    """`scale` multiplies the counts. A workload of more than `most_values` shrinks to fit."""

    def sizes(width: int, *counts: int) -> tuple[int, ...]:
        factor = scale * min(most_values / (width * max(counts)), 1)
        return width, *(8 * math.ceil(count * factor / 8) for count in counts)

    molecules = _graph("molecules", *sizes(128, 8_192, 4_096), padded=True)
    yield from (molecules[op] for op in ("sum", "gather_reduce", "softmax"))
    yield _rows("molecules", *sizes(128, 4_096, 128), padded=True)["mean"]
    yield _graph("50,000 edges", *sizes(64, 50_000, 10_000))["sum"]
    yield from _graph("large graph", *sizes(128, 1_200_000, 170_000)).values()
    yield _graph("sparse graph", *sizes(64, 1_000_000, 2_000_000))["gather_reduce"]
    yield _graph("dense graph", *sizes(100, 62_000_000, 2_400_000))["gather_reduce"]
    yield _graph("dense graph", *sizes(100, 62_000_000, 2_400_000))["sorted gather_reduce"]
    yield _rows("small graphs", *sizes(128, 262_144, 8_192))["normalize"]
    yield _rows("point clouds", *sizes(64, 1_048_576, 1_024))["normalize"]
    yield _rows("wide states", *sizes(4_096, 16_384, 64), dtype=jnp.bfloat16)["mean"]
    yield _masked_mean(*sizes(512 * 1_024, 64)[1:], tokens=512, width=1_024)
    yield _bags(*sizes(64, 1_000_000, 4_096), tokens=32)
    yield from _packed(*sizes(8_192, 64))
    yield _experts(8, *sizes(4_096, 16_384, 2_048, 4_096)[1:], dtype=jnp.bfloat16)
    yield _experts(64, *sizes(1_024, 65_536, 512, 1_024)[1:], dtype=jnp.float32)


def edge_function(width: int = 64, edges: int = 4_000_000, nodes: int = 200_000) -> Call:
    """It computes its messages twice so as not to hold them, so only its traffic is compared."""

    def make() -> tuple[Any, ...]:
        ends = (_integers(seed, nodes, edges) for seed in (0, 1))
        return noise((nodes, width), 0), noise((width, width), 1), *ends

    def ours(x: Any, matrix: Any, sources: Any, targets: Any, **options: Any) -> jax.Array:
        def message(source: jax.Array, target: jax.Array, _: None) -> jax.Array:
            return jnp.tanh((source - target) @ matrix)

        data = {"source_data": x, "target_data": x}
        return jaxops.gather_map_reduce(message, sources, targets, **data, **options)

    def theirs(x: Any, matrix: Any, sources: Any, targets: Any) -> jax.Array:
        return jax.ops.segment_sum(jnp.tanh((x[sources] - x[targets]) @ matrix), targets, nodes)

    shape = f"{edges:,} edges, {nodes:,} x {width} nodes"
    return Call("edge function", shape, "sum", make, ours, theirs, 2)


def _integers(seed: int, limit: int, *shape: int) -> jax.Array:
    return jax.random.randint(jax.random.key(seed), shape, 0, limit, np.int32)


def _ids(rows: int, segments: int, padded: bool) -> jax.Array:
    """Random ids. A padded batch ends in a sixteenth of padding."""
    return _integers(0, segments, rows).at[rows - padded * rows // 16 :].set(-1)


def _sorted(ids: jax.Array, segments: int) -> Segments:
    return Segments.from_unsorted(ids, segments)[0]


def _graph(name: str, width: int, edges: int, nodes: int, padded: bool = False) -> dict[str, Call]:
    """The calls on a graph's edges. A softmax is over 8 heads."""
    makers = {
        "messages": lambda: noise((edges, width), 0),
        "scores": lambda: noise((edges, 8), 0),
        "x": lambda: noise((nodes, width), 0),
        "y": lambda: noise((nodes, width), 1),
        "sources": lambda: _integers(1, nodes, edges),
        "ids": lambda: _ids(edges, nodes, padded),
        "sorted": lambda: _sorted(_ids(edges, nodes, padded), nodes),
    }

    def call(op: str, arrays: str, ours: Function, theirs: Function, gradients: int = 0) -> Call:
        def make() -> tuple[Any, ...]:
            return tuple(makers[array]() for array in arrays.split())

        def plainly(*given: Any) -> jax.Array:
            *others, ids = given
            is_sorted = isinstance(ids, Segments)
            return theirs(*others, ids.ids if is_sorted else ids, nodes, is_sorted)

        shape = f"{edges:,} edges, {nodes:,} x {width} nodes"
        return Call(name, shape, op, make, ours, plainly, gradients)

    def gathered(x: jax.Array, sources: jax.Array, *grouping: Any) -> jax.Array:
        return jax.ops.segment_sum(x[sources], *grouping)

    def dot(x: jax.Array, y: jax.Array, sources: Any, ids: Any, **options: Any) -> jax.Array:
        return jaxops.gather_dot(x, sources, y, ids, **options)

    def plain_dot(x: jax.Array, y: jax.Array, sources: Any, ids: Any, *_: Any) -> jax.Array:
        return (x[sources] * y[ids]).sum(1)

    def plain_softmax(x: jax.Array, ids: jax.Array, *grouping: Any) -> jax.Array:
        if not padded:
            return plain.softmax(x, ids, *grouping)
        # Padding gets a segment of its own, as in jraph, so that it divides by no empty sum.
        weights = plain.softmax(x, jnp.where(ids < 0, nodes, ids), nodes + 1, grouping[1])
        return jnp.where(ids[:, None] < 0, 0, weights)

    total, peak, softmax, gather_reduce = (
        functools.partial(op, num_segments=nodes)
        for op in (
            jaxops.segment_sum,
            jaxops.segment_max,
            jaxops.segment_softmax,
            jaxops.gather_reduce,
        )
    )
    found = [
        call("sum", "messages ids", total, jax.ops.segment_sum),
        call("sorted sum", "messages sorted", total, jax.ops.segment_sum),
        call("max", "messages ids", peak, jax.ops.segment_max, 1),
        call("gather_reduce", "x sources ids", gather_reduce, gathered, 1),
        call("sorted gather_reduce", "x sources sorted", gather_reduce, gathered),
        call("gather_dot", "x y sources ids", dot, plain_dot, 2),
        call("softmax", "scores ids", softmax, plain_softmax, 1),
        call("sorted softmax", "scores sorted", softmax, plain_softmax, 1),
    ]
    return {one.op: one for one in found}


def _rows(
    name: str, width: int, rows: int, segments: int, padded: bool = False, dtype: Any = np.float32
) -> dict[str, Call]:
    """The calls on rows that are sorted by construction."""

    def make() -> tuple[Any, ...]:
        ids = _ids(rows, segments, padded)
        return noise((rows, width), 0).astype(dtype), _sorted(ids, segments)

    def mean(x: jax.Array, groups: Segments) -> jax.Array:
        return plain.mean(x.astype(np.float32), groups.ids, segments, True).astype(dtype)

    def normalize(x: jax.Array, groups: Segments) -> jax.Array:
        centred = x - mean(x, groups)[groups.ids]
        return centred * lax.rsqrt(mean(centred**2, groups) + 1e-5)[groups.ids]

    shape = f"{rows:,} x {width:,} {np.dtype(dtype)} into {segments:,}"
    ours = functools.partial(jaxops.segment_normalize, eps=1e-5)
    return {
        "mean": Call(name, shape, "mean", make, jaxops.segment_mean, mean, 1),
        "normalize": Call(name, shape, "normalize", make, ours, normalize, 1),
    }


def _mask(batch: int, tokens: int) -> jax.Array:
    return jnp.arange(tokens)[None] < _integers(0, tokens + 1, batch, 1)


def _mean_where(rows: jax.Array, mask: jax.Array) -> jax.Array:
    counts = mask.sum(1, np.float32, keepdims=True)
    return jnp.where(mask[..., None], rows, 0).sum(1) / counts.clip(1)


def _masked_mean(batch: int, tokens: int, width: int) -> Call:
    def make() -> tuple[Any, ...]:
        return noise((batch, tokens, width), 0), _mask(batch, tokens)

    def ours(x: jax.Array, mask: jax.Array, **options: Any) -> jax.Array:
        return jaxops.segment_mean(x, Segments.from_mask(mask), **options)

    return Call("masked", f"{batch:,} x {tokens} x {width:,}", "mean", make, ours, _mean_where, 1)


def _bags(width: int, words: int, batch: int, tokens: int) -> Call:
    def make() -> tuple[Any, ...]:
        bags = jnp.where(_mask(batch, tokens), _integers(1, words, batch, tokens), -1)
        return noise((words, width), 0), bags

    def ours(table: jax.Array, bags: jax.Array, **options: Any) -> jax.Array:
        segments = Segments.from_mask(bags >= 0)
        return jaxops.gather_reduce(table, bags, segments, reduce="mean", **options)

    def theirs(table: jax.Array, bags: jax.Array) -> jax.Array:
        return _mean_where(table[bags], bags >= 0)

    shape = f"{batch:,} x {tokens} tokens, table of {words:,} x {width}"
    return Call("bags", shape, "mean", make, ours, theirs, 1)


def _packed(tokens: int, batch: int) -> Iterator[Call]:
    """Documents of about 512 tokens, numbered from 1 in each row. 0 marks padding."""

    def make() -> tuple[Any, ...]:
        ids = 1 + jnp.cumsum(_integers(0, 512, batch, tokens) == 0, axis=1, dtype=np.int32)
        return noise((batch, tokens), 0), ids.at[:, -100:].set(0)

    def running(x: jax.Array, ids: jax.Array, **options: Any) -> jax.Array:
        return jaxops.segment_cumsum(x, Segments.from_packed(ids, padding=0), **options)

    def scanned(x: jax.Array, ids: jax.Array, **how: Any) -> jax.Array:
        return jnp.where(ids > 0, jax.vmap(functools.partial(plain.cumsum, **how))(x, ids), 0)

    def positions(_: jax.Array, ids: jax.Array, **options: Any) -> jax.Array:
        return jaxops.segment_positions(Segments.from_packed(ids, padding=0), **options)

    def plain_positions(_: jax.Array, ids: jax.Array) -> jax.Array:
        places = lax.broadcasted_iota(np.int32, ids.shape, 1)
        starts = jnp.where(ids != jnp.roll(ids, 1, 1), places, 0)
        return jnp.where(ids > 0, places - lax.cummax(starts, 1), -1)

    call = functools.partial(Call, "packed", f"{batch:,} x {tokens:,}")
    returns = (functools.partial(form, decay=0.99, reverse=True) for form in (running, scanned))
    yield call("cumsum", make, running, scanned, 1)
    yield call("discounted return", make, *returns)
    yield call("positions", make, positions, plain_positions)


def _experts(experts: int, rows: int, inner: int, outer: int, dtype: Any) -> Call:
    """Rows in a router's order. The groups are equal, so plain JAX's capacity drops no row."""
    capacity = math.ceil(CAPACITY_FACTOR * rows / experts)

    def make() -> tuple[Any, ...]:
        x, matrices = noise((rows, inner), 0), noise((experts, inner, outer), 1)
        ids = jax.random.permutation(jax.random.key(0), rows) % experts
        return x.astype(dtype), matrices.astype(dtype), ids

    def batched(x: jax.Array, matrices: jax.Array, ids: jax.Array) -> jax.Array:
        chosen = jax.nn.one_hot(ids, experts, dtype=np.int32)
        places = ids, (chosen * jnp.cumsum(chosen, axis=0)).sum(1) - 1
        groups = jnp.zeros((experts, capacity, inner), dtype).at[places].set(x, unique_indices=True)
        return (groups @ matrices).at[places].get(mode="fill", fill_value=0, unique_indices=True)

    shape = f"{rows:,} x {inner:,} {np.dtype(dtype)} to {outer:,}"
    return Call(f"{experts} experts", shape, "matmul", make, jaxops.segment_matmul, batched, 2)
