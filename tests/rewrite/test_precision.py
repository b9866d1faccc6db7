"""A rewrite keeps the precision and the annotations that the program asked for."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata

import jaxkern as jk
from tests.rewrite.checks import assert_accelerates, assert_left_alone, both, kernels, reasons
from tests.support import BF16, F16, F32, cuda_text, f64, loss_oracle, normal, relative_error

xent = optax.softmax_cross_entropy_with_integer_labels
X, SCALE = normal(0, (4, 16)), normal(1, 16)
MIN = np.finfo(np.float32).min


def norm(x, scale=SCALE, **options):
    return x * lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-3, **options) * scale


@pytest.mark.parametrize(("width", "finds"), [(4096, "cross_entropy"), (16, "linear_cross_entropy")])
def test_a_float32_bias_stays_float32(width, finds):
    x, kernel, labels = normal(0, (8, width), BF16), (normal(1, (width, 64)) / width**0.5).astype(BF16), np.arange(8)

    def losses(x, kernel, bias):
        return xent(jnp.matmul(x, kernel) + bias, labels)

    def masked(x, kernel, bias):
        return (losses(x, kernel, bias) * (labels != 3)).sum()

    bias = normal(2, 64) / 4 - 12
    assert kernels(jk.accelerate(losses), x, kernel, bias) == {finds: 1}

    def with_gradient(f, x, kernel, bias):
        y, pullback = jax.vjp(lambda bias: f(x, kernel, bias), bias)
        return np.asarray(y), np.asarray(pullback(normal(3, 8).astype(y.dtype))[0])

    with jax.enable_x64():
        exact = with_gradient(lambda x, kernel, bias: loss_oracle(x @ kernel + bias, labels), *f64((x, kernel, bias)))
    ours, stock = (
        list(map(relative_error, with_gradient(f, x, kernel, bias), exact))
        for f in (jax.jit(jk.accelerate(losses)), losses)
    )
    assert ours[0] < 1.25 * stock[0] and ours[1] < 2 * stock[1]  # The other classes' terms are rounded as logits are.
    assert_accelerates(masked, x, kernel, np.where(np.arange(64) == 3, MIN, bias), finds={finds: 1})


def test_the_gradient_of_a_float32_bias_on_float16_logits_does_not_underflow():
    def f(bias, x, kernel):
        return xent(jnp.matmul(x, kernel) + bias, np.zeros(2, int)).sum()

    args = np.float32([0, -20]), np.ones((2, 8), F16), np.zeros((8, 2), F16)
    assert kernels(jk.accelerate(f), *args) == {"cross_entropy": 1}
    assert jax.jit(jax.grad(jk.accelerate(f)))(*args)[1] == pytest.approx(2 * np.exp(-20), rel=1e-5)


@pytest.mark.parametrize("fill", [-1e9, MIN])
def test_smoothing_on_a_row_of_huge_logits(kernel, fill):
    def losses(logits):
        return optax.softmax_cross_entropy(logits, optax.smooth_labels(jax.nn.one_hot(np.arange(2), 64), 0.1))

    logits = np.float32([[fill] * 64, [0] * 60 + [fill] * 4])
    assert jax.jit(jk.accelerate(losses))(logits)[0] == pytest.approx(4.158883, rel=1e-6)
    assert_accelerates(losses, logits, finds={"cross_entropy": 1})


def test_a_loss_in_float64():
    def f(logits):
        return xent(logits.astype(jnp.float64), np.array([0]))

    logits = np.float32([[25] + [0] * 95])
    with jax.enable_x64():
        assert jax.jit(jk.accelerate(f))(logits)[0] == pytest.approx(95 * np.exp(-25), rel=1e-5)
        assert_left_alone(f, logits, because="not float64")


def test_a_norm_whose_statistic_is_in_float64():
    with jax.enable_x64():
        assert_left_alone(lambda x: norm(x.astype(jnp.float64)).astype(F32), X, because="not float64")


@pytest.mark.parametrize(
    ("f", "finds"), [(norm, "rms_norm"), (lambda x: xent(x, np.arange(4)), "cross_entropy")], ids=["norm", "loss"]
)
@pytest.mark.parametrize("combine", [jnp.subtract, lambda y, rounded: y + 8 * (y - rounded), lambda *both: both])
def test_a_rounding_error_that_the_program_reads(f, finds, combine):
    def error(x):
        y = f(x)
        return combine(y, y.astype(BF16).astype(F32))

    assert kernels(jk.accelerate(error), X) == {finds: 1}
    np.testing.assert_allclose(jax.jit(jk.accelerate(error))(X), error(X), atol=2e-5)


def test_an_accuracy_is_kept():
    def f(x):
        return norm(x, accuracy=lax.AccuracyMode.HIGHEST)

    assert "rsqrt is asked for an accuracy of its own" in reasons(jk.accelerate(f), X)
    assert "HIGHEST" in cuda_text(jk.accelerate(f), X)


def test_xla_metadata_is_kept():
    def mlp(x, up):
        with set_xla_metadata(mark="first"):
            hidden = x @ up
        return jax.nn.gelu(hidden) @ up.T

    def marked(x, up):
        with set_xla_metadata(mark="all"):
            return jax.nn.gelu(x @ up) @ up.T

    args = X.astype(BF16), normal(1, (16, 32), BF16)
    assert "dot_general has XLA metadata of its own" in reasons(jk.accelerate(mlp), *args)
    assert 'mark = "first"' in cuda_text(jk.accelerate(mlp), *args)
    assert kernels(jk.accelerate(marked), *args) == {"mlp": 1}
    assert 'mark = "all"' in cuda_text(jk.accelerate(marked), *args)


def test_an_epsilon_that_would_underflow():
    def f(x):
        return x / jnp.sqrt(jnp.sum(x * x, -1, keepdims=True) + jnp.finfo(F32).tiny) * 4

    assert_left_alone(f, np.zeros((2, 16), F32), because="too little for float32")
    assert not np.any(both(f, np.zeros((2, 16), F32))[0][0])


def test_a_scale_with_1200_constants_added():
    def f(x, scale):
        return norm(x, sum([1 / 1024] * 1200, scale))

    assert kernels(jk.accelerate(f), X, SCALE) == {"rms_norm": 1}
    np.testing.assert_allclose(jax.jit(jk.accelerate(f))(X, SCALE), norm(X, SCALE + 1200 / 1024), atol=1e-5)
