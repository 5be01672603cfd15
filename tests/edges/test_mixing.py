"""Which functions of an edge are refused, because chunks would change their results."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxops

KEY = jax.random.key(0)


def weights(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def labels(x):
    return x.argmax(1)


def until_all_converge(x):
    def step(state):
        root = (state[0] + (1 + x**2) / state[0]) / 2
        return root, jnp.abs(root - state[0]).max()

    return lax.while_loop(lambda state: state[1] > 1e-6, step, (jnp.ones_like(x), 1.0))[0]


def printing_a_total(x):
    jax.debug.callback(lambda total: None, x.sum())
    return x


def both_ways(x):
    there, back = jnp.split(jnp.tanh(jnp.concatenate([x, -2 * x])), 2)
    return there + back


def solving(x):
    matrices = x[:, :, None] * x[:, None] + np.eye(x.shape[1], dtype=np.float32)[None]
    return jnp.linalg.solve(matrices, x[..., None])[..., 0]


def on_the_host(x):
    w = weights(x.shape[1], x.shape[1])
    return jax.pure_callback(np.matmul, jax.ShapeDtypeStruct(x.shape, x.dtype), x, w)


def row_keys(x):
    return jax.vmap(jax.random.fold_in, (None, 0))(KEY, labels(x))


# Each maps `(edges, width)` to the same shape.
APART = {
    "product": lambda x: x @ weights(x.shape[1], x.shape[1]),
    "product from the left": lambda x: (weights(x.shape[1], x.shape[1]) @ x.T).T,
    "outer product of a row": lambda x: jnp.einsum("ei,ej,j->ei", x, x, weights(x.shape[1])),
    "bias": lambda x: x + jnp.tile(weights(x.shape[1]), (len(x), 1)),
    "ones": lambda x: jnp.concatenate([np.ones((len(x), 1), np.float32), x[:, 1:]], 1),
    "rows of NaN": lambda x: jnp.where(x == x, x, np.full(x.shape, np.nan, np.float32)),
    "softmax": jax.nn.softmax,
    "transposed softmax": lambda x: jax.nn.softmax(x.T, 0).T,
    "layer norm": jax.jit(jax.nn.standardize),
    "cumsum": lambda x: x.cumsum(1),
    "sort": lambda x: jnp.take_along_axis(x, x.argsort(1), 1),
    "top_k": lambda x: lax.top_k(x, x.shape[1])[0],
    "roll": lambda x: jnp.roll(x, 1, 1)[:, ::-1],
    "pad": lambda x: jnp.pad(x, ((0, 0), (1, 0)))[:, :-1],
    "pad by the edge": lambda x: jnp.pad(x, ((0, 0), (1, 0)), "edge")[:, :-1],
    "pad by a ramp": lambda x: jnp.pad(x, ((0, 0), (2, 0)), "linear_ramp")[:, 1:-1],
    "fft": lambda x: jnp.fft.fft(x).real,
    "convolution": jax.vmap(lambda row: jnp.convolve(row, row, "same")),
    "pooling": lambda x: lax.reduce_window(x, -np.inf, lax.max, (1, 2), (1, 1), "SAME"),
    "flattened": lambda x: jnp.sin(x.reshape(-1)).reshape(x.shape),
    "merged": lambda x: jax.nn.softmax(jnp.repeat(x, 3, 0)).reshape(len(x), 3, -1).sum(1),
    "stacked": lambda x: jnp.stack([x, x**2]).prod(0),
    "both ways": both_ways,
    "squeezed": lambda x: x * x[:, :1].squeeze()[:, None],
    "own entry": lambda x: x - x[jnp.arange(len(x)), labels(x)][:, None],
    "own entry by NumPy": lambda x: x - x[np.arange(len(x)), labels(x)][:, None],
    "sets own entry": lambda x: x.at[jnp.arange(len(x)), labels(x)].set(0),
    "sets a column": lambda x: x.at[:, 0].add(x[:, -1]),
    "scatters features": lambda x: x.at[:, np.int32([0, 0])].add(x[:, :2]),
    "embedding": lambda x: jnp.asarray(weights(x.shape[1], x.shape[1]))[labels(x)],
    "one-hot": lambda x: x * jax.nn.one_hot(labels(x), x.shape[1]),
    "diagonal of a row": lambda x: jnp.diagonal(x[:, None] * x[:, :, None], 0, 1, 2),
    "slice of a row": jax.vmap(lambda row: row + lax.dynamic_slice(row, [row.argmin()], [1])),
    "interpolation": lambda x: jnp.interp(x, np.arange(len(x.T), dtype=x.dtype), weights(len(x.T))),
    "lax.map": lambda x: lax.map(jax.nn.softmax, x),
    "scan over features": lambda x: lax.scan(lambda c, f: (c + f, c), jnp.zeros(len(x)), x.T)[1].T,
    "scan over layers": lambda x: lax.scan(lambda x, w: (x * w, None), x, weights(len(x.T)))[0],
    "cond": lambda x: lax.cond(weights(1)[0] > 0, jnp.sin, jnp.cos, x),
    "cond of a row": jax.vmap(lambda row: lax.cond(row[0] > 0, jnp.sin, jnp.cos, row)),
    "while of a row": jax.vmap(lambda r: lax.while_loop(lambda r: r[0] < 2, lambda r: r + 1, r)),
    "until all converge": until_all_converge,
    "prints a total": printing_a_total,
    "gradient of a total": jax.grad(lambda x: jax.checkpoint(jnp.sin)(x).sum()),
    "solve": solving,
    "tridiagonal solve": lambda x: lax.linalg.tridiagonal_solve(
        0 * x, 2 + x**2, 0 * x, x[..., None]
    )[..., 0],
    "host": on_the_host,
    "experts": lambda x: jaxops.segment_matmul(x, weights(*[x.shape[1]] * 3), labels(x)),
    "segments of features": lambda x: jaxops.segment_cumsum(x.T, np.zeros(len(x.T), int), 1).T,
    "gamma by own key": lambda x: x + jax.vmap(jax.random.gamma)(row_keys(x), 1 + x**2),
    "numbers passed to a jit": lambda x: (
        x + jax.jit(lambda x, n: x[n, labels(x)])(x, jnp.arange(len(x)))[:, None]
    ),
    "noise for all": lambda x: x + jax.random.normal(KEY, (1, x.shape[1])),
    "noise by own key": lambda x: x + jax.vmap(jax.random.normal)(row_keys(x))[:, None],
}
# These come with what the error must say.
MIXING = {
    "reduce_max.*segment_softmax": lambda x: jax.nn.softmax(x, 0),
    "reduce_sum.*segment_mean": lambda x: x - x.mean(0, keepdims=True),
    "reduce_sum.*segment_normalize": jax.jit(lambda x: jax.nn.standardize(x.T).T),
    "reduce_sum.*segment_sum": lambda x: x / jnp.linalg.norm(x),
    "reduce_or": lambda x: lax.cond((x > 2).any(), jnp.sin, jnp.cos, x),
    "reduce_min": lambda x: lax.fori_loop(0, 2, lambda _, x: x + x.min(), x),
    "argmax.*segment_argmax": lambda x: x * x.argmax(0).astype(x.dtype)[None],
    "cumsum.*segment_cumsum": lambda x: x.cumsum(0),
    "through cumsum": lambda x: x.reshape(-1).cumsum().reshape(x.shape),
    "sort.*segment_rank": lambda x: jnp.sort(x, 0),
    "top_k.*segment_top_k": lambda x: lax.top_k(x.T, len(x))[0].T,
    "dot_general": lambda x: (x @ x.T) @ x,
    "through dot_general": lambda x: weights(len(x), len(x)) @ x,
    "rev.*segment_cumsum": lambda x: x[::-1],
    "slice": lambda x: jnp.roll(x, 1, 0),
    "through slice": lambda x: x - x[:1],
    "through pad": lambda x: lax.pad(x, 0.0, ((1, -1, 0), (0, 0, 0))),
    "gather": lambda x: x[labels(x) % len(x)],
    "through gather": lambda x: x[(jnp.arange(len(x)) + 1) % len(x)],
    "scatter": lambda x: jax.ops.segment_sum(x, labels(x), len(x)),
    "through scatter": lambda x: x.at[0].set(0),
    "fft": lambda x: jnp.fft.fft(x, axis=0).real,
    "conv_general": jax.vmap(lambda f: jnp.convolve(f, np.float32([1, 2]), "same"), 1, 1),
    "reduce_window": lambda x: lax.reduce_window(x, -np.inf, lax.max, (2, 1), (1, 1), "SAME"),
    "other edges": lambda x: x + x.T.reshape(x.shape),
    "through sub": lambda x: (x[:, None] - x[None]).prod(1),
    "through scan": lambda x: lax.scan(lambda c, r: (c + r, c), jnp.zeros(x.shape[1]), x)[1],
    "jaxops_cumsum": lambda x: jaxops.segment_cumsum(x, labels(x), x.shape[1]),
    "counts the edges.*edge_data": lambda x: x + jnp.arange(len(x), dtype=x.dtype)[:, None],
    "closes over a row.*edge_data": lambda x: x * weights(*x.shape),
    "noise.*split.*edge_data": lambda x: jnp.where(jax.random.bernoulli(KEY, 0.5, x.shape), x, 0),
    "all edges share": lambda x: jax.random.gamma(KEY, 1 + x**2),
    "fn draws noise": lambda x: jax.random.poisson(KEY, 1 + x**2).astype(x.dtype),
    "every chunk": lambda x: (
        x + lax.rng_bit_generator(jnp.ones(4, np.uint32), x.shape)[1].astype(x.dtype)
    ),
    "through reduce_max": lambda x: lax.fori_loop(0, x.max().astype(int), lambda _, y: 2 * y, x),
    "other edges, through scan": lambda x: (
        x + lax.scan(lambda n, _: (n + 1, n), 0.0, length=len(x))[1][:, None]
    ),
    "through (stack|concatenate)": lambda x: (
        x + jnp.stack([jnp.float32(i) for i in range(len(x))])[:, None]
    ),
    "rbg key.*threefry": lambda x: (
        x + jax.vmap(lambda i: jax.random.normal(jax.random.key(i, impl="rbg")))(labels(x))[:, None]
    ),
    "same noise": lambda x: x + jax.random.normal(KEY, (x.size,)).reshape(x.shape),
    "draws noise": lambda x: (
        x + jax.vmap(jax.random.normal)(jax.random.split(KEY, len(x)))[:, None]
    ),
}


def mapped(steps, x, **options):
    def fn(source, target, edge):
        return functools.reduce(lambda rows, step: step(rows), steps, edge)

    index = np.zeros(len(x), np.int32)
    return jaxops.gather_map(fn, index, index, edge_data=x, **options)


def traced(steps, edges, width, **options):
    rows = jax.ShapeDtypeStruct((edges, width), np.float32)
    return jax.eval_shape(functools.partial(mapped, steps, **options), rows)


@pytest.mark.parametrize("name", APART)
def test_edges_may_be_as_many_as_a_row_is_wide(name):
    assert traced([APART[name]], 12, 4, chunk_size=4).shape == (12, 4)


@pytest.mark.parametrize("message", MIXING)
def test_the_error_names_the_operation_and_what_to_use(message):
    with pytest.raises(ValueError, match=f"gather_map: .*{message}"):
        traced([MIXING[message]], 12, 4, chunk_size=4)


@pytest.mark.parametrize("edges", [0, 1, 3, 10**7])
@pytest.mark.parametrize("plain", [False, True])
def test_any_size_of_graph_is_refused(edges, plain):
    with jaxops.plain_jax() if plain else jax.named_scope("default"):
        for message in ("reduce_max.*segment_softmax", "noise.*split.*edge_data"):
            with pytest.raises(ValueError, match=message):
                traced([MIXING[message]], edges, 3)


def test_an_array_for_all_edges_in_a_large_graph_is_sent_to_edge_data():
    with pytest.raises(TypeError, match=r"1024 edges at a time.*edge_data"):
        traced([lambda x: x * jnp.ones((8192, 3))], 8192, 3)


@pytest.mark.parametrize("impl", ["rbg", "unsafe_rbg"])
def test_the_advice_for_rbg_keys_gives_each_edge_its_own_noise(impl):
    key, index = jax.random.key(0, impl=impl), np.int32([-1, 0, 0, 0] * 3)

    def noise(keys):
        draw = jax.vmap(lambda source, target, key: jax.random.uniform(key))
        return jaxops.gather_map(draw, index, index, edge_data=keys, chunk_size=4)

    with pytest.raises(ValueError, match=r"rbg key.*wrap_key_data"):
        noise(jax.random.split(key, 12))
    keys = jax.random.wrap_key_data(jax.random.bits(key, (12, 2)), impl="threefry2x32")
    assert len(np.unique(noise(keys))) == 9 + 1  # padding gives 0


def test_the_error_says_how_to_pass_a_function_that_is_wrongly_refused():
    def bags(x):
        return jaxops.segment_sum(x, jaxops.Segments.from_mask(x > 0))

    x = np.float32([[1, -2, 4], [-1, -1, -1], [8, 16, -1]])
    with pytest.raises(ValueError, match=r"for one edge and pass jax\.vmap"):
        mapped([bags], x)
    assert mapped([jax.vmap(lambda row: bags(row[None])[0])], x).tolist() == [5, 0, 24]


def test_an_empty_graph_does_not_run_the_function():
    calls = []

    def recorded(x):
        jax.debug.callback(calls.append, x)
        return x

    assert mapped([recorded], weights(0, 3)).shape == (0, 3)
    jax.effects_barrier()
    assert not calls


def test_a_transposed_result_is_refused():
    with pytest.raises(ValueError, match="through transpose"):
        traced([jnp.transpose], 4, 4)


def drawn(seed):
    """Some steps, whether one of them mixes edges, and a chunk's length and width, often equal."""
    rng = np.random.default_rng(seed)
    steps = [APART[name] for name in rng.choice(list(APART), 3)]
    if mixes := rng.random() < 0.5:
        steps.insert(rng.integers(4), MIXING[rng.choice(list(MIXING))])
    length = int(rng.integers(2, 7))
    return steps, mixes, length, int(rng.choice([length, length, 2 * length, 3]))


@pytest.mark.parametrize("seeds", [range(20), pytest.param(range(20, 400), marks=pytest.mark.slow)])
def test_drawn_functions_are_refused_if_and_only_if_they_mix_edges(seeds):
    for seed in seeds:
        steps, mixes, length, width = drawn(seed)
        try:
            traced(steps, 13, width, chunk_size=length)
        except ValueError as error:
            assert mixes and str(error).startswith("gather_map: fn"), (seed, error)
        else:
            assert not mixes, seed


@pytest.mark.slow
@pytest.mark.parametrize("edges, chunk_size", [(13, 4), (4099, None)], ids=["loop", "one chunk"])
def test_accepted_functions_give_what_one_call_gives(edges, chunk_size, quick_compiles):
    x = weights(edges, 4)
    for name, step in APART.items():
        ours = jax.jit(functools.partial(mapped, [step], chunk_size=chunk_size))(x)
        np.testing.assert_allclose(ours, jax.jit(step)(x), 1e-4, 1e-4, err_msg=name)
