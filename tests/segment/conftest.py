"""Fixtures for the tests of the segment ops."""

import jax
import pytest


@pytest.fixture
def quick_compiles():
    """Halves compile time by leaving machine code unoptimised.

    It is for tests of a program's structure. Tests of rounding keep the code that users run.
    """
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", before)
