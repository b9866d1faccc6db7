import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.nn import log_softmax, logsumexp, one_hot

import jaxkern as jk
from tests.rewrite.checks import assert_accelerates, assert_agree, assert_left_alone, both, changes, kernels
from tests.support import BF16, F32, assert_matches_oracle, cuda_kernels, loss_oracle, normal

LOGITS = 3 * normal(0, (2, 5, 40))
LABELS = np.random.default_rng(0).integers(0, 40, (2, 5), np.int32)
NO_CLASSES = np.array([[3, -1, 40, -100, 0], [39, -40, -41, 1000, 7]], np.int32)
LOSS = {"cross_entropy": 1}
stock = optax.softmax_cross_entropy_with_integer_labels


def take(x, labels, **options):
    return jnp.take_along_axis(x, labels[..., None], axis=-1, **options)[..., 0]


def by_hand(x, labels):
    shifted = x - x.max(-1, keepdims=True)
    return -take(shifted - jnp.log(jnp.exp(shifted).sum(-1, keepdims=True)), labels)


def masked(x, labels):
    kept = labels >= 0
    return jnp.where(kept, stock(x, jnp.where(kept, labels, 0)), 0).sum() / kept.sum()


SPELLINGS = {
    "optax": stock,
    "optax, one-hot": lambda x, y: optax.softmax_cross_entropy(x, one_hot(y, 40)),
    "optax, smoothed": lambda x, y: optax.softmax_cross_entropy(x, optax.smooth_labels(one_hot(y, 40), 0.1)),
    "gather": lambda x, y: -take(log_softmax(x), y),
    "gather that clips": lambda x, y: -take(log_softmax(x), y, mode="clip"),
    "gather that fills": lambda x, y: -take(log_softmax(x), y, fill_value=-2.0),
    "indexing": lambda x, y: -log_softmax(x.reshape(10, 40))[jnp.arange(10), y.ravel()].mean(),
    "vmap": jax.vmap(jax.vmap(lambda x, y: -log_softmax(x)[y])),
    "one-hot": lambda x, y: -(one_hot(y, 40) * log_softmax(x)).sum(-1),
    "one-hot, all summed": lambda x, y: -jnp.sum(log_softmax(x) * one_hot(y, 40)) / 10,
    "one-hot with a mask": lambda x, y: -jnp.sum(log_softmax(x) * (one_hot(y, 40) * (y > 5)[..., None])),
    "one-hot, einsum": lambda x, y: -jnp.einsum("btv,btv->bt", log_softmax(x), one_hot(y, 40)),
    "where": lambda x, y: -jnp.where(y[..., None] == jnp.arange(40), log_softmax(x), 0).sum(-1),
    "logsumexp": lambda x, y: logsumexp(x, -1) - take(x, y),
    "logsumexp, one-hot": lambda x, y: logsumexp(x, -1) - (x * one_hot(y, 40)).sum(-1),
    "z-loss": lambda x, y: (z := logsumexp(x, -1)) - take(x, y) + 0.1 * z**2,
    "z-loss apart": lambda x, y: stock(x, y).mean() + 0.1 * jnp.square(logsumexp(x, -1)).mean(),
    "smoothed by a mean": lambda x, y: -0.9 * take(p := log_softmax(x), y) - 0.1 * p.mean(-1),
    "iota": lambda x, y: -(log_softmax(x) * (lax.broadcasted_iota(y.dtype, x.shape, 2) == y[..., None])).sum(-1),
    "our log_softmax": lambda x, y: -take(jk.log_softmax(x), y),
    "by hand": by_hand,
    "masked": masked,
    "with accuracy": lambda x, y: (stock(x, y), (x.argmax(-1) == y).mean()),
    "soft cap": lambda x, y: stock(3 * jnp.tanh(x / 3), y),
    "shifted": lambda x, y: stock(x[:, :-1], y[:, 1:]),
    "shifted after log_softmax": lambda x, y: -take(log_softmax(x)[:, :-1], y[:, 1:]),
    "a few rows of log_softmax": lambda x, y: -(log_softmax(x)[1:, ::3] * one_hot(y[1:, ::3], 40)).sum(),
    "rows of ours, regrouped": lambda x, y: -take(jk.log_softmax(x).reshape(10, 40)[2:], y.ravel()[2:]),
}


@pytest.mark.parametrize("labels", [LABELS, NO_CLASSES], ids=["classes", "no classes"])
@pytest.mark.parametrize("name", SPELLINGS)
def test_however_spelled_and_whatever_the_labels(name, labels):
    assert_accelerates(SPELLINGS[name], LOGITS, labels, finds=LOSS)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.uint32])
@pytest.mark.parametrize("name", ["optax", "one-hot", "shifted"])
def test_labels_of_other_integer_types(name, dtype):
    assert_accelerates(SPELLINGS[name], LOGITS, NO_CLASSES.astype(dtype), finds=LOSS)


@pytest.mark.parametrize("name", ["optax", "gather", "one-hot", "where", "logsumexp"])
def test_classes_that_are_masked_with_infinity(name):
    logits = np.where(np.arange(40) % 7 == 0, -np.inf, LOGITS).astype(F32)
    assert_accelerates(SPELLINGS[name], logits, LABELS, finds=LOSS)


@pytest.mark.parametrize("name", ["shifted", "shifted after log_softmax", "a few rows of log_softmax"])
def test_nan_in_a_dropped_row_reaches_the_gradient_as_it_did(kernel, name):
    logits = LOGITS.copy()
    logits[0, -1, 3] = np.nan
    assert_accelerates(SPELLINGS[name], logits, LABELS, finds=LOSS)


