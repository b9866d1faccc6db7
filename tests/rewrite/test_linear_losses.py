"""The pattern of a loss with the product before it. test_tied.py has tied tables."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxkern as jk
from tests.rewrite.checks import assert_accelerates, changes, kernels, reasons
from tests.support import BF16, F16, F32, normal

X, KERNEL, BIAS = normal(0, (2, 12, 16), BF16), normal(1, (16, 45)) / 4, normal(2, 45)
LABELS = np.arange(24).reshape(2, 12) * 7 % 45
FUSED = {"linear_cross_entropy": 1}


def project(x, kernel, bias):
    return x @ kernel.astype(x.dtype) + bias.astype(x.dtype)


def stock(logits, labels=LABELS):
    return optax.softmax_cross_entropy_with_integer_labels(logits.astype(F32), labels)


@pytest.mark.parametrize(
    "loss",
    [
        lambda logits: stock(logits[:, :-1], LABELS[:, 1:]),
        lambda logits: jnp.take_along_axis(jax.nn.log_softmax(F32(logits))[:, :-1], LABELS[:, 1:, None], -1),
        lambda logits: stock(3 * jnp.tanh(logits.reshape(24, 45) / 3), LABELS.ravel()),
        lambda logits: stock(logits) + 1e-2 * jax.nn.logsumexp(F32(logits), -1) ** 2,
        lambda logits: optax.softmax_cross_entropy(F32(logits), optax.smooth_labels(jax.nn.one_hot(LABELS, 45), 0.1)),
        lambda logits: jk.cross_entropy(logits, np.where(LABELS < 9, -100, LABELS), z_loss=1e-2),
    ],
    ids=["shifted", "shifted later", "capped", "z-loss", "smoothed", "ours"],
)
@pytest.mark.slow
def test_losses(fused_product, loss):
    def f(*args):
        return loss(project(*args))

    assert "vocabulary of 45 padded to 64" in changes(jk.accelerate(f), X, KERNEL, BIAS)
    assert_accelerates(f, X, KERNEL, BIAS, finds=FUSED)


@pytest.mark.parametrize(("dtype", "finds"), [(BF16, FUSED), (F16, {"cross_entropy": 1})])
@pytest.mark.parametrize("read", [lambda logits: logits, lambda logits: F32(logits)[:, 1:].reshape(22, 45)])
def test_an_argmax_of_the_logits_comes_from_the_same_op(kernel, read, dtype, finds, request):
    if finds == FUSED:
        request.getfixturevalue("fused_product")

    def f(*args):
        logits = project(*args)
        return stock(logits).mean(), jnp.argmax(read(logits), -1)

    args = np.round(X).astype(dtype), np.round(KERNEL * 4), np.round(BIAS)  # So that no logit is rounded.
    assert kernels(jk.accelerate(f), *args) == finds
    (loss, argmax), want = jax.jit(jk.accelerate(f))(*args), f(*args)
    assert float(loss) == pytest.approx(float(want[0]), rel=1e-5) and argmax.dtype == want[1].dtype
    np.testing.assert_array_equal(argmax, want[1])


@pytest.mark.parametrize(
    "read",
    [
        lambda y: F32(y.argmax(0)),
        lambda y: F32((-y).argmax(-1)),
        lambda y: F32(y[..., :9].argmax(-1)),
        lambda y: y.max(-1),
    ],
    ids=["another axis", "negated", "some classes", "maximum"],
)
@pytest.mark.slow
def test_logits_with_another_reader_keep_the_plain_loss(read):
    def f(*args):
        logits = project(*args)
        return stock(logits), read(logits)

    assert "the logits are also" in reasons(jk.accelerate(f), X, KERNEL, BIAS)
    assert_accelerates(f, X, KERNEL, BIAS, finds={"cross_entropy": 1})


def test_a_product_that_moves_its_rows_keeps_the_plain_loss():
    def f(x, kernel):
        return stock(jnp.einsum("tbd,dv->btv", x, kernel.astype(BF16)))

    assert_accelerates(f, X.transpose(1, 0, 2), KERNEL, finds={"cross_entropy": 1})


@pytest.mark.slow
def test_a_matrix_on_the_left_under_vmap():
    """As equinox applies its layers."""

    def f(x, weight):
        return stock(jax.vmap(jax.vmap(lambda row: weight.astype(BF16) @ row))(x))

    assert_accelerates(f, X, KERNEL.T, finds=FUSED)
