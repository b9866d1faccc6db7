"""The ways in which published models write each op. `test_mutations.py` has their mutants."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import jaxkern as jk
from tests.rewrite.checks import assert_accelerates, assert_agree, both, changes, kernels, passes_outside, reasons
from tests.support import BF16, F32, cuda_text, normal

X, SCALE = normal(0, (2, 12, 16), BF16), (1 + normal(1, 16) / 4).astype(BF16)
GATE, UP, DOWN = ((normal(i, shape) / 4).astype(BF16) for i, shape in [(1, (16, 40)), (2, (16, 40)), (3, (40, 16))])
HEADS, HEAD_SCALE, ANGLES = normal(4, (2, 12, 3, 32), BF16), 1 + normal(5, 32) / 4, normal(6, (12, 1, 16))
HEAD, LABELS = (normal(7, (16, 72)) / 2).astype(BF16), np.arange(24).reshape(2, 12) * 5 % 72
xent = optax.softmax_cross_entropy_with_integer_labels


def normalised(x):
    return (F32(x) * lax.rsqrt(jnp.mean(F32(x) ** 2, -1, keepdims=True) + 1e-6)).astype(x.dtype)


def spread(statistic, x):
    """As named axes do: the new axis comes first, and is then moved into place."""
    return jnp.moveaxis(jnp.broadcast_to(statistic, (x.shape[-1], *statistic.shape)), 0, -1)


NORMS = {
    "einsum": lambda x, scale: jnp.einsum("...k,k->...k", normalised(x), scale),
    "einsum, scale first": lambda x, scale: jnp.einsum("k,btk->btk", scale, normalised(x)),
    "broadcast, then transposed": lambda x, scale: scale * (x * spread(lax.rsqrt(jnp.mean(x * x, -1) + 1e-6), x)),
    "cast and cast back": lambda x, scale: normalised(x).astype(F32).astype(BF16) * 1.0 * scale,
    "transposed and back": lambda x, scale: normalised(x).swapaxes(0, 2).swapaxes(0, 2) * scale,
}


@pytest.mark.every_case
@pytest.mark.parametrize("name", NORMS)
def test_a_norm_takes_its_scale(name):
    assert_accelerates(NORMS[name], X, SCALE, finds={"rms_norm": 1})
    assert not passes_outside(NORMS[name], X, SCALE)
    assert "dot_general" not in str(jax.make_jaxpr(jk.accelerate(NORMS[name]))(X, SCALE))


def test_an_einsum_that_only_multiplies_still_sums_its_gradient_in_float32():
    def f(x, other, scale):
        return F32(jnp.einsum("bk,k->bk", x, scale)).sum() + F32(normalised(other)).sum()

    gradient = jax.grad(jk.accelerate(f), 2)(jnp.ones((4096, 16), BF16), X, SCALE)
    np.testing.assert_array_equal(F32(gradient), 4096)


def test_a_norm_of_transposed_heads_goes_before_the_transpose():
    def f(x, scale):
        return normalised(x.swapaxes(1, 2)) * scale

    assert_accelerates(f, HEADS, HEAD_SCALE, finds={"rms_norm": 1})
    names = [eqn.primitive.name for eqn in jax.make_jaxpr(jk.accelerate(f))(HEADS, HEAD_SCALE).eqns]
    assert names.index("custom_vjp_call") < names.index("transpose")


def stacked(equation, axes, axis):
    def mlp(x, gate, up, down):
        matrices = lax.optimization_barrier(jnp.stack([gate, up]).transpose(axes))
        both = jnp.moveaxis(jnp.einsum(equation, x, matrices), axis, -2) if axis else jnp.einsum(equation, x, matrices)
        first, second = (both[..., 0, :], both[..., 1, :]) if axis else both
        return (jax.nn.gelu(first) * second) @ down

    return mlp


def last_axis_pairs(x, gate, up, down):
    both = jnp.einsum("btd,dfn->btfn", x, jnp.stack([gate, up], -1))
    return (jax.nn.silu(both[..., 0]) * both[..., 1]) @ down


def interleaved_columns(x, gate, up, down):
    both = x @ jnp.stack([gate, up], -1).reshape(16, 80) + jnp.tile(up[0], 2)
    return (jax.nn.silu(both[..., ::2]) * both[..., 1::2]) @ down


MLPS = {
    "(2, D, F)": stacked("...d,ndf->...nf", (0, 1, 2), -2),
    "(2, F, D)": stacked("...d,nfd->...nf", (0, 2, 1), -2),
    "(D, 2, F)": stacked("...d,dnf->...nf", (1, 0, 2), -2),
    "unpacked from the first axis": stacked("btd,ndf->nbtf", (0, 1, 2), 0),
    "(D, F, 2)": last_axis_pairs,
    "interleaved": interleaved_columns,
    "bias first": lambda x, gate, up, down: (jax.nn.gelu(gate[0] + x @ gate) * (up[0] + x @ up)) @ down,
    "bias first, one row": lambda x, gate, up, down: (jax.nn.gelu(gate[0] + x[0, 0] @ gate) * (x[0, 0] @ up)) @ down,
}


@pytest.mark.every_case
@pytest.mark.parametrize("name", MLPS)
def test_an_mlp(name):
    assert_accelerates(MLPS[name], X, GATE, UP, DOWN, finds={"gated_mlp": 1})


QKV = {
    "heads": lambda y: jnp.split(y.reshape(2, 12, -1, 64), 3, 2),
    "unequal heads": lambda y: jnp.split(y.reshape(2, 12, -1, 32), [4, 8], 2),
    "an axis of three": lambda y: jnp.unstack(y.reshape(2, 12, 3, 2, 64), axis=2),
    "three first": lambda y: list(y.reshape(2, 12, 3, 2, 64).transpose(2, 0, 3, 1, 4)),
    "within each head": lambda y: jnp.split(y.reshape(2, 12, 2, 192), 3, -1),
}


@pytest.mark.parametrize("name", QKV)
def test_qkv_that_is_split_after_a_reshape(name):
    def f(x, matrix, bias):
        return [jax.checkpoint(jnp.sin)(each) for each in QKV[name](bias + x @ matrix)]

    args = F32(X), normal(1, (16, 384)), normal(2, 384)
    assert "packed matmul divided into 3" in changes(jk.accelerate(f), *args)
    assert_agree(*both(f, *args), 1e-5)


def test_a_matrix_larger_than_its_result_stays_whole():
    def f(x, matrix):
        return [jax.checkpoint(jnp.sin)(each) for each in jnp.split(x @ matrix, 3, -1)]

    shapes = jax.ShapeDtypeStruct((4, 1024), BF16), jax.ShapeDtypeStruct((1024, 3072), BF16)
    assert "not made: the matrix is larger" in changes(jk.accelerate(f), *shapes)


def rolled(x, angles):
    """Each element's partner is picked from two rolls, and a vector of signs tells the two apart."""
    is_odd = jnp.tile(jnp.arange(32) % 2, (*x.shape[:-1], 1))
    partner = lax.select(is_odd, jnp.roll(x, 1, -1), jnp.roll(x, -1, -1))
    angles = jnp.repeat(angles, 2, -1)
    return (x * jnp.cos(angles) + partner * jnp.sin(angles) * jnp.tile(jnp.array([-1, 1]), 16)).astype(x.dtype)


