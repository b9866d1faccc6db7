"""Entropies, KL divergences and dense targets, as GRPO, distillation and mixup write them."""
# ruff: noqa: E501

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.nn import log_softmax, logsumexp, one_hot, softmax
from jax.sharding import AxisType

import jaxkern as jk
from tests.rewrite.checks import assert_accelerates, assert_agree, both, changes, kernels, reasons
from tests.support import BF16, F32, cuda_kernels, make_mesh, normal, on_both, with_gradients

X, Y = 2 * normal(0, (2, 8, 40)), 2 * normal(1, (2, 8, 40))
LABELS = np.random.default_rng(0).integers(0, 40, (2, 8), np.int32)
CE, KL = {"cross_entropy": 1}, {"kl_divergence": 1}
frozen, xent = lax.stop_gradient, optax.softmax_cross_entropy_with_integer_labels


def take(x):
    return jnp.take_along_axis(x, LABELS[:, -x.shape[1] :, None], axis=-1)[..., 0]


def entropy(log_p):
    return -(jnp.exp(log_p) * log_p).sum(-1)


def divergence(x, y):
    return optax.kl_divergence(log_softmax(x), softmax(y))


def clipped(x):
    return jnp.where(jnp.isnan(x), -1e9, jnp.clip(x.astype(F32), min=-1e9, max=1e9))


def tunix_grpo(x, y):
    x = x[:, 3:] / 0.9
    return take(z := clipped(x)) - logsumexp(z, -1), entropy(log_softmax(clipped(frozen(x))))


def tunix_distillation(x, y):
    targets, y = one_hot(LABELS, 40), frozen(y)
    losses = 4 * divergence(x / 2, y / 2), *(optax.softmax_cross_entropy(each, targets) for each in (x, y))
    return jax.tree.map(jnp.mean, losses)


def jensen(x, y):
    p, q = log_softmax(x), log_softmax(y)
    return optax.losses.kl_divergence_with_log_targets(p, frozen(q)) + (jnp.exp(frozen(p)) * (frozen(p) - q)).sum(-1)


SPELLINGS = {
    "entropy": (lambda x, y: entropy(log_softmax(x)), CE),
    "entropy of probabilities": (lambda x, y: -((p := softmax(x)) * jnp.log(p)).sum(-1), CE),
    "entropy, guarded": (lambda x, y: -jnp.where((p := softmax(x)) > 0, p * jnp.log(p), 0).sum(), CE),
    "entropy by logsumexp": (lambda x, y: logsumexp(x, -1) - (softmax(x) * x).sum(-1), CE),
    "entropy of two calls": (lambda x, y: -jnp.einsum("btv,btv->bt", softmax(x), log_softmax(x)), CE),
    "entropy of ours": (lambda x, y: entropy(jk.log_softmax(x)), CE),
    "entropy, trained": (lambda x, y: take(p := log_softmax(x / 0.7)) + 0.1 * entropy(p), CE),
    "entropy, logged": (lambda x, y: (take(p := log_softmax(x)), entropy(frozen(p))), CE),
    "entropy, apart": (lambda x, y: (xent(x, LABELS), entropy(log_softmax(x))), CE),
    "entropy, trained beside a frozen loss": (lambda x, y: xent(frozen(x), LABELS) + entropy(log_softmax(x)), {"cross_entropy": 2}),
    "entropy at another temperature": (lambda x, y: xent(x, LABELS) + entropy(log_softmax(x / 2)), {"cross_entropy": 2}),
    "entropy of kept rows": (lambda x, y: take(p := log_softmax(x)[:, 2:]) + entropy(p), CE),
    "tunix, GRPO": (tunix_grpo, CE),
    "DPO": (lambda x, y: jax.nn.log_sigmoid((take(log_softmax(x)) - take(log_softmax(frozen(y)))).sum(-1) / 9), {"cross_entropy": 2}),
    "optax": (divergence, KL),
    "optax, tempered": (lambda x, y: divergence(x / 2, frozen(y) / 3).mean(), KL),
    "optax, frozen probabilities": (lambda x, y: optax.kl_divergence(log_softmax(x), frozen(softmax(y))), KL),
    "optax, log targets": (lambda x, y: optax.losses.kl_divergence_with_log_targets(log_softmax(x), log_softmax(y)), KL),
    "optax, given log targets": (lambda x, y: optax.losses.kl_divergence_with_log_targets(log_softmax(x), jnp.sin(y) - 4), KL),
    "reverse": (lambda x, y: (jnp.exp(p := log_softmax(x)) * (p - frozen(log_softmax(y)))).sum(-1), KL),
    "of probabilities": (lambda x, y: ((q := softmax(y)) * (jnp.log(q) - jnp.log(softmax(x)))).sum(), KL),
    "both ways": (lambda x, y: ((jnp.exp(p := log_softmax(x)) - jnp.exp(q := log_softmax(y))) * (p - q)).sum(-1), KL),
    "both ways, each against a frozen one": (jensen, {"kl_divergence": 2}),
    "against itself at another temperature": (lambda x, y: divergence(x, x / 2), KL),
    "with labels": (lambda x, y: optax.kl_divergence(p := log_softmax(x), softmax(y)) - take(p) + entropy(p), KL | CE),
    "kept rows": (lambda x, y: divergence(x[:, 3:], y[:, :-3]), KL),
    "kept rows of the log-probabilities": (lambda x, y: optax.kl_divergence(log_softmax(x)[:, 3:], softmax(y[:, 3:])), KL),
    "capped, with a bias": (lambda x, y: divergence(3 * jnp.tanh(x / 3), y + y[0, 0]), KL),
    "soft targets": (lambda x, y: optax.softmax_cross_entropy(x, softmax(y)), KL),
    "tunix, distillation": (tunix_distillation, KL | {"cross_entropy": 2}),
    "dense targets": (lambda x, y: optax.softmax_cross_entropy(x, y * y / 99), CE),
    "dense targets, safe": (lambda x, y: optax.losses.safe_softmax_cross_entropy(x, y * y / 99), CE),
    "dense targets in a KL": (lambda x, y: optax.kl_divergence(log_softmax(x), y * y / 99), CE),
    "dense targets, normalised": (lambda x, y: optax.softmax_cross_entropy(x, (t := y * y) / t.sum(-1, keepdims=True)), CE),
    "mixup": (lambda x, y: optax.softmax_cross_entropy(x, 0.3 * one_hot(LABELS, 40) + 0.7 * one_hot(LABELS[::-1], 40)), CE),
    "ours": (lambda x, y: jk.kl_divergence(x * 2, y[::-1] / 3, temperature=2), KL),
}  # fmt: skip


