"""Settings and fixtures shared by every test: JAX at its strictest, on four CPU devices."""

import hypothesis
import jax
import pytest

import jaxops

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")

# An example's time is mostly compilation, so deadlines and speed checks would only be noise.
hypothesis.settings.register_profile(
    "jaxops",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=25,
    suppress_health_check=[
        hypothesis.HealthCheck.too_slow,
        hypothesis.HealthCheck.function_scoped_fixture,
    ],
)
hypothesis.settings.load_profile("jaxops")


@pytest.fixture(scope="session", params=["xla", "native"])
def implementation(request):
    """Each implementation of the segment ops that can run on the default device."""
    if request.param == "native":
        if "native" not in jaxops.available_implementations():
            pytest.skip("the native kernels are not built")
        if jax.default_backend() != "cpu":
            pytest.skip("the native kernels run only on the CPU")
    return request.param


@pytest.fixture
def x64():
    """Enables 64-bit types for one test."""
    with jax.enable_x64(True):
        yield
