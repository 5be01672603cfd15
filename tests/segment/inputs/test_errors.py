"""Bad arguments raise, and the message names the function, the argument and its value."""

import functools
import re
import resource
import textwrap

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops import Segments
from tests.segment import catalogue
from tests.segment.catalogue import (
    DOTS,
    EVERY_OP,
    GATHERS,
    OF_IDS,
    OF_TABLE,
    POOLS,
    function_name,
    make_inputs,
)

pytestmark = pytest.mark.usefixtures("quick_compiles")

X, IDS = np.ones((3, 2), np.float32), np.int32([0, 0, 1])
THREE_SEGMENTS = np.int32([1, 1, 1])


def assert_raises(call, *words):
    with pytest.raises((ValueError, TypeError)) as caught:
        call()
    missing = [word for word in words if not re.search(word, str(caught.value))]
    assert not missing, f"{missing} not in: {caught.value}"


ONE_OF_EACH = [name for name in EVERY_OP if name not in (*POOLS[1:], *GATHERS[1:], *DOTS)]
SORTED = make_inputs()._replace(ids=np.arange(catalogue.ROWS, dtype=np.int32) // 3)


@pytest.mark.parametrize("dtype", [bool, np.float32])
def test_a_mask_in_the_place_of_ids_is_sent_to_from_mask(dtype):
    with pytest.raises(TypeError, match=r"\(batch, tokens\) mask, pass jaxops.Segments.from_mask"):
        jaxops.segment_mean(np.ones((2, 3)), np.ones((2, 3), dtype))


def test_a_hint_must_be_a_boolean():
    for function in (Segments.from_ids, functools.partial(jaxops.segment_mean, X)):
        with pytest.raises(TypeError, match="indices_are_sorted='junk'"):
            function(IDS, indices_are_sorted="junk")
    with pytest.raises(TypeError, match="unique_indices='no'"):
        jaxops.segment_sum(X, IDS, unique_indices="no")


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_arguments_that_every_op_takes(name):
    def fails(*words, ids=SORTED.ids, **options):
        inputs = SORTED._replace(ids=ids)
        assert_raises(lambda: catalogue.call(name, inputs, **options), function_name(name), *words)

    fails("segment_ids", "float32", ids=np.float32(SORTED.ids))
    fails("segment_ids", "bool", "mask", ids=SORTED.ids > 0)
    fails("segment_ids", "None", ids=None)
    fails("implementation", "'fast'", "xla", "native", implementation="fast")
    fails("deterministic", "'no'", deterministic="no")
    if name not in (*OF_IDS, *OF_TABLE):
        fails("segment_ids", "23", "24", ids=SORTED.ids[1:])
    if name not in (*OF_IDS, *OF_TABLE, *POOLS):
        fails("segment_ids", r"\(24, 1\)", ids=SORTED.ids[:, None])
    fails("5", "8", ids=Segments.from_ids(SORTED.ids, 5))


# (call, patterns that the message must hold)
CASES = {
    "pooltype": (lambda: jaxops.segment_pool(X, IDS, "AVG"), "pooltype", "AVG", "MEAN"),
    "count as pooltype": (lambda: jaxops.segment_pool(X, IDS, 2), "pooltype", "2", "SUM"),
    "ties": (lambda: jaxops.segment_max(X, IDS, ties="last"), "ties", "last", "split"),
    "ties of a sum": (lambda: jaxops.segment_pool(X, IDS, ties="last"), "ties", "last"),
    "mode": (lambda: jaxops.segment_sum(X, IDS, mode="wrap"), "mode", "wrap", "clip"),
    "bucket_size": (lambda: jaxops.segment_sum(X, IDS, bucket_size=0), "bucket_size", "0"),
    "fractional ddof": (lambda: jaxops.segment_var(X, IDS, ddof="1"), "ddof", "1"),
    "negative ddof": (lambda: jaxops.segment_std(X, IDS, ddof=-1), "ddof", "-1"),
    "text fill": (lambda: jaxops.segment_mean(X, IDS, fill_value="nan"), "fill_value", "nan"),
    "NaN fill of integers": (
        lambda: jaxops.segment_max(IDS, IDS, fill_value=np.nan),
        *("fill_value", "nan", "int32"),
    ),
    "fill out of range": (
        lambda: jaxops.segment_pool(np.uint8(IDS), IDS, fill_value=-1),
        *("fill_value", "-1", "uint8"),
    ),
    "axis too large": (lambda: jaxops.segment_sum(X, IDS, axis=2), "axis", "2", r"\(3, 2\)"),
    "axis too small": (lambda: jaxops.segment_sum(X, IDS, axis=-3), "axis", "-3"),
    "axis of None": (lambda: jaxops.segment_sum(X, IDS, axis=None), "axis", "None"),
    "axis of values": (lambda: jaxops.segment_broadcast(X, IDS, axis=2), "axis", "2"),
    "scalar data": (lambda: jaxops.segment_mean(np.float32(1), IDS), "data", r"\(\)"),
    "text data": (lambda: jaxops.segment_sum("abc", IDS), "data", "abc"),
    "bool pool": (lambda: jaxops.segment_pool(X > 0, IDS), "x", "bool"),
    "complex pool": (lambda: jaxops.segment_pool(np.complex64(X), IDS), "x", "complex64"),
    "negative count": (lambda: jaxops.segment_sum(X, IDS, -1), "num_segments", "-1"),
    "float count": (lambda: jaxops.segment_sum(X, IDS, 2.0), "num_segments", r"2\.0"),
    "count beyond int32": (lambda: jaxops.segment_sum(X, IDS, 2**31), "num_segments", "2147483648"),
    "traced count": (lambda: jax.jit(jaxops.segment_sum)(X, IDS, 2), "num_segments", "static"),
    "traced ids": (lambda: jax.jit(jaxops.segment_sum)(X, IDS), "num_segments", "traced"),
    "stray id": (
        lambda: jaxops.segment_sum(X, np.int32([0, 1, 2**30])),
        *("segment_ids", "1073741824", "num_segments"),
    ),
    "64-bit data": (lambda: jaxops.segment_max(np.int64([2**40]), [0]), "int64", "jax_enable_x64"),
    "stray 64-bit id": (lambda: jaxops.segment_sum(X, np.int64([0, 1, 2**32])), "4294967296"),
    "rows beyond int32": (
        lambda: jax.eval_shape(
            lambda ids: jaxops.segment_count(ids, 2), jax.ShapeDtypeStruct((2**31,), np.int32)
        ),
        "2147483648",
    ),
    "unsorted pool": (
        lambda: jaxops.segment_pool(np.ones(7), np.int32([10, 10, 10, 10, 30, 20, 10])),
        *("segment_ids", "sorted", r"\b4\b", r"\b5\b", "segment_sum"),
    ),
    "unsorted across padding": (
        lambda: jaxops.segment_pool(np.ones(6), np.int32([10, 10, 10, 30, -1, 20]), "SUM", 40),
        *(r"\b3\b", r"\b5\b"),
    ),
    "unsorted unsigned ids": (lambda: jaxops.segment_pool(X, np.uint8([1, 0, 1])), "sorted"),
    "unsorted JAX ids": (lambda: jaxops.segment_pool(X, jax.numpy.int32([1, 0, 1])), "sorted"),
    "negative pool id": (lambda: jaxops.segment_pool(X, IDS - 1), "-1", "num_segments"),
    "gather without a count": (lambda: jaxops.gather_reduce(X, IDS, IDS), "num_segments"),
    "reduce": (lambda: jaxops.gather_reduce(X, IDS, IDS, 2, reduce="add"), "reduce", "add", "sum"),
    "float sources": (lambda: jaxops.gather_reduce(X, X[:, 0], IDS, 2), "sources", "float32"),
    "short sources": (lambda: jaxops.gather_reduce(X, IDS[:2], IDS, 2), "sources", r"\(2,\)"),
    "scalar table": (lambda: jaxops.gather_reduce(X[0, 0], IDS, IDS, 2), "x", r"\(\)"),
    **{
        f"weights of {shape}": (
            lambda shape=shape: jaxops.gather_reduce(X, IDS, IDS, 2, weights=np.ones(shape)),
            *("weights", re.escape(str(shape))),
        )
        for shape in [(2,), (3, 5), (3, 2, 1)]
    },
    "offsets overrun": (lambda: Segments.from_offsets(np.int32([0, 2, 5]), 3), "offsets", "5", "3"),
    "offsets beyond the data": (
        lambda: jaxops.segment_sum(X, Segments.from_offsets(np.int32([0, 2, 5]))),
        *("5", "3"),
    ),
    "offsets fall": (lambda: Segments.from_offsets(np.int32([0, 7, 6, 9])), "offsets", "7", "6"),
    "unsigned offsets fall": (lambda: Segments.from_offsets(np.uint8([0, 7, 6])), "offsets", "6"),
    "negative offset": (lambda: Segments.from_offsets(np.int32([-1, 2])), "offsets", "-1"),
    "no offsets": (lambda: Segments.from_offsets(np.int32([])), "offsets"),
    "float offsets": (lambda: Segments.from_offsets(np.float32([0, 2])), "offsets", "float32"),
    "2-D offsets": (lambda: Segments.from_offsets(np.int32([[0, 2]])), "offsets", r"\(1, 2\)"),
    "traced offsets": (lambda: jax.jit(Segments.from_offsets)(IDS), "num_rows"),
    "negative length": (lambda: Segments.from_lengths(np.int32([2, -1])), "lengths", "-1"),
    "lengths overrun": (lambda: Segments.from_lengths(np.int32([4, 5]), 7), "lengths", "9", "7"),
    "lengths beyond int32": (lambda: Segments.from_lengths(np.int32([2**30] * 4)), "4294967296"),
    "traced lengths": (lambda: jax.jit(Segments.from_lengths)(IDS), "num_rows"),
    "negative num_rows": (lambda: Segments.from_lengths(IDS, -1), "num_rows", "-1"),
    "starts fall": (lambda: Segments.from_starts(np.int32([0, 7, 6]), 9), "starts", "7", "6"),
    "starts overrun": (lambda: Segments.from_starts(np.int32([0, 7]), 5), "starts", "7", "5"),
    "1-D mask": (lambda: Segments.from_mask(IDS > 0), "mask", r"\(3,\)"),
    "negative k": (lambda: jaxops.segment_top_k(X, IDS, k=-1), "k=-1", "0 or more"),
    "fractional k": (lambda: jaxops.segment_top_k(X, IDS, k=0.5), r"k=0\.5", "Pass an int"),
    "traced k": (lambda: jax.jit(lambda k: jaxops.segment_top_k(X, IDS, k=k))(2), "k ", "static"),
    "k beyond int32": (lambda: jaxops.segment_top_k(X, IDS, k=2**30), "k=1073741824", "smaller"),
    "largest": (lambda: jaxops.segment_top_k(X, IDS, k=1, largest="no"), "largest", "'no'"),
    "fill of a top k": (lambda: jaxops.segment_top_k(IDS, IDS, k=1, fill_value=0.5), r"0\.5"),
    "descending": (lambda: jaxops.segment_rank(X, IDS, descending=-1), "descending", "-1"),
    "complex rank": (lambda: jaxops.segment_rank(np.complex64(X), IDS), "complex64", "order"),
    "complex median": (lambda: jaxops.segment_median(np.complex64(X), IDS), "complex64"),
    "q in per cent": (lambda: jaxops.segment_quantile(X, IDS, q=[0, 90]), "q=90", "fraction"),
    "NaN q": (lambda: jaxops.segment_quantile(X, IDS, q=np.nan), "q=nan", "0 and 1"),
    "2-D q": (lambda: jaxops.segment_quantile(X, IDS, q=[[0.5]]), r"q has shape \(1, 1\)"),
    "text q": (lambda: jaxops.segment_quantile(X, IDS, q="median"), "q ", "median"),
    "bool q": (lambda: jaxops.segment_quantile(X, IDS, q=True), "q ", "bool"),
    "method": (lambda: jaxops.segment_quantile(X, IDS, q=1, method="mid"), "'mid'", "midpoint"),
    "overflowed max_length": (
        lambda: jaxops.segment_to_dense(X, IDS, max_length=1),
        *("segment 0 has 2 rows", "max_length=1", "Pass 2"),
    ),
    "short batch": (
        lambda: jaxops.segment_from_dense([[1, 2]], [0, 0, 0, 0]),
        *("4 rows", "max_length=2", 'overflow="drop"'),
    ),
    "overflow": (lambda: Segments.from_keys(IDS, overflow="clip"), "overflow='clip'", "'drop'"),
    "a pytree": (lambda: jaxops.segment_sum({"a": X}, IDS), r"jax\.tree\.map"),
    "weights with a last axis of 1": (
        lambda: jaxops.gather_reduce(X, IDS, IDS, 2, weights=np.ones((len(IDS), 2, 1))),
        rf"pass shape \({len(IDS)}, 2\)",
    ),
    "ids for each row of a batch": (
        lambda: jaxops.segment_mean(np.ones((2, 6)), np.ones((2, 6), int), axis=1),
        r"jax\.vmap",
    ),
    "two experts a row": (
        lambda: jaxops.segment_matmul(np.ones((4, 2)), np.ones((3, 2, 2)), np.ones((4, 2), int)),
        r"jnp\.repeat\(data, 2",
    ),
    "group sizes": (
        lambda: jaxops.segment_matmul(np.ones((4, 2)), np.ones((3, 2, 2)), [1, 1, 2]),
        r"Segments\.from_lengths\(sizes, 4\)",
    ),
    "a mask of 2-D tokens": (
        lambda: Segments.from_keys(np.ones((2, 3), int), mask=np.ones((2, 3), bool)),
        r"keys\.ravel\(\) and mask\.ravel\(\)",
    ),
    "negative max_length": (
        lambda: jaxops.segment_to_dense(X, IDS, max_length=-1),
        "max_length=-1",
    ),
    "float max_length": (lambda: jaxops.segment_to_dense(X, IDS, max_length=2.0), r"length=2\.0"),
    "max_length of traced ids": (
        lambda: jax.jit(lambda ids: jaxops.segment_to_dense(X, ids, 2))(IDS),
        *("max_length", "traced", "static"),
    ),
    "1-D dense": (lambda: jaxops.segment_from_dense(X[0], IDS), r"\(2,\)", "max_length"),
    "float keys": (lambda: Segments.from_keys(X), "keys", "float32"),
    "3-D keys": (lambda: Segments.from_keys(IDS[:, None, None]), r"\(3, 1, 1\)", "parts"),
    "too many keys": (lambda: Segments.from_keys(IDS, 1), "2 distinct", "num_segments=1"),
    "traced keys": (lambda: jax.jit(Segments.from_keys)(IDS), "num_segments", "traced"),
    "mask of other rows": (lambda: Segments.from_keys(IDS, mask=[True]), r"\(1,\)", r"\(3,\)"),
    "float mask of keys": (lambda: Segments.from_keys(IDS, mask=X[:, 0]), "mask", "float32"),
    "wide keys, traced mask": (
        lambda: jax.jit(lambda mask: Segments.from_keys(np.int64([2**40]), 1, mask=mask))(IDS[:1]),
        *("int64", "jax_enable_x64"),
    ),
    "traced ids of Segments": (lambda: jax.jit(Segments.from_ids)(IDS), "num_segments"),
    "contradicted count": (
        lambda: jaxops.segment_sum(X, Segments.from_lengths(THREE_SEGMENTS), 4),
        *("num_segments", "4", "3"),
    ),
}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_message(case):
    call, *words = case
    assert_raises(call, r"^(segment_\w+|gather_reduce|Segments\.from_\w+): ", *words)


ROWS, MATRICES, PAIR = np.ones((2, 3)), np.ones((4, 3, 5)), jaxops.Segments(np.int32([0, 1]), 9)


@pytest.mark.parametrize(
    "op, arguments, keywords, message",
    [
        ("gather_dot", (ROWS, [0], ROWS.T, [0]), {}, r"y of shape \(3, 2\) do not match"),
        ("gather_dot", (ROWS[0], [0], ROWS[0], [0]), {}, r"x of shape \(3,\).*\(nodes, features\)"),
        ("gather_dot", (ROWS, [0, 1], ROWS, [0]), {}, "one of each per edge"),
        ("gather_dot", (ROWS, [0], ROWS, [0.0]), {}, "targets must have an integer dtype"),
        ("gather_dot", (ROWS, [0, 1], ROWS, PAIR), {}, "y of shape.*num_segments=9"),
        ("gather_dot", (ROWS, PAIR, ROWS, [0, 1]), {}, "x of shape.*num_segments=9"),
        ("segment_matmul", (ROWS, ROWS, [0, 1]), {}, r"matrices has shape \(2, 3\)"),
        ("segment_matmul", (ROWS, MATRICES.mT, [0, 1]), {}, "must end in one of size 5"),
        ("segment_matmul", (ROWS[0], MATRICES, [0, 1, 2]), {}, "must end in one of size 3"),
        ("segment_matmul", (ROWS, MATRICES, PAIR), {}, "matrices of shape.*num_segments=9"),
        ("segment_matmul", (ROWS, MATRICES, [0, 1]), {"precision": "best"}, "precision='best'"),
        (
            "segment_matmul",
            (ROWS, MATRICES, [0, 1]),
            {"preferred_element_type": int},
            "cannot hold",
        ),
        ("segment_normalize", (ROWS, [0, 1]), {"eps": -1}, "eps=-1 .*0 or more"),
        ("segment_normalize", (ROWS, [0, 1]), {"eps": [1, 2]}, "real scalar"),
    ],
)
def test_messages_of_products_and_normalize(op, arguments, keywords, message):
    with pytest.raises((TypeError, ValueError), match=f"^{op}: .*{message}"):
        getattr(jaxops, op)(*arguments, **keywords)


def test_segments_made_by_hand_are_checked():
    with pytest.raises(ValueError, match="num_segments=-1"):
        jaxops.segment_sum([1.0], jaxops.Segments(jnp.zeros(1, int), -1))


ABSURD = {
    "k=1000000000": "jaxops.segment_top_k(np.ones(4), [0, 0, 1, 1], k=10**9)",
    "k=32768": "jaxops.segment_top_k(np.ones((0, 2**33), np.float32), [], 2**15, k=2**15)",
    "max_length=100000000": "jaxops.segment_to_dense(np.ones((1, 64)), [0], max_length=10**8)",
    "num_segments=1073741824": "jaxops.segment_sum(np.ones((0, 2**33), np.float32), [], 2**30)",
    "factor=1099511627776": "jaxops.pixel_shuffle(np.ones((1, 0, 4, 4)), 2**40)",
    "factor=1048576": "jaxops.pixel_unshuffle(np.ones((1, 3, 0, 0)), 2**20)",
}


@pytest.mark.slow
def test_an_absurd_size_is_refused_before_anything_is_compiled_or_allocated(python):
    script = f"""
        import resource, jax, jaxops, numpy as np
        jax.numpy.ones(1).block_until_ready()
        resource.setrlimit({resource.RLIMIT_DATA}, (2**31, 2**31))
        for call in {list(ABSURD.values())}:
            try:
                with jax.no_tracing(True):
                    eval(call)
            except ValueError as error:
                print(error)
    """
    lines = python("-c", textwrap.dedent(script)).splitlines()
    for argument, line in zip(ABSURD, lines, strict=True):
        assert argument in line and "asks for" in line
