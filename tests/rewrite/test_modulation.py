"""Norms whose scale, bias and gate differ between examples."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxkern as jk
import jaxkern.linen
from tests.rewrite.checks import assert_accelerates, assert_left_alone, passes_outside
from tests.rewrite.test_norms import EPS, mean, rms, standard
from tests.support import BF16, F32, cuda_kernels, normal

X, BRANCH = normal(0, (2, 4, 64)) + 0.5, normal(1, (2, 4, 64))
SCALE, SHIFT, GATE = (normal(seed, (2, 1, 64)) for seed in (2, 3, 4))
VECTOR = normal(5, 64)


def assert_fuses(f, *args, into, leaving=()):
    assert_accelerates(f, *args, finds={into: 1})
    assert passes_outside(f, *args) == list(leaving)


def per_example(x, scale, shift):
    return jax.vmap(lambda row: standard(row) * (1 + scale) + shift)(x)


def linen_norm(module, x):
    return module.LayerNorm(EPS).apply({"params": {"scale": VECTOR, "bias": VECTOR[::-1]}}, x)


MODULATED = {
    "adaLN": lambda x, s, b: standard(x) * (1 + s) + b,
    "scale alone": lambda x, s, b: s * standard(x),
    "shift alone": lambda x, s, b: standard(x) * VECTOR - b,
    "spread out": lambda x, s, b: (y := standard(x)) + y * s + b,
    "folded": lambda x, s, b: x * (r := (1 + s) * lax.rsqrt(x.var(-1, keepdims=True) + EPS)) + (b - mean(x) * r),
    "broadcast first": lambda x, s, b: standard(x) * (1 + jnp.broadcast_to(s, x.shape)),
    "vmapped": lambda x, s, b: jax.vmap(per_example)(x, s[:, 0], b[:, 0]),
    "flat rows": lambda x, s, b: standard(x.reshape(8, 64)).reshape(x.shape) * (1 + s) + b,
    "for each frame": lambda x, s, b: standard(x).reshape(2, 2, 2, 64) * jnp.stack([s, b], 1) + b[:, None],
    "made from x": lambda x, s, b: standard(x) * (1 + x[:, :1]) + x[:, 1:2],
    "after linen's own scale": lambda x, s, b: linen_norm(nn, x) * (1 + s) + b,
    "after our module": lambda x, s, b: linen_norm(jaxkern.linen, x) * (1 + s) + b,
    "after our function": lambda x, s, b: jk.layer_norm(x, b, VECTOR, scale_offset=1.0) * s + b,
    "after our function on flat rows": lambda x, s, b: jk.layer_norm(x.reshape(8, 64)).reshape(x.shape) * s,
}


@pytest.mark.parametrize("name", MODULATED)
def test_a_modulation_however_spelled(name):
    assert_fuses(MODULATED[name], X, SCALE, SHIFT, into="layer_norm")


def test_a_small_scale_is_not_rounded_away(kernel):
    fast = jk.accelerate(lambda x, scale: (x * lax.rsqrt(mean(x * x)) * (1 + scale)).astype(BF16) - 1)
    scale = jnp.full((2, 1, 64), 2.0**-10, BF16)
    np.testing.assert_allclose(jax.jit(fast)(jnp.ones((2, 4, 64), BF16), scale).astype(F32), 2.0**-10, rtol=1e-3)


def test_one_number_for_each_example_is_no_vector():
    """There are as many examples as columns, so its size alone does not tell."""
    x, factor = normal(0, (8, 2, 8)), normal(1, (8, 1, 1), BF16)
    assert_accelerates(
        lambda x, s: rms(x) * jnp.broadcast_to(s, (8, 1, 8)).astype(F32), x, factor, finds={"rms_norm": 1}
    )


@pytest.mark.parametrize(
    "f",
    [
        lambda x, s, b: ((y := standard(x)) * (1 + s), y * (1 + b)),
        lambda x, s, b: standard(x).reshape(2, 2, 2, 64) * jnp.stack([s, b], 2),
    ],
    ids=["twice", "not the leading axes"],
)
def test_a_modulation_that_the_kernel_cannot_take_keeps_its_norm(f):
    assert_left_alone(f, X, SCALE, SHIFT, because="scaled for each example")


STAYS_OUTSIDE = {
    "for each position": lambda norm, x, s: norm(x) * x[0],
    "for each element": lambda norm, x, s: norm(x) * jnp.sin(x),
    "the plain result is returned too": lambda norm, x, s: ((y := norm(x)) * s, y),
    "made from the result": lambda norm, x, s: (y := norm(x)) * y.mean(1, keepdims=True),
}


@pytest.mark.parametrize("norm", [rms, jk.rms_norm])
@pytest.mark.parametrize("name", STAYS_OUTSIDE)
def test_other_factors_stay_outside(name, norm):
    assert_fuses(lambda x, s: STAYS_OUTSIDE[name](norm, x, s), X, SCALE, into="rms_norm", leaving=["mul"])


def block(x, branch, gate, scale, shift):
    x = x + gate * branch
    return standard(x) * (1 + scale) + shift, x


@pytest.mark.parametrize("dtypes", [(F32, F32), (BF16, BF16), (F32, BF16)], ids=str)
@pytest.mark.slow
def test_gate_add_norm_and_modulation_are_one_kernel(kernel, dtypes):
    stream, others = dtypes
    args = X.astype(stream), *(each.astype(others) for each in (BRANCH, GATE, SCALE, SHIFT))
    assert_fuses(block, *args, into="add_layer_norm")


def test_each_pass_is_one_launch():
    fast = jk.accelerate(lambda *args: sum(each.sum() for each in block(*args)))
    launches = cuda_kernels(jax.value_and_grad(fast, range(5)), X, BRANCH, GATE, SCALE, SHIFT)
    assert launches == ["layer_norm_backward", "layer_norm_forward"]


GATED = {
    "LayerScale": lambda x, y, g: rms(y * g[0, 0] + x),
    "a vector scale": lambda x, y, g: rms(x + jnp.tanh(g) * y) * VECTOR,
    "flat rows": lambda x, y, g: rms((x + g * y).reshape(8, 64)) * VECTOR,
    "rounded first": lambda x, y, g: rms(x + (g * y).astype(BF16)),
    "our fused add": lambda x, y, g: jk.add_rms_norm(x, g * y, VECTOR, scale_offset=1.0),
    "our fused add, modulated": lambda x, y, g: ((both := jk.add_rms_norm(y, x, gate=g))[0] * (1 + g), both[1]),
}


@pytest.mark.parametrize("name", GATED)
def test_a_gate_however_spelled(name):
    assert_fuses(GATED[name], X, BRANCH.astype(BF16), GATE, into="add_rms_norm")


UNGATED = {
    "the product is returned too": lambda x, y, g: (rms(x + (product := g * y)), product),
    "XLA fuses it with what makes the branch": lambda x, y, g: rms(x + g * jnp.sin(y)),
    "for each position": lambda x, y, g: rms(x + x[0] * y),
    "the gate widens the sum": lambda x, y, g: (rms(total := x.astype(BF16) + g * y.astype(BF16)), total),
    "added to itself": lambda x, y, g: rms((product := g * y) + product),
}


@pytest.mark.parametrize("name", UNGATED)
def test_other_products_stay_before_the_add(name):
    assert_fuses(UNGATED[name], X, BRANCH.astype(BF16), GATE, into="add_rms_norm", leaving=["mul"])


@pytest.mark.parametrize("shape", [(0, 4), (2, 0)])
def test_no_rows(shape):
    x, parameter = jnp.zeros((*shape, 64)), jnp.zeros((shape[0], 1, 64))
    assert jax.jit(jk.accelerate(block))(x, x, parameter, parameter, parameter)[0].shape == x.shape


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_examples_and_tokens_split_over_devices(kind):
    mesh = jax.make_mesh((2, 2), ("data", "tokens"), (kind,) * 2)
    rows = jax.device_put((X, BRANCH), NamedSharding(mesh, P("data", "tokens")))
    with jax.set_mesh(mesh):
        assert_fuses(block, *rows, *jax.device_put((GATE, SCALE, SHIFT), P("data")), into="add_layer_norm")
