"""Packed and padded clips, against each clip shifted alone."""

import functools
import re

import chex
import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from jaxops import Segments, temporal_shift
from jaxops._vision.platforms import Platform
from tests.vision.catalogue import aimed
from tests.vision.reference import (
    COLLECTIVES,
    assert_same_bits,
    make_mesh,
    normal,
    random_bits,
    shift_each_clip,
    with_gradient,
)

pytestmark = pytest.mark.usefixtures("quick_compiles")

IDS = np.int32([[0, 0, 0, 1, 1, 2, -1, -1], [7, 7, -1, 7, 7, 0, 0, 7]] * 2)
X, Y = normal((2, 4, 8, 8))
OFFSETS = np.array([-1, -1, 1, 1])


def shift(x, ids, data_format="NTC", **options):
    return temporal_shift(x, data_format=data_format, segment_ids=ids, **options)


def expected(x=X, cotangent=Y, ids=IDS, offsets=OFFSETS, data_format="NTC"):
    forward = shift_each_clip(x, ids, offsets, data_format)
    return forward, shift_each_clip(cotangent, ids, -np.array(offsets), data_format)


def test_a_hand_table():
    x = [[10, 11, 12, 13], [20, 21, 22, 23], [30, 31, 32, 33], [40, 41, 42, 43]]
    out = shift(x, [5, 5, 2, -1], "TC")
    assert out.tolist() == [[0, 21, 12, 13], [10, 0, 22, 23], [0, 0, 32, 33], [0, 0, 0, 0]]


@functools.cache
def compiled(target, **options):
    def call(x, ids):
        return aimed(functools.partial(shift, ids=ids, **options), target)(x)

    return with_gradient(call)


@pytest.mark.parametrize(
    ("target", "options", "offsets", "dtype"),
    [
        (Platform.CPU, {}, OFFSETS, np.float32),
        (Platform.CPU, {"convention": "mit"}, -OFFSETS, jnp.bfloat16),
        (Platform.CPU, {"causal": True, "shift_ratio": 1}, [-1] * 8, np.float32),
        (Platform.SPLIT_CPU, {"convention": "mit"}, -OFFSETS, np.float32),
        (Platform.SPLIT_CPU, {"shift_ratio": 0}, [], np.float32),
        (Platform.ACCELERATOR, {"causal": True, "shift_ratio": 0.75}, [-1] * 6, np.float32),
        (Platform.LITERAL, {}, OFFSETS, np.float32),
    ],
)
@hypothesis.settings(max_examples=8)
@hypothesis.given(seed=st.integers(0, 2**31))
def test_any_ids_keep_every_bit_with_nan_in_the_padding(target, options, offsets, dtype, seed):
    ids = np.random.default_rng(seed).integers(-2, 3, 16, np.int32).repeat(3)[:32].reshape(4, 8)
    x, cotangent = arrays = random_bits((2, *X.shape), dtype, seed)
    arrays[:, ids < 0] = np.nan
    actual = compiled(target, **options)(x, cotangent, ids)
    assert_same_bits(np.stack(actual), np.stack(expected(x, cotangent, ids, offsets)))


@pytest.mark.parametrize(
    ("data_format", "shape", "ids"),
    [
        ("NCHW", (8, 8, 2, 2), IDS[1]),
        ("NC", (8, 8), IDS[1]),
        ("CT", (8, 8), IDS[1]),
        ("TNC", (8, 4, 8), IDS.T),
        ("NCTHW", (4, 8, 8, 1, 2), IDS),
        ("NTC", (4, 0, 8), IDS[:, :0]),
        ("NCHW", (0, 8, 2, 2), IDS[0, :0]),
    ],
)
def test_layouts(data_format, shape, ids):
    x = normal(shape)
    assert_same_bits(shift(x, ids, data_format), shift_each_clip(x, ids, OFFSETS, data_format))


def test_seg_num_still_ends_a_clip():
    x, ids = X.reshape(32, 8), np.zeros(32, np.int32)
    out = shift(x, ids, "NC", seg_num=8).reshape(X.shape)
    assert_same_bits(out, shift_each_clip(X, ids.reshape(4, 8), OFFSETS, "NTC"))


@pytest.mark.parametrize(
    "ids",
    [
        IDS.tolist(),
        np.where(IDS < 0, -1, IDS.astype(np.int64) * 2**32 + 2**31),
        Segments.from_ids(np.where(IDS < 0, 8, IDS), 8),
    ],
    ids=["list", "equal_in_32_bits", "segments"],
)
def test_ways_to_give_ids(ids):
    assert_same_bits(shift(X, ids), expected()[0])


