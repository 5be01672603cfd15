"""Seeded random calls of the native kernels, compared with XLA and with NumPy loops.

Run it as `python -m tests.native.fuzz --cases 1000 --seed 1`. Compiling is what costs, so each
random program (op, shapes, dtypes, options) is given many random inputs.
"""

import argparse
import dataclasses
import math
import sys

import jax
import jax.numpy as jnp
import numpy as np

import jaxops
from tests.segment import reference
from tests.segment.catalogue import function_name

DRAWS = 16
WEIGHTED = ("gather_sum", "gather_mean", "gather_max", "gather_min")
GATHERS = (*WEIGHTED, "gather_chunked")
PRODUCTS = ("dot", "matmul")
SORTING = ("top_k", "rank", "quantile")
OPS = (
    "sum",
    "mean",
    "max",
    "min",
    "prod",
    "argmax",
    "argmin",
    "cumsum",
    "decayed",
    "shift",
    "argsort",
    "softmax",
    "var",
    *SORTING,
    "to_dense",
    "normalize",
    *PRODUCTS,
    *GATHERS,
)
TOLERANCES = {"float16": 2e-3, "bfloat16": 2e-2, "float32": 2e-5, "float64": 1e-12}
ID_TYPES = ("int32", "int32", "int64", "int8", "uint8", "uint32", "uint64")


@dataclasses.dataclass(frozen=True)
class Program:
    op: str
    dtype: str
    id_type: str
    rows: int
    nodes: int
    segments: int
    features: tuple
    weight_rank: int  # 0 for no weights
    ties: str
    fill: int
    by_offsets: bool
    batch: int  # 0 for no vmap
    keywords: dict

    @property
    def kind(self):
        return self.op.removeprefix("gather_").replace("chunked", "sum")

    @property
    def differentiable(self):
        return self.dtype in TOLERANCES and "arg" not in self.op and self.op != "rank"