def by_matrices(x, matrices):
    pairs = x.reshape(*x.shape[:-1], -1, 1, 2)
    return (matrices[..., 0] * pairs[..., 0] + matrices[..., 1] * pairs[..., 1]).reshape(x.shape).astype(x.dtype)


def rotation_matrices(x, angles):
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    return by_matrices(x, jnp.stack([cos, -sin, sin, cos], -1).reshape(*angles.shape, 2, 2))


def flipped(x, angles):
    pairs, angles = F32(x).reshape(*x.shape[:-1], -1, 2), angles[..., None]
    turned = pairs * jnp.cos(angles) + jnp.flip(pairs, -1) * jnp.sin(angles) * jnp.array([-1.0, 1.0])
    return turned.reshape(x.shape).astype(x.dtype)


def heads_first(x, angles):
    pairs, table = x.swapaxes(1, 2).reshape(2, 3, 12, 16, 2), jnp.exp(1j * angles[:, 0])
    (a, b), cos, sin = (pairs[..., 0], pairs[..., 1]), table.real.astype(x.dtype), table.imag.astype(x.dtype)
    return jnp.stack([a * cos - b * sin, a * sin + b * cos], -1).reshape(2, 3, 12, 32).swapaxes(1, 2)


def in_a_scan(x, angles):
    return lax.scan(lambda x, _: (rolled(x, angles), None), x, length=1)[0]


