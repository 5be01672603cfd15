"""Which calls the CUDA kernels take, and whether the default may pick them."""

import functools
import math
import os

import jax
import numpy as np

from jaxops import _kernels as kernels
from jaxops._arrays import MAX_ROWS
from jaxops._backends import ffi
from jaxops._backends.cuda import rules, trial, tuning
from jaxops._backends.cuda.errors import Unusable
from jaxops._dispatch import Backend, Context
from jaxops._kernels import Count, EdgeContraction, Kernel, Reduction


def _is_default() -> bool:
    setting = os.environ.get("JAXOPS_CUDA") or "0"
    if setting not in ("0", "1"):
        raise ValueError(f"JAXOPS_CUDA={setting} is not a setting. Set it to 1 or 0, or unset it.")
    return setting == "1"


def _unsupported_reason(kernel: Kernel, ctx: Context) -> str | None:
    if reason := ffi.unsupported_reason(kernel, ctx) or unsupported_dtype_reason(kernel):
        return reason
    shapes = [a.shape for a in kernel.operands().values()] + [r.shape for r in kernel.results()]
    width = max(math.prod(shape[kernel.axis + 1 :]) for shape in shapes)
    if width > MAX_ROWS:
        return "a row has more than 2^31 - 1 features"
    # This stands here, and not in `is_faster`, so that a small call compiles and tries nothing.
    if ctx.implementation is None and kernel.ids.size * width <= tuning.TILES.small_call:
        return "the call is small"
    reason = trial.unavailable_reason() or _compile(kernel, ctx)
    if reason and _is_default():
        trial.warn(reason)
    return reason


def unsupported_dtype_reason(kernel: Kernel) -> str | None:
    match kernel:
        case Count() | EdgeContraction(output="x", sources=None):  # XLA runs any broadcast
            return None
        case EdgeContraction():
            dtype = kernel.wide
        case Reduction():
            dtype = kernel.terms().wide
        case _:
            dtype = kernel.results()[0].dtype
    if dtype != np.float32:
        return f"the CUDA kernels take {', '.join(rules.DTYPES)}, not {dtype.name}"
    return None


def _compile(kernel: Kernel, ctx: Context) -> str | None:
    """Compiles the call's variants now, while XLA can still take it. Returns why that failed."""
    types = jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype), kernel)
    try:
        jax.eval_shape(functools.partial(CUDA.compute, ctx=ctx), types)
    except Unusable as error:
        return str(error)
    return None


CUDA = Backend("cuda", "cuda", trial.unavailable_reason, _is_default)
_register = functools.partial(CUDA.register, unsupported_reason=_unsupported_reason)

_register(EdgeContraction)(rules.contraction)
_register(Count)(rules.count)
_register(kernels.Extremum)(rules.extremum)
_register(kernels.Mean)(rules.mean)
_register(kernels.Softmax, kernels.SoftmaxJacobian)(rules.softmax)
_register(kernels.Variance)(rules.variance)
