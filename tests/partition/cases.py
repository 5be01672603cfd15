"""Small graphs, and meshes to split them over."""

import math
from typing import NamedTuple

import jax
import numpy as np
import pytest
from jax.sharding import AxisType

import jaxops

both_kinds = pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)


class Case(NamedTuple):
    sources: np.ndarray
    targets: np.ndarray
    num_nodes: int
    parts: int
    owners: np.ndarray | None = None

    def partition(self):
        return jaxops.partition_graph(*self[:4], owners=self.owners)


def make_mesh(kind=AxisType.Auto, **sizes):
    devices = np.array(jax.devices()[: math.prod(sizes.values())]).reshape(*sizes.values())
    return jax.sharding.Mesh(devices, tuple(sizes), (kind,) * len(sizes))


def noise(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def _cases():
    rng = np.random.default_rng(0)
    padded = rng.integers(-2, 25, (2, 90))  # out of range on both sides
    line = np.arange(22)
    hub = np.concatenate([[line, line * 0 + 9], [line * 0 + 9, line]], axis=1)
    return {
        "owners, one part empty": Case(*padded, 23, 4, rng.choice([0, 1, 3], 23)),
        "ranges": Case(*padded, 23, 4),
        "all read all": Case(*rng.integers(0, 24, (2, 900)), 24, 8),
        "a line": Case(line, line + 1, 23, 4),
        "a hub": Case(*hub, 23, 4),
        "one part": Case(*padded, 23, 1),
        "more parts than nodes": Case(*padded % 3, 3, 4),
        "no edges": Case(*padded[:, :0], 23, 4),
        "only padding": Case(*padded * 0 - 1, 23, 4),
        "no nodes": Case(*padded, 0, 4),
    }


CASES = _cases()
MIXED = CASES["owners, one part empty"]