@pytest.mark.every_case
@pytest.mark.parametrize("rope", [rolled, rotation_matrices, flipped, heads_first, in_a_scan])
def test_a_rotation(rope):
    assert_accelerates(rope, HEADS, ANGLES, finds={"apply_rope": 1})


def by_halves(x, matrices):
    cos, sin = (matrices[..., i].swapaxes(-1, -2).reshape(*matrices.shape[:-3], 32) for i in range(2))
    return (x * cos + jnp.roll(x, 16, -1) * sin).astype(x.dtype)


@pytest.mark.parametrize("rope", [by_matrices, by_halves])
@pytest.mark.parametrize("rows", [(12, 1), (2, 1, 1), (2, 12, 1)], ids=str)
@pytest.mark.parametrize("with_norm", [False, True])
def test_any_matrix_for_each_pair(kernel, rope, rows, with_norm):
    def f(x, scale, matrices):
        return rope(normalised(x) * scale if with_norm else x, matrices)

    found = {"rms_norm_rope" if with_norm else "apply_rope": 1}
    assert_accelerates(f, F32(HEADS), HEAD_SCALE, normal(1, (*rows, 16, 2, 2)), finds=found)


def clipped(logits, bound=1e9):
    return jnp.where(jnp.isnan(logits), -bound, jnp.clip(logits, -bound, bound))


LOGITS = {
    "scaled": lambda y: F32(y * 0.0625),
    "divided": lambda y: F32(y) / 0.7,
    "clipped": lambda y: jnp.clip(F32(y), -2, 2),
    "divided and clipped": lambda y: clipped(F32(y) / 0.9),
    "capped and divided": lambda y: 3 * jnp.tanh(F32(y) / 3) / 0.8,
    "biased and scaled": lambda y: (F32(y) + np.linspace(-1, 1, 72, dtype=np.float32)) * 2,
}


@pytest.mark.parametrize("name", LOGITS)
@pytest.mark.parametrize("rows", [np.s_[:], np.s_[8:-1]], ids=["all", "few"])
def test_logits_that_are_changed_before_the_loss(fused_product, name, rows):
    def loss(x, head):
        return xent(LOGITS[name]((x @ head)[:, rows]), LABELS[:, rows])

    assert_accelerates(loss, X, HEAD, finds={"linear_cross_entropy": 1})
    assert ("are not multiplied" in changes(jk.accelerate(loss), X, HEAD)) == (rows != np.s_[:])


