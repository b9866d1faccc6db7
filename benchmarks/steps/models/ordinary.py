"""Models of our own, written as their authors would write them in stock flax. Nothing here knows of jaxkern."""

import dataclasses
import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

BF16 = jnp.bfloat16
dense = functools.partial(nn.Dense, dtype=BF16)


def attention(q: jax.Array, k: jax.Array, v: jax.Array, *, causal: bool = True) -> jax.Array:
    implementation: Any = "cudnn" if jax.default_backend() == "gpu" and q.dtype == BF16 else "xla"
    heads = jax.nn.dot_product_attention(q, k, v, is_causal=causal, implementation=implementation)
    return heads.reshape(*q.shape[:2], -1)


def rope(x: jax.Array, theta: float) -> jax.Array:
    half = x.shape[-1] // 2
    angles = jnp.arange(x.shape[1])[:, None, None] * jnp.tile(theta ** (-jnp.arange(half) / half), 2)
    partner = jnp.concatenate([-x[..., half:], x[..., :half]], axis=-1)
    return (x * jnp.cos(angles) + partner * jnp.sin(angles)).astype(x.dtype)


class RMSNorm(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        wide = x.astype(jnp.float32)
        normalised = wide * jax.lax.rsqrt(jnp.mean(jnp.square(wide), axis=-1, keepdims=True) + 1e-6)
        return (normalised * self.param("scale", nn.initializers.ones, x.shape[-1:])).astype(x.dtype)


class LanguageModel(nn.Module):
    vocabulary: int
    layers: int
    tokens: tuple[int, int]  # Sequences, and their length.

    def batch(self) -> Any:
        return np.random.default_rng(0).integers(0, self.vocabulary, (self.tokens[0], self.tokens[1] + 1), np.int32)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        """The loss."""
        logits = self.logits(tokens[:, :-1]).astype(jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


@dataclasses.dataclass(frozen=True)
class Shape:
    width: int
    heads: int
    kv_heads: int
    head_width: int
    hidden: int
    head_norms: bool = False
    theta: float = 1e6
    dtype: Any = BF16
    dot: Any = None  # A module that takes the place of each layer's `dot_general`.


class LlamaLayer(nn.Module):
    shape: Shape

    @nn.compact
    def __call__(self, x: jax.Array, _: None = None) -> tuple[jax.Array, None]:
        shape = self.shape
        linear = functools.partial(nn.Dense, use_bias=False, dtype=shape.dtype, dot_general_cls=shape.dot)
        h = RMSNorm()(x)
        counts = shape.heads, shape.kv_heads, shape.kv_heads
        q, k, v = (linear(count * shape.head_width)(h).reshape(*x.shape[:2], count, -1) for count in counts)
        q, k = (rope(RMSNorm()(each) if shape.head_norms else each, shape.theta) for each in (q, k))
        x += linear(shape.width)(attention(q, k, v))
        h = RMSNorm()(x)
        return x + linear(shape.width)(nn.silu(linear(shape.hidden)(h)) * linear(shape.hidden)(h)), None


class Llama(LanguageModel):
    shape: Shape
    scan_and_remat: bool = False
    softcap: float | None = None

    @nn.compact
    def logits(self, tokens: jax.Array) -> jax.Array:
        embed = nn.Embed(self.vocabulary, self.shape.width, dtype=self.shape.dtype)
        x = embed(tokens)
        if self.scan_and_remat:
            layer = nn.remat(LlamaLayer, prevent_cse=False)
            stack = nn.scan(layer, variable_axes={"params": 0}, split_rngs={"params": True}, length=self.layers)
            x, _ = stack(self.shape)(x, None)
        else:
            for _ in range(self.layers):
                x, _ = LlamaLayer(self.shape)(x)
        logits = embed.attend(RMSNorm()(x))
        return logits if self.softcap is None else self.softcap * jnp.tanh(logits / self.softcap)


def flax_attention(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    """What `nn.MultiHeadAttention` calls by default. It stores the scores."""
    return nn.dot_product_attention(q, k, v, mask=nn.make_causal_mask(q[..., 0, 0])).reshape(*q.shape[:2], -1)


class GPT2(LanguageModel):
    attend: Any

    @nn.compact
    def logits(self, tokens: jax.Array) -> jax.Array:
        embed, norm = nn.Embed(self.vocabulary, 768, dtype=BF16), functools.partial(nn.LayerNorm, dtype=BF16)
        x = embed(tokens) + nn.Embed(1024, 768, dtype=BF16)(jnp.arange(tokens.shape[1]))
        for _ in range(self.layers):
            qkv = jnp.split(dense(3 * 768)(norm()(x)), 3, axis=-1)
            x += dense(768)(self.attend(*(each.reshape(*tokens.shape, 12, 64) for each in qkv)))
            x += dense(768)(nn.gelu(dense(3072)(norm()(x))))
        return embed.attend(norm()(x))


class DiT(nn.Module):
    """A diffusion transformer, whose norms are shifted, scaled and gated for each example."""

    layers: int
    tokens: tuple[int, int]

    def batch(self) -> Any:
        rng = np.random.default_rng(0)
        return [rng.standard_normal(shape, np.float32) for shape in [(*self.tokens, 16)] * 2 + [(self.tokens[0], 256)]]

    @nn.compact
    def __call__(self, batch: Any) -> jax.Array:
        """The loss."""
        (patches, noise, condition), norm = batch, nn.LayerNorm(use_scale=False, use_bias=False, dtype=BF16)
        x, condition = dense(1024)(patches + noise), nn.silu(dense(1024)(condition))
        for _ in range(self.layers):
            shift, scale, gate, *second = jnp.split(dense(6 * 1024)(condition)[:, None], 6, axis=-1)
            qkv = jnp.split(dense(3 * 1024)(norm(x) * (1 + scale) + shift), 3, axis=-1)
            x += gate * dense(1024)(attention(*(each.reshape(*x.shape[:2], 16, 64) for each in qkv), causal=False))
            shift, scale, gate = second
            x += gate * dense(1024)(nn.gelu(dense(4096)(norm(x) * (1 + scale) + shift)))
        shift, scale = jnp.split(dense(2 * 1024)(condition)[:, None], 2, axis=-1)
        return jnp.square(dense(16)(norm(x) * (1 + scale) + shift) - noise).mean()


MODELS: dict[str, Any] = {
    "Qwen3-0.6B": Llama(151936, 28, (4, 2048), Shape(1024, 16, 8, 128, 3072, head_norms=True)),
    "SmolLM2-135M": Llama(49152, 30, (16, 1024), Shape(576, 9, 3, 64, 1536, theta=1e5), scan_and_remat=True),
    "Llama-3.2-1B": Llama(128256, 16, (4, 2048), Shape(2048, 32, 8, 64, 8192, theta=5e5), scan_and_remat=True),
    "Capped logits": Llama(262144, 6, (4, 2048), Shape(640, 4, 1, 128, 2048), softcap=30.0),
    "GPT-2 124M": GPT2(50257, 12, (16, 1024), attention),
    "DiT": DiT(12, (64, 256)),
}
