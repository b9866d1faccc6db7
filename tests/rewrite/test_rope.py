import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType

import jaxkern as jk
from tests.rewrite.checks import assert_accelerates, assert_agree, assert_left_alone, both, kernels
from tests.support import BF16, F32, make_mesh, normal

X, SCALE = normal(0, (2, 6, 3, 32)), normal(1, 32)
ANGLES = 3 * normal(2, (6, 1, 16))  # Not those of any theta.
ROPE, FUSED = {"apply_rope": 1}, {"rms_norm_rope": 1}


def join(*parts):
    return jnp.concatenate(parts, axis=-1)


def halves(x, angles):
    (a, b), cos, sin = jnp.split(x, 2, axis=-1), jnp.cos(angles), jnp.sin(angles)
    return join(a * cos - b * sin, b * cos + a * sin).astype(x.dtype)


def rotate_half(x, angles):
    return (x * jnp.cos(angles) + join(-x[..., 16:], x[..., :16]) * jnp.sin(angles)).astype(x.dtype)


def pairs(x, angles):
    a, b, cos, sin = x[..., ::2], x[..., 1::2], jnp.cos(angles), jnp.sin(angles)
    return jnp.stack([a * cos - b * sin, a * sin + b * cos], axis=-1).reshape(x.shape)


def every_two(x, angles):
    angles, partner = jnp.repeat(angles, 2, axis=-1), jnp.stack([-x[..., 1::2], x[..., ::2]], axis=-1)
    return x * jnp.cos(angles) + partner.reshape(x.shape) * jnp.sin(angles)


def complex_numbers(x, angles):
    two = x.reshape(*x.shape[:-1], -1, 2)
    turned = lax.complex(two[..., 0], two[..., 1]) * jnp.exp(1j * angles)
    return jnp.stack([turned.real, turned.imag], axis=-1).reshape(x.shape)


def backwards(x, angles):
    (a, b), cos, sin = jnp.split(x, 2, axis=-1), jnp.cos(angles), jnp.sin(angles)
    return join(a * cos + b * sin, b * cos - a * sin)


def complex_halves(x, angles):
    turned = (x[..., :16] + 1j * x[..., 16:]) * jnp.exp(1j * angles)
    return join(turned.real, turned.imag)


def signed_table(x, angles):
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    return x * join(cos, cos) + jnp.roll(x, 16, axis=-1) * join(-sin, sin)


def written(x, angles, into, first=np.s_[::2], second=np.s_[1::2]):
    a, b, cos, sin = x[..., ::2], x[..., 1::2], jnp.cos(angles), jnp.sin(angles)
    return into.at[..., first].set(a * cos - b * sin).at[..., second].set(a * sin + b * cos)


def written_pairs(x, angles):
    two, cos, sin = x.reshape(*x.shape[:-1], -1, 2), jnp.cos(angles), jnp.sin(angles)
    a, b = two[..., 0], two[..., 1]
    return two.at[..., 0].set(a * cos - b * sin).at[..., 1].set(a * sin + b * cos).reshape(x.shape)