@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings(name):
    f, finds = SPELLINGS[name]
    assert_accelerates(f, X, Y, finds=finds)
    assert not reasons(jk.accelerate(f), X, Y)


@pytest.mark.parametrize(
    "f",
    [
        lambda x, y: -((p := softmax(x)) * jnp.log(p + 0.01)).sum(-1),
        lambda x, y: -jnp.where((p := softmax(x)) > 0.01, p * jnp.log(p), 0).sum(-1),
        lambda x, y: (jnp.exp(p := log_softmax(x)) * p * p).sum(-1),
        lambda x, y: (jnp.exp(2 * (p := log_softmax(x))) * p).sum(-1),
        lambda x, y: (frozen(softmax(x)) * log_softmax(x)).sum(-1) + entropy(log_softmax(x)),
        lambda x, y: (softmax(x, axis=1) * log_softmax(x)).sum(-1),
        lambda x, y: (softmax(x, where=y > -1) * log_softmax(x)).sum(-1),
        lambda x, y: optax.kl_divergence(log_softmax(x), softmax(y, axis=1)),
        lambda x, y: optax.kl_divergence(log_softmax(x), softmax(y), axis=1),
        lambda x, y: optax.kl_divergence(log_softmax(x), softmax(y), where=y > 0),
        lambda x, y: optax.kl_divergence(log_softmax(x), jnp.exp(y - y.max(-1, keepdims=True))),
        lambda x, y: (optax.kl_divergence(log_softmax(x), q := softmax(y)), q),
        lambda x, y: jnp.where(y > 0, y * log_softmax(x), 0).sum(-1),
        lambda x, y: jnp.where(jnp.round(y) == 0, 1, log_softmax(x)).sum(-1),
        lambda x, y: jnp.where((t := jnp.round(y)) == 0, 1, t * log_softmax(x)).sum(-1),
        lambda x, y: (y * log_softmax(x)).sum(-1) + logsumexp(y, -1),
        lambda x, y: ((p := log_softmax(x)) * y + p * y[::-1]).sum(-1),
        lambda x, y: (softmax(y) * y * log_softmax(x)).sum(-1),
        lambda x, y: (y * log_softmax(x) / jnp.exp(y).sum(-1, keepdims=True)).sum(-1),
    ],
)
def test_mutants_keep_their_meaning(f):
    assert_agree(*both(f, X, Y), 1e-5)


