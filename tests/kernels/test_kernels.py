"""Each kernel, called directly with every combination of operands on every back end.

A back end gives what NumPy loops give, or refuses the call. XLA and plain JAX refuse nothing.
"""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxops import _kernels as kernels
from jaxops._arrays import identity, wide_type
from jaxops._dispatch import Context
from jaxops._kernels import EdgeContraction, Fill
from tests.conftest import CUDA
from tests.segment import reference

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("quick_compiles")]

EDGES, NODES, SEGMENTS, FEATURES = 13, 4, 5, (2, 3)
IDS = np.int32([3, 0, 0, -1, 4, 3, 3, 5, 0, 1, 4, 0, 3])  # segment 2 is empty
SOURCES = np.int32([1, 2, 2, 0, -1, 0, 3, 1, 4, 3, 2, 1, 1])
MASKS = [(), ("edge",), ("x", "value"), ("x", "weights", "value")]


@pytest.fixture(params=["plain", "xla", "native", CUDA])
def ctx(request):
    if request.param == "native":
        request.getfixturevalue("native")
    name = request.param.replace("cuda", "native")
    return Context("test", plain=True) if name == "plain" else Context("test", name)


def values(seed, *shape, dtype=np.float32):
    """Small whole numbers, which tie often and sum exactly in any dtype."""
    return np.random.default_rng(seed).integers(-2, 3, shape).astype(dtype)


def contracts(output, dtype, ranks):
    for gathers, weighted, mask, rank in itertools.product((0, 1), (0, 1), MASKS, ranks):
        has_heads = weighted or output == "weights" or "weights" in mask
        if (weighted and output == "weights") or (rank != ranks[0] and not has_heads):
            continue
        rows, table = (NODES if gathers else EDGES, *FEATURES), (SEGMENTS, *FEATURES)
        shapes = {"x": rows, "y": table, "weights": (EDGES, *FEATURES[:rank]), "value": table}
        names = {"x", "y", *["weights"] * weighted, *(f"winner_{part}" for part in mask)} - {output}
        arrays = {
            name: values(seed, *shapes.get(name.removeprefix("winner_"), table), dtype=dtype)
            for seed, name in enumerate(sorted(names))
        }
        if "edge" in mask:
            arrays["winner_edge"] = np.random.default_rng(0).integers(-1, EDGES, table, np.int32)
        shared = {"ids": IDS, "segments": SEGMENTS, "sources": SOURCES if gathers else None}
        yield EdgeContraction(
            output=output, shape=shapes[output], dtype=np.dtype(dtype), **shared, **arrays
        )


def contract_by_loop(k):
    out = np.zeros(k.shape)
    for edge, segment in enumerate(IDS):
        source = edge if k.sources is None else SOURCES[edge]
        if not (0 <= segment < SEGMENTS and 0 <= source < k.nodes):
            continue

        def product(x, y, weights, places=(source, segment, edge)):
            rows = [np.float64(a[i]) for a, i in zip((x, y, weights), places) if a is not None]  # noqa: B905
            return functools.reduce(np.multiply, [row.T for row in rows], np.ones(FEATURES).T).T

        term = product(k.x, k.y, k.weights)
        if k.winner_edge is not None:
            term *= k.winner_edge[segment] == edge
        if k.winner_x is not None:
            term *= product(k.winner_x, None, k.winner_weights) == np.float64(
                k.winner_value[segment]
            )
        row = {"x": source, "y": segment, "weights": edge}[k.output]
        out[row] += term.sum(tuple(range(len(k.shape) - 1, 2)))
    return [out]


def reductions(dtype):
    """The operands of a mean, max or min, with their terms and the ids that count."""
    for gathers, rank in itertools.product((0, 1), (None, 0, 1, 2)):
        x = values(0, NODES if gathers else EDGES, *FEATURES, dtype=dtype)
        weights = None if rank is None else values(1, EDGES, *FEATURES[:rank], dtype=dtype)
        sources = SOURCES if gathers else None
        rows, scale, ids = reference.edges(x, SOURCES if gathers else range(EDGES), IDS, weights)
        operands = {
            "ids": IDS,
            "segments": SEGMENTS,
            "x": x,
            "sources": sources,
            "weights": weights,
        }
        yield operands, rows * scale, ids


def check(ctx, cases):
    """Runs the calls that are taken as one program. Returns how many were refused."""

    def is_taken(kernel):
        try:
            jax.jit(ctx.run).lower(kernel)
        except ValueError as error:
            assert ctx.implementation == "native" and "cannot run here" in str(error)
            return False
        return True

    cases = list(cases)
    taken = [case for case in cases if ctx.implementation != "native" or is_taken(case[0])]
    results = jax.jit(lambda calls: [ctx.run(k) for k in calls])([kernel for kernel, _ in taken])
    for arrays, (kernel, desired) in zip(results, taken, strict=True):
        for array, like, truth in zip(arrays, kernel.results(), desired, strict=True):
            assert (array.shape, array.dtype) == (like.shape, like.dtype), kernel
            rounded = np.float64(truth.astype(like.dtype))
            np.testing.assert_allclose(np.float64(array), rounded, 1e-6, 1e-6, err_msg=repr(kernel))
    return [kernel for kernel, _ in cases if not any(kernel is other for other, _ in taken)]


