"""Checks of the kinds of argument that every op takes. `op` is the name that starts a message."""

import operator
from collections.abc import Sequence
from typing import Any, Literal, TypeVar, cast

import jax
import numpy as np
from numpy.typing import ArrayLike as ArrayLike  # which, unlike JAX's, admits nested lists

Implementation = Literal["xla", "native"]
Overflow = Literal["error", "drop"]
Ties = Literal["all", "split", "first"]

_Choice = TypeVar("_Choice", bound=str)


def as_array(op: str, name: str, value: Any) -> Any:
    """`read_array` for values that JAX computes with, which must reach it unchanged."""
    array = read_array(op, name, value)
    check_fits(op, name, array)
    return array


def read_array(op: str, name: str, value: Any) -> Any:
    """Returns a JAX array as it is, and anything else as a numeric NumPy array."""
    if isinstance(value, jax.Array):
        return value
    if hasattr(value, "__jax_array__"):  # such as an nnx.Param
        return read_array(op, name, value.__jax_array__())
    parts = _arrays_in(value)
    if any(map(np.ma.is_masked, parts)):
        raise ValueError(
            f"{op}: {name} is a NumPy masked array with masked entries, whose mask would be lost. "
            "Replace them with .filled(value), or give their rows the segment id -1."
        )
    if any(isinstance(part, jax.Array) or hasattr(part, "__jax_array__") for part in parts):
        raise TypeError(
            f"{op}: {name} is a {type(value).__name__} of JAX arrays. To treat each on its own, "
            "use jax.tree.map. To make one array of them, use jnp.stack."
        )
    is_pytree = not all(map(jax.tree_util.all_leaves, ([p] for p in parts if p is not None)))
    try:
        array = np.asarray(None if is_pytree else value)
    except (TypeError, ValueError):  # such as NumPy arrays of unequal shapes
        array, is_pytree = np.asarray(None), any(isinstance(p, np.ndarray) for p in parts)
    if array.dtype.kind in "OSUMm" or array.dtype.names:
        fix = "Convert it with jnp.asarray."
        if is_pytree:
            fix = "To treat each array of a pytree, use jax.tree.map."
        raise TypeError(
            f"{op}: {name} must be a JAX or NumPy array of numbers, got {value!r:.80}. {fix}"
        )
    return array


def spells_array(node: Any) -> bool:
    """Whether this is a list or tuple of numbers, or a list of such. Others are pytrees."""
    if type(node) not in (list, tuple) or not node:
        return False
    return np.isscalar(node[0]) or (isinstance(node, list) and spells_array(node[0]))


def fits_jax(array: Any) -> bool:
    """Whether an array survives conversion. Without `jax_enable_x64`, integers keep 32 bits."""
    if not isinstance(array, np.ndarray) or array.dtype.kind not in "iu" or array.size == 0:
        return True
    held = np.iinfo(jax.dtypes.canonicalize_dtype(array.dtype))
    return held.dtype == array.dtype or (held.min <= array.min() and array.max() <= held.max)


def check_fits(op: str, name: str, array: Any) -> None:
    if not fits_jax(array):
        raise ValueError(
            f"{op}: {name} holds integers of dtype {array.dtype} that do not fit 32 bits, to "
            "which JAX would cut them. Enable jax_enable_x64, or subtract an offset first."
        )


def as_int(op: str, name: str, value: Any, minimum: int | None = None) -> int:
    """Returns a static integer. A symbolic dimension passes unchecked."""
    if jax.export.is_symbolic_dim(value):
        return cast(int, value)
    if isinstance(value, jax.core.Tracer):
        raise TypeError(
            f"{op}: {name} must be known at trace time, got a traced value. "
            "Pass a Python int, or list it in jit's static_argnames."
        )
    try:
        number = operator.index(value)
    except TypeError:
        number = None
    if number is None or isinstance(value, bool):
        raise TypeError(f"{op}: {name} must be an integer, got {name}={value!r}. Pass an int.")
    if minimum is not None and number < minimum:
        raise ValueError(f"{op}: {name}={number} is too small. Pass {minimum} or more.")
    return number


def as_choice(op: str, name: str, value: Any, choices: Sequence[_Choice]) -> _Choice:
    """Returns the member of `choices` that `value` spells in any letter case."""
    if isinstance(value, str):
        for choice in choices:
            if value.lower() == choice.lower():
                return choice
    error = ValueError if isinstance(value, str) else TypeError
    raise error(
        f"{op}: {name}={value!r} is not known. Pass one of {', '.join(map(repr, choices))}."
    )


def as_flag(op: str, name: str, value: object) -> bool:
    if not isinstance(value, int | np.bool_ | np.integer) or value not in (0, 1):
        raise TypeError(f"{op}: {name}={value!r} is not a static boolean. Pass True or False.")
    return bool(value)


def concrete(array: Any) -> np.ndarray | None:
    """The array's values, unless they are traced or lie in other processes."""
    if isinstance(array, jax.core.Tracer):
        return None
    if isinstance(array, jax.Array) and not (
        array.is_fully_addressable or array.is_fully_replicated
    ):
        return None
    return np.asarray(jax.device_get(array))


def _arrays_in(value: object) -> list[object]:
    """The value itself or, for nested lists and tuples, whatever in them is not a Python number."""
    if not isinstance(value, list | tuple):
        return [value]
    if set(map(type, value)) <= {bool, int, float}:
        return []
    return [part for item in value for part in _arrays_in(item)]
