"""jax2onnx takes every segment op inside `plain_jax`, and onnxruntime gives the same values."""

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


@pytest.mark.parametrize("name", catalogue.ON_RECTANGLES)
def test_a_masked_batch(name):
    inputs, flat = catalogue.make_rectangle()
    run = convert(lambda *arrays: catalogue.call_on_rectangle(name, Inputs(*arrays)), *inputs)
    catalogue.assert_close(run(*inputs), catalogue.expected([name], flat)[name][0])
