"""Llama in stock nnx, which knows nothing of jaxkern, and its weights to and from Hugging Face's layout."""

import functools
import json
import pathlib
import shutil
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from safetensors.numpy import save_file

from examples import pretrained


def rope(x: jax.Array, theta: float) -> jax.Array:
    half = x.shape[-1] // 2
    angles = jnp.arange(x.shape[1])[:, None, None] * theta ** (-jnp.arange(half) / half)
    cos, sin, (a, b) = jnp.cos(angles), jnp.sin(angles), jnp.split(x, 2, axis=-1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1).astype(x.dtype)


class Adapted(nnx.Module):
    """A stack of frozen linear layers with a low-rank adapter each, which adds nothing at first."""

    def __init__(self, base: nnx.Linear, rank: int, rngs: nnx.Rngs) -> None:
        layers, width, columns = base.kernel.shape
        self.base = base
        self.a = nnx.LoRAParam(jax.random.normal(rngs(), (layers, width, rank)) / width**0.5)
        self.b = nnx.LoRAParam(jnp.zeros((layers, rank, columns)))

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.base(x) + x @ self.a[...].astype(x.dtype) @ self.b[...].astype(x.dtype)

    def merged(self) -> nnx.Linear:
        self.base.kernel[...] += jnp.matmul(self.a[...], self.b[...], precision="highest")
        return self.base


class Layer(nnx.Module):
    def __init__(self, c: Mapping[str, Any], theta: float, dtype: Any, rngs: nnx.Rngs) -> None:
        width, hidden, heads = c["hidden_size"], c["intermediate_size"], c["num_attention_heads"]
        self.head, self.theta, self.activation = c.get("head_dim", width // heads), theta, c["hidden_act"]
        queries, keys = heads * self.head, c.get("num_key_value_heads", heads) * self.head
        linear = functools.partial(nnx.Linear, use_bias=False, dtype=dtype, rngs=rngs)
        norm = functools.partial(nnx.RMSNorm, width, epsilon=c["rms_norm_eps"], dtype=dtype, rngs=rngs)
        self.input_layernorm, self.post_attention_layernorm = norm(), norm()
        self.self_attn = nnx.Dict(
            q_proj=linear(width, queries),
            k_proj=linear(width, keys),
            v_proj=linear(width, keys),
            o_proj=linear(queries, width),
        )
        self.mlp = nnx.Dict(
            gate_proj=linear(width, hidden), up_proj=linear(width, hidden), down_proj=linear(hidden, width)
        )

    def __call__(self, x: jax.Array) -> jax.Array:
        h = self.input_layernorm(x)
        q, k, v = (self.self_attn[f"{name}_proj"](h).reshape(*x.shape[:2], -1, self.head) for name in "qkv")
        fused: Any = "cudnn" if jax.default_backend() == "gpu" and x.dtype == jnp.bfloat16 else None
        h = jax.nn.dot_product_attention(
            rope(q, self.theta), rope(k, self.theta), v, is_causal=True, implementation=fused
        )
        x += self.self_attn["o_proj"](h.reshape(*x.shape[:2], -1))
        h = self.post_attention_layernorm(x)
        gate = pretrained.ACTIVATIONS[self.activation](self.mlp["gate_proj"](h))
        return x + self.mlp["down_proj"](gate * self.mlp["up_proj"](h))


class Llama(nnx.Module):
    """Its layers are stacked, so that one is compiled, and recomputed in the backward pass."""

    def __init__(self, c: Mapping[str, Any], theta: float, dtype: Any, rngs: nnx.Rngs) -> None:
        width, vocabulary = c["hidden_size"], c["vocab_size"]
        self.max_positions = c["max_position_embeddings"]
        self.embed_tokens = nnx.Embed(vocabulary, width, dtype=dtype, rngs=rngs)
        keys = jax.random.split(rngs(), c["num_hidden_layers"])
        self.layers = nnx.vmap(lambda key: Layer(c, theta, dtype, nnx.Rngs(key)))(keys)
        self.norm = nnx.RMSNorm(width, epsilon=c["rms_norm_eps"], dtype=dtype, rngs=rngs)
        tied = c.get("tie_word_embeddings")
        self.lm_head = None if tied else nnx.Linear(width, vocabulary, use_bias=False, dtype=dtype, rngs=rngs)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        layer = nnx.remat(lambda x, layer: layer(x), prevent_cse=False)
        x = nnx.scan(layer, in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(self.embed_tokens(tokens), self.layers)
        return (self.lm_head or self.embed_tokens.attend)(self.norm(x))


def load(folder: pathlib.Path, dtype: Any) -> Llama:
    """With float32 parameters, computing in `dtype`."""
    source, variables = pretrained.load(folder)
    if not isinstance(source, pretrained.Llama) or source.rope != type(source.rope)(theta=source.rope.theta):
        raise ValueError(f"{folder}: this example fine-tunes Llama models whose RoPE is neither scaled nor partial")
    model = nnx.eval_shape(lambda: Llama(source.config, source.rope.theta, dtype, nnx.Rngs(0)))
    for (*module, kind), variable in nnx.to_flat_state(nnx.state(model)):
        arrays = [variables["params"][name][kind] for name in _names(module, variable)]
        variable.set_value(jnp.stack(arrays) if module[0] == "layers" else arrays[0])
    return model


def add_adapters(model: Llama, rank: int) -> None:
    """To every matrix of attention and of the MLP."""
    rngs = nnx.Rngs(0)
    for group, name in _matrices(model):
        group[name] = Adapted(group[name], rank, rngs)


def merge_adapters(model: Llama) -> None:
    """Into the float32 matrices, which keep what 16 bits would round away."""
    for group, name in _matrices(model):
        group[name] = group[name].merged()


def save(model: Llama, folder: pathlib.Path, original: pathlib.Path) -> None:
    """Writes a folder in Hugging Face's layout, which transformers and `examples.generate` load."""
    weights = {}
    for (*module, kind), variable in nnx.to_flat_state(nnx.state(model)):
        arrays = np.asarray(variable[...]) if module[0] == "layers" else [np.asarray(variable[...])]
        for name, array in zip(_names(module, variable), arrays, strict=True):
            key = f"{name}.weight" if name == "lm_head" else f"model.{name}.weight"
            weights[key] = np.ascontiguousarray(array.T if kind == "kernel" else array)
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    # transformers would round the weights to the dtype that the config names, under either key.
    changes = {"dtype": "float32", "torch_dtype": "float32", "tie_word_embeddings": model.lm_head is None}
    config = json.loads((original / "config.json").read_bytes()) | changes
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    for name in ("tokenizer.json", *pretrained.EXTRA_FILES):
        if (original / name).exists():
            shutil.copyfile(original / name, folder / name)


def _matrices(model: Llama) -> list[tuple[Any, str]]:
    return [(group, name) for group in (model.layers.self_attn, model.layers.mlp) for name in sorted(group)]


def _names(module: list[Any], variable: Any) -> list[str]:
    """Hugging Face's name for a module, or for each layer's."""
    if module[0] != "layers":
        return module
    return [".".join(["layers", str(i), *module[1:]]) for i in range(variable.shape[0])]
