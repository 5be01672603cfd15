"""Every segment layer passes on `implementation`, `deterministic` and `out_sharding`."""

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh

import jaxops
from tests.layers.flavours import apply, both, create

pytestmark = pytest.mark.usefixtures("quick_compiles")

ROWS = np.arange(16, dtype=np.float32).reshape(8, 2)
IDS = np.array([0, 0, 0, 1, 1, 1, 3, 3], np.int32)
SUMS = np.array([[6, 9], [24, 27], [0, 0], [26, 28]])
MEANS = np.array([[2, 3], [8, 9], [0, 0], [13, 14]])

# For each layer: its arguments, its parameters, its input, its result and the ops it calls.
CASES = {
    "SegmentPool": ((), {}, ROWS, SUMS, ["segment_pool"]),
    "SegmentReduce": (
        (("sum", "mean"),),
        {},
        ROWS,
        np.hstack([SUMS, MEANS]),
        ["segment_sum", "segment_mean"],
    ),
    "AttentionPool": (
        (2,),
        {"kernel": np.zeros((2, 1), np.float32)},
        ROWS,
        MEANS,
        ["segment_softmax", "segment_sum"],
    ),
    "EmbeddingBag": ((8, 2), {"embedding": ROWS}, np.arange(8), MEANS, ["gather_reduce"]),
}


@both
@pytest.mark.parametrize("name", CASES)
def test_every_op_gets_the_layers_keywords(flavour, name, monkeypatch):
    arguments, params, x, _, ops = CASES[name]
    seen = {}

    def spy(op, real):
        def record(*inputs, **keywords):
            seen[op] = keywords["implementation"], keywords["deterministic"]
            return real(*inputs, **keywords)

        return record

    for op in ops:
        monkeypatch.setattr(jaxops, op, spy(op, getattr(jaxops, op)))
    layer = create(flavour, name, *arguments, implementation="xla", deterministic=True)
    if flavour == "nnx":
        layer.train()  # Sets dropout's `deterministic` to False, and must leave this one alone.
    jax.eval_shape(lambda: apply(layer, x, IDS, 4, params=params))
    assert seen == dict.fromkeys(ops, ("xla", True))


@pytest.mark.slow
@both
@pytest.mark.parametrize("name", CASES)
def test_out_sharding_on_an_explicit_mesh(flavour, name):
    arguments, params, x, expected, _ = CASES[name]
    layer, rows = create(flavour, name, *arguments), jax.P("rows")

    @jax.jit
    def call(x, ids):
        return apply(layer, x, ids, 4, params=params, out_sharding=rows)

    with jax.set_mesh(Mesh(jax.devices("cpu")[:2], ("rows",), axis_types=(AxisType.Explicit,))):
        out = call(*jax.device_put((x, IDS), rows))
    assert out.sharding.spec[0] == "rows"
    np.testing.assert_allclose(out, expected, rtol=1e-6)