@pytest.mark.parametrize("change", [clipped, functools.partial(clipped, bound=2.0), lambda y: clipped(jnp.tanh(y) * 3)])
def test_a_clip_keeps_its_meaning_at_the_bounds_and_beyond(kernel, change):
    def loss(logits):
        return xent(change(logits), np.arange(8))

    logits = normal(0, (8, 72))
    logits[range(6), range(6)] = logits[range(6), range(1, 7)] = [np.nan, np.inf, -np.inf, -1e9, 2, -2]
    logits[1, 2] = 0  # Two logits of 1e9 would leave the program's own logsumexp nothing but rounding.
    assert "clip" in changes(jk.accelerate(loss), logits)
    (got, (gradient,)), (want, (want_gradient,)) = both(loss, logits)
    np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-6)
    np.testing.assert_allclose(gradient, want_gradient, rtol=1e-4, atol=1e-6)


def test_a_matmul_whose_logits_are_nan_is_clipped_too(fused_product):
    def loss(x, head):
        return xent(clipped(F32(x @ head)), LABELS)

    head = HEAD.copy()
    head[0, 5] = np.nan
    assert kernels(jk.accelerate(loss), X, head) == {"linear_cross_entropy": 1}
    np.testing.assert_allclose(jax.jit(jk.accelerate(loss))(X, head), loss(X, head), rtol=2e-2)


def with_logits(x, head):
    logits = F32(x @ head)
    return xent(logits[:, :-1], LABELS[:, 1:] % head.shape[1]).mean(), logits


@pytest.mark.parametrize("classes", [72, 69])
def test_logits_that_are_returned(fused_product, classes):
    assert_accelerates(with_logits, X, HEAD[:, :classes], finds={"linear_cross_entropy": 1})
    steps = (jax.value_and_grad(f, (0, 1), has_aux=True) for f in (jk.accelerate(with_logits), with_logits))
    assert_agree(*(jax.jit(step)(X, HEAD[:, :classes]) for step in steps), 1.6e-2)


def test_returned_logits_beside_cublas():
    args = normal(0, (2, 12, 4096), BF16), (normal(1, (4096, 72)) / 64).astype(BF16)
    assert_accelerates(with_logits, *args, finds={"cross_entropy": 1})
    assert "cuBLAS and the cross_entropy kernel" in reasons(jk.accelerate(with_logits), *args)


def test_returned_logits_cost_nothing_unless_they_are_read():
    def program(f, read):
        step = jax.value_and_grad(jk.accelerate(f), (0, 1), has_aux=True)
        text = cuda_text(lambda *args: (lambda values, grads: (values[: 1 + read], grads))(*step(*args)), X, HEAD)
        return text.count("stablehlo.dot_general"), text.count("AllocateBuffer")

    unreturned = program(lambda *args: (with_logits(*args)[0], None), read=False)
    assert program(with_logits, read=False) == unreturned
    assert program(with_logits, read=True)[0] == unreturned[0] == 2


def test_a_deep_chain_of_casts_and_reshapes():
    def f(x, scale):
        for _ in range(400):
            x = -(-x.astype(F32).reshape(-1, 16)).astype(BF16).reshape(X.shape)
        y = normalised(x)
        for _ in range(1200):
            y = y.reshape(-1, 16).reshape(X.shape)
        return y * scale

    assert kernels(jk.accelerate(f), X, SCALE) == {"rms_norm": 1}


@pytest.mark.parametrize("equation", ["btd,bt->btd", "btd,td->dtb", "bt,d->tdb", "btd,->btd"])
def test_an_einsum_that_no_rule_takes_saves_only_its_operands(equation):
    def f(a, b, x):
        return jnp.einsum(equation, a, b), normalised(x)

    shapes = ([{"b": 2, "t": 12, "d": 16}[axis] for axis in each] for each in equation.split("->")[0].split(","))
    args = *(normal(i, tuple(shape), BF16) for i, shape in enumerate(shapes)), X
    assert_accelerates(f, *args, finds={"rms_norm": 1})
    saved = jax.vjp(lambda a, b: jk.accelerate(f)(a, b, X)[0], *args[:2])[1]
    assert sum(x.nbytes for x in jax.tree.leaves(saved)) <= args[0].nbytes + args[1].nbytes