@pytest.mark.parametrize("output", ["x", "y", "weights"])
@pytest.mark.parametrize(
    "dtype, ranks", [(np.float32, (0, 1, 2)), (jnp.bfloat16, (1,)), (np.int32, (1,))], ids=str
)
def test_contract(output, dtype, ranks, ctx):
    refused = check(ctx, ((k, contract_by_loop(k)) for k in contracts(output, dtype, ranks)))
    assert dtype == np.int32 or all(kernel.sources is None for kernel in refused)


def test_contract_of_mixed_dtypes(ctx):
    calls = [k for out in ("x", "y", "weights") for k in contracts(out, jnp.bfloat16, (1,))]
    calls = [k for k in calls if k.sources is not None and k.winner_edge is None][1::2]
    mixed = [
        k.replace(**{name: array.astype(dtype)})
        for k, dtype in zip(calls, itertools.cycle((np.float32, np.int8, np.float16)))
        for name, array in k.operands().items()
        if name in ("x", "y")
    ]
    assert not check(ctx, ((k, contract_by_loop(k)) for k in mixed))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.int8])
def test_mean_and_count(dtype, ctx):
    def cases():
        for (operands, terms, ids), fill in zip(reductions(dtype), itertools.cycle((0, 7, 0))):
            mean = reference.value("mean", terms, ids, SEGMENTS, fill_value=fill)
            count, result = reference.count(ids, SEGMENTS), np.dtype(np.float32)
            kernel = kernels.Mean(**operands, dtype=result, fill=Fill.of(fill, result))
            yield kernel, [mean]
            yield kernel.replace(with_count=True), [mean, count]
            yield kernels.Count.of(kernel.terms()), [count]

    assert all(kernel.sources is None for kernel in check(ctx, cases()))


@pytest.mark.parametrize(
    "op, dtype", [("max", np.float32), ("min", jnp.bfloat16), ("min", np.int8)]
)
def test_extremum(op, dtype, ctx):
    def cases():
        for i, (operands, terms, ids) in enumerate(reductions(dtype)):
            exact = np.dtype(dtype) if operands["weights"] is None else wide_type(np.dtype(dtype))
            fill = identity(op, exact) if i % 3 else 7
            best = reference.value(op, terms, ids, SEGMENTS, fill_value=float(fill))
            ties = reference.value("sum", terms == reference.broadcast(best, ids), ids, SEGMENTS)
            first = reference.value(f"arg{op}", terms, ids, SEGMENTS)
            kernel = kernels.Extremum(**operands, op=op, dtype=exact, fill=Fill.of(fill, exact))
            yield kernel, [best]
            yield kernel.replace(ties="split", with_winners=True), [best, ties]
            yield kernel.replace(ties="first", with_winners=True), [best, first]

    assert all(kernel.sources is None for kernel in check(ctx, cases()))


@pytest.mark.parametrize("segments", [SEGMENTS, 1000], ids=["few segments", "more than rows"])
def test_kernels_of_rows(segments, ctx):
    x, probe = values(0, EDGES, *FEATURES), values(1, EDGES, *FEATURES)

    def case(kind, op, dtype=np.float32, **options):
        kernel = kind(ids=IDS, segments=segments, x=x.astype(dtype), **options)
        return kernel, [reference.value(op, x, IDS, segments, **options)]

    shares = np.float32(reference.value("softmax", x, IDS, segments))
    jacobian = kernels.SoftmaxJacobian(ids=IDS, segments=segments, x=probe, shares=shares)
    cases = [
        case(kernels.Softmax, "softmax"),
        (jacobian, [reference.gradient("softmax", x, IDS, segments, probe)]),
        *(case(kernels.Product, "prod", dtype) for dtype in (np.float32, np.int8)),
        *(case(kernels.Cumsum, "cumsum", np.int8, reverse=reverse) for reverse in (False, True)),
    ]
    assert not check(ctx, cases)


@pytest.mark.parametrize("dtype", [np.int32, jnp.bfloat16])
def test_matmul(dtype, ctx):
    shapes = {"y": (EDGES, 2), "x": (EDGES, 3), "matrices": (SEGMENTS, 3, 2)}
    arrays = {name: values(i, *shapes[name], dtype=dtype) for i, name in enumerate(shapes)}
    desired = reference.matmul(arrays["x"], arrays["matrices"], arrays["y"], IDS)
    shared = {"ids": IDS, "segments": SEGMENTS, "dtype": np.dtype(dtype)}
    cases = [
        (kernels.Matmul(output=name, shape=shapes[name], **shared, **arrays | {name: None}), [out])
        for name, out in zip(shapes, desired, strict=True)
    ]
    assert not check(ctx, cases)


