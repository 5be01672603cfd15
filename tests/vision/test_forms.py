"""The compositions that shuffle and shift become, and how one is chosen."""

import functools
import re

import jax
import numpy as np
import pytest
from jax.sharding import AbstractDevice, AbstractMesh, AxisType, Mesh

import jaxops
from jaxops._vision.platforms import Platform, find_platform
from tests.vision import reference
from tests.vision.catalogue import SHAPE, aimed
from tests.vision.reference import assert_same_bits, normal, random_bits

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


@pytest.mark.parametrize(
    ("platform", "devices", "kind", "target"),
    [
        ("cpu", 1, AxisType.Auto, Platform.CPU),
        ("cpu", 2, AxisType.Auto, Platform.SPLIT_CPU),
        ("cpu", 2, AxisType.Explicit, Platform.CPU),
        ("gpu", 1, AxisType.Auto, Platform.ACCELERATOR),
        ("tpu", 2, AxisType.Auto, Platform.ACCELERATOR),
    ],
)
def test_the_mesh_names_the_target(platform, devices, kind, target):
    with on(platform, devices, kind):
        assert find_platform(X, 0) == target


@pytest.mark.parametrize(
    ("backend", "device", "devices", "target"),
    [
        ("cpu", None, 1, Platform.CPU),
        ("cpu", None, 4, Platform.SPLIT_CPU),
        ("gpu", None, 1, Platform.ACCELERATOR),
        ("gpu", "cpu", 1, Platform.CPU),
    ],
)
def test_with_no_mesh_the_default_device_does(monkeypatch, backend, device, devices, target):
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    monkeypatch.setattr(jax, "device_count", lambda platform: devices)
    with jax.default_device(device):
        assert find_platform(X, 0) == target


def test_one_jitted_function_takes_the_form_of_each_target_in_turn():
    jitted = jax.jit(shift)
    for platform in ("cpu", "gpu", "cpu", "tpu"):
        with on(platform):
            found = names(jitted) & {"select_n", "concatenate"}
        assert found == ({"select_n"} if platform == "cpu" else {"concatenate"})


@pytest.mark.parametrize("data_format", ["NHWC", "NCHW"])
def test_on_one_cpu_the_shift_and_its_gradient_hold_no_temporary(data_format):
    def both(x, cotangent):
        call = functools.partial(jaxops.temporal_shift, seg_num=2, data_format=data_format)
        out, pullback = jax.vjp(call, x)
        return out, pullback(cotangent)

    x = normal((4, 24, 24, 24))
    with jax.set_mesh(Mesh(jax.devices("cpu")[:1], "device")):
        compiled = jax.jit(both).lower(x, x).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < x.nbytes / 8


@pytest.mark.parametrize("dtype", [np.float32, jax.numpy.bfloat16])
def test_on_one_cpu_a_channels_last_shift_is_one_pass_that_recomputes_no_neighbour(dtype):
    def layer(x, ids):
        return jaxops.temporal_shift(jax.numpy.tanh(x), None, 0.25, "NHWC", segment_ids=ids)

    with jax.set_mesh(Mesh(jax.devices("cpu")[:1], "device")):
        program = jax.jit(layer).lower(X.astype(dtype), np.arange(8) // 3).compile().as_text()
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
