"""Each op that checks for overflow, as a scalar function of data and ids, with room for two."""

import jax.numpy as jnp

import jaxops
from jaxops import Segments


def to_dense(x, ids, **options):
    return jaxops.segment_to_dense(x, ids, 2, max_length=2, **options)[0].sum()


def mask_alone(x, ids, **options):
    mask = jaxops.segment_to_dense(x, ids, 2, max_length=2, **options)[1]
    return mask.all().astype(x.dtype) * x.sum()


def from_dense(x, ids, **options):
    return jaxops.segment_from_dense(jnp.full((2, 2), x.sum() / 4), ids, **options).sum()


def from_keys(x, ids, **options):
    segments, _ = Segments.from_keys(jnp.cumsum(ids == 0), 2, **options)
    return jaxops.segment_sum(x, segments).sum()


def from_packed(x, ids, **options):
    segments = Segments.from_packed(jnp.cumsum(ids == 0)[None], 2, **options)
    return jaxops.segment_sum(x[None], segments).sum()


OPS = [to_dense, mask_alone, from_dense, from_keys, from_packed]


def every_op(x, ids):
    return sum(op(x, ids) for op in OPS)
