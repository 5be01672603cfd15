"""The vision ops under JAX's transformations and settings, and in every dtype."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

from tests.vision.catalogue import SHAPE, every_move, every_op, one_of_each
from tests.vision.reference import assert_same_bits, normal, random_bits

X, Y = normal((2, *SHAPE))


def pulled_back(function, x, cotangent):
    return jax.vjp(function, x)[1](cotangent)[0]


@every_op
def test_first_derivatives(op):
    @jax.jit
    def derivatives(x, y):
        out, tangent = jax.jvp(op.call, (x,), (y,))
        linear = jax.linearize(op.call, x)[1](y)
        transposed = jax.linear_transpose(op.call, x)(y)[0]
        gradient = jax.grad(lambda x: jnp.sum(op.call(x) * y))(x)
        return out, (tangent, linear), (transposed, gradient)

    out, forward, backward = derivatives(X, Y)
    assert_same_bits(out, op.expected(X))
    chex.assert_trees_all_equal(forward, (op.expected(Y),) * 2)
    chex.assert_trees_all_equal(backward, (op.transposed(Y),) * 2)


@one_of_each
def test_jacobians_and_hessians(op):
    basis = np.random.default_rng(0).integers(-2, 3, (3, *SHAPE)).astype(np.float32)
    images = np.stack([op.expected(direction) for direction in basis], axis=-1)

    def along(weights):
        return op.call(jnp.sum(weights[:, None, None, None, None] * basis, axis=0))

    def energy(weights):
        return jnp.sum(along(weights) ** 2) / 2

    def corner(weights):
        return along(weights)[1, :, 0, 0]

    @jax.jit
    def derivatives(weights):
        jacobians = jax.jacfwd(along)(weights), jax.jacrev(corner)(weights)
        return *jacobians, jax.hessian(energy)(weights), jax.jacrev(jax.jacrev(energy))(weights)

    gram = images.reshape(-1, 3).T @ images.reshape(-1, 3)
    expected = images, images[1, :, 0, 0], gram, gram
    chex.assert_trees_all_equal(derivatives(np.ones(3, np.float32)), expected)


@one_of_each
def test_finite_differences(op, x64):
    check_grads(jax.jit(lambda x: jnp.sin(op.call(x))), (X.astype(np.float64),), order=1)


@every_op
def test_vmap_over_each_axis(op):
    def both(x):
        return op.call(x), pulled_back(op.call, x, x)

    @jax.jit
    def mapped(pair):
        return [jax.vmap(both, axis)(jnp.moveaxis(pair, 0, axis)) for axis in range(5)]

    expected = tuple(np.stack([f(X), f(Y)]) for f in (op.expected, op.transposed))
    chex.assert_trees_all_equal(mapped(np.stack([X, Y])), [expected] * 5)


@one_of_each
def test_gradient_through_vmap_scan_and_checkpoint(op):
    def twice(x):
        return jax.lax.scan(lambda x, _: (jax.checkpoint(op.call)(x), None), x, length=2)[0]

    gradient = jax.jit(lambda x, y: pulled_back(jax.vmap(twice), x, y))(X[None], Y[None])
    np.testing.assert_array_equal(gradient[0], op.transposed(op.transposed(Y)))


@one_of_each
@pytest.mark.parametrize("setting", [jax.disable_jit, jax.debug_nans])
def test_settings(op, setting):
    x = X.copy()
    with setting(True):
        out, pullback = jax.vjp(op.call, x)
        chex.assert_trees_all_equal((out, *pullback(Y)), (op.expected(X), op.transposed(Y)))
    assert_same_bits(x, X)


@every_move
def test_the_backward_pass_saves_nothing_and_keeps_every_bit(op):
    cotangent = random_bits(SHAPE, np.float32)
    _, pullback = jax.vjp(op.call, X)
    assert not jax.tree.leaves(pullback)
    assert_same_bits(pullback(cotangent)[0], op.transposed(cotangent))


@every_move
def test_every_dtype_keeps_every_bit(op, x64):
    dtypes = (
        bool,
        "int8",
        "uint64",
        "float16",
        "float64",
        "complex64",
        jnp.bfloat16,
        jnp.float8_e5m2,
    )
    arrays = [random_bits(SHAPE, dtype) for dtype in dtypes]
    outs = jax.jit(lambda arrays: [op.call(x) for x in arrays])(arrays)
    for x, out in zip(arrays, outs, strict=True):
        assert_same_bits(out, op.expected(x))


@every_move
def test_random_keys(op):
    words = random_bits((*SHAPE, 2), np.uint32)
    keys = op.call(jax.random.wrap_key_data(words, impl="threefry2x32"))
    assert_same_bits(jax.random.key_data(keys), op.expected(words))


@every_op
def test_donation(op):
    residual = jax.jit(lambda x: x + op.call(x), donate_argnums=0)
    assert_same_bits(residual(jnp.array(X)), X + op.expected(X))
    assert_same_bits(jax.jit(op.call, donate_argnums=0)(jnp.array(X)), op.expected(X))
