"""Plans and runs the collectives that bring each part its halo: the rows of others that it reads.

Every device runs one program, so a collective moves the same number of rows between all its pairs
of parts, and a pair with fewer is padded. One `all_to_all` suits parts that all read about as much
of each other. Parts with a few neighbours each get one `ppermute` for each neighbour instead.
"""

from collections import defaultdict
from collections.abc import Hashable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

# These are plain tuples, so that a pickle names no private class.
Pairs = tuple[tuple[int, int], ...]  # (sender, reader)
Rounds = tuple[tuple[int, Pairs], ...]  # for each `ppermute`, its rows and its pairs
Plan = tuple[int, Rounds]  # the rows for each pair in the `all_to_all`, or 0, and the rounds
Axes = tuple[Hashable, ...]

# Each round lengthens the program. This many still cover the 26 neighbours of a block in 3-D.
_MOST_NEIGHBOURS = 32
# One collective in place of many is worth a halo that is this many times as large.
_ALL_TO_ALL_SLACK = 1.4


def plan_exchange(counts: np.ndarray) -> tuple[Plan, np.ndarray, np.ndarray]:
    """Plans to move `counts[sender, reader]` rows between each two parts.

    Returns:
        The plan and, by `[sender, reader]`, where a pair's rows start among those that the sender
        sends and in the reader's halo.
    """
    parts, most = len(counts), int(counts.max())
    # The `all_to_all` is just wide enough to leave each part at most _MOST_NEIGHBOURS larger pairs.
    width = 0
    if parts > _MOST_NEIGHBOURS:
        width = max(int(np.sort(c)[:, -_MOST_NEIGHBOURS - 1].max()) for c in (counts, counts.T))
    rounds = _pair_off(counts, width)
    if parts * most <= _ALL_TO_ALL_SLACK * halo_size((width, rounds), parts):
        width, rounds = most, ()

    blocks = np.arange(parts) * width
    in_sent, in_halo = np.meshgrid(blocks, blocks)
    start = parts * width
    for rows, pairs in rounds:
        at = tuple(np.transpose(pairs))
        in_sent[at] = in_halo[at] = start
        start += rows
    return (width, rounds), in_sent, in_halo


def halo_size(plan: Plan, parts: int) -> int:
    """How many rows each part sends and receives, padding included."""
    width, rounds = plan
    return parts * width + sum(rows for rows, _ in rounds)


def _pair_off(counts: np.ndarray, width: int) -> Rounds:
    """Gives each pair of over `width` rows the first round in which both its parts are free.

    The largest pairs go first, so that those of one round are of about one size. Unlike a round for
    each distance between parts, this does not depend on how the parts are numbered.
    """
    senders, readers = np.nonzero(counts > width)
    # Pairs with one XOR never clash, so breaking ties by it fills the rounds.
    order = np.lexsort((senders ^ readers, -counts[senders, readers]))
    sending, reading = [0] * len(counts), [0] * len(counts)  # a bit for each round that is taken
    rounds = defaultdict(list)
    for sender, reader in zip(senders[order].tolist(), readers[order].tolist(), strict=True):
        taken = sending[sender] | reading[reader]
        first_free = ~taken & (taken + 1)
        sending[sender] |= first_free
        reading[reader] |= first_free
        rounds[first_free].append((sender, reader))
    return tuple((int(counts[pairs[0]]), tuple(pairs)) for pairs in rounds.values())


def exchange(sent: jax.Array, plan: Plan, axes: Axes) -> list[jax.Array]:
    """Sends this device's rows as planned, and returns the pieces of its halo."""
    width, rounds = plan
    sizes = [lax.axis_size(axes) * width, *(rows for rows, _ in rounds)]
    to_all, *to_one = jnp.split(sent, np.cumsum(sizes[:-1], dtype=int))
    pieces = [lax.all_to_all(to_all, axes, 0, 0, tiled=True)] if width else []
    return pieces + [_ppermute(x, axes, p) for x, (_, p) in zip(to_one, rounds, strict=True)]


def _ppermute(x: jax.Array, axes: Axes, pairs: Pairs) -> jax.Array:
    """`lax.ppermute` between parts that are numbered as `P(axes)` numbers them."""
    mesh, parts = jax.sharding.get_abstract_mesh(), np.arange(lax.axis_size(axes))
    if not set(axes) <= set(mesh.manual_axes):
        # The axis is one of `vmap`, which needs a whole permutation. Idle parts send zeros.
        idle = (np.setdiff1d(parts, busy).tolist() for busy in np.transpose(pairs))
        return lax.ppermute(x, axes, [*pairs, *zip(*idle, strict=True)])
    # `lax.ppermute` numbers devices by the order of the mesh's axes, whatever order it is given.
    ordered = tuple(name for name in mesh.axis_names if name in axes)
    devices = parts.reshape([mesh.shape[name] for name in ordered])
    device_of_part = devices.transpose([ordered.index(name) for name in axes]).ravel()
    return lax.ppermute(x, ordered, device_of_part[np.array(pairs)].tolist())
