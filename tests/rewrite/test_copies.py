"""Two copies of a model with equal weights give equal log-probabilities, as DPO and GRPO need."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import jaxkern as jk
from tests.rewrite.checks import both, changes, kernels
from tests.support import BF16, F32, assert_same_bits, make_mesh, normal

xent = optax.softmax_cross_entropy_with_integer_labels
X, KERNEL, BIAS = normal(0, (2, 8, 16), BF16), normal(1, (16, 45), BF16) * 2, normal(2, 45) * 3
LABELS = np.arange(16).reshape(2, 8) * 7 % 45


def picked(log_p, labels=LABELS):
    return -jnp.take_along_axis(log_p, labels[..., None], -1)[..., 0]


def entropy(log_p):
    return -(jnp.exp(log_p) * log_p).sum(-1)


HEADS = {
    "plain": lambda y: F32(y),
    "16 bits": lambda y: y,
    "float32 bias": lambda y: y + BIAS,
    "16-bit bias": lambda y: F32(BIAS.astype(BF16) + y),
    "float32 cap": lambda y: 30 * jnp.tanh(F32(y) / 30),
    "16-bit cap": lambda y: F32(30 * jnp.tanh(y / 30)),
}
# Each takes the logits, and gives the losses and whatever else it reads.
OTHER_COPIES = {
    "frozen": lambda z: (picked(jax.nn.log_softmax(lax.stop_gradient(z))), None),
    "returned": lambda z: (picked(jax.nn.log_softmax(z)), z),
    "frozen later": lambda z: (picked(lax.stop_gradient(jax.nn.log_softmax(z))), None),
    "entropy": lambda z: (picked(log_p := jax.nn.log_softmax(z)), entropy(log_p)),
    "variance": lambda z: (picked(log_p := jax.nn.log_softmax(z)), log_p.var(-1)),  # No kernel takes this copy.
}


@pytest.mark.parametrize("name", ["auto", "interpret", pytest.param("mosaic", marks=pytest.mark.gpu)])
def test_a_logit_is_rounded_in_both_copies(name):
    def margin(x, kernel):
        return xent(F32(lax.stop_gradient(x @ kernel)), np.array([0])) - xent(F32(x @ kernel), np.array([0]))

    args = np.ones((1, 2), BF16), np.array([[16, 16], [0.0625, 0]], BF16)
    with jk.use_backend(name):
        assert sum(kernels(jk.accelerate(margin), *args).values()) == 2
        assert jax.jit(jk.accelerate(margin))(*args).tolist() == [0]


def assert_equal_losses(head, other):
    def f(x, kernel):
        policy = picked(jax.nn.log_softmax(HEADS[head](x @ kernel)))
        losses, read = OTHER_COPIES[other](HEADS[head](x @ kernel))
        return F32(policy).sum(), (policy, losses, read)

    assert kernels(jk.accelerate(f), X, KERNEL)
    _, (policy, losses, _) = jax.jit(jax.grad(jk.accelerate(f), 1, has_aux=True))(X, KERNEL)
    np.testing.assert_allclose(F32(policy), F32(losses), atol=3e-5, rtol=0)  # Rounding a logit would cost 0.06.


@pytest.mark.parametrize("other", OTHER_COPIES)
@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("platform", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_whatever_happens_to_the_other_copy(platform, head, other):
    assert_equal_losses(head, other)


@pytest.mark.parametrize("manual", [False, True], ids=["explicit", "shard_map"])
def test_on_a_mesh(manual):
    def margin(x, labels, kernel):
        policy, other = (jax.nn.log_softmax(30 * jnp.tanh((x @ kernel + BIAS.astype(BF16)) / 30)) for _ in range(2))
        return picked(policy, labels) - picked(other, labels), jnp.square(other).sum(-1)

    with jax.set_mesh(make_mesh(*[jax.sharding.AxisType.Explicit] * 2)):
        rows = jax.P("a", "b")
        f = jax.shard_map(margin, in_specs=(rows, rows, jax.P()), out_specs=rows) if manual else margin
        args = *jax.device_put((X, LABELS), rows), KERNEL
        assert kernels(jk.accelerate(f), *args) == {"linear_cross_entropy": 1}
        assert not np.any(jax.jit(lambda *args: jax.vjp(jk.accelerate(f), *args)[0])(*args)[0])


@pytest.mark.parametrize("head", ["16-bit bias", "16-bit cap"])
@pytest.mark.slow
def test_the_two_kernels_agree(kernel, head):
    assert_equal_losses(head, "returned")


@pytest.mark.gpu
@pytest.mark.parametrize("cap", [None, 30.0])
def test_at_full_size(cap):
    """cuBLAS and the fused matmul add in the same order, so no logit rounds the other way."""
    x, table = normal(0, (4096, 1024), BF16), normal(1, (32000, 1024), BF16) / 8
    labels = np.arange(4096) * 7

    @jax.jit
    def both(x, table):
        fused = jk.linear_cross_entropy(x, table, labels, transposed=True, softcap=cap)
        return fused, jk.cross_entropy(x @ table.T, labels, softcap=cap)

    np.testing.assert_allclose(*both(x, table.astype(BF16)), atol=3e-5, rtol=0)


def test_a_frozen_copy_may_hold_the_scale_in_16_bits():
    def norm(x, scale):
        return (F32(x) * lax.rsqrt(jnp.mean(F32(x) ** 2, -1, keepdims=True) + 1e-6) * scale.astype(BF16)).astype(BF16)

    scale = normal(3, 16)
    assert kernels(jk.accelerate(norm), X, scale) == {"rms_norm": 1}
    np.testing.assert_array_equal(*(jax.jit(jk.accelerate(norm))(X, each) for each in (scale, scale.astype(BF16))))


def test_two_norms_of_one_input_both_take_the_kernel():
    def f(x, *scales):
        return [x * lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-3) * scale for scale in scales]

    args = X, normal(3, 16, BF16), normal(3, 16, BF16)
    assert kernels(jk.accelerate(f), *args) == {"rms_norm": 2}
    np.testing.assert_array_equal(*jax.jit(jk.accelerate(f))(*args))


def test_copies_that_share_a_matrix_keep_their_own_matmuls():
    def f(x, matrix):
        return x @ matrix.astype(BF16) - x[::-1] @ lax.stop_gradient(matrix).astype(BF16)

    x, matrix = normal(0, (4, 8, 16), BF16), normal(1, (16, 16))
    assert str(jax.make_jaxpr(jk.accelerate(f))(x, matrix)).count("optimization_barrier") == 1
    assert_same_bits(*both(f, x, matrix))
    assert not changes(jk.accelerate(f), x[:1], matrix)
