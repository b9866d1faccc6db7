"""The MLP pattern."""

import functools
import math

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jaxkern as jk
from tests.rewrite.checks import assert_accelerates, assert_agree, both, kernels, reasons
from tests.support import BF16, F16, F32, cuda_kernels, normal

X = normal(0, (2, 12, 16), BF16)
GATE, UP, DOWN = (normal(i, shape, BF16) / 4 for i, shape in [(1, (16, 40)), (2, (16, 40)), (3, (40, 16))])
ARGS = X, GATE.astype(BF16), UP.astype(BF16), DOWN.astype(BF16)
ROOT = math.sqrt(2 / math.pi)


def gated(activation):
    return lambda x, gate, up, down: (activation(x @ gate) * (x @ up)) @ down


def activation_of(f, *args):
    """The one that the kernel was built with."""
    text = str(jax.make_jaxpr(jk.accelerate(f))(*args))
    return text.partition("activation='")[2].partition("'")[0]


@pytest.mark.parametrize(
    ("name", "activation"),
    [
        ("silu", jax.nn.silu),
        ("silu", lambda g: g / (1 + jnp.exp(-g))),
        ("silu", lambda g: (0.5 * g) * (jnp.tanh(g / 2) + 1)),
        ("silu", lambda g: g - g * jax.nn.sigmoid(-g)),
        ("silu", lambda g: jax.nn.silu(g.astype(F32)).astype(BF16)),
        ("gelu", jax.nn.gelu),
        ("gelu", lambda g: 0.5 * g * (1 + jnp.tanh(ROOT * (g + 0.044715 * jnp.power(g, 3.0))))),
        (
            "gelu",
            lambda g: (lambda g: 0.5 * g * (1 + jnp.tanh(g * 0.7978845608 * (1 + 0.044715 * g * g))))(F32(g)).astype(
                BF16
            ),
        ),
        ("gelu_exact", functools.partial(jax.nn.gelu, approximate=False)),
        ("gelu_exact", lambda g: g * 0.5 * (1 + lax.erf(g / math.sqrt(2)))),
        ("relu", jax.nn.relu),
        ("relu2", lambda g: jax.nn.relu(g) ** 2),
        ("relu2", lambda g: jnp.square(jnp.maximum(g, 0))),
    ],
)
def test_spellings(name, activation):
    assert activation_of(gated(activation), *ARGS) == name
    assert_accelerates(gated(activation), *ARGS, finds={"gated_mlp": 1})


@jax.custom_jvp
def relu(x):
    return jnp.maximum(x, 0)


relu.defjvps(lambda tangent, y, x: tangent)


@pytest.mark.parametrize(
    "activation",
    [
        lambda g: g * jax.nn.sigmoid(1.702 * g),
        lambda g: jax.nn.silu(jnp.minimum(g, 7)),
        lambda g: g * lax.stop_gradient(jax.nn.sigmoid(g)),
        lambda g: 0.5 * g * (1 + jnp.tanh(0.8 * (g + 0.044715 * g**3))),
        lambda g: 0.5 * g * (1 + jnp.tanh(ROOT * (g + 0.045 * g**3))),
        lambda g: g * 0.5 * (1 + lax.erf(g)),
        lambda g: 2 * jax.nn.silu(g),
        lambda g: jax.nn.silu(g) + 1,
        lambda g: jax.nn.silu(g) * g,
        lambda g: jax.nn.silu(g).astype(jnp.float8_e4m3fn).astype(BF16),
        lambda g: jax.nn.silu(g[::-1]),
        lambda g: jax.nn.silu(g.transpose(1, 0, 2).reshape(g.shape)),
        lambda g: jnp.maximum(g, 0),
        jax.nn.sigmoid,
        jax.nn.relu6,
        relu,
    ],
)
def test_near_misses_stay(activation):
    assert not kernels(jk.accelerate(gated(activation)), *ARGS)
    assert_agree(*both(gated(activation), *ARGS), 1.6e-2)


