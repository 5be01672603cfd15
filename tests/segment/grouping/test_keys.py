"""`Segments.from_keys`, on known and traced keys."""

import contextlib
import functools

import jax
import numpy as np
import pytest
from jax import export
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxops
from jaxops import Segments
from tests.segment.meshes import both_kinds, make_mesh

pytestmark = pytest.mark.usefixtures("quick_compiles")
drop_keys = functools.partial(Segments.from_keys, overflow="drop")
traced_keys = jax.jit(drop_keys, static_argnums=1)


def keys_by_loop(keys, size, mask):
    rows = [tuple(np.atleast_1d(key).tolist()) for key in keys]
    found = sorted({row for row, real in zip(rows, mask, strict=True) if real})[:size]
    ids = [
        found.index(r) if real and r in found else -1 for r, real in zip(rows, mask, strict=True)
    ]
    unused = [(-1,) * int(np.prod(keys.shape[1:]))] * (size - len(found))
    return ids, np.reshape(found + unused, (size, *keys.shape[1:]))


def assert_keys(results, keys, size, mask):
    (segments, unique), (ids, desired) = results, keys_by_loop(keys, size, mask)
    assert (segments.num_segments, segments.ids.tolist()) == (size, ids)
    np.testing.assert_array_equal(unique, desired)


@pytest.mark.parametrize("plain", [False, True], ids=["kernels", "plain"])
@pytest.mark.parametrize("shape", [(40,), (40, 3), (0, 2)], ids=str)
def test_random_keys(shape, plain):
    for seed in range(12):
        rng = np.random.default_rng(seed)
        keys = rng.choice(np.int32([-1, 0, -(2**31), 2**31 - 1, 5][: 1 + seed % 5]), shape)
        mask = rng.random(shape[0]) < seed / 10
        with jaxops.plain_jax() if plain else contextlib.nullcontext():
            assert_keys(traced_keys(keys, 4, mask=mask), keys, 4, mask)
        assert_keys(drop_keys(keys, 4, mask=mask), keys, 4, mask)
        assert_keys(
            Segments.from_keys(keys, mask=mask), keys, len(np.unique(keys[mask], axis=0)), mask
        )


def test_keys_of_other_types():
    segments, unique = Segments.from_keys(np.uint8([255, 3, 255]), 3)
    assert (segments.ids.tolist(), unique.tolist()) == ([1, 0, 1], [3, 255, -1])
    segments, unique = Segments.from_keys([2**32, 0, -(2**32), 7], mask=[1, 1, 1, 0])
    assert (segments.ids.tolist(), unique.tolist()) == ([2, 1, 0, -1], [-(2**32), 0, 2**32])
    with jax.enable_x64(True):
        segments, unique = traced_keys(np.uint64([2**63, 1, 2**63]), 2)
    assert (segments.ids.tolist(), unique.tolist()) == ([1, 0, 1], [1, 2**63])


KEYS = np.random.default_rng(0).integers(-1, 2, (4, 8, 2), np.int32)


@both_kinds
def test_sharded_keys(kind):
    keys = jax.device_put(KEYS[0], jax.NamedSharding(make_mesh(kind), P("d")))
    assert_keys(traced_keys(keys, 9, mask=keys[:, 0] < 1), KEYS[0], 9, KEYS[0, :, 0] < 1)


def test_keys_under_vmap_inside_shard_map():
    number = jax.vmap(functools.partial(drop_keys, num_segments=5))
    mesh = make_mesh(AxisType.Auto, (2,))
    segments, unique = jax.jit(jax.shard_map(number, mesh=mesh, in_specs=P("d"), out_specs=P("d")))(
        KEYS
    )
    for keys, ids, own in zip(KEYS, *jax.device_get((segments.ids, unique)), strict=True):
        assert_keys((Segments(ids, 5), own), keys, 5, [True] * 8)


def test_a_symbolic_number_of_keys():
    types = export.symbolic_args_specs((KEYS[0],), "rows, _")
    exported = export.export(jax.jit(lambda keys: drop_keys(keys, 9)))(*types)
    assert_keys(exported.call(KEYS[1]), KEYS[1], 9, [True] * 8)
