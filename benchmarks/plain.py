"""What a user of plain JAX writes. Those in `OPS` take `(x, ids, segments, is_sorted)`."""

import jax
import jax.numpy as jnp
from jax.ops import segment_max, segment_min, segment_sum


def mean(x: jax.Array, ids: jax.Array, *how: int) -> jax.Array:
    counts = segment_sum(jnp.ones(ids.shape, jnp.float32), ids, *how).clip(1)
    sums = segment_sum(x, ids, *how)
    return (sums / jnp.expand_dims(counts, range(1, x.ndim))).astype(jnp.result_type(x, 1.0))


def var(x: jax.Array, ids: jax.Array, *how: int) -> jax.Array:
    return mean((x - mean(x, ids, *how)[ids]) ** 2, ids, *how)


def softmax(x: jax.Array, ids: jax.Array, *how: int) -> jax.Array:
    exps = jnp.exp(x - segment_max(jax.lax.stop_gradient(x), ids, *how)[ids])
    return exps / segment_sum(exps, ids, *how)[ids]


def logsumexp(x: jax.Array, ids: jax.Array, *how: int) -> jax.Array:
    peak = segment_max(jax.lax.stop_gradient(x), ids, *how)
    return peak + jnp.log(segment_sum(jnp.exp(x - peak[ids]), ids, *how))


def cumsum(x: jax.Array, ids: jax.Array, decay: float = 1, reverse: bool = False) -> jax.Array:
    """The running sum within each run of equal ids."""

    def join(a: tuple[jax.Array, ...], b: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        return a[0] * b[0], b[1] + b[0] * a[1]

    goes_on = jnp.pad(ids[1:] == ids[:-1], (0, 1) if reverse else (1, 0)).astype(x.dtype)
    return jax.lax.associative_scan(join, (decay * goes_on, x), reverse=reverse)[1]


def broadcast(values: jax.Array, ids: jax.Array, *_: int) -> jax.Array:
    return values[ids]


OPS = {
    "sum": segment_sum,
    "max": segment_max,
    "min": segment_min,
    **{op.__name__: op for op in (mean, var, softmax, logsumexp, broadcast)},
}
