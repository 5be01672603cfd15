"""The estimate for an H100, on programs whose cost can be worked out by hand."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from benchmarks import costs, estimate

pytestmark = pytest.mark.compilers

SIDE = 4_096
SQUARE = jax.ShapeDtypeStruct((SIDE, SIDE), np.float32)


def test_an_elementwise_kernel_costs_its_traffic():
    found = costs.on_h100(jnp.negative, SQUARE)
    assert (found.launches, found.temporaries) == (1, 0)
    assert found.microseconds == pytest.approx(2 + 2 * 4 * SIDE**2 / 3.35e6, rel=0.2)


def test_a_product_in_a_loop_costs_its_arithmetic_for_each_trip():
    found = costs.on_h100(lambda x: lax.fori_loop(0, 20, lambda _, y: y @ x, x), SQUARE)
    assert found.launches >= 20
    assert found.microseconds == pytest.approx(20 * 2 * SIDE**3 / 4e8, rel=0.2)


def test_a_scatter_costs_its_atomic_operations():
    rows, ids = (jax.ShapeDtypeStruct(*t) for t in [((10**6, 2), np.float32), ((10**6,), np.int32)])
    found = costs.on_h100(lambda x, ids: jax.ops.segment_sum(x, ids, 8), rows, ids)
    assert found.launches == 2
    assert found.microseconds == pytest.approx(2 * 2 + 30 + 2 * 1.6, abs=2)


def test_the_command_reports_launches(capsys):
    assert estimate.main(["--reports", "h100", "--cells", "molecules/sum"]) == 0
    assert "| 3 launches" in capsys.readouterr().out  # zeros, the scatter and its reader
