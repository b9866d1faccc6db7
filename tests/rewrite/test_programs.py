"""Whole programs against themselves as written, by `jaxkern.testing`."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxkern as jk
from jaxkern._gpu import card
from jaxkern._ops.norm import reference
from jaxkern.testing import assert_matches_reference
from tests.rewrite import programs
from tests.support import BF16, F32, normal, on_both


@on_both
@pytest.mark.parametrize("seeds", [range(0, 2), range(2, 4), range(4, 6)], ids=str)
def test_random_programs(platform, seeds):
    assert set().union(*map(programs.check, seeds))


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["bfloat16", "float8"])
def test_random_programs_in_lower_precision(precision):
    ops = set().union(*(programs.check(seed, precision) for seed in range(6)))
    assert ("float8_matmul" in ops) == (precision == "float8")


class Model(nn.Module):
    dtype: object

    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(19, 16, dtype=self.dtype)(tokens[:, :-1])
        x += nn.MultiHeadAttention(2, dtype=self.dtype)(x)  # The gradient of its key bias is nothing but rounding.
        logits = nn.Dense(19, dtype=self.dtype)(nn.LayerNorm(dtype=self.dtype)(x)).astype(F32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean(), logits.argmax(-1)


@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.slow
def test_a_users_model_passes_without_a_gpu(monkeypatch, dtype):
    monkeypatch.setattr(card, "attached_cards", tuple)
    model, tokens = Model(dtype), np.arange(18).reshape(2, 9)
    assert_matches_reference(jk.accelerate(model.apply), jax.jit(model.init)(jax.random.key(0), tokens), tokens)


@pytest.mark.parametrize(
    ("spoil", "width", "message"),
    [
        (lambda y, scale: y * 1.001, 22, "accelerate: result has relative error 0.001"),
        (lambda y, scale: y + scale - jax.lax.stop_gradient(scale), 26, r"the gradient of .*\['params'\]\['scale'\]"),
    ],
)
def test_a_wrong_rewrite_fails_without_a_gpu(monkeypatch, spoil, width, message):
    """Each case has a width of its own, so that no other test meets its traces."""
    monkeypatch.setattr(card, "attached_cards", tuple)
    monkeypatch.setattr(reference, "affine", lambda options, y, scale, bias: spoil(y * scale[None], scale))
    with pytest.raises(AssertionError, match=message):
        variables = {"params": {"scale": normal(1, width)}}
        assert_matches_reference(jk.accelerate(nn.RMSNorm().apply), variables, normal(0, (4, width)))


@pytest.mark.parametrize("in_refs", [False, True])
def test_the_check_leaves_a_models_state_alone(in_refs):
    with nnx.var_defaults(ref=in_refs):
        rngs = nnx.Rngs(0)
        net = nnx.Sequential(nnx.BatchNorm(16, rngs=rngs), nnx.Dropout(0.5, rngs=rngs), nnx.RMSNorm(16, rngs=rngs))
    assert_matches_reference(jk.accelerate(net), normal(0, (4, 16)))
    assert not net.layers[0].mean[...].any()


def test_a_function_with_no_gradient_has_its_values_checked():
    def f(x):
        x = jax.lax.while_loop(lambda x: x.max() > 1, lambda x: x / 2, x)
        return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-3)

    assert assert_matches_reference(jk.accelerate(f), normal(0, (4, 16))) is None