def test_traced_segments_from_a_mask_and_from_lengths():
    mask, lengths = np.arange(8) < np.array([[5], [8], [0], [1]]), np.array([3, 0, 1, 2])

    @jax.jit
    def both(x, mask, lengths):
        packed = Segments.from_lengths(lengths, num_rows=8)
        return shift(x, Segments.from_mask(mask)), shift(x[0], packed, "TC")

    padded, packed = both(X, mask, lengths)
    assert_same_bits(padded, shift_each_clip(X, mask - 1, OFFSETS, "NTC"))
    assert_same_bits(packed, shift_each_clip(X[0], [0, 0, 0, 2, 3, 3, -1, -1], OFFSETS, "TC"))


def test_64_bit_and_unsigned_ids_inside_jit():
    @jax.jit
    def both(x, cotangent, ids):
        with jax.enable_x64(True):
            return with_gradient(shift)(x, cotangent, ids.astype(np.uint64) << np.uint64(40))

    chex.assert_trees_all_equal(both(X, Y, IDS + 1), expected(ids=IDS + 1))


def test_random_keys():
    words = random_bits((*X.shape, 2), np.uint32)
    keys = shift(jax.random.wrap_key_data(words, impl="threefry2x32"), IDS)
    assert_same_bits(jax.random.key_data(keys), shift_each_clip(words, IDS, OFFSETS, "NTCW"))


def test_forward_mode_transposition_and_vmap_after_a_producer():
    @jax.jit
    def results(x, y, ids):
        call, row = functools.partial(shift, ids=ids), functools.partial(shift, data_format="TC")
        linear = jax.jvp(call, (y,), (x,))[1], *jax.linear_transpose(call, x)(y)
        mapped = jax.vmap(with_gradient(lambda x, ids: row(-x, ids)))(-x, -y, ids)
        return linear, mapped, jax.vmap(with_gradient(row), (None, None, 0))(x[0], y[0], ids)

    linear, mapped, over_ids = results(X, Y, IDS)
    chex.assert_trees_all_equal(linear, mapped, expected())
    chex.assert_trees_all_equal(over_ids, expected(X[[0] * 4], Y[[0] * 4]))


def test_the_backward_pass_saves_only_the_ids():
    _, pullback = jax.vjp(lambda x: shift(x, IDS), X)
    assert [leaf.shape for leaf in jax.tree.leaves(pullback)] == [IDS.shape]


@pytest.mark.parametrize(
    ("kind", "spec", "id_spec", "sent"),
    [
        (AxisType.Explicit, P("data"), P("data"), set()),
        (AxisType.Explicit, P(None, "data"), P(), {"collective-permute"}),
        (AxisType.Explicit, P(), P(None, "data"), None),
        (AxisType.Auto, P(None, "data"), P(None, "data"), {"collective-permute"}),
    ],
)
def test_meshes(kind, spec, id_spec, sent):
    with jax.set_mesh(make_mesh(data=kind)):
        arguments = *jax.device_put((X, Y), spec), jax.device_put(IDS, id_spec)
        program = with_gradient(shift).lower(*arguments).compile()
        chex.assert_trees_all_equal(jax.device_get(program(*arguments)), expected())
    assert sent is None or set(re.findall(COLLECTIVES, program.as_text())) == sent


def test_inside_shard_map_a_replicated_clip_gets_the_gradient_of_every_device():
    with jax.set_mesh(make_mesh(data=AxisType.Auto)):
        call = jax.shard_map(shift, in_specs=(P(), P("data")), out_specs=P("data"))
        out, gradient = with_gradient(call)(X[:1], np.rint(Y), IDS)
    forward, backward = expected(X[[0] * 4], np.rint(Y))
    chex.assert_trees_all_equal(jax.device_get((out, gradient[0])), (forward, backward.sum(0)))


def test_export_with_symbolic_batch_and_time():
    batch, time = jax.export.symbolic_shape("batch, time")
    x, ids = map(jax.ShapeDtypeStruct, [(batch, time, 8), (batch, time)], [X.dtype, IDS.dtype])
    saved = jax.export.export(with_gradient(shift), platforms=("cpu", "cuda", "tpu"))(x, x, ids)
    chex.assert_trees_all_equal(saved.call(X, Y, IDS), expected())
