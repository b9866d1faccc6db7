"""`ragged_dot_general` in any layout, and the rows that are sorted for it."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxkern as jk
from jaxkern._gpu import card
from tests.rewrite.checks import assert_accelerates, assert_agree, assert_left_alone, both, changes, kernels
from tests.support import BF16, F32, assert_same_bits, cotangents_for, normal, on_both, with_gradients

X, W, SIZES = normal(0, (16, 16), BF16), normal(1, (4, 16, 16), BF16) / 4, np.int32([3, 0, 9, 2])
BY_EXAMPLE = np.int32([[3, 0, 4, 1], [0, 5, 1, 0]])


def general(x, w, summed, ragged=0, group=(0,), batch=((), ()), sizes=SIZES, **options):
    numbers = lax.RaggedDotDimensionNumbers((summed, batch), [ragged], list(group))
    return lax.ragged_dot_general(x, w, sizes, numbers, **options)


FORMS = {
    "plain": lambda x, w: lax.ragged_dot(x, w, SIZES),
    "a transposed matrix": lambda x, w: lax.ragged_dot(x, w.mT, SIZES),
    "out by in": lambda x, w: general(x, w, ((1,), (2,))),
    "groups in the middle": lambda x, w: general(x, w.swapaxes(0, 1), ((1,), (0,)), group=(1,)),
    "rows last": lambda x, w: general(x, w, ((0,), (1,)), ragged=1),
    "two axes of columns": lambda x, w: general(x, w.reshape(4, 2, 8, 16), ((1,), (3,))),
    "two summed axes": lambda x, w: general(x.reshape(16, 2, 8), w.reshape(4, 8, 2, 16), ((1, 2), (2, 1))),
    "float32 result": lambda x, w: lax.ragged_dot(x, w, SIZES, preferred_element_type=F32),
    "vmap": lambda x, w: jax.vmap(lax.ragged_dot)(x.reshape(2, 8, 16), jnp.stack([w, -w]), BY_EXAMPLE),
    "examples": lambda x, w: general(x.reshape(2, 8, 16), w, ((2,), (1,)), ragged=1, sizes=BY_EXAMPLE),
    "padded": lambda x, w: lax.ragged_dot(jnp.pad(x, [(0, 8), (0, 0)]), w, SIZES)[:16],
    "padded, and sliced elsewhere": lambda x, w: lax.ragged_dot(jnp.pad(x, [(0, 8), (0, 0)]), w, SIZES)[1:17],
    "padded before": lambda x, w: lax.ragged_dot(jnp.pad(x, [(2, 6), (0, 0)]), w, SIZES)[:16],
}


@pytest.mark.parametrize("name", FORMS)
@on_both
def test_forms(platform, name):
    f = FORMS[name]
    if platform == "gpu" and card.non_hoppers():
        pytest.skip("so few rows stay with XLA")
    assert kernels(jk.accelerate(f), X, W) == {"ragged_dot": 1}
    assert ("not padded" in changes(jk.accelerate(f), X, W)) == (name == "padded")
    cotangent = cotangents_for(f, (X, W))
    with jax.default_device(jax.devices("cpu")[0]):  # For a GPU, XLA fails to compile some of them.
        want = jax.jit(with_gradients(f))((X, W), cotangent)
    assert_agree(jax.jit(with_gradients(jk.accelerate(f)))((X, W), cotangent), want, 0.008)


@pytest.mark.parametrize("batched", [False, True])
def test_a_program_that_is_already_differentiated(batched):
    def gradients(x, w):
        return jax.grad(lambda *args: jnp.square(F32(FORMS["vmap" if batched else "plain"](*args))).sum(), (0, 1))(x, w)

    assert str(jax.make_jaxpr(jk.accelerate(gradients))(X, W)).count("ragged_dot_general") == 0
    assert_agree(*(jax.jit(each)(X, W) for each in (jk.accelerate(gradients), gradients)), 0.008)


@pytest.mark.parametrize("dtype", [F32, BF16])
@on_both
def test_float32_runs_in_blocks_at_its_own_precision(platform, dtype):
    def f(x, w):
        return lax.ragged_dot(x, w, np.int32([500, 0, 1500, 40, 0, 2000, 3, 1]), precision="highest")

    args = normal(0, (4100, 256), dtype), normal(1, (8, 256, 256))
    assert "blocks of rows" in str(jk.explain(jk.accelerate(f), *args))
    got, want = both(f, *args)
    assert_agree(got[0], want[0], 1e-5)
    assert_agree(got, want, 1e-5 if dtype is F32 else 0.008)


@pytest.mark.parametrize(
    ("f", "because"),
    [
        (lambda x, w: lax.ragged_dot(F32(x), F32(w), SIZES), "so few groups or rows"),
        (lambda x, w: lax.ragged_dot(x, w, SIZES, precision="BF16_BF16_F32"), "its own algorithm"),
        (lambda x, w: F32(lax.ragged_dot(jnp.int8(x), jnp.int8(w), SIZES)), "not int8, so XLA masks all rows"),
    ],
)
def test_what_is_left_has_its_reason(f, because):
    assert_left_alone(f, X, W, because=because)


def test_skip_leaves_it():
    def f(x, w):
        return FORMS["padded"](jax.nn.relu(FORMS["plain"](x, w)), w)

    assert not kernels(jk.accelerate(f, skip="ragged_dot"), X, W)
    assert_same_bits(*(jax.jit(each)(X, W) for each in (jk.accelerate(f, skip="ragged_dot"), f)))


CHOSEN = np.random.default_rng(0).integers(0, 4, (16, 3), np.int32)


def inverse(order):
    return jnp.zeros_like(order).at[order].set(jnp.arange(len(order), dtype=order.dtype))


def repeated(x):
    return jnp.repeat(x, 3, axis=0) * jnp.arange(48, dtype=x.dtype)[:, None]


SORTS = {
    "divided": lambda x, order: x[order // 3],
    "remainder": lambda x, order: x[order % 16],
    "take": lambda x, order: jnp.take(x, order // 3, axis=0),
    "a table": lambda x, order: x[jnp.repeat(jnp.arange(16), 3)[order]],
    "repeated": lambda x, order: repeated(x)[order],
    "back": lambda x, order: repeated(x)[jnp.argsort(order).reshape(16, 3).T],
    "back by an inverse": lambda x, order: repeated(x)[inverse(order)],
    "twice": lambda x, order: repeated(x)[order[order]],
    "many copies": lambda x, order: x[:2][order // 24],
    "set": lambda x, order: jnp.ones((48, 16), x.dtype).at[order].set(repeated(x)),
    "add": lambda x, order: x.at[order // 3].add(repeated(x)),
    "segment_sum": lambda x, order: jax.ops.segment_sum(repeated(x), order // 3, 16),
}
NO_SORTS = {
    "uneven": lambda x, order: x[order // 5],
    "too few rows": lambda x, order: x[order // 4],
    "past the end": lambda x, order: x[order // 2],
    "shifted": lambda x, order: x[order // 3 + 1],
    "some of it": lambda x, order: repeated(x)[order[:24]],
    "plus its place": lambda x, order: repeated(x)[(order + jnp.arange(48)) % 48],
    "plus itself reversed": lambda x, order: repeated(x)[(order + order[::-1]) % 48],
    "the keys": lambda x, order: repeated(x)[jnp.sort(order // 2)],
    "each row's own": lambda x, order: repeated(x)[jnp.argsort(order.reshape(2, 24)).ravel()],
    "columns": lambda x, order: repeated(x).T[:, order],
    "wrapped around": lambda x, order: repeated(x)[(order * 16).astype(jnp.uint8) % 48],
}


def sorting(move, x, chosen):
    return move(x, jnp.argsort(chosen.ravel()))


@pytest.mark.parametrize("name", SORTS)
@on_both
def test_sorted_rows_are_never_scattered(platform, name):
    f, x = functools.partial(sorting, SORTS[name]), F32(X)
    assert_agree(*both(f, x, CHOSEN), 1e-6)
    text = str(jax.make_jaxpr(jax.value_and_grad(lambda x: jk.accelerate(f)(x, CHOSEN).sum()))(x))
    assert "i32[48] = scatter" in text and not re.search(r"f32\[[\d,]+\] = scatter", text)


@pytest.mark.parametrize("name", NO_SORTS)
def test_other_indices_are_left(name):
    f = functools.partial(sorting, NO_SORTS[name])
    assert not changes(jk.accelerate(f), X, CHOSEN)
    assert_same_bits(*both(f, X, CHOSEN))


def test_a_second_derivative_of_sorted_rows():
    def second(f):
        return jax.jit(jax.grad(lambda x: jax.grad(lambda x: (f(x, CHOSEN) ** 3).sum())(x).sum()))(F32(X))

    f = functools.partial(sorting, SORTS["divided"])
    assert_agree(second(jk.accelerate(f)), second(f), 1e-6)


def test_a_whole_layer():
    def layer(x, router, up, down):
        share, chosen = lax.top_k(jax.nn.softmax(F32(x) @ router), 2)
        order, sizes = jnp.argsort(chosen.ravel()), jnp.bincount(chosen.ravel(), length=4)
        y = lax.ragged_dot(jax.nn.gelu(lax.ragged_dot(x[order // 2], up, sizes)), down, sizes)[jnp.argsort(order)]
        return jnp.einsum("tkd,tk->td", y.reshape(16, 2, 16), share.astype(BF16))

    assert_accelerates(layer, X, normal(2, (16, 4)), W, W[::-1], finds={"mlp": 1})
