"""What each of JAX's primitives does with the axes of its operands."""

from collections.abc import Iterable, Mapping
from typing import Any

from jaxops._kernels.multilinear import Multilinear

# These work on the last two axes. Any before those are a batch.
_ON_MATRICES = {
    *("cholesky", "eig", "eigh", "geqp3", "geqrf", "hessenberg", "householder_product", "lu"),
    *("ormqr", "qr", "schur", "svd", "tridiagonal", "tridiagonal_solve"),
}
_ON_EACH_KEY = {"random_clone", "random_fold_in", "random_seed", "random_unwrap", "random_wrap"}


def result_axis(eqn: Any, operand: int, axis: int, iotas: Mapping[int, int]) -> int | None:
    """Which axis of the results an operand's axis becomes, or `None` if it is combined away.

    A primitive that is not listed, such as an elementwise one, keeps its axes where they are.
    `iotas` pairs axes of an indexed array with axes of the indices that only count along them.
    """
    name, p, rank = eqn.primitive.name, eqn.params, eqn.invars[operand].aval.ndim
    match name:
        case "broadcast_in_dim":
            return p["broadcast_dimensions"][axis]
        case "transpose":
            return p["permutation"].index(axis)
        case "stack":
            return axis + (axis >= p["axis"])
        case "all_gather" if not p["tiled"]:
            return axis + (axis >= p["all_gather_dimension"])
        case "unstack":
            return _without([p["axis"]], axis)
        case "squeeze" | "reduce":
            return _without(p["dimensions"], axis)
        case _ if name.startswith(("reduce_", "argm")) and "axes" in p:
            return _without(p["axes"], axis)
        case "dot_general":
            return _of_product(eqn, operand, axis)
        case "conv_general_dilated":
            return _of_convolution(eqn, operand, axis)
        case "gather":
            return _of_gather(eqn, operand, axis, iotas)
        case _ if name.startswith("scatter"):
            return _of_scatter(eqn, operand, axis, iotas)
        case "triangular_solve" if operand == 1:
            return None if axis == rank - 1 - p["left_side"] else axis
        case "tridiagonal_solve" if operand < 3:  # the diagonals
            return axis if axis < rank - 1 else None
        case _ if name in _ON_MATRICES or name == "triangular_solve":
            return axis if axis < rank - 2 else None
        case "jaxops_chunks":
            return axis if axis < eqn.invars[0].aval.ndim - 1 else None
        case _ if name.startswith("jaxops_") and "tree" in p:
            return _of_kernel(eqn, operand, axis)
    return axis


def reordered_axes(eqn: Any, shape: tuple[int, ...], iotas: Mapping[int, int]) -> Iterable[int]:
    """The axes of a result along which the primitive treats each place in its own way."""
    name, p, rank = eqn.primitive.name, eqn.params, len(shape)
    match name:
        case "cumsum" | "cumprod" | "cummax" | "cummin" | "cumlogsumexp" | "top_k" | "stack":
            return [p["axis"]]
        case "iota" | "sort":
            return [p["dimension"]]
        case "approx_top_k":
            return [p["reduction_dimension"] % rank]
        case "rev":
            return p["dimensions"]
        case "fft":
            return range(rank - len(p["fft_lengths"]), rank)
        case "pad":
            return [i for i, widths in enumerate(p["padding_config"]) if any(widths)]
        case "dynamic_update_slice":
            return [i for i, size in enumerate(eqn.invars[1].aval.shape) if size != shape[i]]
        case "rng_bit_generator":
            return range(rank)
        case _ if name.startswith("random_") and name not in _ON_EACH_KEY:  # it draws from a key
            return range(eqn.invars[0].aval.ndim, rank)
        case _ if name.startswith("scatter"):
            return set(p["dimension_numbers"].scatter_dims_to_operand_dims) - set(iotas)
        case _ if "window_dimensions" in p:
            windows = zip(p["window_dimensions"], p["padding"], strict=True)
            return [i for i, (size, widths) in enumerate(windows) if size != 1 or any(widths)]
    return []


def _without(removed: Iterable[int], axis: int) -> int | None:
    return None if axis in removed else axis - sum(other < axis for other in removed)


def _of_product(eqn: Any, operand: int, axis: int) -> int | None:
    summed, batch = eqn.params["dimension_numbers"]
    if axis in batch[operand]:
        return batch[operand].index(axis)
    free = _without([*summed[operand], *batch[operand]], axis)
    before = eqn.invars[0].aval.ndim - len(summed[0]) if operand else len(batch[0])
    return None if free is None else before + free


def _of_convolution(eqn: Any, operand: int, axis: int) -> int | None:
    """Each spec lists the batch (of a kernel, its output features), the features, then space."""
    p, kernel = eqn.params, eqn.invars[1].aval.shape
    specs = p["dimension_numbers"]
    role = specs[operand].index(axis)
    if role == 0:
        return specs.out_spec[operand]
    if operand == 0 and role == 1:  # `vmap` over kernels makes a group of features for each
        return specs.out_spec[1] if kernel[specs.rhs_spec[1]] == 1 else None
    is_pointwise = operand == 0 and kernel[specs.rhs_spec[role]] == 1
    return specs.out_spec[role] if is_pointwise and not any(p["padding"][role - 2]) else None


def _of_gather(eqn: Any, operand: int, axis: int, iotas: Mapping[int, int]) -> int | None:
    n = eqn.params["dimension_numbers"]
    batch = [i for i in range(eqn.outvars[0].aval.ndim) if i not in n.offset_dims]
    paired = dict(zip(n.operand_batching_dims, n.start_indices_batching_dims, strict=True))
    if operand == 1:
        return batch[axis] if axis < len(batch) else None
    if axis in (paired := paired | dict(iotas)):
        return batch[paired[axis]]
    kept = _without([*n.collapsed_slice_dims, *n.operand_batching_dims], axis)
    return None if kept is None else n.offset_dims[kept]


def _of_scatter(eqn: Any, operand: int, axis: int, iotas: Mapping[int, int]) -> int | None:
    n = eqn.params["dimension_numbers"]
    if operand == 0:
        return axis
    if operand == 2 and axis in n.update_window_dims:
        skipped = (*n.inserted_window_dims, *n.operand_batching_dims)
        window = [i for i in range(eqn.outvars[0].aval.ndim) if i not in skipped]
        return window[n.update_window_dims.index(axis)]
    paired = dict(zip(n.scatter_indices_batching_dims, n.operand_batching_dims, strict=True))
    paired |= {of_indices: own for own, of_indices in iotas.items()}
    return paired.get(_without(n.update_window_dims, axis) if operand == 2 else axis)


def _of_kernel(eqn: Any, operand: int, axis: int) -> int | None:
    """Of jaxops's kernels, only the products compute each row on its own."""
    kernel = eqn.params["tree"].unflatten([var.aval for var in eqn.invars])
    field, like = list(kernel.operands().items())[operand]
    name, names = kernel.axes(field, like.ndim)[axis], kernel.axes(None, eqn.outvars[0].aval.ndim)
    is_kept = axis != kernel.axis or (name == "edges" and isinstance(kernel, Multilinear))
    return names.index(name) if name and is_kept and name in names else None
