"""Finds the GPUs and a compiler for them, and compiles each variant once."""

import functools
import re
import threading
from collections.abc import Sequence
from typing import NamedTuple

import jax

from jaxops._backends.cuda import library, nvrtc
from jaxops._backends.cuda.errors import Unusable
from jaxops._backends.cuda.variants import Variant

_LOCK = threading.Lock()
_TEGRA = (72, 87, 101)


class Gpus(NamedTuple):
    devices: Sequence[jax.Device]
    architecture: int  # 90 for compute capability 9.0


def gpus() -> Gpus:
    try:
        devices = jax.local_devices(backend="cuda")
    except RuntimeError:
        raise Unusable(
            "JAX finds no NVIDIA GPU. That takes a card, its driver, and jax[cuda12] or jax[cuda13]"
        ) from None
    kinds = sorted({device.compute_capability for device in devices})
    if len(kinds) != 1:
        raise Unusable(
            f"the GPUs differ in compute capability ({', '.join(kinds)}). "
            "Choose those of one kind with CUDA_VISIBLE_DEVICES"
        )
    return Gpus(devices, int(re.sub(r"\D", "", kinds[0])))


@functools.cache
def compiler() -> tuple[nvrtc.Nvrtc, int]:
    """The newest compiler that suits the driver and the card, and the architecture to ask for."""
    card, driver = gpus().architecture, library.driver_version()
    if driver < min(nvrtc.MAJORS):
        raise Unusable("libcuda.so.1 is missing, or older than CUDA 12. Install NVIDIA's driver")
    names = []
    for found in filter(None, (nvrtc.find(major) for major in nvrtc.MAJORS if major <= driver)):
        # Machine code also runs on the later cards of its generation, but Tegra's only on its own.
        older = (a for a in found.architectures if a == card or (a < card and a not in _TEGRA))
        if fitting := [a for a in older if a // 10 == card // 10]:
            return found, max(fitting)
        names.append(found.name)
    if names:
        raise Unusable(
            f"{' and '.join(names)} cannot compile for this card, an sm_{card}. "
            "Install the newest jax[cuda12] or jax[cuda13] that supports it"
        )
    raise Unusable(
        f"there is no NVRTC for a driver of CUDA {driver}. "
        f"Install jax[cuda{min(driver, max(nvrtc.MAJORS))}], which brings it"
    )


def image(variant: Variant) -> library.Image:
    with _LOCK:
        outcome = _compiled(variant)
    if isinstance(outcome, str):
        raise Unusable(outcome)
    return outcome


@functools.cache
def _compiled(variant: Variant) -> library.Image | str:
    found, architecture = compiler()
    try:
        return library.Image.of(found.compile(variant.source(), architecture).cubin)
    except Unusable as error:
        return str(error)
