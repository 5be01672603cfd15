"""Which calls the C++ kernels can take, and on which they beat XLA's own code."""

import math

import jax.numpy as jnp
import numpy as np

from jaxops._backends import ffi
from jaxops._backends.cpu.dtypes import DTYPES, readable, table_dtype
from jaxops._dispatch import Context
from jaxops._kernels import (
    EdgeContraction,
    Extremum,
    Kernel,
    Rank,
    Reduction,
    SortKernel,
    Top,
)

# Up to this many values XLA wins, above all in a loop, which it compiles as one piece of code.
_TINY = 1024
# Below this many rows XLA sums as fast: the C++ splits rows among threads, not features.
_FEW = 32
# XLA fuses a broadcast into its reader. Ours wins from these sizes on: by using huge pages or,
# where fusion is unwanted, by leaving that reader a plain loop.
_STORED_BYTES = {"either": 4 << 20, "unwanted": 256 << 10}
# XLA's sort wins up to this many values, and beyond this many segments for each row.
_TINY_SORT = 8
_SPARSE = 16
# For k up to this, XLA's top-k by k passes wins on tiny inputs and very short segments.
_FEW_ROUNDS = 8


def unsupported_reason(kernel: Kernel, ctx: Context) -> str | None:
    if reason := ffi.unsupported_reason(kernel, ctx):
        return reason
    terms = _terms(kernel)
    dtype = kernel.results()[0].dtype if terms is None else terms.wide
    if readable(dtype).name not in DTYPES:
        return f"the kernels take {', '.join(DTYPES)} and narrower types, not {dtype.name}"
    if terms is not None:
        given, is_dot = terms.operands(), terms.output == "weights"
        if terms.sources is None and (is_dot or "weights" in given or "winner_weights" in given):
            return "the kernels apply weights only to rows that they gather"
        if (is_dot or terms.has_winner_mask) and not jnp.issubdtype(dtype, jnp.floating):
            return "the kernels have winner masks and dot products only for floating-point numbers"
    return None


def is_not_tiny(kernel: Kernel) -> bool:
    return kernel.ids.size * math.prod(kernel.results()[0].shape[kernel.axis + 1 :]) > _TINY


def is_faster_on_edges(kernel: EdgeContraction | Reduction) -> bool:
    terms = kernel.terms() if isinstance(kernel, Reduction) else kernel
    edges, width = kernel.ids.size, math.prod(terms.features)
    if edges * width <= _TINY:
        return False
    if terms.output == "x" and terms.sources is None and not terms.has_winner_mask:
        large = edges * width * terms.dtype.itemsize >= _STORED_BYTES.get(terms.fusion, math.inf)
        return large and readable(terms.dtype) == terms.dtype
    if terms.sources is None:
        is_sum = isinstance(kernel, EdgeContraction) and not terms.has_winner_mask
        # XLA combines narrow integers as they are.
        return readable(terms.wide) == terms.wide and not (is_sum and edges < _FEW)
    weights = terms.weights
    by_feature = terms.shape if terms.output == "weights" else getattr(weights, "shape", ())
    if math.prod(by_feature) == edges * width > edges:
        # Only plain sums have a loop for a weight on every feature, and it reads them as float32.
        dtype = terms.dtype if weights is None else weights.dtype
        if isinstance(kernel, Extremum) or terms.has_winner_mask or dtype != np.float32:
            return False
    # The C++ needs a copy of a table of another dtype, or of one that `vmap` shares while it maps
    # another of the same index. XLA needs neither.
    tables = [array for name, array in terms.operands().items() if name in ffi.TABLES]
    if any(ffi.is_shared_in_part(terms, table) for table in tables):
        return False
    return sum(t.size for t in tables if t.dtype != table_dtype(terms)) <= edges * width


def is_faster_to_order(k: SortKernel) -> bool:
    """XLA sorts slowly, but needs no sort for a few best rows, and is quick on empty segments."""
    rows = k.ids.shape[-1]
    if isinstance(k, Top) and k.count <= _FEW_ROUNDS:
        return k.x.size * k.count > 2 * _TINY and rows * k.count >= 2 * _FEW_ROUNDS * k.segments
    return k.x.size > _TINY_SORT and (isinstance(k, Rank) or k.segments <= _SPARSE * rows)


def _terms(kernel: Kernel) -> EdgeContraction | None:
    if isinstance(kernel, Reduction):
        return kernel.terms()
    return kernel if isinstance(kernel, EdgeContraction) else None
