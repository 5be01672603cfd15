"""Bounds on temporaries, read from the compiler. Nothing here is run."""

import math

import jax
import jax.numpy as jnp
import pytest

import jaxops

pytestmark = pytest.mark.usefixtures("quick_compiles")

EDGES, NODES, FEATURES = 2_000_000, 50_000, 128


def temporaries(function, *arguments):
    return jax.jit(function).lower(*arguments).compile().memory_analysis().temp_size_in_bytes


def shaped(*shape, dtype=jnp.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


@pytest.mark.parametrize("implementation", ["native"], indirect=True)
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("pooltype", ["SUM", "MEAN", "MAX"])
def test_native_pooling_holds_no_copy_of_its_input(pooltype, dtype, implementation):
    def both_passes(x, ids, cotangent):
        def pool(x):
            return jaxops.segment_pool(x, ids, pooltype, NODES, implementation=implementation)

        out, pullback = jax.vjp(pool, x)
        return out, pullback(cotangent)

    x, ids = shaped(EDGES, FEATURES, dtype=dtype), shaped(EDGES, dtype=jnp.int32)
    size = temporaries(both_passes, x, ids, shaped(NODES, FEATURES, dtype=dtype))
    assert size < math.prod(x.shape) * x.dtype.itemsize / 4


@pytest.mark.parametrize(
    "reduce, ties, weight_shape",
    [
        ("sum", "split", None),
        ("mean", "split", (EDGES,)),
        ("sum", "split", (EDGES, 4)),
        ("max", "split", (EDGES,)),
        ("min", "first", None),
    ],
    ids=["sum", "weighted mean", "heads", "weighted max", "first min"],
)
def test_the_gradient_of_gather_reduce_holds_no_row_per_edge(
    reduce, ties, weight_shape, implementation
):
    def loss(x, weights, sources, ids):
        options = {"reduce": reduce, "ties": ties, "implementation": implementation}
        return (jaxops.gather_reduce(x, sources, ids, NODES, weights=weights, **options) ** 2).sum()

    x, indices = shaped(NODES, 4, FEATURES // 4), shaped(EDGES, dtype=jnp.int32)
    weights = None if weight_shape is None else shaped(*weight_shape)
    size = temporaries(jax.grad(loss, (0, 1)), x, weights, indices, indices)
    assert size < EDGES * FEATURES * 4 / 8
