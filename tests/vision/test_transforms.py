"""The vision ops under JAX's transformations and settings, and in every dtype."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import sparse
from jax.test_util import check_grads

import jaxops
from tests.vision.catalogue import MOVES, SHAPE, every_move, every_op, one_of_each
from tests.vision.reference import assert_same_bits, normal, random_bits

pytestmark = pytest.mark.usefixtures("quick_compiles")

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


@pytest.mark.slow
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
@pytest.mark.parametrize(
    "setting", [pytest.param(jax.disable_jit, marks=pytest.mark.slow), jax.debug_nans]
)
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
def test_a_weak_type_stays_weak(op):
    assert jax.eval_shape(
        op.call, jax.ShapeDtypeStruct(SHAPE, np.float32, weak_type=True)
    ).weak_type


@every_move
def test_random_keys(op):
    words = random_bits((*SHAPE, 2), np.uint32)
    keys = op.call(jax.random.wrap_key_data(words, impl="threefry2x32"))
    assert_same_bits(jax.random.key_data(keys), op.expected(words))


@every_move
def test_narrow_floats_have_a_transpose_and_a_gradient_that_keeps_every_bit(op):
    def both(x):
        return jax.linear_transpose(op.call, x)(jnp.ones_like(x))[0], pulled_back(op.call, x, x)

    arrays = [random_bits(SHAPE, dtype) for dtype in (jnp.bfloat16, jnp.float8_e5m2)]
    results = jax.jit(lambda arrays: [both(x) for x in arrays])(arrays)
    for x, (transposed, gradient) in zip(arrays, results, strict=True):
        assert_same_bits(transposed, op.transposed(np.ones_like(x)))
        assert_same_bits(gradient, op.transposed(x))


def widened(x):
    """Returns float64 values that float32 cannot hold."""
    return x.astype(np.float64) * (1 + 2**-40)


@every_op
def test_64_bits_enabled_only_inside_jit(op):
    def residue(x):
        with jax.enable_x64(True):
            return (op.call(widened(x)) - op.call(x).astype(np.float64)).astype(np.float32)

    def both(x, y):
        with jax.enable_x64(True):
            gradient = pulled_back(op.call, widened(x), widened(y))
            narrow = pulled_back(op.call, x, y).astype(np.float64)
            return residue(x), (gradient - narrow).astype(np.float32)

    x, y = np.rint(8 * X), np.rint(8 * Y)
    expected = op.expected(x) * np.float32(2**-40), op.transposed(y) * np.float32(2**-40)
    chex.assert_trees_all_equal(jax.jit(both)(x, y), expected)


@every_op
def test_float64_that_is_allowed_but_not_enabled(op):
    with jax.enable_x64(True):
        x, y = jnp.asarray(widened(X)), jnp.asarray(widened(Y))
    before = jax.config.jax_explicit_x64_dtypes
    jax.config.update("jax_explicit_x64_dtypes", "allow")
    try:
        out, pullback = jax.vjp(op.call, x)
        (gradient,) = pullback(y)
        with pytest.raises(TypeError, match="dtype float32, but frame has dtype float64"):
            jaxops.temporal_shift_step(x, X[..., :3], data_format="NHWC")
    finally:
        jax.config.update("jax_explicit_x64_dtypes", before)
    assert_same_bits(out, op.expected(widened(X)))
    assert_same_bits(gradient, op.transposed(widened(Y)))


def as_sparse(x):
    return sparse.BCOO((jnp.asarray(x[x != 0]), jnp.asarray(np.argwhere(x))), shape=x.shape)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["shuffle", "unshuffle"])
def test_a_sparse_array_shuffles(name):
    op, x = MOVES[name], np.where(X > 2, X, 0)
    out = jax.jit(sparse.sparsify(op.call))(as_sparse(x))
    np.testing.assert_array_equal(out.todense(), op.expected(x))


@pytest.mark.slow
def test_a_sparse_frame_steps():
    def step(frame, cache):
        return jaxops.temporal_shift_step(frame, cache, data_format="NC")

    arrays = np.array([[1, 0, 2, 0]], np.float32), np.array([[3]], np.float32)
    outs = jax.jit(sparse.sparsify(step))(*map(as_sparse, arrays))
    assert [out.todense().tolist() for out in outs] == [[[3, 0, 2, 0]], [[1]]]


@one_of_each
def test_a_dense_operand_under_sparsify(op):
    total = sparse.sparsify(lambda scale, x: scale.sum() * op.call(x))
    assert_same_bits(jax.jit(total)(as_sparse(np.eye(2, dtype=np.float32)), X), 2 * op.expected(X))


@every_op
def test_donation(op):
    residual = jax.jit(lambda x: x + op.call(x), donate_argnums=0)
    assert_same_bits(residual(jnp.array(X)), X + op.expected(X))
    assert_same_bits(jax.jit(op.call, donate_argnums=0)(jnp.array(X)), op.expected(X))
