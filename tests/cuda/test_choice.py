"""When the CUDA kernels are picked, and what happens on machines where they cannot be."""

import ctypes
import functools
import types
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops._backends.cuda import library, nvrtc, toolchain, trial, tuning
from jaxops._dispatch import Context, registry
from jaxops._kernels import Grouping, Softmax, total
from tests.segment import catalogue
from tests.segment.catalogue import make_inputs

from . import emulator
from .emulator import Compiler, Machine

pytestmark = [pytest.mark.emulated, pytest.mark.usefixtures("no_card", "quick_compiles")]

INPUTS = make_inputs(width=4)
GROUPS = Grouping(ids=INPUTS.ids, segments=8)


def uses_kernels(name="sum", inputs=INPUTS, **options):
    """Runs the op and its gradient as a new program, and checks them."""
    program = jax.jit(lambda inputs: catalogue.evaluate((name,), inputs, **options))
    program = program.lower(inputs).compile()
    before = library.launch_count()
    catalogue.assert_results(program(inputs), catalogue.expected((name,), inputs))
    return library.launch_count() > before


@pytest.mark.parametrize("setting", ["", "0", "1"])
def test_the_switches(setting, monkeypatch):
    monkeypatch.setenv("JAXOPS_CUDA", setting)
    with emulator.emulating(machine := Machine()):
        assert not uses_kernels(implementation="xla")
        assert uses_kernels() == (setting == "1")
        assert bool(machine.compiler.sources) == (setting == "1")
        assert uses_kernels(implementation="native")


def test_a_small_call_stays_with_xla_and_compiles_nothing(monkeypatch):
    monkeypatch.setenv("JAXOPS_CUDA", "1")
    limit = tuning.Tiles(small_call=INPUTS.x.size)
    with emulator.emulating(machine := Machine()), mock.patch.object(tuning, "TILES", limit):
        assert not uses_kernels() and not machine.compiler.sources
        assert uses_kernels(implementation="native")
        assert uses_kernels(inputs=make_inputs(width=8))


def test_a_setting_that_means_nothing(monkeypatch):
    monkeypatch.setenv("JAXOPS_CUDA", "yes")
    with emulator.emulating(), pytest.raises(ValueError, match=r"JAXOPS_CUDA=yes.*1 or 0"):
        uses_kernels()


@pytest.mark.parametrize(
    "name, dtype, reason",
    [
        ("sum", np.float64, "not float64"),
        ("argmax", np.int32, "not int32"),
        ("rank", np.float32, "no CUDA kernel for Rank"),
        ("prod", np.float32, "no CUDA kernel for Product"),
        ("cumsum", np.float32, "no CUDA kernel for Cumsum"),
    ],
)
def test_refused_calls_go_to_xla_in_silence_or_raise(name, dtype, reason, monkeypatch, x64):
    monkeypatch.setenv("JAXOPS_CUDA", "1")
    inputs = make_inputs(dtype=dtype)
    with emulator.emulating():
        text = jax.jit(functools.partial(catalogue.call, name)).lower(inputs).as_text()
        assert library.HANDLER not in text
        with pytest.raises(ValueError, match=f'"native" cannot run here: [^;]*{reason}. Leave'):
            catalogue.call(name, inputs, implementation="native")


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_native_takes_every_step_of_the_ops_that_it_offers(dtype):
    """The shared tests would not notice a refusal, since they then run that step on XLA."""
    names = (*catalogue.REDUCTIONS, *catalogue.GATHERS, "argmax", "count", "broadcast")
    names += ("var", "std", "logsumexp", "softmax", "log_softmax")

    def others(x, table, i):
        dots = jaxops.gather_dot(x, i.sources, table, i.ids, implementation="native")
        return dots.sum() + jaxops.segment_normalize(x, i.ids, 8, implementation="native").sum()

    def program(i):
        gradients = jax.value_and_grad(others, (0, 1))(i.x, i.table, i)
        return catalogue.evaluate(names, i, implementation="native"), gradients

    with emulator.emulating():
        assert library.HANDLER in jax.jit(program).lower(make_inputs(dtype=dtype)).as_text()


@pytest.mark.parametrize("known", [total(GROUPS, INPUTS.x), Softmax.on(GROUPS, x=INPUTS.x)])
def test_a_new_kind_of_kernel_is_refused_even_if_it_extends_a_known_one(known, monkeypatch):
    monkeypatch.setenv("JAXOPS_CUDA", "1")
    kernel = type("Novel", (type(known),), {})(**vars(known))
    ctx = Context("op", platform="cuda", platforms=("cuda",))
    assert registry.choose(kernel, ctx).name == "xla"
    with pytest.raises(ValueError, match="no CUDA kernel for Novel"):
        registry.choose(kernel, ctx.replace(implementation="native"))


def test_an_export_holds_no_kernel(monkeypatch):
    monkeypatch.setenv("JAXOPS_CUDA", "1")

    def export(**options):
        program = jax.jit(lambda x: jaxops.segment_sum(x, INPUTS.ids, 8, **options))
        return jax.export.export(program, platforms=["cuda"])(INPUTS.x).mlir_module()

    with emulator.emulating():
        assert "custom_call" not in export()
        with pytest.raises(ValueError, match=r"native.*exported"):
            export(implementation="native")


def test_each_device_of_a_mesh_runs_the_kernels(monkeypatch):
    monkeypatch.setenv("JAXOPS_CUDA", "1")
    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), ("d",)), jax.P("d"))
    inputs = INPUTS._replace(x=jax.device_put(INPUTS.x, sharding))
    with emulator.emulating():
        assert uses_kernels(inputs=inputs)


