"""The CUDA kernels before the real compilers, with no GPU: NVRTC 12 and 13, and XLA's own."""

import concurrent.futures
import functools
import importlib.util
import itertools
import os
import pathlib
import re
import subprocess
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops._backends.cuda import CUDA, grids, library, nvrtc, toolchain, trial
from jaxops._backends.cuda.errors import Unusable
from jaxops._dispatch import Context
from jaxops._grouping.segments import _proved
from jaxops._kernels import (
    Count,
    Extremum,
    Fill,
    Grouping,
    Mean,
    Softmax,
    SoftmaxJacobian,
    Variance,
    total,
)
from tests.compilers import compiling

pytestmark = pytest.mark.compilers

# Each dtype at each number of columns that a lane may take.
LAYOUTS = [("float32", n) for n in (1, 2, 4)]
LAYOUTS += [(half, n) for half in ("bfloat16", "float16") for n in (1, 2, 4, 8)]
WIDE_LOAD = re.compile(r"ld\.global(?:\.nc)?\.(?:v4\.[bfsu]32|v2\.[bfsu]64)")


@pytest.fixture(autouse=True, scope="module")
def _no_devices():
    compiling.isolate()


def kernel_calls(dtype, vector):
    """Every call that the ops and their derivatives make, with weights of `dtype` or float32."""
    features, edges, size, wide = (3, 3 * vector), 100_000, 50, np.dtype(np.float32)
    ids, table = jnp.zeros(edges, np.int32), jnp.zeros((size, *features), dtype)
    forms = [(jnp.zeros((edges, *features), dtype), None, None), (table, ids, None)]
    for rank, kind in itertools.product((1, 2), (dtype, wide)):
        forms.append((table, ids, jnp.zeros((edges, *features[:rank]), kind)))
    rows, groups = forms[0][0], Grouping(ids=ids, segments=size, order="sorted")
    yield Variance(ids=ids, segments=size, x=rows)
    yield Softmax.on(groups, x=rows.astype(wide))
    yield SoftmaxJacobian.on(groups, x=rows.astype(wide), shares=rows.astype(wide))
    for x, sources, weights in forms:
        terms = total(Grouping(ids=ids, segments=size), x, sources, weights)
        exact = x.dtype if weights is None else wide
        best = Extremum(
            op="max", segments=size, dtype=exact, fill=Fill.of(0, exact), **terms.operands()
        )
        yield Count.of(terms)
        for order in ("unknown", "sorted"):
            yield best.replace(order=order)
            yield Mean.on(
                terms.replace(order=order),
                dtype=exact,
                fill=best.fill,
                x=x,
                sources=sources,
                weights=weights,
            )
        yield from (best.replace(ties=ties, with_winners=True) for ties in ("split", "first"))
        masked = best.winning_terms(table.astype(exact))
        for k in (terms, masked, terms.replace(winner_edge=table.astype(np.int32))):
            yield k
            # A cotangent is float32 once it has been divided by a count.
            for name, y in itertools.product(("x", "weights"), (table, table.astype(wide))):
                if (like := getattr(k, name)) is not None:
                    yield k.replace(output=name, shape=like.shape, y=y, **{name: None})


@functools.cache
def variants(dtype, vector):
    found = {}

    def trace():
        for k, deterministic in itertools.product(kernel_calls(dtype, vector), (False, True)):
            CUDA.compute(k, Context("op", None, deterministic, platform="cuda"))

    def record(variant):
        return found.setdefault(variant, library.Image.of(b""))

    with mock.patch.object(toolchain, "image", record):
        jax.eval_shape(trace)
    return list(found)


def every_variant():
    return list(dict.fromkeys(v for layout in LAYOUTS for v in variants(*layout)))


def covering(all_variants):
    """Each set of operands where it needs most registers, and two of them in each layout."""

    def operands(v):
        names = tuple(name for name, _ in v.dtypes)
        return (
            v.file,
            v.term,
            v.result == "absent",
            v.counts,
            v.indirect,
            v.weight_per_column,
            names,
        )

    def load(v):
        return v.vector, sum(jnp.dtype(dtype).itemsize for _, dtype in v.dtypes)

    heaviest = {operands(v): v for v in sorted(all_variants, key=load)}
    plain = [v for v in all_variants if len(v.dtypes) == 1 and v.term == "product"]
    capped = [v for v in all_variants if v.blocks > 1]
    dots = {(v.dtypes[0], v.vector): v for v in all_variants if v.file == "dot"}
    direct = (v for v in plain if not (v.indirect or v.counts) and v.result == "absent")
    return list(dict.fromkeys([*heaviest.values(), *direct, *capped, *dots.values()]))


