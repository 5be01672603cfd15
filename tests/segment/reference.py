"""The segment ops and their gradients as float64 NumPy loops, one segment at a time.

`op` is a function's name without `segment_`. Data is `(rows, ...)` and ids are `(rows,)`.
"""

import numpy as np

PER_ROW = ("normalize", "softmax", "log_softmax", "cumsum", "decayed", "rank", "shift")
# Ops that only choose rows, and perhaps blend two of them.
CHOOSING = ("top_k", "quantile", "median", "first", "last", "to_dense")

# What an empty segment gets or, for a per-row op, a padding row. Zero where not listed.
_UNTOUCHED = {
    "prod": 1.0,
    "max": -np.inf,
    "min": np.inf,
    "logsumexp": -np.inf,
    "log_softmax": -np.inf,
    "argmax": -1.0,
    "argmin": -1.0,
    "rank": -1.0,
}


def members(ids, num_segments):
    """Maps each segment that is not empty to its rows, in order."""
    rows = {}
    for row, segment in enumerate(np.asarray(ids).tolist()):
        if 0 <= segment < num_segments:
            rows.setdefault(segment, []).append(row)
    return {segment: np.array(found) for segment, found in rows.items()}


@np.errstate(all="ignore")
def value(op, data, ids, num_segments, *, fill_value=None, **options):
    """The result of `segment_<op>`. `options` are its keywords. Of two results, it is the first."""
    data = np.asarray(data, np.float64)
    length = len(data) if op in PER_ROW else num_segments
    like = ("max" if options.get("largest", True) else "min") if op == "top_k" else op
    fill = _UNTOUCHED.get(like, 0.0) if fill_value is None else fill_value
    if op in CHOOSING:
        return _chosen_value(op, data, ids, num_segments, fill, options)
    out = np.full((length, *data.shape[1:]), fill, np.float64)
    for segment, rows in members(ids, num_segments).items():
        result = _value(op, data[rows], fill=fill, **options)
        out[rows if op in PER_ROW else segment] = rows[result] if "arg" in op else result
    return out


@np.errstate(all="ignore")
def gradient(op, data, ids, num_segments, cotangent, **options):
    """The pullback of `cotangent` to the data. `options` are the op's keywords."""
    data, cotangent = np.asarray(data, np.float64), np.asarray(cotangent, np.float64)
    out = np.zeros_like(data)
    for segment, rows in members(ids, num_segments).items():
        own = cotangent[rows if op in PER_ROW else segment]
        if op in CHOOSING:
            for picks, share in _choices(op, data[rows], **options):
                slots = own[: len(picks)] if own.ndim == data.ndim else own[None]
                index = (rows[picks], *np.indices(picks.shape)[1:])
                np.add.at(out, index, np.where(np.isnan(share), 0, share * slots))
        else:
            out[rows] = _gradient(op, data[rows], own, **options)
    return out


def top_rows(data, ids, num_segments, k, largest=True):
    """The second result of `segment_top_k`."""
    out = np.full((num_segments, k, *data.shape[1:]), -1)
    for segment, rows in members(ids, num_segments).items():
        out[segment, : len(rows)] = rows[order(data[rows], largest)[:k]]
    return out


def order(rows, descending=False):
    """A stable argsort along axis 0, with NaN first."""
    if rows.dtype.kind in "biu":
        return np.argsort(~rows if descending else rows, axis=0, kind="stable")
    rows = np.asarray(rows, np.float64)
    return np.lexsort((-rows if descending else rows, ~np.isnan(rows)), axis=0)


def positions(ids, num_segments):
    """The result of `segment_positions`."""
    out = np.full(len(ids), -1)
    for rows in members(ids, num_segments).values():
        out[rows] = range(len(rows))
    return out


def from_dense(dense, ids):
    """The result of `segment_from_dense`. Its gradient is `value("to_dense", ...)`."""
    out = np.zeros((len(ids), *dense.shape[2:]))
    for segment, rows in members(ids, len(dense)).items():
        out[rows[: dense.shape[1]]] = dense[segment, : len(rows)]
    return out


