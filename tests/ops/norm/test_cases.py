"""Inputs on which norms are known to go wrong."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkern as jk
from tests import support
from tests.support import BF16, F16, F32, assert_close, assert_same_bits, cuda_text, normal

repeats = pytest.mark.parametrize("repeat", [1, 256])


def scale_gradient(x, scale):
    return jax.grad(lambda scale: jk.rms_norm(x, scale).astype(F32).sum())(scale)


@repeats
def test_variance_does_not_cancel(backend, repeat):
    y = jk.layer_norm(jnp.tile(jnp.array([9999.0, 10001, 9999, 10001]), repeat))
    assert_close(y, np.tile([-1, 1, -1, 1], repeat) / np.sqrt(1 + 1e-6))


def test_a_huge_mean_costs_no_accuracy(backend):
    x = normal(0, (3, 1000)) + np.float32(1e5)
    exact = x.astype(np.float64)
    assert_close(
        jk.layer_norm(x), (exact - exact.mean(-1, keepdims=True)) / np.sqrt(exact.var(-1, keepdims=True) + 1e-6)
    )


@pytest.mark.parametrize("width", [5000, 9000, 140_000])  # In a block, in a cluster, and in two passes.
@pytest.mark.slow
def test_wide_rows_far_from_zero_among_others(kernel, width):
    """Such rows take a second exchange, and the rest do not."""
    rows = 2**23 // width if kernel == "mosaic" else 7 if width < 2**17 else 2
    offsets = np.resize(np.float32([1e5, 0, 0, 0.9, 0, -1.1, -30, 1e5, 1e5, 0, 0]), (rows, 1))
    args = normal(0, (rows, width)) + offsets, normal(1, width), normal(2, width)
    support.assert_matches_oracle(jk.layer_norm, functools.partial(support.norm_oracle, True), *args)

    run, dy = jax.jit(support.with_gradients(jk.layer_norm)), normal(3, (rows, width))
    y, (dx, *_) = run(args, dy)
    for row in (slice(1), slice(1, 2)):
        alone, (its_dx, *_) = run((args[0][row], *args[1:]), dy[row])
        assert_same_bits((alone, its_dx), (y[row], dx[row]))


def test_a_wide_row_whose_squares_overflow(kernel):
    y = jk.layer_norm(jnp.tile(jnp.array([1e18, 1.001e18]), 4500))
    assert_close(y, np.tile([-1, 1], 4500))


def test_a_constant_row_gives_zeros(backend):
    np.testing.assert_allclose(jk.layer_norm(jnp.full((2, 576), 300, BF16)).astype(F32), 0, atol=1e-6)


@pytest.mark.parametrize("repeat", [1, 333])
def test_padding_stays_out_of_the_statistics(backend, repeat):
    y = jk.layer_norm(jnp.tile(jnp.array([10.0, 11, 12]), repeat))
    np.testing.assert_allclose(y, np.tile([-1.2247, 0, 1.2247], repeat), atol=1e-4)


def test_squares_do_not_overflow(backend):
    np.testing.assert_array_equal(jk.rms_norm(jnp.full((2, 128), 300, F16)), 1)


def test_scale_gradient_is_summed_in_float32(backend):
    np.testing.assert_array_equal(scale_gradient(jnp.ones((4096, 64), BF16), jnp.ones(64, BF16)).astype(F32), 4096)


def test_the_last_partial_tile_counts_once(backend):
    np.testing.assert_allclose(scale_gradient(jnp.ones((1031, 128)), jnp.ones(128)), 1031, rtol=1e-5)


def test_empty_batch(backend):
    assert jk.rms_norm(jnp.ones((0, 128)), jnp.ones(128)).shape == (0, 128)
    np.testing.assert_array_equal(scale_gradient(jnp.ones((0, 128)), jnp.ones(128)), np.zeros(128))


@repeats
def test_a_zero_in_the_scale(backend, repeat):
    gradient = scale_gradient(jnp.tile(jnp.array([1.0, 2, 3, 4]), repeat), jnp.tile(jnp.array([1.0, 0, 1, 1]), repeat))
    np.testing.assert_allclose(gradient, np.tile([0.365, 0.730, 1.095, 1.461], repeat), atol=1e-3)


@repeats
def test_a_cotangent_still_in_use_is_not_overwritten(backend, repeat):
    gradient = jax.jit(jax.grad(lambda x: (x + jk.rms_norm(x)).sum()))(jnp.tile(jnp.array([3.0, 4]), repeat))
    np.testing.assert_allclose(gradient, np.tile([1.0453, 0.9661], repeat), atol=1e-4)


@pytest.mark.gpu
def test_offsets_past_2_to_the_32():
    @jax.jit
    def run():
        x = jnp.zeros((1048577, 4096), BF16).at[-1].set(1)
        y, pullback = jax.vjp(lambda x, scale: jk.rms_norm(x, scale, backend="mosaic"), x, jnp.ones(4096))
        return y[-1], jnp.max(jnp.abs(y).max(axis=1)[:-1]), pullback(y)[1]

    last, largest_other, dscale = run()
    np.testing.assert_array_equal(last.astype(F32), 1)
    assert largest_other == 0
    np.testing.assert_allclose(dscale, 1, rtol=1e-5)


def test_more_rows_than_a_grid_axis_holds():
    with jk.use_backend("mosaic"):
        f = jax.vmap(jax.vmap(jax.grad(lambda scale, x: jk.rms_norm(x, scale).sum()), (None, 0)), (None, 0))
        text = cuda_text(f, jnp.ones(128), jnp.ones((2, 65536, 128)))
    assert "tensor<65535x1x128xf32>" in text


@pytest.mark.gpu
def test_two_vmaps_are_as_when_flattened():
    x, scale = normal(0, (2, 65536, 128)), normal(1, 128)
    with jk.use_backend("mosaic"):
        flat = jk.rms_norm(x.reshape(-1, 128), scale).reshape(x.shape)
        assert_same_bits(jax.vmap(jax.vmap(lambda x: jk.rms_norm(x, scale)))(x), flat)
        assert_same_bits(jax.vmap(jax.vmap(jk.rms_norm))(x, np.broadcast_to(scale, x.shape)), flat)


def test_each_row_count_gets_its_own_grid(kernel):
    f = jax.jit(jk.rms_norm)
    for rows in (3, 6, 2, 7):
        np.testing.assert_allclose(f(jnp.full((rows, 64), 2.0)), np.ones((rows, 64)), rtol=1e-6)


@pytest.mark.parametrize("width", [100, 8200])
@pytest.mark.slow
def test_a_nan_stays_in_its_row(kernel, width):
    x = normal(0, (5, width))
    run = jax.jit(lambda x: (jk.layer_norm(x), jax.grad(lambda x: jnp.sin(jk.layer_norm(x)).sum())(x)))
    clean = run(x)
    x[3, -1] = np.nan
    for got, want in zip(run(x), clean, strict=True):
        assert np.isnan(got[3]).all()
        assert_same_bits(np.delete(got, 3, axis=0), np.delete(want, 3, axis=0))


@repeats
@pytest.mark.parametrize("op", [jk.add_layer_norm, jk.add_rms_norm])
def test_an_unused_results_nan_stays_out_of_the_gradient(backend, repeat, op):
    x, scale = jnp.tile(jnp.array([jnp.inf, 1]), repeat), jnp.ones(2 * repeat)
    dx, dscale = jax.jit(jax.grad(lambda x, scale: op(x, x, scale)[1].sum(), (0, 1)))(x, scale)
    np.testing.assert_array_equal([dx, dscale], [2 * scale, 0 * scale])


@pytest.mark.parametrize("repeat", [1, 256, 4500])
@pytest.mark.parametrize("op", [jk.rms_norm, jk.layer_norm])
def test_a_row_whose_squares_overflow_float32_gives_zeros(backend, repeat, op):
    np.testing.assert_array_equal(op(jnp.tile(jnp.array([1e20, -1e20]), repeat)), 0)


@pytest.mark.gpu
def test_a_slice_in_and_a_cache_update_out():
    x, cache = normal(0, (9, 576), BF16), jnp.zeros((12, 576), BF16)

    def run(x, cache):
        return jk.rms_norm(x[1:]), cache.at[3:7].set(jk.rms_norm(x[:4])), jnp.concatenate([x[:1], jk.rms_norm(x[:8])])

    with jk.use_backend("mosaic"):
        got = jax.jit(run)(x, cache)
    with jk.use_backend("xla"):
        assert_close(got, jax.jit(run)(x, cache))