def packed(cut):
    def mlp(x, gate, up, down):
        a, b = cut(x @ jnp.concatenate([up, gate], axis=1) + jnp.concatenate([gate[0], up[0]]))
        return (a * jax.nn.silu(b)) @ down

    return mlp


def out_first(x, gate, up, down):
    """With matrices of (out, in), as PyTorch's ports keep them."""
    gate, up, down = lax.optimization_barrier((gate.T, up.T, down.T))
    return jnp.einsum("btf,df->btd", jax.nn.silu(x @ gate.T) * jnp.einsum("btd,fd->btf", x, up), down)


@pytest.mark.parametrize(
    "mlp", [packed(lambda y: jnp.split(y, 2, axis=-1)), packed(lambda y: (y[..., :40], y[..., 40:])), out_first]
)
@pytest.mark.slow
def test_other_layouts(fused_product, mlp):
    assert_accelerates(mlp, *ARGS, finds={"gated_mlp": 1})


@pytest.mark.parametrize("dtype", [BF16, F16])
@pytest.mark.slow
def test_flax_with_float32_parameters_and_biases(fused_product, dtype):
    model = nn.Sequential(
        [nn.Dense(40, dtype=dtype, bias_init=nn.initializers.normal(1)), nn.gelu, nn.Dense(8, dtype=dtype)]
    )
    leaves, tree = jax.tree.flatten(model.init(jax.random.key(0), X))
    assert_accelerates(lambda x, *leaves: model.apply(tree.unflatten(leaves), x), F32(X), *leaves, finds={"mlp": 1})


def with_hidden(x, gate, up, down):
    hidden = jax.nn.silu(x @ gate) * (x @ up)
    return hidden @ down, hidden


def test_a_hidden_layer_that_is_also_returned(fused_product):
    assert_accelerates(with_hidden, *ARGS, finds={"gated_mlp": 1})


def with_gate(x, gate, up, down):
    g = x @ gate
    return (jax.nn.silu(g) * (x @ up)) @ down, g


def with_dropout(x, gate, up, down):
    return nn.Dropout(0.1, deterministic=False).apply({}, jax.nn.gelu(x @ up), rng=jax.random.key(0)) @ down


@pytest.mark.parametrize(
    ("mlp", "because"),
    [
        (with_dropout, "has dropout"),
        (with_gate, "also returned"),
        (lambda x, gate, up, down: (jax.nn.silu(x @ gate) * (x[::-1] @ up)) @ down, "not matmuls of the same array"),
        (lambda *args: gated(jax.nn.silu)(*map(F32, args)), "x is float32"),
        (
            lambda x, gate, up, down: jnp.dot(jax.nn.gelu(x @ up), down, preferred_element_type=F32),
            "asked for in float32",
        ),
        (jax.checkpoint(gated(jax.nn.silu), policy=jax.checkpoint_policies.dots_saveable), "with a policy"),
    ],
)
def test_what_it_leaves_is_reported(mlp, because):
    assert not kernels(jk.accelerate(mlp), *ARGS) and because in reasons(jk.accelerate(mlp), *ARGS)
    assert_agree(*both(mlp, *ARGS), 1.6e-2)


@pytest.mark.slow
def test_under_scan_and_checkpoint_the_forward_pass_is_made_twice():
    def stack(x, *matrices):
        return lax.scan(jax.checkpoint(lambda x, _: (x + gated(jax.nn.silu)(x, *matrices) / 4, None)), x, length=2)[0]

    assert_accelerates(stack, *ARGS, finds={"gated_mlp": 2})
    gradient = jax.value_and_grad(lambda *args: jk.accelerate(stack)(*args).astype(F32).sum())
    assert cuda_kernels(gradient, *ARGS) == ["mlp_backward", "mlp_forward", "mlp_forward"]
