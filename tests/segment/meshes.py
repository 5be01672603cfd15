"""Meshes of CPU devices, and the catalogue's inputs placed on them."""

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from tests.segment.catalogue import Inputs

BY_ROWS = Inputs(P("d"), P(), P("d"), P("d"), P("d"), P("d"), P())

both_kinds = pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)


def make_mesh(kind, shape=(4,), names=("d",)):
    devices = np.array(jax.devices("cpu")[: np.prod(shape)]).reshape(shape)
    return Mesh(devices, names, axis_types=(kind,) * len(shape))


def place(inputs, mesh, specs=BY_ROWS):
    pairs = zip(inputs, specs, strict=True)
    return Inputs(*(jax.device_put(array, NamedSharding(mesh, spec)) for array, spec in pairs))