def compile_verbosely(compiler, architecture, variant):
    """From 12.9, NVRTC keeps a cache where there is a driver, and a hit prints no log."""
    return compiler.compile(variant.source(), architecture, "--ptxas-options=-v", "--no-cache")


def flaws(compiler, architecture, variant):
    compiled = compile_verbosely(compiler, architecture, variant)
    if "0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads" not in compiled.log:
        yield f"uses local memory: {compiled.log}"
    if "warning" in compiled.log:
        yield compiled.log

    # The loads of 16 bytes that the code must hold: of indices, and of each table and row.
    sizes = {name: jnp.dtype(dtype).itemsize for name, dtype in variant.dtypes}
    vectors = [n for n in sizes if "weights" not in n or variant.weight_per_column]
    needed = variant.rows * sum(variant.vector * sizes[name] // 16 for name in vectors)
    if variant.file == "reduce":
        needed += variant.rows // 4 * (3 if variant.indirect else 1)
        if list(sizes) == ["x"] and not variant.indirect and variant.term in ("product", "key"):
            needed += (narrow := variant.vector * sizes["x"]) < 16 and variant.rows * narrow // 16
    if (count := len(WIDE_LOAD.findall(compiled.ptx))) < needed:
        yield f"has {count} loads of 16 bytes, not {needed}"


@pytest.mark.parametrize("architecture", [80, 90])
@pytest.mark.parametrize("major", nvrtc.MAJORS)
def test_variants_compile_with_no_spills_and_wide_loads(major, architecture):
    """`ALL_VARIANTS=1` compiles every one, which takes many minutes."""
    compiler = nvrtc.find(major)
    assert compiler and compiler.name.startswith(f"NVRTC {major}."), "install the compilers extra"
    # Between the four cases, each variant of the cover meets both compilers and both cards.
    half = covering(every_variant())[(major + architecture // 10) % 2 :: 2]
    chosen = every_variant() if os.environ.get("ALL_VARIANTS") else half
    with concurrent.futures.ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        found = pool.map(lambda v: list(flaws(compiler, architecture, v)), chosen)
        report = [f"{v} {flaw}" for v, own in zip(chosen, found, strict=True) for flaw in own]
    assert not report, "\n".join(report)
    print(f"{len(chosen)} of {len(every_variant())} variants")


@pytest.mark.parametrize("major", nvrtc.MAJORS)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_plain_sum_asks_for_all_its_rows_before_it_uses_an_id(dtype, major, tmp_path):
    variant = grids.variant("reduce", {"x": jnp.zeros(0, dtype)}, 64, 64)
    (cubin := tmp_path / "sum.cubin").write_bytes(
        compile_verbosely(nvrtc.find(major), 90, variant).cubin
    )
    folders = map(pathlib.Path, importlib.util.find_spec("nvidia").submodule_search_locations)
    nvdisasm = next(path for folder in folders for path in folder.glob("*/bin/nvdisasm"))
    code = subprocess.check_output([nvdisasm, "-c", cubin], text=True)

    # From the first wide load on, count the loads until an instruction names a loaded register.
    pending, loads = set(), 0
    for line in re.findall(r"\*/\s+(.*);", code):
        named = {int(number) for number in re.findall(r"\bR(\d+)", line)}
        if named & pending:
            break
        if load := re.match(r"LDG\.E\.128\S* R(\d+)", line):
            pending, loads = pending | set(range(int(load[1]), int(load[1]) + 4)), loads + 1
    assert loads == variant.rows + variant.rows // 4


def test_a_failed_compile_gives_the_compilers_words():
    with pytest.raises(Unusable, match=r"(?s)NVRTC 13.* failed to compile.*nonsense"):
        nvrtc.find(13).compile("nonsense;", 90)


@pytest.fixture
def h100():
    """NVRTC is real. Only the card, the driver's version and the trial call are taken as given."""
    compiling.device(
        "H100"
    )  # which starts the plugin, so that a refusal of the handler raises here
    library.register(library.launcher())
    with (
        mock.patch.object(toolchain, "compiler", lambda: (nvrtc.find(13), 90)),
        mock.patch.object(toolchain, "_compiled", COMPILED),
        mock.patch.object(trial, "verdict", lambda: (None, False)),
    ):
        yield


COMPILED = functools.cache(toolchain._compiled.__wrapped__)
ROWS, WIDTH, SEGMENTS = 2**20, 64, 2**14


def copies(x, text):
    return re.findall(rf"\[{x.shape[0]},{x.shape[1]}\]\S* (?:copy|transpose)\(", text)


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize(
    "name, dtype",
    [("sum", "float32"), ("mean", "bfloat16"), ("max", "float32"), ("gather", "bfloat16")],
)
def test_xla_takes_the_calls_with_no_copy_and_no_conditional(name, dtype, deterministic, h100):
    options = {"implementation": "native", "deterministic": deterministic}

    def op(x, weights, ids):
        if name == "gather":
            return jaxops.gather_reduce(x, ids[::-1], ids, SEGMENTS, weights=weights, **options)
        return getattr(jaxops, f"segment_{name}")(x, ids, SEGMENTS, **options)

    def with_gradients(x, weights, ids):
        out, pullback = jax.vjp(lambda x, weights: op(x, weights, ids), x, weights)
        return out, pullback(out)

    x = jax.ShapeDtypeStruct((SEGMENTS if name == "gather" else ROWS, WIDTH), dtype)
    per_row = (jax.ShapeDtypeStruct((ROWS,), kind) for kind in (dtype, np.int32))
    cost = compiling.cost("H100", with_gradients, x, *per_row)
    assert f'custom_call_target="{library.HANDLER}"' in cost.text
    assert (cost.branches, cost.loops, cost.scattered) == (0, 0, [])
    assert cost.temporaries < ROWS * WIDTH * x.dtype.itemsize / 3
    assert not copies(x, cost.text)


def test_xla_takes_a_softmax_with_no_conditional(h100):
    def loss(x, ids):
        return (jaxops.segment_softmax(x, ids, SEGMENTS, implementation="native") * x).sum()

    types = jax.ShapeDtypeStruct((ROWS, 8), np.float32), jax.ShapeDtypeStruct((ROWS,), np.int32)
    cost = compiling.cost("H100", jax.grad(loss), *types)
    assert (cost.branches, cost.loops, cost.scattered) == (0, 0, [])
    assert not copies(types[0], cost.text)


def cost_of(op, width, dtype, in_order):
    """For a million rows in 100,000 segments. Ids in order are made so within the program."""

    def program(x, ids):
        segments = _proved(ids, 10**5) if in_order else jaxops.Segments(ids, 10**5)
        return op(x, segments, implementation="native")

    types = jax.ShapeDtypeStruct((10**6, width), dtype), jax.ShapeDtypeStruct((10**6,), np.int32)
    return compiling.cost("H100", program, *types)


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
@pytest.mark.parametrize("name", ["sum", "mean", "max"])
def test_the_launches_and_temporaries_of_pooling(name, dtype, h100):
    op, values, for_hubs = getattr(jaxops, f"segment_{name}"), 64 * 10**5, 2 * (name != "max")
    cost = cost_of(op, 64, dtype, in_order=False)
    assert cost.kernels <= 4 + for_hubs and cost.temporaries <= 1.2 * 4 * values
    cost = cost_of(op, 64, dtype, in_order=True)
    assert cost.kernels <= 3 and cost.temporaries < values * np.dtype(dtype).itemsize / 5


def test_the_launches_and_temporaries_of_a_sorted_softmax(h100):
    def with_backward(x, segments, **options):
        out, pullback = jax.vjp(lambda x: jaxops.segment_softmax(x, segments, **options), x)
        return out, pullback(x)

    cost = cost_of(with_backward, 8, np.float32, in_order=True)
    assert cost.kernels <= 6 and cost.temporaries < 4 * 8 * 10**6 / 4


def test_the_launches_and_temporaries_of_a_variance(h100):
    cost = cost_of(jaxops.segment_var, 64, np.float32, in_order=False)
    assert cost.kernels <= 10 and cost.temporaries < 5 * 4 * 64 * 10**5
