"""Llama and GPT-2 as short flax models on jaxkern, with weights from the Hugging Face hub or a folder."""

import contextlib
import functools
import json
import pathlib
from collections.abc import Iterator
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import traverse_util
from flax.core import FrozenDict, freeze
from huggingface_hub import hf_hub_download, snapshot_download
from huggingface_hub.errors import EntryNotFoundError
from safetensors import SafetensorError
from safetensors.flax import load_file
from tokenizers import Tokenizer

import jaxkern as jk
from jaxkern.linen import LayerNorm, RMSNorm, RoPE

DEFAULT = "HuggingFaceTB/SmolLM2-135M-Instruct"
# By their names in config.json.
ACTIVATIONS: dict[str, Any] = {
    **dict.fromkeys(("silu", "swish"), nn.silu),
    **dict.fromkeys(("gelu_new", "gelu_pytorch_tanh", "gelu_fast"), nn.gelu),
    "gelu": functools.partial(nn.gelu, approximate=False),
    "relu": nn.relu,
}
# What transformers assumes where a file is silent.
DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {"hidden_act": "silu", "rms_norm_eps": 1e-6, "max_position_embeddings": 2048},
    "gpt2": {"activation_function": "gelu_new", "layer_norm_epsilon": 1e-5, "tie_word_embeddings": True},
}
SIZES = {
    "llama": ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"),
    "gpt2": ("vocab_size", "n_embd", "n_layer", "n_head", "n_positions"),
}
OPTIONAL_SIZES = ("num_key_value_heads", "head_dim", "max_position_embeddings", "n_inner")
# What transformers reads beside the weights, the config and tokenizer.json. A model may lack any of them.
EXTRA_FILES = ("tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja", "generation_config.json")
# Settings that would change the model, each with the only value that this example has.
FIXED = {
    **dict.fromkeys(("attention_bias", "mlp_bias", "scale_attn_by_inverse_layer_idx", "add_cross_attention"), False),
    "scale_attn_weights": True,
    "quantization_config": None,
}