def test_a_nearly_certain_label_keeps_its_digits():
    logits = np.array([[1000.0, 990.0]], F32)
    assert jax.jit(jk.accelerate(SPELLINGS["gather"]))(logits, np.array([0])) == pytest.approx(4.54e-5, rel=2e-3)


NEAR_MISSES = {
    "no logit is picked": lambda x, y: logsumexp(x, -1),
    "also returned": lambda x, y: (take(p := log_softmax(x), y), p),
    "also used by sin": lambda x, y: (take((p := log_softmax(x))[:, 1:], y[:, 1:]), jnp.sin(p)),
    "also used by cos": lambda x, y: (take(p := log_softmax(x)[:, 1:], y[:, 1:]), jnp.cos(p)),
    "slice is applied": lambda x, y: take(log_softmax(x)[..., 1:], y),
    "also used by neg": lambda x, y: take(p := log_softmax(x), y) + jnp.sqrt(-p).sum(-1),
    "the classes have weights": lambda x, y: (log_softmax(x) * LOGITS[0, 0] * one_hot(y, 40)).sum(-1),
    "one class of each row": lambda x, y: log_softmax(x)[:, :, y[0]],
    "over other axes": lambda x, y: take(log_softmax(x, axis=1), y),
    "depends on its own result": lambda x, y: take(x - lax.stop_gradient(logsumexp(x, -1, keepdims=True)), y),
    "float8": lambda x, y: take(log_softmax(x).astype(jnp.float8_e4m3fn).astype(F32), y),
}


@pytest.mark.parametrize("reason", NEAR_MISSES)
def test_a_near_miss_is_left_and_explained(reason):
    assert_left_alone(NEAR_MISSES[reason], LOGITS, LABELS, because=reason)


@pytest.mark.parametrize(
    "options", [{"b": 2.0}, {"where": LOGITS > 0}, {"axis": (1, 2)}, {"axis": 1}], ids=["b", "where", "axes", "axis"]
)
def test_a_logsumexp_of_something_else_is_left(options):
    def loss(x, labels):
        return logsumexp(x, **{"axis": -1, "keepdims": True} | options) - take(x, labels)[..., None]

    assert_accelerates(loss, LOGITS, LABELS, finds={})


def test_a_softmax_alone_is_no_near_miss():
    assert not jk.explain(jk.accelerate(jax.nn.softmax), LOGITS).entries


@pytest.mark.parametrize("loss", [stock, jk.cross_entropy], ids=["optax", "ours"])
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.slow
def test_an_odd_vocabulary_under_a_cap(kernel, loss, tied):
    def head(loss, x, matrix, bias, labels):
        return loss(2 * jnp.tanh((x @ (matrix.T if tied else matrix) + bias)[:, 1:] / 2), labels[:, 1:])

    args = normal(0, (2, 5, 16)), normal(1, (43, 16) if tied else (16, 43)) / 4, normal(2, 43), LABELS
    fast = jk.accelerate(lambda *args: head(loss, *args))
    assert kernels(fast, *args) == LOSS
    assert all(each in changes(fast, *args) for each in ("43 padded to 64", "overwritten", "soft cap of 2"))
    with jax.default_matmul_precision("highest"):
        assert_matches_oracle(fast, lambda *args: head(loss_oracle, *args), *args, tolerance=1e-5)


def test_padding_is_no_class_under_a_cap(kernel):
    fast = jk.accelerate(lambda x, matrix, labels: stock(jnp.tanh(x @ matrix), labels))
    args = np.ones((1, 1), F32), np.full((1, 3), -5, F32), np.array([0])
    assert "3 padded to 64" in changes(fast, *args)
    assert jax.jit(fast)(*args) == pytest.approx(1.098612, rel=1e-6)


@pytest.mark.parametrize("loss", [stock, jk.cross_entropy], ids=["optax", "ours"])
def test_a_label_in_the_padding_is_still_no_class(loss):
    assert_accelerates(lambda x, w, y: loss(x @ w, y), LOGITS, normal(1, (40, 37)) / 6, NO_CLASSES, finds=LOSS)


def test_logits_that_are_read_again_are_neither_padded_nor_overwritten():
    def head(x, matrix, labels):
        return stock(logits := x @ matrix, labels), logits

    args = LOGITS, normal(1, (40, 43)) / 6, LABELS
    assert not changes(jk.accelerate(head), *args)
    assert_accelerates(head, *args, finds=LOSS)


def test_any_multiple_of_a_tanh_is_a_cap_after_a_factor():
    def loss(x, labels):
        return stock(3 * jnp.tanh(x / 2), labels)

    assert "soft cap of 3 moved into the loss | factor of 1.5" in changes(jk.accelerate(loss), LOGITS, LABELS)
    assert_accelerates(loss, LOGITS, LABELS, finds=LOSS)


def test_no_float32_copy_of_16_bit_logits_is_left():
    fast = jk.accelerate(lambda x, labels: stock((30 * jnp.tanh(x / 30)).astype(F32), labels).mean())
    step, logits = jax.value_and_grad(fast), LOGITS.astype(BF16)
    assert cuda_kernels(step, logits, LABELS) == ["cross_entropy_backward", "cross_entropy_forward"]
    assert "f32[2,5,40]" not in str(jax.make_jaxpr(step)(logits, LABELS))


def test_a_vmap_over_an_inner_axis_does_not_mix_the_rows():
    """Since JAX 0.12 its logsumexp is one node, whose result vmap transposes."""

    def f(logits, labels):
        totals = jax.vmap(lambda rows: logsumexp(rows, -1), 1)(logits)
        return totals - jnp.take_along_axis(logits, labels[..., None], -1)[..., 0]

    assert_agree(*both(f, normal(0, (6, 6, 40)), np.arange(36).reshape(6, 6)), 1e-5)
