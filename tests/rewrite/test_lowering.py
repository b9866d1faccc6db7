"""Which matmuls `precision=` changes, what `explain` says of them, and the arithmetic of `"bfloat16"`."""

import collections
import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import jaxkern as jk
from jaxkern._gpu import card
from jaxkern.testing import assert_matches_reference
from tests import support
from tests.rewrite.checks import kernels, reasons
from tests.support import BF16, F32, assert_close, f64, normal

bf16 = functools.partial(jk.accelerate, precision="bfloat16")
xent = optax.softmax_cross_entropy_with_integer_labels


def shapes(*each, dtype=F32):
    return [jax.ShapeDtypeStruct(shape, dtype) for shape in each]


def chosen(f, *args, precision="float8"):
    """How many matmuls have each precision, and the reasons."""
    matmuls, counts = jk.explain(jk.accelerate(f, precision=precision), *args).matmuls, collections.Counter()
    for entry in matmuls:
        counts[entry.op] += entry.count
    return dict(counts), " | ".join(entry.reason for entry in matmuls)


def rope(x):
    angles = jnp.arange(x.shape[1])[:, None, None] / 100 ** jnp.linspace(0, 1, x.shape[-1] // 2)
    a, b = jnp.split(x, 2, -1)
    return jnp.concatenate([a * jnp.cos(angles) - b * jnp.sin(angles), b * jnp.cos(angles) + a * jnp.sin(angles)], -1)


def model(x, q, k, v, out, gate, up, down, head, by_hand=False):
    h = support.norm_oracle(False, x)
    q, k, v = ((h @ each).reshape(*x.shape[:2], -1, 64) for each in (q, k, v))
    if by_hand:
        h = support.attention_oracle(rope(q), rope(k), v, visible=np.tri(x.shape[1], dtype=bool))
    else:
        h = jax.nn.dot_product_attention(rope(q), rope(k), v, is_causal=True)
    x += h.reshape(x.shape) @ out
    x += support.gated_mlp_oracle(support.norm_oracle(False, x), gate, up, down)
    return xent(support.norm_oracle(False, x) @ head.T, np.arange(x.shape[1]) + np.zeros((len(x), 1), int)).mean()


def model_shapes(rows, width):
    kv, wide = (width, width // 2), (width, 2 * width)
    return (2, rows // 2, width), (width, width), kv, kv, (width, width), wide, wide, wide[::-1], (rows, width)


@support.on_both
@pytest.mark.parametrize("by_hand", [False, True])
def test_a_float32_model_reaches_the_kernels(platform, by_hand):
    f = functools.partial(model, by_hand=by_hand)
    args = [normal(i, shape) / (16 if i else 1) for i, shape in enumerate(model_shapes(512, 256))]
    if support.has_fused_product():
        wanted = {"dot_product_attention", "gated_mlp", "linear_cross_entropy", "apply_rope", "add_rms_norm"}
        assert wanted <= kernels(bf16(f), *args).keys(), reasons(bf16(f), *args)
    assert chosen(f, *args, precision="bfloat16")[0] == {"bfloat16": 10}
    assert_matches_reference(bf16(f), *args)
    for gradient in jax.jit(jax.grad(bf16(f), range(len(args))))(*args):
        assert gradient.dtype == F32 and np.mean(gradient != F32(BF16(gradient))) > 0.9


@support.on_both
@pytest.mark.parametrize(
    ("spec", "a", "b"),
    [("td,df->tf", (256, 256), (256, 256)), ("ebtd,efd->fbte", (2, 2, 128, 128), (2, 256, 128))],
)
def test_only_the_operands_are_rounded(platform, spec, a, b):
    f, args = functools.partial(jnp.einsum, spec), (normal(0, a), normal(1, b))
    dy = support.cotangents_for(f, args)
    got = jax.jit(support.with_gradients(bf16(f)))(args, dy)
    with jax.enable_x64():
        want = support.with_gradients(f)(*f64(jax.tree.map(BF16, (args, dy))))
    assert_close(got, want, 1e-5)


@support.on_both
@pytest.mark.parametrize("fused", [False, True])
def test_experts(platform, fused):
    sizes = np.int32([100, 0, 300, 112])

    def f(x, up, down):
        hidden = lax.ragged_dot(x, up, sizes)
        return lax.ragged_dot(jax.nn.gelu(hidden) if fused else jnp.sin(hidden), down, sizes)

    args = normal(0, (512, 256)), normal(1, (4, 256, 128)) / 16, normal(2, (4, 128, 256)) / 11
    if support.has_fused_product():
        assert kernels(bf16(f), *args) == ({"mlp": 1} if fused else {"ragged_dot": 2})
    assert_matches_reference(bf16(f), *args)
    for gradient in jax.jit(jax.grad(lambda *args: bf16(f)(*args).sum(), (1, 2)))(*args):
        assert np.mean(gradient != F32(BF16(gradient))) > 0.7


@support.on_both
def test_adapters_at_zero_change_no_bit_under_scan(platform):
    def f(x, w, a, b, adapted=True):
        def layer(x, w):
            return x + jnp.sin(x @ w + (x @ a) @ b if adapted else x @ w), None

        return lax.scan(layer, x, w)[0]

    args = normal(0, (1024, 256)), normal(1, (2, 256, 256)) / 16, normal(2, (256, 8)), np.zeros((8, 256), F32)
    support.assert_same_bits(*(jax.jit(bf16(each))(*args) for each in (f, functools.partial(f, adapted=False))))


def test_a_head_norm_between_the_projections_is_found():
    """The first norm's kernel takes the place of the last projection's cast, and so moves behind the head norm."""

    def f(x, *matrices):
        h = support.norm_oracle(False, x)
        return [support.norm_oracle(False, (h @ each).reshape(256, 4, 64)) for each in matrices]

    assert kernels(bf16(f), *shapes(*[(256, 256)] * 3)) == {"rms_norm": 3}


def test_a_second_derivative():
    x, w = normal(0, (256, 256)), normal(1, (256, 256)) / 16

    def product(f):
        return jax.jit(lambda w: jax.jvp(jax.grad(f), [w], [w])[1])(w)

    def loss(w):
        return jnp.sin(x @ w).sum()

    assert 1e-4 < support.relative_error(product(bf16(loss)), product(loss)) < 2e-2


def routed(x, w):
    return lax.top_k(jax.nn.sigmoid(x @ w), 4)[0]


def under_highest(x, w):
    with jax.default_matmul_precision("highest"):
        return x @ w


@pytest.mark.parametrize("precision", ["bfloat16", "float8"])
@pytest.mark.parametrize(
    ("f", "sizes", "because"),
    [
        (functools.partial(jnp.matmul, precision="highest"), (256, 256, 256), "its own precision"),
        (functools.partial(jnp.matmul, precision=lax.DotAlgorithmPreset.F32_F32_F32), (256, 256, 256), "its own"),
        (under_highest, (256, 256, 256), "default_matmul_precision"),
        (jnp.matmul, (4096, 256, 32), "too small"),
        (jnp.matmul, (8, 2048, 2048), "too small"),
        (routed, (512, 512, 256), "router"),
    ],
)
def test_what_stays_as_written(precision, f, sizes, because):
    args = normal(0, sizes[:2]), normal(1, sizes[1:])
    counts, why = chosen(f, *args, precision=precision)
    assert counts == {"float32": 1} and because in why
    support.assert_same_bits(jax.jit(jk.accelerate(f, precision=precision))(*args), jax.jit(f)(*args))


def test_nothing_changes_unless_asked_and_explain_names_the_option():
    args = shapes(*model_shapes(2048, 256))
    assert "bf16" not in support.cuda_text(jk.accelerate(model), *args)
    report = jk.explain(jk.accelerate(model), *args)
    left = [entry for entry in report.entries if not entry.kernel]
    assert {entry.op for entry in left} == {"dot_product_attention", "gated_mlp"}
    assert sum(entry.count for entry in report.matmuls) == 10
    assert all('precision="bfloat16"' in entry.reason for entry in (*left, *report.matmuls))


def test_fp8_takes_the_layers_and_leaves_attention_and_the_head():
    counts, why = chosen(model, *shapes(*model_shapes(8192, 2048)))
    assert counts == {"float8": 7, "bfloat16": 3} and "the head stays" in why and "attention stays" in why
    counts, why = chosen(model, *shapes(*model_shapes(8192, 1024)))
    assert counts == {"bfloat16": 10} and "too small to gain from fp8" in why


def test_skip_leaves_bfloat16():
    report = jk.explain(
        jk.accelerate(jnp.matmul, precision="float8", skip="float8_matmul"), *shapes(*[(4096, 4096)] * 2)
    )
    assert [(entry.op, "skip" in entry.reason) for entry in report.matmuls] == [("bfloat16", True)]


def test_an_older_card_gets_bfloat16(monkeypatch):
    monkeypatch.setattr(card, "attached_cards", lambda: (card.KNOWN["8.0"],))
    counts, why = chosen(jnp.matmul, *shapes((8192, 4096), (4096, 4096)))
    assert counts == {"bfloat16": 1} and "8.9" in why


LABELS = np.zeros(8192, int)


@pytest.mark.parametrize(
    ("f", "columns", "because"),
    [
        (lambda x, w: xent(30 * jnp.tanh(F32(x @ w)), LABELS), 4096, "head"),
        (lambda x, w: jk.cross_entropy(x @ w, LABELS), 4096, "head"),
        (lambda x, w: jax.nn.logsumexp(jax.checkpoint(jnp.matmul)(x, w), -1), 4096, "head"),
        (lambda x, w: jax.checkpoint(lambda y: xent(y, LABELS))(x @ w), 4096, "head"),
        (lambda x, w: jnp.argmax(x @ w, -1), 4096, "head"),
        (jnp.matmul, 32000, "head"),
        (lambda x, w: jax.nn.one_hot(LABELS, 4096, dtype=BF16) @ w, 4096, "selects"),
        (lambda x, w: jnp.cumsum(x, 0) @ jnp.cumsum(w, 0), 4096, "neither"),
        (lambda x, w: x[:1024] @ w, 4096, "too few"),
        (jnp.matmul, 4104, "does not divide"),
    ],
)
def test_what_stays_in_16_bits(f, columns, because):
    counts, why = chosen(f, *shapes((8192, 4096), (4096, columns), dtype=BF16))
    assert counts == {"bfloat16": 1} and because in why


@pytest.mark.parametrize("precision", ["fp8", "float32", jnp.bfloat16, 8])
def test_an_unknown_precision(precision):
    with pytest.raises(ValueError, match='precision must be None, "bfloat16" or "float8"; got'):
        jk.accelerate(model, precision=precision)


def test_a_pickle_keeps_it():
    assert pickle.loads(pickle.dumps(bf16(routed))).precision == "bfloat16"
