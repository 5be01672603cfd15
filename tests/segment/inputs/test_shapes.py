"""`axis`, ids of several dimensions, zero-size axes, and inferring the number of segments."""

import jax
import numpy as np
import pytest

import jaxops
from tests.segment import catalogue
from tests.segment.catalogue import BASIC, DISTINCT, EVERY_OP, GATHERS, PER_ROW, ROWS, make_inputs

pytestmark = pytest.mark.usefixtures("quick_compiles")

WITH_AXIS = tuple(
    name for name in EVERY_OP if name not in (*GATHERS, *catalogue.PRODUCTS, *catalogue.OF_IDS)
)


@pytest.mark.parametrize(
    "names, before, ids_shape, after, axis",
    [
        (tuple(sorted({*DISTINCT} & {*WITH_AXIS})), (2,), (4, 6), (3,), 1),
        (("top_k", "rank", "to_dense", "from_dense"), (2,), (4, 6), (3,), 1),
        (("mean", "argmax", "cumsum", "broadcast"), (2, 3), (ROWS,), (), -1),
        (("pool_max", "softmax", "broadcast"), (), (2, 3, 4), (), 0),
    ],
    ids=["2-D ids in the middle", "slots in the middle", "last axis", "ids label every axis"],
)
@pytest.mark.slow
def test_ids_label_axes_from_axis_on(names, before, ids_shape, after, axis, implementation):
    flat = make_inputs(width=int(np.prod(before + after)))

    def arrange(array):
        """Turns rows by features into the layout under test."""
        labelled = ids_shape if len(array) == ROWS else array.shape[:-1]
        array = np.moveaxis(array.reshape(-1, *before, *after), 0, len(before))
        return array.reshape(*before, *labelled, *after)

    fields = ("x", "table", "row_probe", "segment_probe")
    inputs = flat._replace(
        ids=flat.ids.reshape(ids_shape), **{name: arrange(getattr(flat, name)) for name in fields}
    )
    results = catalogue.compiled(names, axis=axis, implementation=implementation)(inputs)
    catalogue.assert_results(results, jax.tree.map(arrange, catalogue.expected(names, flat)))


def test_count_takes_ids_of_several_dimensions(implementation):
    out = jaxops.segment_count(np.int32([[0, 2], [2, -1]]), implementation=implementation)
    np.testing.assert_array_equal(out, np.int32([1, 0, 2]), strict=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    "sizes",
    [
        {"rows": 0},
        *({axis: 0} for axis in ("segments", "width")),
    ],
    ids=str,
)
def test_zero_size_axes(sizes, implementation):
    names = (*DISTINCT, "count", "top_k", "rank", "to_dense", "from_dense")
    catalogue.check(names, make_inputs(**sizes), implementation=implementation)


def test_one_row_in_one_segment(implementation):
    inputs = make_inputs(rows=1, segments=1, width=1)
    catalogue.check((*BASIC, "std", "cumsum"), inputs, implementation=implementation)


@pytest.mark.parametrize("name", [name for name in WITH_AXIS if name not in catalogue.OF_TABLE])
@pytest.mark.parametrize("ids, desired", [([0, 0, 4], 5), ([], 0)], ids=["some rows", "no rows"])
def test_num_segments_defaults_to_the_largest_id_plus_one(name, ids, desired):
    family, _, pooltype = name.partition("_")
    function = getattr(jaxops, catalogue.function_name(name))
    extra = (pooltype,) if family == "pool" else ()
    x = jax.ShapeDtypeStruct((len(ids), 2), np.float32)
    keywords = catalogue.KEYWORDS.get(name, {})
    out = jax.eval_shape(lambda x: function(x, np.int32(ids), *extra, **keywords), x)
    shape = jax.tree.leaves(out)[0].shape
    assert (shape[0], shape[-1]) == (len(ids) if name in PER_ROW else desired, 2)


def test_only_padding_infers_no_segments():
    assert jaxops.segment_sum(np.ones((2, 3), np.float32), np.int32([-1, -4])).shape == (0, 3)


def test_jax_ids_closed_over_by_jit_count_as_known():
    ids = jax.numpy.int32([0, 0, 2])
    out = jax.jit(lambda x: jaxops.segment_pool(x, ids))(np.float32([1, 2, 4]))
    np.testing.assert_array_equal(out, [3, 0, 4])


@pytest.mark.parametrize("rows, count", [(1, 2**24), (2**21, 2**25)])
def test_the_largest_count_that_is_inferred(rows, count):
    def shape(largest):
        ids = np.full(rows, largest, np.int32)
        return jax.eval_shape(lambda: jaxops.segment_count(ids)).shape

    assert shape(count - 1) == (count,)
    with pytest.raises(ValueError, match="num_segments"):
        shape(count)


def test_the_element_count_may_exceed_int32(implementation):
    x = jax.ShapeDtypeStruct((2**26, 64), np.float32)
    ids = jax.ShapeDtypeStruct((2**26,), np.int32)
    program = jax.jit(lambda x, ids: jaxops.segment_max(x, ids, 5, implementation=implementation))
    assert program.lower(x, ids).out_info.shape == (5, 64)


def test_no_rows(implementation):
    x, ids = np.zeros((0, 3), np.float32), np.zeros(0, np.int32)
    out = jaxops.segment_sum(x, ids, 2, implementation=implementation)
    np.testing.assert_array_equal(out, np.zeros((2, 3), np.float32), strict=True)
