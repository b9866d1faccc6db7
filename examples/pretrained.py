"""Llama and GPT-2 as short flax models on jaxkern, with weights from the Hugging Face hub or a folder."""

import json
import pathlib
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import traverse_util
from flax.core import FrozenDict, freeze
from huggingface_hub import snapshot_download
from safetensors.flax import load_file

import jaxkern as jk
from jaxkern.linen import LayerNorm, RMSNorm, RoPE


def attend(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    return jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(*q.shape[:2], -1)


class Llama(nn.Module):
    config: FrozenDict[str, Any]
    rope: jk.RopeConfig

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        c = self.config
        width, heads, kv_heads = c["hidden_size"], c["num_attention_heads"], c["num_key_value_heads"]
        head = c.get("head_dim") or width // heads

        def dense(name: str, features: int, x: jax.Array) -> jax.Array:
            return nn.Dense(features, use_bias=False, name=name)(x)

        embed, rope = nn.Embed(c["vocab_size"], width, name="embed_tokens"), RoPE(self.rope)
        x = embed(tokens)
        for layer in (f"layers.{i}" for i in range(c["num_hidden_layers"])):
            h = RMSNorm(c["rms_norm_eps"], name=f"{layer}.input_layernorm")(x)
            q, k, v = (
                dense(f"{layer}.self_attn.{name}_proj", count * head, h).reshape(*tokens.shape, count, head)
                for name, count in (("q", heads), ("k", kv_heads), ("v", kv_heads))
            )
            h = dense(f"{layer}.self_attn.o_proj", width, attend(rope(q), rope(k), v))
            h, x = RMSNorm(c["rms_norm_eps"], name=f"{layer}.post_attention_layernorm")(h, residual=x)
            gate, up = (dense(f"{layer}.mlp.{name}_proj", c["intermediate_size"], h) for name in ("gate", "up"))
            x += dense(f"{layer}.mlp.down_proj", width, nn.silu(gate) * up)
        x = RMSNorm(c["rms_norm_eps"], name="norm")(x)
        return embed.attend(x) if c.get("tie_word_embeddings") else dense("lm_head", c["vocab_size"], x)


class GPT2(nn.Module):
    config: FrozenDict[str, Any]

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        c = self.config
        width, epsilon = c["n_embd"], c["layer_norm_epsilon"]
        embed = nn.Embed(c["vocab_size"], width, name="wte")
        x = embed(tokens) + nn.Embed(c["n_positions"], width, name="wpe")(jnp.arange(tokens.shape[1]))
        for layer in (f"h.{i}" for i in range(c["n_layer"])):
            qkv = nn.Dense(3 * width, name=f"{layer}.attn.c_attn")(LayerNorm(epsilon, name=f"{layer}.ln_1")(x))
            h = attend(*jnp.unstack(qkv.reshape(*tokens.shape, 3, c["n_head"], -1), axis=2))
            h, x = LayerNorm(epsilon, name=f"{layer}.ln_2")(nn.Dense(width, name=f"{layer}.attn.c_proj")(h), residual=x)
            x += nn.Dense(width, name=f"{layer}.mlp.c_proj")(nn.gelu(nn.Dense(4 * width, name=f"{layer}.mlp.c_fc")(h)))
        return embed.attend(LayerNorm(epsilon, name="ln_f")(x))


def fetch(name: str) -> pathlib.Path:
    """The folder that holds the model: `name` itself, or a download from the hub."""
    if pathlib.Path(name).is_dir():
        return pathlib.Path(name)
    return pathlib.Path(snapshot_download(name, allow_patterns=["config.json", "tokenizer.json", "model*.safetensors"]))


def load(folder: pathlib.Path) -> tuple[Any, Any]:
    """The model and its float32 variables."""
    config = json.loads((folder / "config.json").read_text())
    if config.get("model_type") not in ("llama", "gpt2"):
        raise ValueError(f"this example has the model types llama and gpt2, not {config.get('model_type')!r}")
    is_llama = config["model_type"] == "llama"
    model = Llama(freeze(config), jk.RopeConfig.from_hf(config)) if is_llama else GPT2(freeze(config))
    saved = {
        key.removeprefix("model.").removeprefix("transformer."): value
        for file in sorted(folder.glob("model*.safetensors"))
        for key, value in load_file(file).items()
    }

    def weight(path: tuple[Any, ...], _: Any) -> jax.Array:
        _, module, kind = path
        if (key := f"{module}.{'bias' if kind == 'bias' else 'weight'}") not in saved:
            raise ValueError(f"{folder} has no weight {key} in model*.safetensors")
        # torch's Linear stores the transpose of flax's kernel; GPT-2's own layers do not.
        return (saved[key].T if is_llama and kind == "kernel" else saved[key]).astype(jnp.float32)

    shapes = jax.eval_shape(model.init, jax.random.key(0), jnp.zeros((1, 1), jnp.int32))
    return model, traverse_util.path_aware_map(weight, shapes)