@on_both
@pytest.mark.parametrize("low", [-200, -np.inf])
def test_classes_without_weight(platform, low):
    def f(x, y):
        return divergence(x, y), entropy(log_softmax(x)), entropy(log_softmax(y))

    args = tuple(np.array([[first, 0, low]], F32) for first in (0, np.log(3)))
    results, gradients = jax.jit(with_gradients(jk.accelerate(f)))(args, (np.ones(1, F32),) * 3)
    np.testing.assert_allclose(np.ravel(results), [0.130812, 0.693147, 0.562335], rtol=1e-5)
    assert np.isfinite(gradients).all()


@on_both
def test_a_teacher_whose_row_is_all_padding(platform):
    def f(x, y):
        return jnp.where(np.arange(8) < 7, losses := divergence(x, y), 0).sum(), losses

    y = np.where(np.arange(8)[:, None] < 7, Y, -np.inf).astype(F32)
    gradients, losses = jax.jit(jax.grad(jk.accelerate(f), (0, 1), has_aux=True))(X, y)
    assert np.isfinite(gradients).all() and np.isnan(losses[:, 7]).all()
    np.testing.assert_allclose(losses[:, :7], divergence(X, Y)[:, :7], rtol=1e-5)


HIDDEN, HEAD = normal(0, (2, 8, 16), BF16), (normal(1, (16, 40)) / 4).astype(BF16)
WITH_A_HEAD = {
    "entropy, trained": ["cross_entropy"],
    "tunix, GRPO": ["cross_entropy"],
    "optax, tempered": ["kl_divergence"],
    "kept rows": ["kl_divergence"],
    "tunix, distillation": ["kl_divergence", "cross_entropy"],
}


@on_both
@pytest.mark.parametrize("name", WITH_A_HEAD)
def test_no_float32_array_of_tokens_by_vocabulary_remains(platform, name):
    def f(x, w):
        return sum(map(jnp.sum, jax.tree.leaves(SPELLINGS[name][0](F32(x @ w), F32(frozen(x[::-1] @ w))))))

    step = jax.jit(jax.value_and_grad(jk.accelerate(f), (0, 1)))
    assert {f"{each}_backward" for each in WITH_A_HEAD[name]} <= set(cuda_kernels(step, HIDDEN, HEAD))
    text = step.trace(HIDDEN, HEAD).lower(lowering_platforms=("cuda",)).as_text()
    assert not [rows for rows in ("2x8", "2x5", "10") if f"<{rows}x40xf32>" in text]
    assert_agree(*both(f, HIDDEN, HEAD), 0.016)


@pytest.mark.parametrize(
    "loss",
    [
        tunix_grpo,
        SPELLINGS["kept rows"][0],
        lambda x, y: divergence(x[:, 3:] / 2, frozen(y)[:, 3:] / 2) - take(log_softmax(x[:, 3:])),
    ],
)
def test_rows_that_a_slice_drops_are_not_multiplied(loss):
    def f(x, w):
        return loss(F32(x @ w), F32(x[::-1] @ w))

    assert "rows that the loss drops are not multiplied" in changes(jk.accelerate(f), HIDDEN, HEAD)
    assert "2x8x40x" not in jax.jit(jk.accelerate(f)).lower(HIDDEN, HEAD).as_text()
    assert_agree(*both(f, HIDDEN, HEAD), 0.016)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("name", ["entropy", "optax, tempered", "dense targets", "kept rows"])
def test_a_vocabulary_that_devices_split(kind, name):
    loss, finds = SPELLINGS[name]

    def f(x, w):
        return loss(F32(x @ w), F32(x @ (2 * w))).sum()

    with jax.set_mesh(make_mesh(kind, kind)):
        args = jax.device_put(HIDDEN, jax.P("a")), jax.device_put(HEAD, jax.P(None, "b"))
        assert sum(kernels(jk.accelerate(f), *args).values()) == sum(finds.values())
        ours, stock = (jax.jit(jax.value_and_grad(each, (0, 1))) for each in (jk.accelerate(f), f))
        assert_agree(ours(*args), stock(*args), 0.016)
        assert "all-gather" not in ours.lower(*args).compile().as_text()


def test_skip_takes_either_name():
    f, _ = SPELLINGS["tunix, distillation"]
    assert kernels(jk.accelerate(f, skip=["kl_divergence"]), X, Y) == {"cross_entropy": 2}
    assert kernels(jk.accelerate(f, skip=["cross_entropy"]), X, Y) == KL
