"""A graph and a message, through the ops and by one call of the function on the real edges."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jaxops
from tests.segment.catalogue import assert_close

NODES, EDGES, WIDTH, CHUNK = 8, 24, 4, 7
FORMS = ("sum", "mean", "map")


def graph(seed=0, edges=EDGES):
    """Indices with padding of every kind, and float operands that hold NaN only there."""
    rng = np.random.default_rng(seed)
    sources = rng.integers(0, NODES, edges, np.int32)
    targets = (sources + rng.integers(1, NODES, edges, np.int32)) % NODES
    sources[0::9], targets[4::11], sources[7::13], targets[8::17] = -1, NODES, NODES, -2
    normal = functools.partial(rng.standard_normal, dtype=np.float32)
    lengths = np.where(is_real(sources, targets), 1 + rng.random(edges, np.float32), np.nan)
    floats = {"x": normal((NODES, WIDTH)), "w": normal((WIDTH, WIDTH)), "r": lengths}
    return sources, targets, floats


def is_real(sources, targets):
    return (sources >= 0) & (sources < NODES) & (targets >= 0) & (targets < NODES)


def message(w, source, target, edge):
    """It gives NaN on rows of zeros, and on equal ones."""
    apart = source["x"] - target
    distance = jnp.linalg.norm(apart, axis=1)
    scale = edge[1].astype(w.dtype) + source["kind"].astype(w.dtype)
    vectors = jnp.tanh(apart @ w) / (distance * edge[0])[:, None]
    return {"vector": vectors, "scalar": scale * jnp.log(distance * w[0, 0] ** 2), "count": edge[1]}


def operands(floats):
    numbers = jnp.arange(floats["r"].size, dtype=np.int32) % 3
    source = {"x": floats["x"], "kind": np.arange(NODES) % 2 == 0}
    return source, floats["x"], (floats["r"], numbers)


def chunked(form, sources, targets, floats, chunk_size=CHUNK, **options):
    data = dict(zip(("source_data", "target_data", "edge_data"), operands(floats), strict=True))
    fn, options = functools.partial(message, floats["w"]), data | options
    if form == "map":
        return jaxops.gather_map(fn, sources, targets, chunk_size=chunk_size, **options)
    options |= {"reduce": form, "chunk_size": chunk_size}
    return jaxops.gather_map_reduce(fn, sources, targets, NODES, **options)


def unchunked(form, sources, targets, floats):
    """Known indices let it leave the padding out, and put the rows in place by a matrix."""
    (real,) = np.nonzero(is_real(sources, targets))
    indices = sources[real], targets[real], real
    pairs = zip(operands(floats), indices, strict=True)
    rows = (jax.tree.map(lambda a, i=i: jnp.asarray(a)[i], tree) for tree, i in pairs)
    places = np.eye(len(sources))[:, real] if form == "map" else np.eye(NODES)[:, targets[real]]
    if form == "mean":
        places /= np.maximum(places.sum(1, keepdims=True), 1)
    out = message(floats["w"], *rows)
    return jax.tree.map(lambda a: places.astype(np.float32) @ a.astype(np.float32), out)


def derivatives(function, floats):
    """The value, and its first and second derivatives in every combination of modes."""

    def loss(floats):
        out = function(floats)
        return jnp.sum(jnp.sin(out["vector"])) + jnp.sum(jnp.cos(out["scalar"]))

    def slope(floats):
        return jax.jvp(loss, (floats,), (direction,))[1]

    def forces(floats):
        return sum(jnp.sum(g**2) for g in jax.grad(loss)(floats).values())

    direction = jax.tree.map(lambda a: jnp.cos(3 * a), floats)  # which is NaN in the padding
    second = jax.grad(forces)(floats), jax.jvp(jax.grad(loss), (floats,), (direction,))
    return function(floats), slope(floats), second, jax.grad(slope)(floats)


def gradients(function, floats):
    def loss(floats):
        out = function(floats)
        return jnp.sum(out["vector"] ** 2) + jnp.sum(out["scalar"] ** 2), out

    return jax.grad(loss, has_aux=True)(floats)


def assert_same(actual, desired, tolerance=2e-5):
    assert all(np.isfinite(np.asarray(a, float)).all() for a in jax.tree.leaves(actual))
    jax.tree.map(functools.partial(assert_close, tolerance=tolerance), actual, desired)


@functools.cache
def expected(form, measure=gradients, seed=0):
    sources, targets, floats = graph(seed)
    return jax.jit(lambda a: measure(lambda a: unchunked(form, sources, targets, a), a))(floats)


@functools.cache
def program(form, measure=gradients, **options):
    return jax.jit(lambda s, t, a: measure(lambda a: chunked(form, s, t, a, **options), a))


def blocks_of(x, w, sources, targets, **options):
    def fn(source, target, _):
        return jnp.tanh((source - 2 * target) @ w)

    out = jaxops.gather_map_reduce(fn, sources, targets, source_data=x, target_data=x, **options)
    return (out**2).sum()