def test_each_variant_is_compiled_once_whatever_the_sizes():
    with emulator.emulating(machine := Machine()):
        for rows, width in [(24, 4), (900, 64), (300, 200)]:
            assert uses_kernels(inputs=make_inputs(rows=rows, width=width), implementation="native")
    assert len(machine.compiler.sources) == 2  # reduce.cuh and join.cuh


def test_the_trial_runs_once_on_each_device():
    def launches_of_trials(devices):
        before = library.launch_count()
        with emulator.emulating(Machine(devices=devices)):
            assert trial.unavailable_reason() is trial.unavailable_reason() is None
        return library.launch_count() - before

    assert launches_of_trials(3) == 3 * launches_of_trials(1) > 0


def test_the_trial_takes_no_memory_on_gpus_that_hold_none():
    def gpu(peak):
        return mock.Mock(memory_stats=lambda: {"peak_bytes_in_use": peak})

    idle, busy, spare = gpu(0), gpu(256), gpu(0)
    assert trial.in_use([idle, busy, spare]) == [busy]
    assert trial.in_use([idle, spare]) == [idle]
    chosen = jax.devices()[1]
    spare = mock.MagicMock(memory_stats=spare.memory_stats, __eq__=lambda _, other: other is chosen)
    with jax.default_device(chosen):
        assert trial.in_use([idle, spare])[0] is spare


def test_a_gpu_that_comes_into_use_later_gets_its_trial():
    first, second = jax.devices()[:2]
    with emulator.emulating(Machine(devices=2)), mock.patch.object(trial, "_trial") as tried:
        for used in ([first], [first], [first, second]):
            with mock.patch.object(trial, "in_use", return_value=used):
                assert trial.unavailable_reason() is None
    assert tried.call_args_list == [mock.call(first), mock.call(second)]


def replacing(old, new):
    return Compiler(lambda source: source.replace(old, new))


def expect_xla_and_one_reason(reason, monkeypatch, name="sum"):
    monkeypatch.setenv("JAXOPS_CUDA", "1")
    with pytest.warns(UserWarning, match=reason) as caught:
        assert not uses_kernels(name) and not uses_kernels(name)
    assert len(caught) == 1
    with pytest.raises(ValueError, match=f'(?s)"native" cannot run here: .*{reason}'):
        uses_kernels(name, implementation="native")


def test_no_launcher(monkeypatch):
    with emulator.emulating(Machine()), mock.patch.object(library, "_PATH", None):
        expect_xla_and_one_reason("no CUDA launcher. Install", monkeypatch)


@pytest.mark.parametrize("version", [0, 11080])
def test_no_driver_or_an_old_one(version, monkeypatch):
    setting = ctypes.c_int.in_dll(emulator.driver(), "emulator_version")
    setting.value, before = version, setting.value
    try:
        with emulator.emulating(Machine()):
            expect_xla_and_one_reason("libcuda.so.1 is missing, or older", monkeypatch)
    finally:
        setting.value = before


def test_no_nvrtc(monkeypatch):
    with emulator.emulating(Machine()), mock.patch.object(nvrtc, "find", lambda major: None):
        expect_xla_and_one_reason(r"no NVRTC.*Install jax\[cuda13\]", monkeypatch)


def test_a_card_too_new_for_the_compiler(monkeypatch):
    with emulator.emulating(Machine(architecture=150)):
        expect_xla_and_one_reason("cannot compile for this card, an sm_150", monkeypatch)


@pytest.mark.parametrize("card, chosen", [(92, 90), (101, 101), (103, 100)])
def test_a_later_card_of_a_known_generation(card, chosen):
    compiler = Compiler()
    compiler.architectures = (90, 100, 101, 120)  # those of NVRTC 12.8
    with emulator.emulating(Machine(compiler, card)):
        assert toolchain.compiler()[1] == chosen


def test_cards_of_two_kinds(monkeypatch):
    cards = [types.SimpleNamespace(compute_capability=kind) for kind in ("9.0", "8.0")]
    monkeypatch.setattr(jax, "local_devices", lambda backend: cards[:1])
    assert toolchain.gpus().architecture == 90
    monkeypatch.setattr(jax, "local_devices", lambda backend: cards)
    with pytest.raises(toolchain.Unusable, match=r"8\.0, 9\.0.*CUDA_VISIBLE_DEVICES"):
        toolchain.gpus()


def test_a_variant_that_fails_to_compile(monkeypatch):
    with emulator.emulating(machine := Machine(replacing("= Term::key;", "= Term::unknown;"))):
        expect_xla_and_one_reason("failed to compile", monkeypatch, "pool_max")
        assert uses_kernels("sum")
    assert len(machine.compiler.sources) == len(set(machine.compiler.sources))


def test_an_image_that_the_driver_rejects(monkeypatch):
    compiler = Compiler()
    compiler.compile = lambda source, architecture: nvrtc.Compiled(b"\x7fELF\0\xff", "", "")
    with emulator.emulating(Machine(compiler)):
        expect_xla_and_one_reason("cuLibraryLoadData failed with CUDA error 200", monkeypatch)


def test_a_wrong_result_in_the_trial(monkeypatch):
    with emulator.emulating(Machine(replacing("own + other", "own - other"))):
        expect_xla_and_one_reason("differs from XLA's", monkeypatch)
