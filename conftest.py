"""Names that docstring examples use without importing them."""

import jax
import jax.numpy as jnp
import pytest

import jaxops


@pytest.fixture(autouse=True, scope="session")
def _doctest_names(doctest_namespace):
    doctest_namespace.update(jax=jax, jnp=jnp, jaxops=jaxops)