def random_program(rng, ops):
    def pick(*choices):
        return choices[rng.integers(len(choices))]

    op = pick(*ops)
    integers = (
        ()
        if op.endswith(("mean", "softmax", "var", "quantile", "normalize", "dot"))
        else ("int32", "int64")
    )
    width = pick(0, 1, 1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 31, 33, 64, 80, 127, 200)
    features = pick((width,), (width,), (pick(0, 1, 2, 3), width), ())
    if op in PRODUCTS:
        features = (width,) if op == "matmul" else features or (1,)
    # The large sizes span several tasks.
    large = rng.integers(60_000, 200_000) // (math.prod(features) + 1)
    rows = int(pick(0, 1, rng.integers(2, 40), rng.integers(40, 600), large, large))
    segments = int(pick(0, 1, 2, 7, 7, 60, 60, 500, min(rows // 2, 2000), min(rows // 4, 8000)))
    most = max(100_000 // (segments * math.prod(features) + 1), 3)  # slots for each segment
    keywords = {
        "top_k": {"k": min(pick(1, 3, 10, 50, 200), most), "largest": pick(True, False)},
        "decayed": {"decay": pick(-1, 0, 1), "reverse": pick(True, False)},
        "shift": {"shift": pick(1, -1, 3, -40)},
        "rank": {"descending": pick(True, False)},
        "quantile": {"q": pick(0, 0.25, 0.5, 1), "method": pick("linear", "higher", "nearest")},
        "to_dense": {"max_length": min(pick(0, 3, 20), most)},
    }
    return Program(
        op=op,
        dtype=pick(*TOLERANCES, "float32", *integers),
        id_type=pick(*ID_TYPES),
        rows=min(rows, 300) if op == "prod" else rows,
        nodes=int(pick(0, 1, 5, 100, 100, 900)),
        segments=segments,
        features=features,
        weight_rank=int(rng.integers(len(features) + 2)) if op in WEIGHTED else 0,
        ties=pick("all", "split", "first"),
        fill=pick(0, -3),
        by_offsets=rng.random() < 0.2,
        batch=pick(0, 0, 0, 2),
        keywords=keywords.get(op, {}),
    )


def random_index(rng, length, size, dtype):
    """Sorted, nearly sorted or shuffled, often with padding at the limits of the dtype."""
    limits = np.iinfo(dtype)
    top = max(min(size, limits.max), 1)
    index = (top * rng.random(length) ** rng.choice([1, 1, 8])).astype(dtype)
    if rng.random() < 0.15:
        index[:] = rng.integers(top)
    if rng.random() < 0.7:
        index.sort()
    if length and rng.random() < 0.2:
        index[rng.integers(length)] = rng.integers(top)
    hostile = [limits.min, limits.max, -1, size, size + 1, 2**31, 2**32, -(2**32)]
    hostile = np.array([h for h in hostile if limits.min <= h <= limits.max], dtype)
    scattered = rng.random(length) < rng.choice([0, 0, 0.01, 0.5, 1])
    index[scattered] = rng.choice(hostile, scattered.sum())
    if rng.random() < 0.3:
        index[slice(*np.sort(rng.integers(length + 1, size=2)))] = rng.choice(hostile)
    return index


def random_inputs(rng, p):
    """Small whole numbers, which tie often and sum exactly, with now and then a NaN or an inf."""

    def values(*shape, wild=False):
        array = rng.integers(-4, 5, shape).astype(np.float64)
        if p.op == "prod":
            array = np.sign(array)
        if wild and p.op in SORTING and rng.random() < 0.7:  # or few keys would be distinct
            array += rng.integers(-999, 1000, shape) * rng.choice([0, 1, 8], shape)
        if wild and p.dtype in TOLERANCES and array.size and rng.random() < 0.3:
            array.flat[rng.integers(array.size, size=3)] = [np.nan, np.inf, -np.inf]
        return array.astype(jnp.dtype(p.dtype))

    gathers = p.op in GATHERS
    wild = p.kind in ("max", "min", "argmax", "argmin", *SORTING) and not p.weight_rank
    slots = [p.keywords[name] for name in ("k", "max_length") if name in p.keywords]
    size, length = (p.rows + 1, p.segments + 1) if p.by_offsets else (p.segments, p.rows)
    if p.op in PRODUCTS:
        is_dot, indices = p.op == "dot", [(length, size), (p.rows, p.nodes)]
        return (
            values(p.nodes if is_dot else p.rows, *p.features),
            values(p.segments, *p.features, *() if is_dot else (9,)),
            *(random_index(rng, *sizes, p.id_type) for sizes in indices),
            values(p.rows, *p.features[:-1] if is_dot else (9,)),
        )
    return (
        values(p.nodes if gathers else p.rows, *p.features, wild=wild),
        values(*(p.rows, *p.features)[: p.weight_rank]) if p.weight_rank else None,
        random_index(rng, length, size, p.id_type),
        random_index(rng, p.rows, p.nodes, p.id_type),
        values(p.rows if p.op in reference.PER_ROW else p.segments, *slots, *p.features),
    )


def options_of(p):
    """The keywords that shape the value, and those that shape the gradient."""
    fills = p.op in ("mean", "max", "min", "shift", *reference.CHOOSING, *WEIGHTED)
    forward = {"fill_value": p.fill} if fills else {}
    backward = {"ties": p.ties} if p.kind in ("max", "min") else {}
    return forward | p.keywords, backward | p.keywords


def compile_program(p, implementation, **more):
    forward, backward = options_of(p)
    options = {**forward, **backward, "implementation": implementation, **more}

    def run(x, weights, ids, sources, cotangent):
        ids = jaxops.Segments.from_offsets(ids, p.rows) if p.by_offsets else ids

        def op(x, weights):
            if p.op == "dot":
                return jaxops.gather_dot(x, sources, weights, ids, **options)
            if p.op == "argsort":  # which takes no `implementation`
                return jaxops.Segments.from_unsorted(ids, p.segments)[1]
            if p.op == "matmul":
                return jaxops.segment_matmul(x, weights, ids, **options)
            if p.op == "gather_chunked":
                given = {"source_data": x, "chunk_size": p.rows // 3 + 1, **options}
                return jaxops.gather_map_reduce(lambda s, *_: s, sources, ids, p.segments, **given)
            if p.op not in GATHERS:
                drops = {"overflow": "drop"} if p.op == "to_dense" else {}
                out = getattr(jaxops, function_name(p.op))(x, ids, p.segments, **options, **drops)
                return jax.tree.leaves(out)[0]
            return jaxops.gather_reduce(
                x, sources, ids, p.segments, reduce=p.kind, weights=weights, **options
            )

        if not p.differentiable:
            return [op(x, weights)]
        # Under differentiation a max runs another kernel, which also tallies the ties.
        out, pullback = jax.vjp(op, x, weights)
        return [op(x, weights), out, *jax.tree.leaves(pullback(cotangent))]

    return jax.jit(jax.vmap(run) if p.batch else run)


def expected(p, x, weights, ids, sources, cotangent):
    if p.by_offsets:
        offsets = np.maximum.accumulate([min(max(o, 0), p.rows) for o in ids.tolist()])
        ids = np.searchsorted(offsets, np.arange(p.rows), side="right") - 1
    forward, backward = options_of(p)
    if p.op == "dot":
        out, *gradients = reference.dot(x, weights, cotangent, sources, ids)
    elif p.op == "argsort":
        out = np.argsort(
            [i if 0 <= i < p.segments else p.segments for i in ids.tolist()], stable=True
        )
    elif p.op == "matmul":
        out, *gradients = reference.matmul(x, weights, cotangent, ids)
    elif p.op in GATHERS:
        arguments, shared = (x, sources, ids, p.segments), {"reduce": p.kind, "weights": weights}
        out = reference.gather_reduce(*arguments, **shared, **forward)
        gradients = reference.gather_reduce_gradient(*arguments, cotangent, **shared, **backward)
    else:
        out = reference.value(p.op, x, ids, p.segments, **forward)
        if p.differentiable:
            gradients = reference.gradient(p.op, x, ids, p.segments, cotangent, **backward)
    return [out, out, *jax.tree.leaves(gradients)] if p.differentiable else [out]


def compare(p, actual, desired, label):
    for i, (a, d) in enumerate(zip(actual, desired, strict=True)):
        with np.errstate(over="ignore"):
            d = np.asarray(d).astype(a.dtype).astype(np.float64)
        scale = np.abs(d[np.isfinite(d)]).max(initial=1)
        # Shares of a gradient are rounded, and thousands of them may then be added in turn.
        added = math.sqrt(p.rows / 100 + 1) if i > 1 and p.dtype in ("float32", "float64") else 1
        bound = TOLERANCES.get(p.dtype, 0) * scale * added
        message = f"result {i} differs from {label} for {p}"
        np.testing.assert_allclose(np.asarray(a, np.float64), d, 0, bound, err_msg=message)


def fuzz(cases, seed, ops):
    for number in range(math.ceil(cases / DRAWS)):
        rng = np.random.default_rng([seed, number])
        p = random_program(rng, [ops[number % len(ops)]])
        native, xla = compile_program(p, "native"), compile_program(p, "xla")
        for _ in range(DRAWS):
            examples = [random_inputs(rng, p) for _ in range(p.batch or 1)]
            inputs, truth = examples[0], [expected(p, *example) for example in examples]
            if p.batch:
                inputs = jax.tree.map(lambda *arrays: np.stack(arrays), *examples)
            actual = native(*inputs)
            compare(p, actual, list(zip(*truth, strict=True)) if p.batch else truth[0], "NumPy")
            compare(p, actual, xla(*inputs), "XLA")
        if number % 25 == 24:
            jax.clear_caches()
            print(f"{(number + 1) * DRAWS} cases", file=sys.stderr)
    print(f"{(number + 1) * DRAWS} cases agree, on the kernels of {jaxops.__path__[0]}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--ops", nargs="+", choices=OPS, default=OPS)
    jax.config.update("jax_enable_x64", True)
    fuzz(**vars(parser.parse_args()))