SPELLINGS = {
    "set into zeros": lambda x, a: written(x, a, jnp.zeros_like(x)),
    "set into x": lambda x, a: written(x, a, x),
    "set by constant indices": lambda x, a: written(x, a, jnp.empty_like(x), *np.arange(32).reshape(16, 2).T),
    "set, vmapped": lambda x, a: jax.vmap(lambda x: written(x, a, x))(x),
    "set in pairs": written_pairs,
    "complex halves": complex_halves,
    "signed table": signed_table,
    "halves": halves,
    "rotate_half, joined": lambda x, a: rotate_half(x, join(a, a)),
    "rotate_half, tiled": lambda x, a: rotate_half(x, jnp.tile(a, 2)),
    "rotate_half, constant": lambda x, a: rotate_half(x, np.tile(ANGLES, 2)),
    "pairs": pairs,
    "every two": every_two,
    "complex": complex_numbers,
    "backwards": backwards,
    "partial": lambda x, a: join(halves(x[..., :16], a[..., :8]), x[..., 16:]),
    "for each example": lambda x, a: halves(x, a * jnp.arange(1, 3)[:, None, None, None]),
    "for each head": lambda x, a: halves(x, a * jnp.arange(1, 4)[:, None]),
    "heads first": lambda x, a: halves(x.reshape(2, 3, 6, 32), a[:, 0]),
    "vmapped": lambda x, a: jax.vmap(halves, (0, None))(x, a),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_however_spelled_with_the_models_own_angles(name):
    assert_accelerates(SPELLINGS[name], X, ANGLES, finds=ROPE)


def head_norm(x, scale):
    return nn.RMSNorm(dtype=x.dtype).apply({"params": {"scale": scale}}, x)


@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize("norm", [head_norm, jk.rms_norm], ids=["flax", "ours"])
@pytest.mark.parametrize("rope", [halves, lambda x, _: jk.rope(x)], ids=["jnp", "ours"])
def test_a_head_norm_before_it(kernel, norm, rope, dtype):
    assert_accelerates(lambda x, scale: rope(norm(x, scale), ANGLES), X.astype(dtype), SCALE, finds=FUSED)


@pytest.mark.parametrize("name", ["pairs", "backwards", "partial", "for each example", "set into x"])
@pytest.mark.slow
def test_a_head_norm_and_learned_angles(name):
    assert_accelerates(lambda x, scale, a: SPELLINGS[name](head_norm(x, scale), a), X, SCALE, ANGLES, finds=FUSED)


@pytest.mark.parametrize("order", [(0, 2, 1, 3), (1, 2, 0, 3)])
@pytest.mark.parametrize("shape", [(1, 6, 1, 16), (2, 6, 1, 16)], ids=["shared", "for each example"])
def test_heads_that_move_between_the_norm_and_the_rotation(order, shape):
    def f(x, scale, angles):
        return halves(head_norm(x, scale).transpose(order), angles.transpose(order))

    assert_accelerates(f, X, SCALE, normal(3, shape), finds=FUSED)


def test_a_norm_over_all_heads_is_not_a_head_norm():
    def f(x):
        return halves(jk.rms_norm(x.reshape(2, 6, 96)).reshape(x.shape), ANGLES)

    assert_accelerates(f, X, finds={"rms_norm": 1} | ROPE)


def test_a_head_norm_that_is_also_returned_stays_apart():
    assert_accelerates(lambda x, s: (halves(y := head_norm(x, s), ANGLES), y), X, SCALE, finds={"rms_norm": 1} | ROPE)


def wrong_sign(x):
    (a, b), cos, sin = jnp.split(x, 2, axis=-1), jnp.cos(ANGLES), jnp.sin(ANGLES)
    return join(a * cos + b * sin, b * cos + a * sin)


def leaks(x):
    (a, b), cos, sin = jnp.split(x, 2, axis=-1), jnp.cos(ANGLES), jnp.sin(ANGLES)
    return join((part := a * cos) - b * sin, b * cos + a * sin), part


NEAR_MISSES = {
    "neither neighbours nor halves": lambda x: x * jnp.cos(join(ANGLES, ANGLES)) + jnp.roll(x, 3, -1) * SCALE,
    "cannot be followed": lambda x: join(jnp.tanh(x[..., :16]), x[..., 16:] * jnp.cos(ANGLES)),
    "factors of its own": lambda x: rotate_half(x, jnp.sin(x)),
    "also returned": leaks,
    "XLA fuses it": lambda x: halves(jnp.tanh(x), ANGLES),
}


@pytest.mark.parametrize("reason", NEAR_MISSES)
def test_a_near_miss_is_left_and_explained(reason):
    assert_left_alone(NEAR_MISSES[reason], X, because=reason)


@pytest.mark.parametrize(
    "f",
    [
        lambda x: rotate_half(x, join(ANGLES, 2 * ANGLES)),
        lambda x: rotate_half(x, join(*[x[0, :, :1, :16]] * 2).astype(jnp.float8_e4m3fn).astype(F32)),
        wrong_sign,
    ],
)
def test_a_pair_that_shares_no_cosine_and_sine_gets_four_tables(f):
    assert_accelerates(f, X, finds=ROPE)


def partly(x):
    return halves(x[..., :16], ANGLES[..., :8])


@pytest.mark.parametrize(
    "update",
    [lambda x: x.at[..., :16].set(partly(x)), lambda x: lax.dynamic_update_slice_in_dim(x, partly(x), 0, -1)],
    ids=["set", "dynamic_update_slice"],
)
def test_a_partial_update_stays_in_place_unless_a_norm_comes_first(update):
    assert_left_alone(update, X, because="in place")
    assert_accelerates(lambda x, scale: update(head_norm(x, scale)), X, SCALE, finds=FUSED)


@pytest.mark.parametrize(
    "f",
    [
        lambda x: written(x, ANGLES, x, np.s_[1::2], np.s_[::2]),
        lambda x: written(x, ANGLES, x, np.s_[:16], np.s_[16:]),
        lambda x: written(x, ANGLES, x, second=np.s_[::-2]),
        lambda x: written(x, ANGLES, x, second=np.arange(3, 35, 2)),
        lambda x: written(x, ANGLES, x, second=np.arange(1, 33, 2) + (x[0, 0, 0, 0] > 99)),
        lambda x: jnp.sin(x).at[..., :16].set(partly(x)),
        lambda x: x.at[..., :16].add(partly(x)),
        lambda x: x.at[..., 8:24].set(partly(x)),
        lambda x: x.at[:1, ..., :16].set(partly(x)[1:]),
        lambda x: x.at[::-1, ..., :16].set(partly(x)),
        lambda x: lax.dynamic_update_slice_in_dim(x, partly(x), 99, -1),
    ],
)
def test_an_update_that_is_no_rotation_keeps_its_meaning(f):
    assert_agree(*both(f, X), 1e-5)


def test_tables_that_repeat_are_known_inside_a_scan():
    def stack(x, angles):
        doubled = join(angles, angles)
        return lax.scan(jax.checkpoint(lambda x, _: (rotate_half(x, doubled), None)), x, length=3)[0]

    assert_accelerates(stack, X, ANGLES, finds={"apply_rope": 3})


def test_a_carried_table_is_not_assumed_to_repeat():
    def stack(x, angles):
        def step(carry, _):
            return (rotate_half(*carry), carry[1] * jnp.arange(32)), None

        return lax.scan(step, (x, join(angles, angles)), length=2)[0][0]

    assert_accelerates(stack, X, ANGLES, finds={"apply_rope": 2})


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("spec", [jax.P("a"), jax.P("a", "b"), jax.P("a", None, "b")], ids=str)
def test_angles_for_each_example_stay_split_over_a_mesh(kind, spec):
    with jax.set_mesh(make_mesh(kind, kind)):
        args = jax.device_put((normal(0, (2, 6, 4, 32)), normal(1, (2, 6, 1, 16))), (spec, jax.P(*spec[:2])))
        assert kernels(jk.accelerate(halves), *args) == ROPE
        steps = [
            jax.jit(jax.grad(lambda *a, f=f: jnp.sin(f(*a)).sum(), (0, 1))) for f in (jk.accelerate(halves), halves)
        ]
        assert_agree(*(step(*args) for step in steps), 1e-5)
        assert "all-gather" not in steps[0].lower(*args).compile().as_text()
