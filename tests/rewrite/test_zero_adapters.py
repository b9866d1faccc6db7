"""With its adapters at zero, a policy has the log-probabilities of the model without them."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import jaxkern as jk
from tests.rewrite.checks import assert_accelerates, changes, kernels
from tests.rewrite.test_lora import MLP, adapted, layer, log_probabilities, model
from tests.support import BF16, F32, assert_matches_oracle, has_fused_product, normal

SIZES = [(12, 16), *(pytest.param(*each, marks=pytest.mark.gpu) for each in [(12, 16), (2048, 1024)])]


def precise(x, a, b):
    return jnp.dot(jnp.dot(F32(x), F32(a), precision="highest"), F32(b), precision="highest").astype(x.dtype)


# Each is a layer with an adapter, and the same without.
LINEARS = {
    "plain": (adapted, lambda x, w: x @ w),
    "bias first": (lambda x, w, a, b: x @ w + w[0] + x @ BF16(a) @ BF16(b), lambda x, w: x @ w + w[0]),
    "bias last": (lambda x, w, a, b: adapted(x, w, a, b) + w[0], lambda x, w: x @ w + w[0]),
    "high precision": (lambda x, w, a, b: x @ w + precise(x, a, b), lambda x, w: x @ w),
    "merged factors": (lambda x, w, a, b: x @ w + x @ (a @ b).astype(x.dtype), lambda x, w: x @ w),
}


def assert_equal_copies(policy, frozen, layers, *others, **flags):
    def trained(layers, *others):
        return jax.vjp(lambda layers: policy(layers, *others), layers)[0]

    # On a CPU references take the kernels' place, and XLA would not round their operands.
    flags["xla_allow_excess_precision"] = jnp.zeros(()).device.platform != "cpu"
    got, want = (jax.jit(f, compiler_options=flags)(layers, *others) for f in (trained, frozen))
    np.testing.assert_allclose(got, want, atol=4e-6, rtol=0)


@pytest.mark.parametrize(("length", "width"), [*SIZES, pytest.param(1024, 2560, marks=pytest.mark.gpu)])
def test_on_every_matrix_and_the_head(length, width):
    x, layers, labels = model(length, width)
    layers = [(w, a, 0 * b) for w, a, b in layers]
    policy, frozen = (
        jk.accelerate(functools.partial(log_probabilities, x, labels=labels, adapters=each)) for each in (True, False)
    )
    assert kernels(policy, layers)["lora"] >= 2
    assert_equal_copies(policy, frozen, layers)


def scanned(linear, layers, x, head, labels):
    def norm(h):
        return (F32(h) * lax.rsqrt(jnp.mean(F32(h) ** 2, -1, keepdims=True) + 1e-6)).astype(h.dtype)

    def block(h, layers):
        h += linear(norm(h), *layers[0])
        given = norm(h)
        return h + linear(jax.nn.silu(linear(given, *layers[1])) * linear(given, *layers[2]), *layers[3]), None

    h = lax.scan(jax.checkpoint(block), x, layers)[0][:, -labels.shape[1] :]
    return optax.softmax_cross_entropy_with_integer_labels(F32(norm(h) @ head), labels)


@pytest.mark.parametrize(("length", "width"), SIZES)
@pytest.mark.parametrize("kind", LINEARS)
@pytest.mark.parametrize("triton", [False, True])
def test_under_scan(length, width, kind, triton):
    (x, (*layers, (head, _, _)), labels), (linear, plain) = model(length, width), LINEARS[kind]
    layers = jax.tree.map(lambda each: np.stack([each, -each]), [(w, a, 0 * b) for w, a, b in layers])
    policy, frozen = (jk.accelerate(functools.partial(scanned, f)) for f in (linear, lambda x, w, *_: plain(x, w)))
    args = layers, x, head, labels
    assert "rounded before the residual add" in changes(frozen, *args)
    assert kernels(policy, *args).get("gated_mlp") == kernels(frozen, *args).get("gated_mlp")
    assert_equal_copies(policy, frozen, *args, xla_gpu_enable_triton_gemm=triton)


def test_a_residual_add_with_no_kernel_beside_it_is_left():
    x, (w, _, _) = normal(0, (12, 16), BF16), layer(1, 16, 16)
    assert not changes(jk.accelerate(lambda x: x + x @ w), x)


def gated_with(linear):
    return lambda x, *flat: linear(jax.nn.silu(linear(x, *flat[:3])) * linear(x, *flat[3:6]), *flat[6:])


@pytest.mark.parametrize("kind", LINEARS)
def test_an_mlp_is_fused_whatever_its_adapters(kind):
    assert_accelerates(gated_with(LINEARS[kind][0]), *MLP, finds={"gated_mlp": 1})


@pytest.mark.skipif(not has_fused_product(), reason="needs the fused matmul")
@pytest.mark.parametrize("backend", ["interpret", pytest.param("mosaic", marks=pytest.mark.gpu)])
def test_the_mlps_kernels_take_addends(backend):
    f = gated_with(LINEARS["merged factors"][0])
    args = normal(0, (150, 72), BF16), *layer(1, 72, 136), *layer(4, 72, 136), *layer(7, 136, 72)
    with jk.use_backend(backend):
        assert kernels(jk.accelerate(f), *args) == {"gated_mlp": 1}
        assert_matches_oracle(jk.accelerate(f), f, *args, products=True)


def test_only_the_hidden_layer_has_a_cotangent():
    def f(x, up, down):
        hidden = jax.nn.gelu(x @ up)
        return hidden, lax.stop_gradient(hidden @ down)

    assert_accelerates(f, MLP[0], MLP[1], MLP[7], finds={"mlp": 1})
