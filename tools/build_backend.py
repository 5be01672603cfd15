"""scikit-build-core's build back end, which leaves CMake out where it has no kernels to build.

CMake fails without a build tool before it reads any option. An override in pyproject.toml can test
for neither a build tool nor `JAXOPS_KERNELS`, and one for a failed build would hide compile errors.
"""

import importlib.util
import os
import shutil
import sys
from collections.abc import Callable
from typing import Any

from scikit_build_core import build
from scikit_build_core.build import build_sdist, get_requires_for_build_sdist  # noqa: F401

Settings = dict[str, Any]
_NO_CMAKE = {"wheel.cmake": "false"}


def get_requires_for_build_wheel(config_settings: Settings | None = None) -> list[str]:
    return build.get_requires_for_build_wheel(_as_asked(config_settings))


def get_requires_for_build_editable(config_settings: Settings | None = None) -> list[str]:
    return build.get_requires_for_build_editable(_as_asked(config_settings))


def _as_asked(settings: Settings | None) -> Settings:
    settings = settings or {}
    kernels = str(settings.get("cmake.define.JAXOPS_KERNELS", "ON")).upper()
    return settings | _NO_CMAKE if kernels in ("OFF", "0", "NO", "N", "FALSE") else settings


def _has_build_tools() -> bool:
    def found(variable: str, *names: str) -> bool:
        if path := os.environ.get(variable):
            return bool(shutil.which(path))
        return any(shutil.which(name) or importlib.util.find_spec(name) for name in names)

    ninja, make = ("ninja", "ninja-build", "samu"), ("make", "gmake")
    tools = {"Ninja": ninja, "Unix Makefiles": make}.get(os.getenv("CMAKE_GENERATOR", ""))
    has_cmake = found("CMAKE_EXECUTABLE", "cmake", "cmake3")
    return has_cmake and found("CMAKE_MAKE_PROGRAM", *(tools or ninja + make))


def _with_tools_at_hand(hook: Callable[..., str]) -> Callable[..., str]:
    """Wraps a hook that runs after the installer has fetched CMake and Ninja, if it fetches any."""

    def run(
        directory: str, config_settings: Settings | None = None, *args: Any, **kwargs: Any
    ) -> str:
        settings = _as_asked(config_settings)
        if not _has_build_tools():
            print(
                "jaxops gets no compiled kernels without CMake, and Ninja or Make.", file=sys.stderr
            )
            settings = settings | _NO_CMAKE
        return hook(directory, settings, *args, **kwargs)

    return run


prepare_metadata_for_build_wheel = _with_tools_at_hand(build.prepare_metadata_for_build_wheel)
prepare_metadata_for_build_editable = _with_tools_at_hand(build.prepare_metadata_for_build_editable)
build_wheel = _with_tools_at_hand(build.build_wheel)
build_editable = _with_tools_at_hand(build.build_editable)