def count(ids, num_segments):
    """The result of `segment_count`."""
    return value("sum", np.ones(len(ids)), ids, num_segments)


def broadcast(values, ids):
    """The result of `segment_broadcast`. Its gradient is `value("sum", ...)`."""
    values = np.asarray(values, np.float64)
    out = np.zeros((len(ids), *values.shape[1:]))
    for segment, rows in members(ids, len(values)).items():
        out[rows] = values[segment]
    return out


@np.errstate(all="ignore")
def gather_reduce(x, sources, ids, num_segments, *, reduce="sum", weights=None, fill_value=0):
    """The result of `gather_reduce`."""
    rows, scale, ids = edges(x, sources, ids, weights)
    return value(reduce, scale * rows, ids, num_segments, fill_value=fill_value)


@np.errstate(all="ignore")
def gather_reduce_gradient(
    x, sources, ids, num_segments, cotangent, *, reduce="sum", weights=None, ties="split"
):
    """The pullback of `cotangent` to `x` and to `weights`, which is `None` without weights."""
    rows, scale, ids = edges(x, sources, ids, weights)
    of_edges = gradient(reduce, scale * rows, ids, num_segments, cotangent, ties=ties)
    real = (ids >= 0) & (ids < num_segments)
    of_x = value("sum", (scale * of_edges)[real], np.asarray(sources)[real], len(x))
    if weights is None:
        return of_x, None
    of_weights = (rows * of_edges).sum(tuple(range(np.ndim(weights), rows.ndim)))
    of_weights[~real] = 0
    return of_x, of_weights


@np.errstate(all="ignore")
def dot(x, y, cotangent, sources, targets):
    """The result of `gather_dot`, and the pullback of `cotangent` to both tables."""
    sources, targets = np.asarray(sources), np.asarray(targets)
    real = (sources >= 0) & (sources < len(x)) & (targets >= 0) & (targets < len(y))
    i, j = sources[real], targets[real]
    a, b, c = (np.asarray(v, np.float64) for v in (x[i], y[j], cotangent[real][..., None]))
    out = np.zeros(cotangent.shape)
    out[real] = (a * b).sum(-1)
    of_x, of_y = value("sum", c * b, i, len(x)), value("sum", c * a, j, len(y))
    return out, of_x, of_y


@np.errstate(all="ignore")
def matmul(x, matrices, cotangent, ids):
    """The result of `segment_matmul`, and the pullback of `cotangent` to both operands."""
    out, of_x, of_matrices = (np.zeros(array.shape) for array in (cotangent, x, matrices))
    for segment, rows in members(ids, len(matrices)).items():
        a, m, c = (np.asarray(v, np.float64) for v in (x[rows], matrices[segment], cotangent[rows]))
        out[rows], of_x[rows], of_matrices[segment] = a @ m, c @ m.T, a.T @ c
    return out, of_x, of_matrices


def edges(x, sources, ids, weights):
    """A row and a broadcastable weight for each edge, and ids with bad sources as padding."""
    rows = broadcast(x, sources)
    scale = np.ones(len(rows)) if weights is None else np.asarray(weights, np.float64)
    scale = scale.reshape(scale.shape + (1,) * (rows.ndim - scale.ndim))
    sources = np.asarray(sources)
    ids = np.where((sources >= 0) & (sources < len(x)), np.asarray(ids).astype(np.int64), -1)
    return rows, scale, ids


def _chosen_value(op, data, ids, num_segments, fill, options):
    slots = options.get("k", options.get("max_length"))
    out = np.full((num_segments, 1 if slots is None else slots, *data.shape[1:]), fill, np.float64)
    for segment, rows in members(ids, num_segments).items():
        choices = _choices(op, data[rows], **options)
        terms = (share * np.take_along_axis(data[rows], picks, 0) for picks, share in choices)
        out[segment, : len(rows)] = sum(terms)
    return out[:, 0] if slots is None else out


