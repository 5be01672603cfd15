"""Says, while an op is traced, what its program will run on, so that the op can pick a form.

Every form gives the same values on every platform, so a wrong guess only costs time. The guess
reads nothing but the devices, the operand's type and settings that are part of `jit`'s cache key.
"""

import enum

import jax
from jax.sharding import AbstractMesh
from jax.typing import ArrayLike

from jaxops._options import in_plain_jax


class Platform(enum.Enum):
    """What compiles an op that moves elements along an axis."""

    CPU = enum.auto()  # and each device holds the whole axis
    SPLIT_CPU = enum.auto()  # and the axis may be split among devices
    ACCELERATOR = enum.auto()
    LITERAL = enum.auto()  # Pallas or a converter, which get the plainest form

    @property
    def is_cpu(self) -> bool:
        return self in (Platform.CPU, Platform.SPLIT_CPU)


def find_platform(x: ArrayLike, axis: int) -> Platform:
    """Returns the platform of an op that moves the elements of `x` along `axis`."""
    if in_plain_jax() or _in_pallas_kernel():
        return Platform.LITERAL
    sharding = jax.typeof(x).sharding
    mesh = jax.sharding.get_abstract_mesh() if sharding.mesh.empty else sharding.mesh
    if _name(mesh) != "cpu":
        return Platform.ACCELERATOR
    if mesh.empty:
        # `in_shardings` or a sharding constraint may still split it, which its type does not show.
        split = jax.device_count("cpu") > 1
    else:
        automatic = any(mesh.shape[name] > 1 for name in mesh.auto_axes)
        split = automatic or sharding.spec.partitions[axis] is not None
    return Platform.SPLIT_CPU if split else Platform.CPU


def _name(mesh: AbstractMesh) -> str:
    if not mesh.empty and mesh.abstract_device is not None:
        return mesh.abstract_device.platform
    device = jax.default_device.value
    if device is None:
        return jax.default_backend()
    return device if isinstance(device, str) else device.platform


def _in_pallas_kernel() -> bool:
    """Pallas has no query for this, but it turns a setting off while it traces a kernel.

    A user may have turned that off too. Then `num_programs` tells, by how it fails.
    """
    if getattr(jax.config, "jax_mutable_array_checks", True):
        return False
    from jax.experimental import pallas  # which is slow to import

    try:
        pallas.num_programs(0)
    except (AssertionError, AttributeError):  # no kernel; the latter under `python -O`
        return False
    except (IndexError, ValueError):  # a kernel with no grid
        pass
    return True
