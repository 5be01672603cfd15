"""Streams that take chunks, reset and fall idle, against the causal shift of what each received."""

import functools
import re

import chex
import hypothesis
import jax
import numpy as np
import pytest
from hypothesis import strategies as st
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from jaxops import init_shift_cache, temporal_shift_step
from tests.vision.reference import (
    assert_same_bits,
    normal,
    random_bits,
    shift_each_clip,
    with_gradient,
)
from tests.vision.test_sharding import COLLECTIVES, make_mesh

pytestmark = pytest.mark.usefixtures("quick_compiles")

# Each call's frames, a lone one having no T axis, and those among them whose resets it is given.
CALLS = [
    (slice(0, 3), slice(0, 3)),
    (3, 3),
    (slice(4, 4), slice(4, 4)),
    (slice(4, 6), 4),
    (6, None),
    (slice(7, 8), None),
]
CALL_OF_FRAME, MAY_RESET = [0, 0, 0, 1, 3, 3, 4, 5], np.arange(8) < 5


def streamed(ratio, pieces, resets, active):
    cache, outs = init_shift_cache(pieces[0], ratio, data_format="NTC"), []
    for call, (piece, (_, starts)) in enumerate(zip(pieces, CALLS, strict=True)):
        out, cache = temporal_shift_step(
            piece,
            cache,
            data_format="NTC" if piece.ndim == 3 else "NC",
            reset=None if starts is None else resets[:, starts],
            active=None if active is None else active[:, call],
        )
        outs.append(out)
    return outs


@functools.cache
def compiled(ratio):
    return with_gradient(functools.partial(streamed, ratio))


@pytest.mark.parametrize(("ratio", "idles"), [(0.25, True), (1, True), (0.75, False)])
@hypothesis.given(seed=st.integers(0, 2**31))
def test_any_mix_of_calls_equals_the_causal_shift_bit_for_bit(ratio, idles, seed):
    rng = np.random.default_rng(seed)
    resets = (rng.random((3, 8)) < 0.3) & MAY_RESET
    active = rng.random((3, len(CALLS))) < (0.6 if idles else 1)
    received = active[:, CALL_OF_FRAME]
    clip, cotangent = random_bits((2, 3, 8, 4), np.float32, seed)
    clip[~received], cotangent[~received] = np.nan, 0

    pieces = ([array[:, frames] for frames, _ in CALLS] for array in (clip, cotangent))
    results = compiled(ratio)(*pieces, resets, active if idles else None)
    out, gradient = (np.hstack([np.reshape(p, (3, p.size // 12, 4)) for p in r]) for r in results)
    for row, frames in enumerate(received):
        ids = resets[row, frames].cumsum()
        for actual, source, offset in ((out, clip, -1), (gradient, cotangent, 1)):
            expected = shift_each_clip(source[row, frames], ids, [offset] * int(4 * ratio), "TC")
            assert_same_bits(actual[row, frames], expected)
    assert not gradient[~received].any()


CHUNK, CACHE = np.rint(8 * normal((4, 4, 8))), np.rint(8 * normal((4, 2), 1))
RESETS, ACTIVE = np.tri(4, k=-2, dtype=bool) ^ np.eye(4, k=1, dtype=bool), np.arange(4) % 3 > 0


def step(arrays, reset=RESETS, active=ACTIVE, data_format="NTC"):
    return temporal_shift_step(*arrays, data_format=data_format, reset=reset, active=active)


def plain_step(arrays):
    (chunk, cache), jnp = arrays, jax.numpy
    delayed = jnp.concatenate([cache[:, None], chunk[:, :-1, :2]], 1)
    out = jnp.concatenate([jnp.where(RESETS[..., None], 0, delayed), chunk[..., 2:]], 2)
    return out, jnp.where(ACTIVE[:, None], chunk[:, -1, :2], cache)


ARRAYS = CHUNK, CACHE


@functools.cache
def expected():
    return jax.device_get(with_gradient(plain_step)(ARRAYS, ARRAYS))


def test_every_mode_of_derivative_where_an_idle_streams_output_is_used():
    @jax.jit
    def results(arrays):
        linear = jax.jvp(step, (arrays,), (arrays,))[1], *jax.linear_transpose(step, arrays)(arrays)
        one_stream = with_gradient(functools.partial(step, data_format="TC"))
        mapped = jax.vmap(one_stream)(arrays, arrays, RESETS, ACTIVE)
        return with_gradient(step)(arrays, arrays), linear, mapped

    chex.assert_trees_all_equal(*results(ARRAYS), expected())


@pytest.mark.parametrize("data_format", ["TNC", "CTN"])
def test_the_cache_and_the_resets_follow_the_layouts_order(data_format):
    def arranged(array, letters):
        return array.transpose([letters.index(a) for a in data_format if a in letters])

    arrays = arranged(CHUNK, "NTC"), arranged(CACHE, "NC")
    assert_same_bits(init_shift_cache(arrays[0], data_format=data_format), 0 * abs(arrays[1]))
    out, cache = step(arrays, arranged(RESETS, "NT"), ACTIVE, data_format)
    assert_same_bits(out, arranged(expected()[0][0], "NTC"))
    assert_same_bits(cache, arranged(expected()[0][1], "NC"))


def test_one_bool_resets_only_the_first_frame_and_an_empty_chunk_passes_it_on():
    assert step((CHUNK[0], CACHE[0]), True, None, "TC")[0][:, 0].tolist() == [0, *CHUNK[0, :3, 0]]
    empty = CHUNK[0, :0]
    assert init_shift_cache(empty, data_format="TC").tolist() == [0, 0]
    assert step((empty, CACHE[0]), True, None, "TC")[1].tolist() == [0, 0]


@pytest.mark.parametrize(
    ("manual", "spec"), [(False, P("data")), (True, P("data")), (False, P(None, "data"))]
)
def test_an_explicit_mesh(manual, spec):
    call = jax.shard_map(step, out_specs=spec) if manual else step
    rows = P(spec[0])
    with jax.set_mesh(make_mesh(data=AxisType.Explicit)):
        arrays = jax.device_put(ARRAYS, (spec, rows))
        arguments = arrays, arrays, *jax.device_put((RESETS, ACTIVE), (spec, rows))
        program = with_gradient(call).lower(*arguments).compile()
        chex.assert_trees_all_equal(jax.device_get(program(*arguments)), expected())
    assert spec != rows or not re.findall(COLLECTIVES, program.as_text())


def test_export_with_a_symbolic_chunk_length():
    (time,) = jax.export.symbolic_shape("time")
    chunk, resets = map(jax.ShapeDtypeStruct, [(4, time, 8), (4, time)], [np.float32, bool])
    saved = jax.export.export(with_gradient(step))((chunk, CACHE), (chunk, CACHE), resets)
    chex.assert_trees_all_equal(saved.call(ARRAYS, ARRAYS, RESETS), expected())
