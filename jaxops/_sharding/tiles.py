"""Reads XLA's shardings, which give only each device's tile, as specs on a mesh."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jaxops._kernels import MeshAxes
from jaxops._sharding.splitting import Spec


def decode(arrays: Sequence[tuple[Any, int]], devices: int) -> tuple[dict[str, int], list[Spec]]:
    """From each array's `HloSharding` and rank, to the sizes of a mesh's axes and specs on it.

    The sizes are prime, so this mesh refines whichever meshes the program has. An axis of an array
    that fits no such mesh is taken as whole, and XLA reshards it.
    """
    tiles = [_tiles(*array, devices) for array in arrays]
    options = {
        sizes: [[_mesh_axes(along, sizes) for along in array] for array in tiles]
        for sizes in _factorisations(devices)
    }
    sizes = min(options, key=lambda sizes: sum(spec.count(None) for spec in options[sizes]))
    specs = [tuple(names or () for names in spec) for spec in options[sizes]]
    return {f"axis{i}": size for i, size in enumerate(sizes)}, specs


def _tiles(sharding: Any, rank: int, devices: int) -> Sequence[np.ndarray]:
    """For each axis of the array, the number of the tile that each device holds."""
    if not sharding.is_tiled():
        return [np.zeros(devices, int)] * rank
    places = np.argsort(sharding.tile_assignment_devices())
    return np.unravel_index(places, sharding.tile_assignment_dimensions())[:rank]


def _mesh_axes(tiles: np.ndarray, sizes: tuple[int, ...]) -> MeshAxes | None:
    """The axes whose coordinates are the digits of each device's tile, if there are such."""
    steps = [tiles[math.prod(sizes[i + 1 :])] for i in range(len(sizes))]
    used = sorted((i for i, step in enumerate(steps) if step), key=lambda i: -steps[i])
    coordinates, number = np.unravel_index(np.arange(len(tiles)), sizes), np.zeros_like(tiles)
    for i in used:
        number = number * sizes[i] + coordinates[i]
    return tuple(f"axis{i}" for i in used) if np.array_equal(number, tiles) else None


def _factorisations(number: int) -> Iterator[tuple[int, ...]]:
    """Every order of its prime factors."""
    if number == 1:
        yield ()
    for factor in range(2, number + 1):
        if number % factor == 0 and all(factor % smaller for smaller in range(2, factor)):
            yield from ((factor, *rest) for rest in _factorisations(number // factor))
