"""`vmap` over any of an op's operands."""

import functools

import jax
import numpy as np
import pytest

from tests.segment import catalogue
from tests.segment.catalogue import BASIC, Inputs, make_inputs, stack

pytestmark = pytest.mark.usefixtures("quick_compiles")

GATHERS = ("gather_mean", "gather_max")
MAPPED = {
    "data": ((*BASIC, "prod", "argmax", "cumsum", "shift", "top_k", "median"), ("x", "table")),
    "ids": (
        (*BASIC, "prod", "argmax", "cumsum", "shift", "gather_max", "median", "rank"),
        ("ids",),
    ),
    "everything": (("mean", "max", "count", "gather_max", "top_k", "to_dense"), Inputs._fields),
    "sources": (GATHERS, ("sources",)),
    "weights": (GATHERS, ("weights",)),
}


def batch_over(fields, size=2, axis=0):
    """Inputs that differ only in `fields`: as a list, as one batch, and that batch's axes."""
    shared = make_inputs()
    items = [
        shared._replace(**{field: getattr(make_inputs(seed), field) for field in fields})
        for seed in range(1, size + 1)
    ]
    stacked = stack(items, functools.partial(np.stack, axis=axis))
    batch = shared._replace(**{field: getattr(stacked, field) for field in fields})
    return items, batch, Inputs(*(axis if field in fields else None for field in Inputs._fields))


@pytest.mark.parametrize("names, fields", MAPPED.values(), ids=MAPPED)
def test_vmap(names, fields, implementation):
    items, batch, axes = batch_over(fields, axis=-1 if fields == Inputs._fields else 0)
    evaluate = functools.partial(catalogue.evaluate, names, implementation=implementation)
    results = jax.jit(jax.vmap(evaluate, (axes,)))(batch)
    catalogue.assert_results(results, stack([catalogue.expected(names, item) for item in items]))


def test_vmap_over_data_inside_vmap_over_ids(implementation):
    names = ("mean", "max", "gather_sum")
    data, data_batch, data_axes = batch_over(("x", "table"))
    groupings, id_batch, id_axes = batch_over(("ids",), size=3)
    evaluate = functools.partial(catalogue.evaluate, names, implementation=implementation)
    nested = jax.vmap(jax.vmap(evaluate, (data_axes,)), (id_axes,))
    desired = [
        stack([catalogue.expected(names, item._replace(ids=grouping.ids)) for item in data])
        for grouping in groupings
    ]
    catalogue.assert_results(jax.jit(nested)(data_batch._replace(ids=id_batch.ids)), stack(desired))


def test_gradient_of_vmap_over_ids_sums_over_the_batch(implementation):
    items, batch, _ = batch_over(("ids",))

    @jax.jit
    def gradients(batch):
        def of(name):
            def loss(ids, *operands):
                inputs = batch._replace(ids=ids)
                function, _ = catalogue.as_function(name, inputs, implementation=implementation)
                return jax.numpy.sum(function(*operands) * catalogue.cotangent(name, inputs))

            def total(operands):
                return jax.vmap(lambda ids: loss(ids, *operands))(batch.ids).sum()

            return jax.grad(total)(catalogue.as_function(name, batch)[1])

        return {name: of(name) for name in BASIC}

    summed = stack([catalogue.expected(BASIC, item) for item in items], sum)
    catalogue.assert_results(gradients(batch), {name: summed[name][1:] for name in BASIC})


@pytest.mark.parametrize("fields", [("x", "table"), ("ids",)], ids=["data", "ids"])
def test_vmap_over_an_empty_batch(fields, implementation):
    items, batch, axes = batch_over(fields)
    batch = batch._replace(**{field: getattr(batch, field)[:0] for field in fields})
    evaluate = functools.partial(catalogue.evaluate, BASIC, implementation=implementation)
    desired = jax.tree.map(lambda array: array[None][:0], catalogue.expected(BASIC, items[0]))
    catalogue.assert_results(jax.jit(jax.vmap(evaluate, (axes,)))(batch), desired)
