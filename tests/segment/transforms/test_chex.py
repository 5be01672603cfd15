"""Every op through chex: its variants of a call, and its assertions on shapes, dtypes and trees."""

import functools

import chex
import jax
import numpy as np
import pytest

from tests.segment import catalogue
from tests.segment.catalogue import (
    BASIC,
    EVERY_OP,
    INTEGER,
    PER_ROW,
    ROWS,
    SEGMENTS,
    SLOTS,
    SLOTTED,
    WIDTH,
)

INPUTS = catalogue.make_inputs()
INPUTS.ids.sort()  # `segment_pool` insists on that where it can see them


def result_shape(name):
    rows = ROWS if name in PER_ROW else SEGMENTS
    if name in catalogue.OF_IDS:
        return (rows,)
    return (rows, len(SLOTS), WIDTH) if name in SLOTTED else (rows, WIDTH)


@pytest.mark.usefixtures("quick_compiles")
class TestVariants(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True, with_device=True, with_pmap=True)
    def test_every_op_gives_the_reference(self):
        # `with_device` is `with_jit` on arrays that are placed first.
        names = BASIC if self.variant.type == chex.ChexVariantType.WITH_DEVICE else EVERY_OP
        values = self.variant(lambda inputs: {name: catalogue.call(name, inputs) for name in names})
        actual = jax.device_get(values(INPUTS))
        desired = {name: out for name, (out, *_) in catalogue.expected(names, INPUTS).items()}
        chex.assert_trees_all_equal_structs(actual, desired)
        for name, out in actual.items():
            chex.assert_shape(out, result_shape(name))
            chex.assert_type(out, np.int32 if name in INTEGER else np.float32)
        chex.assert_trees_all_close(actual, desired, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("dtype", [np.float32, jax.numpy.bfloat16])
def test_each_gradient_is_shaped_and_typed_like_its_operand(dtype):
    inputs = catalogue.make_inputs(dtype=dtype)
    results = jax.eval_shape(functools.partial(catalogue.evaluate, EVERY_OP), inputs)
    for name, (_, *gradients) in results.items():
        operands = [getattr(inputs, field) for field in catalogue.operand_names(name)]
        chex.assert_trees_all_equal_shapes(gradients, operands)
        chex.assert_type(gradients, dtype)
