"""The compositions that shuffle and shift become, and how one is chosen."""

import re

import jax
import numpy as np
import pytest
from jax.sharding import AbstractDevice, AbstractMesh, AxisType, Mesh

import jaxops
from jaxops._vision.platforms import Platform
from tests.vision import reference
from tests.vision.catalogue import SHAPE, aimed
from tests.vision.reference import assert_same_bits, normal, random_bits, with_gradient

pytestmark = pytest.mark.usefixtures("quick_compiles")

X = normal(SHAPE)


def shift(x):
    return jaxops.temporal_shift(x, 2, 0.25, "NHWC")


def on(platform, devices=1, kind=AxisType.Auto):
    device = AbstractDevice(platform, None, platform)
    mesh = AbstractMesh((devices,), ("data",), (kind,), abstract_device=device)
    return jax.sharding.use_abstract_mesh(mesh)


def primitives(jaxpr):
    for equation in jaxpr.eqns:
        yield equation.primitive
    for inner in jax.extend.core.subjaxprs(jaxpr):
        yield from primitives(inner)


def names(function):
    return {primitive.name for primitive in primitives(jax.make_jaxpr(function)(X).jaxpr)}


@pytest.mark.parametrize("target", Platform)
def test_every_form_keeps_every_bit_in_both_modes(target):
    def all_ops(x):
        return (
            jaxops.channel_shuffle(x, 2, "NCHW"),
            jaxops.channel_shuffle(x, 3, "NHWC"),
            jaxops.temporal_shift(x, 4, 0.25, "NCHW"),
            jaxops.temporal_shift(x, 4, 0.5, "NHWC"),
            jaxops.temporal_shift(x, 1, 0.25, "NHWC", causal=True),
            jaxops.temporal_shift(x, 4, 1 / 16, "NHWC"),
        )

    def expected(x, sign):
        return (
            reference.shuffle(x, 2 if sign > 0 else 6, 1),
            reference.shuffle(x, 3 if sign > 0 else 4, 3),
            reference.shift(x, 4, [-sign] * 3 + [sign] * 3, 0, 1),
            reference.shift(x, 4, [-sign] * 6 + [sign] * 6, 0, 3),
            reference.shift(x, 1, [-sign] * 3, 0, 3),
            reference.shift(x, 4, [sign], 0, 3),
        )

    @jax.jit
    def results(x):
        call = aimed(all_ops, target)
        gradients = [jax.vjp(lambda x, i=i: call(x)[i], x)[1](x)[0] for i in range(6)]
        return *jax.jvp(call, (x,), (x,)), gradients

    x = random_bits(SHAPE, np.float32)
    for actual, sign in zip(results(x), (1, 1, -1), strict=True):
        assert_same_bits(np.stack(actual), np.stack(expected(x, sign)))


def form(function):
    (name,) = names(function) & {"select_n", "concatenate"}
    return name


def test_one_jitted_shift_takes_the_form_of_each_mesh_in_turn():
    jitted = jax.jit(shift)
    for *mesh, expected in [
        ("cpu", 1, AxisType.Auto, "select_n"),
        ("gpu", 1, AxisType.Auto, "concatenate"),
        ("cpu", 2, AxisType.Explicit, "select_n"),
        ("cpu", 2, AxisType.Auto, "concatenate"),
        ("tpu", 2, AxisType.Explicit, "concatenate"),
    ]:
        with on(*mesh):
            assert form(jitted) == expected, mesh


@pytest.mark.parametrize(
    ("backend", "device", "devices", "expected"),
    [
        ("cpu", None, 1, "select_n"),
        ("cpu", None, 4, "concatenate"),
        ("gpu", None, 1, "concatenate"),
        ("gpu", "cpu", 1, "select_n"),
    ],
)
def test_with_no_mesh_the_default_device_decides(monkeypatch, backend, device, devices, expected):
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    monkeypatch.setattr(jax, "device_count", lambda platform: devices)
    with jax.default_device(device):
        assert form(lambda x: shift(x)) == expected


def compiled_for_one_cpu(function, *arrays):
    with jax.set_mesh(Mesh(jax.devices("cpu")[:1], "device")):
        return function.lower(*arrays).compile()


@pytest.mark.parametrize(
    ("op", "size", "data_format"),
    [
        (jaxops.temporal_shift, 2, "NHWC"),
        (jaxops.temporal_shift, 2, "NCHW"),
        (jaxops.channel_shuffle, 3, "NCHW"),
        (jaxops.channel_shuffle, 2, "NHWC"),
        (jaxops.channel_shuffle, 3, "NHWC"),
    ],
)
def test_on_one_cpu_an_op_and_its_gradient_hold_no_temporary(op, size, data_format):
    x, both = normal((4, 24, 24, 24)), with_gradient(lambda x: op(x, size, data_format=data_format))
    assert compiled_for_one_cpu(both, x, x).memory_analysis().temp_size_in_bytes < x.nbytes / 8


@pytest.mark.parametrize("dtype", [np.float32, jax.numpy.bfloat16])
def test_on_one_cpu_a_channels_last_shift_does_not_recompute_the_layer_before_it(dtype):
    @jax.jit
    def layer(x, ids):
        return jaxops.temporal_shift(jax.numpy.tanh(x), None, 0.25, "NHWC", segment_ids=ids)

    program = compiled_for_one_cpu(layer, X.astype(dtype), np.arange(8) // 3).as_text()
    assert (program.count(" tanh("), program.count(" call(")) == (1, 1)


def test_a_layout_with_time_keeps_its_rank_which_tflite_limits():
    clips = X.reshape(2, 4, *SHAPE[1:])
    program = jax.jit(lambda x: jaxops.temporal_shift(x, data_format="NTHWC")).lower(clips)
    assert not re.search(r"tensor<(\d+x){6}", program.as_text())


def test_the_only_mask_is_one_row_of_channels():
    program = jax.jit(aimed(shift, Platform.CPU)).lower(X).as_text()
    masks = re.findall(r"stablehlo\.(?:iota|compare).*(tensor<\w+>)$", program, re.MULTILINE)
    assert set(masks) == {"tensor<12xi32>", "tensor<12xi1>"}


@pytest.mark.parametrize(
    ("op", "expected"),
    [
        (lambda x: jaxops.channel_shuffle(x, 3, "NHWC"), {"reshape", "transpose"}),
        (lambda x: jaxops.pixel_shuffle(x, 2, "NHWC"), {"reshape", "transpose"}),
        (shift, {"reshape", "split", "broadcast_in_dim", "concatenate"}),
    ],
    ids=["shuffle", "pixel", "shift"],
)
@pytest.mark.parametrize("dtype", [np.float32, jax.numpy.bfloat16])
def test_plain_jax_traces_the_literal_form(op, expected, dtype):
    with on("cpu"), jaxops.plain_jax():
        jaxpr = jax.make_jaxpr(op)(X.astype(dtype)).jaxpr
    assert {p.name for p in primitives(jaxpr)} - {"jit", "custom_jvp_call"} == expected