def _choices(op, rows, k=None, largest=True, max_length=None, q=0.5, method="linear"):
    """Pairs of rows, as `(slots, *features)`, and their share in the result: NaN if it is NaN."""
    if op == "top_k":
        return [(order(rows, largest)[:k], 1.0)]
    if op in ("first", "last", "to_dense"):
        part = {"first": slice(1), "last": slice(-1, None), "to_dense": slice(max_length)}[op]
        return [(np.indices(rows.shape)[0][part], 1.0)]
    low, beyond = divmod(q * (len(rows) - 1), 1)
    shares = {"linear": beyond, "lower": 0, "higher": 1, "midpoint": 0.5, "nearest": beyond > 0.5}
    share = float(shares[method]) if beyond else 0
    ordered, whole = order(rows), np.where(np.isnan(rows).any(axis=0), np.nan, 1)
    pairs = ((int(low), 1 - share), (int(low) + 1, share))
    return [(ordered[place : place + 1], part * whole) for place, part in pairs if part]


def _value(op, rows, ddof=0, reverse=False, descending=False, decay=None, shift=1, fill=0):
    match op:
        case "shift":
            out = np.full_like(rows, fill)
            for i in range(len(rows)):
                if 0 <= i - shift < len(rows):
                    out[i] = rows[i - shift]
            return out
        case "rank":
            return np.argsort(order(rows, descending), axis=0)
        case "sum" | "prod" | "mean" | "max" | "min" | "argmax" | "argmin":
            return getattr(np, op)(rows, axis=0)
        case "var" | "std":
            return getattr(np, op)(rows, axis=0, ddof=ddof) if len(rows) > ddof else 0
        case "normalize":
            if len(rows) <= ddof:
                return np.zeros_like(rows)
            return (rows - rows.mean(axis=0)) / np.sqrt(_value("var", rows, ddof) + 1e-5)
        case "logsumexp":
            return np.logaddexp.reduce(rows, axis=0)
        case "log_softmax":
            total = _value("logsumexp", rows)
            return np.where(total == -np.inf, -np.inf, rows - total)
        case "softmax":
            return np.exp(_value("log_softmax", rows))
        case "cumsum":
            return np.cumsum(rows[::-1], axis=0)[::-1] if reverse else np.cumsum(rows, axis=0)
        case "decayed":
            out = rows[::-1].copy() if reverse else rows.copy()
            for i in range(1, len(out)):
                out[i] += decay * out[i - 1]
            return out[::-1] if reverse else out
    raise KeyError(op)


def _gradient(op, rows, cotangent, ties="split", ddof=0, reverse=False, decay=None, shift=1):
    match op:
        case "shift":
            return _value(op, cotangent, shift=-shift)
        case "sum":
            return cotangent
        case "mean":
            return cotangent / len(rows)
        case "prod":
            others = [np.delete(rows, i, axis=0).prod(axis=0) for i in range(len(rows))]
            return cotangent * np.array(others)
        case "max" | "min":
            wins = (rows == _value(op, rows)) | np.isnan(rows)
            if ties == "first":
                wins &= np.cumsum(wins, axis=0) == 1
            return np.where(wins, cotangent / (wins.sum(axis=0) if ties == "split" else 1), 0)
        case "var":
            if len(rows) <= ddof:
                return np.zeros_like(rows)
            return cotangent * 2 * (rows - rows.mean(axis=0)) / (len(rows) - ddof)
        case "std":
            std = _value("std", rows, ddof)
            return np.where(std == 0, 0, _gradient("var", rows, cotangent, ddof=ddof) / (2 * std))
        case "normalize":
            out = _value(op, rows)
            free = cotangent - cotangent.mean(axis=0) - out * (out * cotangent).mean(axis=0)
            return free / np.sqrt(rows.var(axis=0) + 1e-5)
        case "logsumexp":
            return cotangent * _value("softmax", rows)
        case "softmax":
            shares = _value("softmax", rows)
            return shares * (cotangent - (shares * cotangent).sum(axis=0))
        case "log_softmax":
            full = cotangent - _value("softmax", rows) * cotangent.sum(axis=0)
            return np.where((rows == -np.inf).all(axis=0), 0, full)
        case "cumsum" | "decayed":
            return _value(op, cotangent, reverse=not reverse, decay=decay)
    raise KeyError(op)
