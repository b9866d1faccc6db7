"""Random changes to each pattern. Whether or not the result still matches, it must compute what it did."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import jaxpr_as_fun

import jaxkern as jk
from tests.rewrite.checks import assert_agree, both, changes, kernels, passes_outside
from tests.support import BF16, normal

N = 8  # Every axis has this length, so that one can be taken for another.
LABELS = np.random.default_rng(0).integers(-2, N + 2, (N, N), np.int32)


class Mutator:
    """Changes a few of the intermediates and constants that pass through it, the same ones on every run."""

    def __init__(self, seed, rate):
        self.random, self.rate, self.also_returned = random.Random(seed), rate, []

    def pick(self, usual, *others):
        return self.random.choice(others) if self.random.random() < self.rate else usual

    def __call__(self, x):
        return self.pick(
            lambda x: x,
            lax.stop_gradient,
            lambda x: x * 1.25,
            lambda x: x + 0.25,
            lambda x: x * x,
            lambda x: x * 2 - x,
            lambda x: jnp.maximum(x, 0.0),
            abs,
            lambda x: jnp.flip(x, -1),
            lambda x: jnp.swapaxes(x, 0, 1),
            lambda x: jnp.swapaxes(x, 0, -1),
            lambda x: x.reshape(x.shape[::-1]),
            lambda x: jnp.broadcast_to(x[:1], x.shape),
            lambda x: x.astype(jnp.float8_e4m3fn).astype(x.dtype),
            lambda x: x * np.linspace(1, 2, N, dtype=np.float32),
            lambda x: x + np.linspace(0, 1, N, dtype=np.float32)[:, None],
            lambda x: checkpoint_name(x, "name"),
            lambda x: jnp.einsum("...k,k->...k", x, np.linspace(1, 2, x.shape[-1]).astype(x.dtype)),
            lambda x: self.also_returned.append(x) or x,
        )(x)

    def sum(self, x):
        return self(x.sum(self.pick(-1, 0, 1, (1, 2)), keepdims=True))


def rms_norm(m, x, other, scale):
    root = m(lax.rsqrt(m(m(m.sum(m(m(x) * m.pick(x, other))) / m.pick(N, N - 1, 1)) + m.pick(0.1, 0, -0.01))))
    return m(m(m.pick(x, other) * root) * m(m.pick(1, 0, 2) + scale))


def layer_norm(m, x, other, scale):
    total = m(x + m(other))
    mean = m(m.sum(m(total)) / m.pick(N, N - 1))
    spread = m.sum(m(m(total - m.pick(mean, 0.5)) ** m.pick(2, 4))) / m.pick(N, N - 1)
    return m(m(m(m.pick(total, x) - mean) / m(jnp.sqrt(m(spread + 0.1)))) * scale + m(scale)), total


def adaln(m, x, other, scale):
    def for_examples(i):
        rows = m(other[i])
        return m(m.pick(rows[:, None], rows[None], rows[..., None], rows[:, :1, None], rows.T[:, None]))

    total = m(x + m(for_examples(0) * other))
    y = m.random.choice([jk.layer_norm, lambda x, scale: jax.nn.standardize(x) * scale])(total, scale)
    return m(m(m(y) * m(m.pick(1, 0) + for_examples(1))) + for_examples(2)), total


def loss(m, x, other, scale):
    logits = m(m.pick(3, 2) * m(jnp.tanh(m(m(x) / m.pick(3, 2)))))
    shifted = m(logits - m(lax.stop_gradient(logits.max(m.pick(-1, 0), keepdims=True))))
    log_p = m(m.pick(shifted, logits) - m(jnp.log(m.sum(m(jnp.exp(m(shifted)))))))
    if m.random.random() < 0.5:
        return m(jnp.take_along_axis(log_p, LABELS[..., None], m.pick(-1, 1), mode=m.pick("clip", "fill")))
    return m.sum(m(log_p * m(jax.nn.one_hot(m.pick(LABELS, LABELS.T), N, axis=m.pick(-1, 0, 1)))))


def sliced_loss(m, x, other, scale):
    log_p = m(m(jax.nn.log_softmax(m(x), m.pick(-1, 1)))[m.pick(np.s_[:, :-1], np.s_[:, 1:, ::-1], np.s_[::-1, 1:])])
    return m(jnp.take_along_axis(log_p, LABELS[:, 1:, None], m.pick(-1, 0)))


def written_rope(m, x, other, scale):
    a, b, cos, sin = m(x)[..., ::2], m(x)[..., 1::2], jnp.cos(other[:1, :, :4]), jnp.sin(other[:1, :, :4])
    places = np.s_[::2], np.s_[1::2], np.s_[:4], np.s_[::-2], np.arange(2, 10, 2)
    y = m(m.pick(x, other).at[..., m.pick(*places)].set(m(a * cos - b * sin)))
    return m(y.at[..., m.pick(*places[1:])].set(m(m.pick(a, y[..., ::2]) * sin + b * cos)))


def rope(m, x, other, scale):
    angles = jnp.concatenate([other[0, :, :4], m.pick(other[0, :, :4], other[1, :, :4], other[0, :, 4:])], -1)
    x = m.pick(x, jk.rms_norm(x, scale), jk.layer_norm(x, scale, scale))
    first, second = x[..., :4], m.pick(x, other)[..., 4:]
    partner = jnp.concatenate(m.pick([-second, first], [second, -first], [second, first], [-first, second]), -1)
    turned = m(m(x) * m(jnp.cos(m(angles))[None])), m(m(partner) * m(jnp.sin(angles)[None]))
    return m(m.pick(jnp.add, jnp.subtract)(*turned))


def tied(m, x, other, scale):
    table = other[0] / 4
    embedded = m(jnp.take(m(m(table).astype(BF16)), LABELS % N, axis=m.pick(0, 1)))
    narrow = m(m(m.pick(table, table.T, other[1] / 4)).astype(BF16))
    logits = jnp.einsum(m.pick("btd,vd->btv", "btd,dv->btv", "bdt,vd->btv", "btd,vd->bvt"), jnp.sin(embedded), narrow)
    return optax.softmax_cross_entropy_with_integer_labels(m(logits).astype(jnp.float32), LABELS.T % N)


def mlp(m, x, other, scale):
    x, gate, up, down = (each.astype(BF16) for each in (x, other[0] / 3, other[1] / 3, other[2] / 3))
    g, u = m(m(x) @ gate + m(scale.astype(BF16))), m(m.pick(x, x[::-1]) @ m.pick(up, up.T))
    hidden = m(m(m.pick(g, u) * m(jax.nn.sigmoid(m(g)))) * u)
    return jnp.einsum(m.pick("btf,fd->btd", "btf,df->btd", "bft,fd->btd", "btf,fd->dbt"), hidden, down)


def named_axes_norm(m, x, other, scale):
    root = m(lax.rsqrt(m(jnp.mean(m(x * x), m.pick(-1, 0))) + 0.1))
    spread = m(jnp.broadcast_to(root, x.shape)).transpose(m.pick((1, 2, 0), (2, 1, 0), (0, 1, 2), (1, 0, 2)))
    return jnp.einsum(m.pick("btk,k->btk", "btk,t->btk", "btk,k->tbk", "btk,k->bkt"), m(x * m(spread)), m(scale))


def rolled_rope(m, x, other, scale):
    is_odd = jnp.tile(jnp.arange(N) % m.pick(2, 4) > 0, (N, N, 1))
    partner = m(lax.select(m.pick(is_odd, ~is_odd, is_odd.T), jnp.roll(x, m.pick(1, 2), -1), m(jnp.roll(x, -1, -1))))
    angles = m(jnp.repeat(other[:1, :, :4], 2, -1))
    signs = jnp.tile(jnp.array(m.pick([-1, 1], [1, 1], [-1, 2], [1, -1])), N // 2)
    return m(x * jnp.cos(angles)) + m(m(partner * jnp.sin(angles)) * signs)


def matrix_rope(m, x, other, scale):
    pairs, matrices = m(m(x).reshape(N, N, 4, 1, 2)), m(other[:, :2].reshape(N, 4, 2, 2))
    first, second = (m(matrices[..., m.pick(i, 1 - i)] * pairs[..., m.pick(i, 1 - i)]) for i in range(2))
    return m(m.pick(jnp.add, jnp.subtract)(first, second)).reshape(x.shape)


def stacked_mlp(m, x, other, scale):
    x, matrices, down = (each.astype(BF16) for each in (x, other[:2] / 3, other[2] / 3))
    equation = m.pick("btd,ndf->btnf", "btd,nfd->btnf", "btd,ndf->tbnf", "bdt,ndf->btnf", "btd,ndf->bfnt")
    both = m(m(other[3, :2].astype(BF16)) + m(jnp.einsum(equation, x, matrices)))
    return m(m(jax.nn.gelu(m(both[:, :, m.pick(0, 1)]))) * m(both[:: m.pick(1, -1), :, m.pick(1, 0)])) @ down


def clipped_loss(m, x, other, scale):
    logits = m(m(x.astype(BF16) @ (other[0] / 3).astype(BF16)).astype(jnp.float32))
    scaled = m(m(logits[m.pick(np.s_[:, 5:], np.s_[5:], np.s_[:, ::3])]) / m.pick(0.5, -0.5, 3))
    bounded = m(jnp.clip(m(scaled), m.pick(-1e9, -1.1), m.pick(1e9, 1.1)))
    clipped = m(jnp.where(jnp.isnan(m.pick(scaled, scaled[::-1])), m.pick(-1e9, 0.0), bounded))
    return optax.softmax_cross_entropy_with_integer_labels(clipped, LABELS[:, 5:] % N)


def attention(m, x, other, scale):
    q, k, v = (m(each).astype(BF16) for each in (x / 2, other, other[::-1] + 1))
    scores = m(jnp.einsum(m.pick("bqd,bkd->bqk", "bqd,bkd->bkq", "bqd,kbd->bqk"), q, k).astype(jnp.float32))
    visible = m.pick(jnp.greater_equal, jnp.less, jnp.not_equal)(jnp.arange(N)[:, None] + m.pick(0, -2), jnp.arange(N))
    scores = m(jnp.where(visible, m(2 * jnp.tanh(scores / 4)) + scale, m.pick(-1e9, -1.0, 1.0)))
    weights = m(jnp.exp(scores - m(scores.max(m.pick(-1, 1), keepdims=True))))
    weights = m(weights / m.sum(m.pick(weights, jnp.exp(scores)))) * (LABELS > 1)
    return jnp.einsum(m.pick("bqk,bkd->bqd", "bkq,bkd->bqd", "bqk,kbd->bqd"), weights.astype(BF16), v)


def stepwise(f):
    """Traces `f` as jit does, and runs it a primitive at a time. All mutants then share what XLA has compiled."""
    return lambda *args: list(map(jnp.asarray, jaxpr_as_fun(jax.make_jaxpr(f)(*args))(*jax.tree.leaves(args))))


IN_BFLOAT16 = tied, mlp, stacked_mlp, clipped_loss, attention
IN_FLOAT32 = (
    rms_norm,
    layer_norm,
    adaln,
    named_axes_norm,
    loss,
    sliced_loss,
    rope,
    written_rope,
    rolled_rope,
    matrix_rope,
)


def check(pattern, seed, rate):
    """Returns whether it was still found."""

    def f(*args):
        mutator = Mutator(seed, rate)
        return pattern(mutator, *args), mutator.also_returned

    args = normal(seed, (N, N, N)) + 0.5, normal(seed + 1, (N, N, N)), normal(seed + 2, N)
    try:
        jax.eval_shape(f, *args)
    except (IndexError, TypeError, ValueError):  # The changes left shapes that do not fit.
        return False
    got, want = both(f, *args, jit=stepwise)
    assert_agree(got, want, 1.6e-2 if pattern in IN_BFLOAT16 else 2e-5)
    if pattern is adaln:  # Its norm is found even where the gate or the modulation is not.
        return not passes_outside(f, *args)
    if pattern is clipped_loss:  # Its plain loss is found whatever comes before it.
        return "linear_cross_entropy" in kernels(jk.accelerate(f), *args)
    return "tied" in changes(jk.accelerate(f), *args) if pattern is tied else bool(kernels(jk.accelerate(f), *args))


@pytest.mark.parametrize("pattern", [*IN_FLOAT32, *IN_BFLOAT16])
@pytest.mark.slow
def test_mutants_keep_their_meaning(pattern):
    assert check(pattern, 0, rate=0)
    found = [check(pattern, seed, rate=0.12) for seed in range(24)]
    assert 3 <= sum(found) <= 21
