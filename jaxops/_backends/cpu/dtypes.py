"""The dtypes in which the C++ loops read their operands."""

import jax
import numpy as np

from jaxops._arrays import accumulator, wide_type
from jaxops._backends import ffi
from jaxops._kernels import EdgeContraction

DTYPES = ("float16", "bfloat16", "float32", "float64", "int32", "int64")


def readable(dtype: np.dtype) -> np.dtype:
    """The dtype in which the loops hold values of `dtype`."""
    return dtype if dtype.name in DTYPES else wide_type(dtype)


def table_dtype(k: EdgeContraction) -> np.dtype:
    """The one dtype in which the loops read all tables: their own, if that will do."""
    own, *others = {array.dtype for name, array in k.operands().items() if name in ffi.TABLES}
    return readable(own if not others and accumulator(own) == k.wide else k.wide)


def converted(k: EdgeContraction) -> EdgeContraction:
    dtypes = dict.fromkeys(ffi.TABLES, table_dtype(k))
    dtypes |= dict.fromkeys(("weights", "winner_weights"), readable(k.wide))
    return k.replace(**{n: a.astype(dtypes[n]) for n, a in k.operands().items() if n in dtypes})


def needs_copy(k: EdgeContraction, table: jax.Array, *_: object) -> bool:
    """Whether this table has to be converted or broadcast before the loops can read it."""
    converts = table is not k.winner_edge and table.dtype != table_dtype(k)
    return converts or ffi.is_shared_in_part(k, table)
