"""jax2onnx takes every segment op inside `plain_jax`, and onnxruntime gives the same values."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.segment import catalogue, reference
from tests.segment.catalogue import EVERY_OP, Inputs, make_inputs

pytestmark = pytest.mark.onnx


def convert(function, *arrays):
    import jax2onnx
    import onnxruntime

    with jaxops.plain_jax():
        model = jax2onnx.to_onnx(function, list(arrays))
    session = onnxruntime.InferenceSession(model.SerializeToString())
    names = [entry.name for entry in session.get_inputs()]
    return lambda *arrays: session.run(None, dict(zip(names, arrays, strict=True)))[0]


@pytest.mark.parametrize("name", EVERY_OP)
def test_every_op(name):
    run = convert(lambda *arrays: catalogue.call(name, Inputs(*arrays)), *make_inputs())
    inputs = make_inputs(seed=1)
    inputs.x[inputs.ids < 0] = inputs.weights[inputs.ids < 0] = np.nan
    if "softmax" not in name and name != "logsumexp":
        inputs.x[1, 0] = np.nan
    catalogue.assert_close(run(*inputs), catalogue.expected([name], inputs)[name][0])


def test_a_later_axis():
    x, _, _, ids, *_ = make_inputs()
    run = convert(lambda x, ids: jaxops.segment_mean(x, ids, 8, axis=1), x.T, ids)
    catalogue.assert_close(run(x.T.copy(), ids).T, reference.value("mean", x, ids, 8))


def test_segments_from_lengths_and_a_weighted_mean():
    def means(x, sources, weights, lengths):
        bags = jaxops.Segments.from_lengths(lengths, 3)
        return jaxops.gather_reduce(x, sources, bags, reduce="weighted_mean", weights=weights)

    arrays = np.float32([2, 6]), np.int32([0, 1, 1]), np.float32([1, 3, 2]), np.int32([2, 0, 1])
    np.testing.assert_array_equal(convert(means, *arrays)(*arrays), [5, 0, 6])


def test_segments_from_keys():
    def counts(keys):
        segments, unique = jaxops.Segments.from_keys(keys, 3)
        return jaxops.segment_count(segments)[:, None] * unique

    keys = np.int32([[4, -2], [-3, 1], [4, -2]])
    np.testing.assert_array_equal(convert(counts, keys)(keys), [[-3, 1], [8, -4], [0, 0]])


def test_a_packed_batch_with_masked_turns():
    def answers(x, ids, is_answer):
        documents = jaxops.Segments.from_packed(ids, 2, padding=0, overflow="drop")
        predicts_answer = jaxops.segment_shift(is_answer, documents, shift=-1)
        return jaxops.segment_sum(x, documents.where(predicts_answer))

    x, ids = np.float32([[1, 2, 4, 8], [16, 32, 64, 128]]), np.int32([[1, 1, 1, 0], [1, 1, 2, 2]])
    arrays = x, ids, np.array([[0, 1, 1, 1], [1, 0, 1, 1]], bool)
    np.testing.assert_array_equal(convert(answers, *arrays)(*arrays), [3, 0, 0, 64])


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("max", [1, 0, 1, 0]),
        ("min", [0, 0, 1, 1]),
        ("first", [0, 0, 1, 0]),
        ("last", [1, 0, 1, 0]),
        ("argmax", [1, 2, 4, -1]),
        ("shift", [0, 0, 0, 0, 0, 1]),
    ],
)
def test_boolean_data(name, expected):
    op = functools.partial(getattr(jaxops, f"segment_{name}"), num_segments=4)
    arrays = np.array([0, 1, 0, 1, 1, 1], bool), np.int32([0, 0, 1, -1, 2, 2])
    np.testing.assert_array_equal(convert(op, *arrays)(*arrays), expected)


def test_the_variance_of_integers():
    arrays = np.int32([1, 5, -(2**30), 2**30]), np.int32([0, 0, 1, 1])
    run = convert(functools.partial(jaxops.segment_var, num_segments=2), *arrays)
    np.testing.assert_array_equal(run(*arrays), [4, 2.0**60])


@pytest.mark.parametrize("edges", [3, "edges"])
def test_a_function_of_an_edge_with_weights_and_booleans(edges):
    def layer(x, sources, targets, is_kept):
        def message(source, _, is_kept):
            return jnp.where(is_kept[:, None], jnp.matmul(source, np.float32([[1], [10]])), 0)

        return jaxops.gather_map_reduce(
            message, sources, targets, 2, source_data=x, edge_data=is_kept
        )

    x, *columns = (
        np.float32([[1, 2], [3, 4]]),
        np.int32([0, 1, 1]),
        np.int32([1, 1, 0]),
        np.array([1, 1, 0], bool),
    )
    run = convert(layer, x, *(jax.ShapeDtypeStruct((edges,), a.dtype) for a in columns))
    np.testing.assert_array_equal(run(x, *columns), [[0], [64]])


@pytest.mark.parametrize("name", catalogue.ON_RECTANGLES)
def test_a_masked_batch(name):
    inputs, flat = catalogue.make_rectangle()
    run = convert(lambda *arrays: catalogue.call_on_rectangle(name, Inputs(*arrays)), *inputs)
    catalogue.assert_close(run(*inputs), catalogue.expected([name], flat)[name][0])