@pytest.mark.parametrize("dtype, descending", [(np.float64, True), (np.uint32, False)])
def test_kernels_that_order(dtype, descending, ctx, x64):
    x = values(0, EDGES, *FEATURES, dtype=dtype)
    shared = {"ids": IDS, "x": x, "descending": descending}
    rows = np.moveaxis(reference.top_rows(x, IDS, SEGMENTS, EDGES, descending), 1, -1)
    places = np.int32([[3, 0, 3], [1, -1, 0], [0, 0, 0], [2**31 - 1, 2, 1], [-(2**31), 1, 2]])
    # The last of `rows` is -1 in every segment.
    chosen = np.take_along_axis(rows, places.clip(-1, EDGES - 1)[:, None, None], -1)
    ranks = reference.value("rank", x, IDS, 1000, descending=descending)
    cases = [
        (kernels.Rank(**shared, segments=1000), [ranks]),
        (kernels.Top(**shared, segments=SEGMENTS, count=3), [rows[..., :3]]),
        (kernels.Select(**shared, segments=SEGMENTS, places=places), [chosen]),
    ]
    assert not check(ctx, cases)


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16, np.float64])
def test_variance(dtype, ctx, x64):
    x = values(0, EDGES, *FEATURES, dtype=dtype)
    kernel = kernels.Variance(ids=IDS, segments=SEGMENTS, x=x, ddof=1, with_mean=True)
    variance, centre, rest, counts = jax.jit(ctx.run)(kernel)
    np.testing.assert_array_equal(counts, reference.count(IDS, SEGMENTS))
    np.testing.assert_allclose(
        variance, reference.value("var", x, IDS, SEGMENTS, ddof=1), 1e-6, 1e-6
    )
    mean = reference.value("mean", x, IDS, SEGMENTS)
    np.testing.assert_allclose(np.float64(centre) + np.float64(rest), mean, 1e-6, 1e-6)


@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.parametrize("output", ["x", "y", "weights"])
def test_any_operands_may_be_mapped(output, axis, implementation):
    """Each way of mapping picks between a batch axis and more features."""
    kernel = list(contracts(output, np.float32, (1,)))[-1]
    names, ctx = list(kernel.operands()), Context("test", implementation)
    floats = [name for name in names if name not in ("ids", "sources")]
    tables = [name for name in floats if "weights" not in name]

    def mapped(chosen, kernel):
        arrays = {name: getattr(kernel, name) for name in chosen}
        pairs = {n: jnp.stack([a, -a if n in floats else a], axis) for n, a in arrays.items()}
        return jax.vmap(lambda pair: ctx.run(kernel.replace(**pair))[0], axis)(pairs)

    choices = [names, floats, tables, floats[:1], ["ids"]]
    results = jax.jit(lambda kernel: [mapped(chosen, kernel) for chosen in choices])(kernel)
    for chosen, out in zip(choices, results, strict=True):
        other = kernel.replace(**{n: -getattr(kernel, n) for n in chosen if n in floats})
        np.testing.assert_array_equal(out, contract_by_loop(kernel) + contract_by_loop(other))


ROWS = {"ids": IDS, "segments": SEGMENTS, "x": values(0, EDGES, 2)}
SUM = kernels.total(kernels.Grouping(ids=IDS, segments=SEGMENTS), ROWS["x"])
MAX = kernels.Extremum(**ROWS, op="max", dtype=np.dtype(np.float32), fill=Fill.of(0, np.float32))
FLAWED = {
    "the output as an operand": SUM.replace(y=values(0, SEGMENTS, 2)),
    "a dot product of one table": SUM.replace(output="weights", shape=(EDGES,)),
    "half a mask": SUM.replace(winner_x=SUM.x),
    "two shapes of weights": SUM.replace(
        weights=SUM.x,
        winner_x=SUM.x,
        winner_weights=SUM.x[:, 0],
        winner_value=values(0, SEGMENTS, 2),
    ),
    "winners of all": MAX.replace(with_winners=True),
    "a rounded weighted max": MAX.replace(dtype=np.dtype(np.float16), weights=SUM.x),
    "an integer mean": kernels.Mean(**ROWS, dtype=np.dtype(np.int32), fill=MAX.fill),
    "a half-precision running sum": kernels.Cumsum(**ROWS).replace(x=np.float16(SUM.x)),
    "complex ranks": kernels.Rank(**ROWS).replace(x=np.complex64(SUM.x)),
    "an integer softmax": kernels.Softmax(**ROWS).replace(x=np.int32(SUM.x)),
}


@pytest.mark.parametrize("kernel", FLAWED.values(), ids=FLAWED)
def test_a_call_that_means_nothing_is_refused(kernel, ctx):
    with pytest.raises(ValueError, match=f"test: {type(kernel).__name__} cannot run"):
        ctx.run(kernel)