def attend(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    return jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(*q.shape[:2], -1)


class Llama(nn.Module):
    config: FrozenDict[str, Any]
    rope: jk.RopeConfig

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        c = self.config
        width, heads = c["hidden_size"], c["num_attention_heads"]
        kv_heads, head = c.get("num_key_value_heads", heads), c.get("head_dim", width // heads)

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
            x += dense(f"{layer}.mlp.down_proj", width, ACTIVATIONS[c["hidden_act"]](gate) * up)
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
            h = nn.Dense(c.get("n_inner", 4 * width), name=f"{layer}.mlp.c_fc")(h)
            x += nn.Dense(width, name=f"{layer}.mlp.c_proj")(ACTIVATIONS[c["activation_function"]](h))
        x = LayerNorm(epsilon, name="ln_f")(x)
        return embed.attend(x) if c["tie_word_embeddings"] else nn.Dense(c["vocab_size"], False, name="lm_head")(x)


def fetch(name: str) -> pathlib.Path:
    """The folder that holds the model: `name` itself, or a download from the hub."""
    if pathlib.Path(name).is_dir():
        return pathlib.Path(name)
    try:  # By name, which also works on mirrors of the hub that list no files.
        files = [hf_hub_download(name, file) for file in ("config.json", "tokenizer.json", "model.safetensors")]
    except EntryNotFoundError:  # A large model is in several files.
        return pathlib.Path(snapshot_download(name, allow_patterns=["*.json", "model*.safetensors", *EXTRA_FILES]))
    for file in EXTRA_FILES:
        with contextlib.suppress(EntryNotFoundError):
            hf_hub_download(name, file)
    return pathlib.Path(files[0]).parent


@contextlib.contextmanager
def naming(file: pathlib.Path) -> Iterator[pathlib.Path]:
    """Turns a fault in the contents of `file` into a `ValueError` that names it."""
    try:
        yield file
    except (ValueError, TypeError, SafetensorError) as error:
        raise ValueError(f"{file}: {error}") from None


def build(file: pathlib.Path) -> Any:
    """The model that a config.json describes."""
    given = json.loads(file.read_bytes())
    kind = given.get("model_type") if isinstance(given, dict) else None
    if kind not in ("llama", "gpt2"):
        raise ValueError(f"this example has the model types llama and gpt2, not {kind!r}")
    config = DEFAULTS[kind] | {key: value for key, value in given.items() if value is not None}
    for key in (*SIZES[kind], *filter(config.__contains__, OPTIONAL_SIZES)):
        if not isinstance(config.get(key), int) or config[key] < 1:
            raise ValueError(f"{key} must be a positive integer; got {config.get(key)!r}")
    if kind == "llama" and config["num_attention_heads"] % config.get("num_key_value_heads", 1):
        raise ValueError(f"num_key_value_heads must divide num_attention_heads; got {config['num_key_value_heads']}")
    for key, value in FIXED.items():
        if config.get(key, value) != value:
            raise ValueError(f"this example needs {key} to be {json.dumps(value)}; got {json.dumps(config[key])}")
    key = "hidden_act" if kind == "llama" else "activation_function"
    if config[key] not in ACTIVATIONS:
        raise ValueError(f"{key} must be one of {', '.join(ACTIVATIONS)}; got {config[key]!r}")
    return Llama(freeze(config), jk.RopeConfig.from_hf(config)) if kind == "llama" else GPT2(freeze(config))


def load(folder: pathlib.Path) -> tuple[Any, Any]:
    """The model and its float32 variables."""
    with naming(folder / "config.json") as file:
        model = build(file)
    saved: dict[str, jax.Array] = {}
    for file in sorted(folder.glob("model*.safetensors")):
        with naming(file):
            saved |= {key.removeprefix("model.").removeprefix("transformer."): x for key, x in load_file(file).items()}

    # As in transformers, either array can stand for a tied pair, and two that differ are not tied.
    if model.config.get("tie_word_embeddings") and (head := saved.get("lm_head.weight")) is not None:
        table = saved.setdefault("embed_tokens.weight" if isinstance(model, Llama) else "wte.weight", head)
        if not jnp.array_equal(table, head):
            model = model.clone(config=model.config.copy({"tie_word_embeddings": False}))

    def weight(path: tuple[Any, ...], expected: Any) -> jax.Array:
        _, module, kind = path
        if (key := f"{module}.{'bias' if kind == 'bias' else 'weight'}") not in saved:
            raise ValueError(f"{folder} has no weight {key} in model*.safetensors")
        # torch's Linear stores the transpose of flax's kernel; GPT-2's own layers do not.
        transposed = kind == "kernel" and (isinstance(model, Llama) or module == "lm_head")
        value = saved[key].T if transposed else saved[key]
        if value.shape != expected.shape:
            raise ValueError(f"{folder}: {key} has shape {value.shape}, but config.json implies {expected.shape}")
        return value.astype(jnp.float32)

    shapes = jax.eval_shape(model.init, jax.random.key(0), jnp.zeros((1, 1), jnp.int32))
    return model, traverse_util.path_aware_map(weight, shapes)


def load_tokenizer(folder: pathlib.Path) -> Any:
    with naming(folder / "tokenizer.json") as file:
        settings = json.dumps(json.loads(file.read_bytes()))
        try:
            tokenizer = Tokenizer.from_str(settings)
        except Exception as error:  # tokenizers raises nothing more specific.
            raise ValueError(error) from None
    # The file keeps the settings of the last batch that was encoded before it was saved.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def encode(text: str, tokenizer: Any, vocab_size: int) -> list[int]:
    """The text's tokens, which a model with so many embeddings must be able to take."""
    tokens: list[int] = tokenizer.encode(text).ids
    if (last := max(tokens, default=0)) >= vocab_size:
        raise ValueError(f"tokenizer.json gives the token {last}, but the model's vocab_size is only {vocab_size}")
    return tokens
