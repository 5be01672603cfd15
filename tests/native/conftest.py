import os
import pathlib
import shutil
import subprocess
import sys

import jax
import pytest

import jaxops

ROOT = pathlib.Path(__file__).parents[2]


@pytest.fixture
def native():
    if "native" not in jaxops.available_implementations() or jax.default_backend() != "cpu":
        pytest.skip("needs the native kernels, and the CPU as the default device")


@pytest.fixture
def python():
    """Runs Python in a process of its own, and returns what it printed."""

    def run(*arguments, cwd=ROOT, **environment):
        command, environment = [sys.executable, *arguments], {**os.environ, **environment}
        done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run


@pytest.fixture
def unbuilt_copy(tmp_path):
    """A directory with the package, less its compiled kernels, and the tests."""
    for name in ("jaxops", "tests"):
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("*.so"))
    return tmp_path
