"""Says what is installed, which back ends work, and whether they agree with XLA."""

import argparse
import functools
import platform
import statistics
import sys
import time
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jaxlib
import numpy as np

import jaxops
from jaxops._backends.cpu import CPU
from jaxops._backends.cuda import CUDA, toolchain, trial
from jaxops._backends.xla import XLA

BACKENDS = (CPU, CUDA, XLA)

_FEATURES, _ROWS_PER_SEGMENT, _REPEATS = 32, 10, 5
_TOLERANCE = 1e-4  # of the largest value


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m jaxops", description=__doc__)
    parser.add_argument(
        "--check",
        action="store_true",
        help="compare each working back end with XLA and time both; exit 1 on a difference, or if "
        "JAXOPS_CUDA=1 and the CUDA kernels cannot run",
    )
    parser.add_argument("--rows", type=int, default=200_000, help="of each call that --check makes")
    args = parser.parse_args(argv)
    if args.rows < _ROWS_PER_SEGMENT:
        parser.error(f"--rows={args.rows} is too few. Pass {_ROWS_PER_SEGMENT} or more.")

    versions = (f"{module.__name__} {module.__version__}" for module in (jaxops, jax, jaxlib, np))
    print(*versions, f"Python {platform.python_version()}", sep=", ")
    print("devices:", ", ".join(f"{d} ({d.device_kind})" for d in jax.local_devices()))
    working = []
    for backend in BACKENDS:
        with warnings.catch_warnings(action="ignore"):  # they would repeat the reason
            reason = backend.unavailable_reason()
        name = f"{backend.platform} kernels" if backend.platform else "xla"
        print(f"{name}: {f'not available: {reason}' if reason else _status(backend.platform)}")
        if backend.platform and not reason:
            working.append(backend.platform)
    if not args.check:
        return 0
    if not working:
        print("\nOnly XLA works here, so there is nothing to compare.")
    agreements = [_check(name, args.rows) for name in working]
    reason, failed_its_trial = trial.verdict()
    if is_missed := bool(reason) and CUDA.is_default():
        print(f"\nJAXOPS_CUDA=1 asks for the CUDA kernels, which cannot run: {reason}.")
    return int(is_missed or failed_its_trial or not all(agreements))


def _status(platform: str | None) -> str:
    if platform != "cuda":
        return "available"
    compiler, architecture = toolchain.compiler()
    use = (
        "the default" if CUDA.is_default() else 'used with JAXOPS_CUDA=1 or implementation="native"'
    )
    return f"available ({compiler.name}, sm_{architecture}), and {use}"


def _check(platform: str, rows: int) -> bool:
    """Prints a line for each op, with its gradient, on sorted and on unsorted ids."""
    is_cuda = platform == "cuda"
    device = (
        trial.in_use(toolchain.gpus().devices) if is_cuda else jax.local_devices(backend="cpu")
    )[0]
    rng, segments = np.random.default_rng(0), rows // _ROWS_PER_SEGMENT
    x = rng.standard_normal((rows, _FEATURES), np.float32)
    ids = rng.integers(-1, segments + 1, rows, np.int32)

    def gather(x: jax.Array, ids: jaxops.Segments, implementation: Any) -> jax.Array:
        return jaxops.gather_reduce(
            x, ids.ids[::-1], ids, weights=x[:, 0], implementation=implementation
        )

    ops: dict[str, Callable[..., jax.Array]] = {
        "segment_sum": jaxops.segment_sum,
        "segment_mean": jaxops.segment_mean,
        "segment_max": jaxops.segment_max,
        "segment_var": jaxops.segment_var,
        "segment_softmax": jaxops.segment_softmax,
        "gather_reduce": gather,
    }
    groupings = {
        "sorted": jaxops.Segments.from_unsorted(ids, segments)[0],
        "unsorted": jaxops.Segments.from_ids(ids, segments),
    }
    print(f"\n{platform} kernels against XLA: {rows} x {_FEATURES} float32, value and gradient")
    all_agree = True
    for name, op in ops.items():
        programs = [_with_gradient(op, choice) for choice in ("native", "xla")]
        for order, index in groupings.items():
            arrays = jax.device_put((x, index), device)
            (ours, our_ms), (theirs, their_ms) = (_timed(program, arrays) for program in programs)
            agrees = all(map(_agree, ours, theirs))
            all_agree &= agrees
            times = f"native {our_ms:8.3f} ms   xla {their_ms:8.3f} ms"
            print(f"  {name:16} {order:9} {'same' if agrees else 'DIFFERENT':10} {times}")
    return all_agree


_Program = Callable[[jax.Array, jaxops.Segments], Sequence[jax.Array]]


def _with_gradient(op: Callable[..., jax.Array], implementation: str) -> _Program:
    op = functools.partial(op, implementation=implementation)

    @jax.jit
    def program(x: jax.Array, ids: jaxops.Segments) -> Sequence[jax.Array]:
        out, pullback = jax.vjp(lambda x: op(x, ids), x)
        return out, *pullback(x[: len(out)])

    return program


def _timed(program: _Program, arrays: Sequence[Any]) -> tuple[Sequence[jax.Array], float]:
    """The results, and the median milliseconds of the calls after the first."""
    results, times = jax.block_until_ready(program(*arrays)), []
    for _ in range(_REPEATS):
        start = time.perf_counter()
        jax.block_until_ready(program(*arrays))
        times.append(time.perf_counter() - start)
    return results, 1e3 * statistics.median(times)


def _agree(actual: jax.Array, desired: jax.Array) -> bool:
    truth = np.asarray(desired)
    scale = np.abs(truth[np.isfinite(truth)]).max(initial=1)
    return np.allclose(np.asarray(actual), truth, rtol=0, atol=_TOLERANCE * scale)


if __name__ == "__main__":
    sys.exit(main())
