"""Reads the RoPE settings out of a Hugging Face config.json, in any of its generations."""

from collections.abc import Mapping
from typing import Any

from jaxkern._ops.rope import scaling
from jaxkern._runtime import checks

# config.json does not record the pairing: it is in each model's code.
_HALF_SPLIT = {
    *("llama", "mistral", "mixtral", "ministral", "smollm3", "granite", "granitemoe", "starcoder2", "falcon"),
    *("qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "qwen3_next", "olmo", "olmo2", "olmo3", "olmoe", "gpt_oss"),
    *("gemma", "gemma2", "gemma3_text", "gemma3n_text", "gemma4_text", "modernbert", "glm4_moe", "seed_oss"),
    *("gpt_neox", "phi", "phi3", "stablelm", "persimmon", "nemotron"),
}
_INTERLEAVED = {
    *("gptj", "codegen", "cohere", "cohere2", "glm", "glm4", "llama4_text", "helium", "ernie4_5", "ernie4_5_moe"),
    *("deepseek_v2", "deepseek_v3"),
}
# Old files, and files saved without their defaults, leave out what the model's code fixes.
_DEFAULT_THETA = dict.fromkeys(
    ("llama", "gptj", "codegen", "gpt_neox", "falcon", "gemma", "gemma2", "phi", "phi3"), 1e4
)
_GEMMA3_THETA = {"full_attention": 1e6, "sliding_attention": 1e4}
_ALWAYS_PARTIAL = {
    "gptj",
    "codegen",
    "gpt_neox",
    "phi",
    "stablelm",
    "persimmon",
    "nemotron",
    "glm",
    "glm4",
    "glm4_moe",
    "qwen3_next",
}
# Keys that some files carry and that transformers does not use for the rotation either.
_UNUSED = {"finetuned", "llama_4_scaling_beta", "max_position_embeddings", "original_max_position_embeddings"}


def read(config: Mapping[str, Any], layer_type: str | None, interleaved: bool | None) -> dict[str, Any]:
    """The arguments of `RopeConfig`."""
    if not isinstance(config, Mapping):
        raise TypeError(f"config must be a mapping, as in config.json (try .to_dict()); got {type(config).__name__}")
    model = _given(config.get("text_config") or config)
    model_type: Any = model.get("model_type", config.get("model_type"))
    if model.get("alibi"):
        raise ValueError("config has alibi=true, so the model does not use RoPE")
    rope = _for_layer(model, model_type, layer_type)

    def take(*names: str) -> Any:
        found = [level[name] for level in (rope, model) for name in names if name in level]
        return found[0] if found else None

    name = rope.get("rope_type", rope.get("type", "default"))
    if model_type == "phi3" and name in ("su", "yarn"):  # Early Phi-3 files' names for it.
        name = "longrope"
    kind = scaling.type_named(name)

    theta = take("rope_theta", "rotary_emb_base")
    if theta is None and (theta := _DEFAULT_THETA.get(model_type)) is None:
        raise ValueError(f"config has no 'rope_theta', and model_type {model_type!r} has no known default")

    fraction = take("partial_rotary_factor", "rotary_pct")
    rotary_dim = take("rotary_dim")
    if rotary_dim is None and fraction is None and model_type in _ALWAYS_PARTIAL and "rotary_dim" not in config:
        raise ValueError(
            f"config has no 'partial_rotary_factor' or 'rotary_dim', which model_type {model_type!r} needs"
        )
    if rotary_dim is None and fraction not in (None, 1) and kind is not scaling.Proportional:
        rotary_dim = int(_head_dim(model) * fraction)

    consumed = {"rope_type", "type", "rope_theta", "partial_rotary_factor"} | _UNUSED
    settings = {key: value for key, value in rope.items() if key not in consumed}
    longest = model.get("max_position_embeddings")
    # As in transformers, Phi-3's top-level original length wins over the scaling's own.
    original = model.get("original_max_position_embeddings", rope.get("original_max_position_embeddings", longest))
    implied = {
        "partial_rotary_factor": fraction,
        "max_position_embeddings": longest,
        "original_max_position_embeddings": original,
        "factor": longest / original
        if longest and kind in (scaling.Yarn, scaling.LongRope) and original != longest
        else None,
    }
    if kind is scaling.LongRope and longest and original == longest:
        implied["factor"] = 1.0
    settings = {key: value for key, value in implied.items() if key in scaling.keys(kind)} | settings
    return {
        "theta": theta,
        "rotary_dim": int(rotary_dim) if isinstance(rotary_dim, float) and rotary_dim.is_integer() else rotary_dim,
        "interleaved": _pairing(model, model_type) if interleaved is None else interleaved,
        "scaling": {"rope_type": name, **settings},
    }


def _given(mapping: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in mapping.items() if value is not None}


def _for_layer(model: dict[str, Any], model_type: Any, layer_type: str | None) -> dict[str, Any]:
    """The RoPE mapping of one type of layer."""
    shared = model.get("rope_scaling") or model.get("rope_parameters") or {}
    if not isinstance(shared, Mapping):
        raise TypeError(f"config's rope_parameters or rope_scaling must be a mapping; got {shared!r}")
    layers: dict[str, Any]
    if any(isinstance(value, Mapping) for value in shared.values()):
        layers = dict(shared)
    elif "rope_local_base_freq" in model or model_type in ("gemma3_text", "gemma3n_text"):
        thetas = _GEMMA3_THETA | _given(
            {"full_attention": model.get("rope_theta"), "sliding_attention": model.get("rope_local_base_freq")}
        )
        layers = {name: {"rope_theta": theta} for name, theta in thetas.items()}
        layers["full_attention"] |= shared
    elif "global_rope_theta" in model:  # ModernBERT
        layers = {
            "full_attention": {"rope_theta": model["global_rope_theta"], **shared},
            "sliding_attention": {"rope_theta": model.get("local_rope_theta", model["global_rope_theta"]), **shared},
        }
    elif model_type == "olmo3" and shared:
        layers = {"full_attention": shared, "sliding_attention": {}}
    else:
        known = sorted(set(model.get("layer_types", [layer_type])))
        if layer_type is not None and layer_type not in known:
            raise ValueError(f"layer_type must be one of {known}; got {layer_type!r}")
        return _given(shared)
    if layer_type not in layers:
        raise ValueError(
            f"this model's RoPE differs by layer, so layer_type must be one of {sorted(layers)}; got {layer_type!r}"
        )
    if layers[layer_type] is None:
        raise ValueError(f"layers of type {layer_type!r} have no RoPE in this config")
    return _given(layers[layer_type])


def _head_dim(model: dict[str, Any]) -> int:
    if head_dim := model.get("qk_rope_head_dim") or model.get("head_dim"):
        return head_dim
    for key in ("hidden_size", "num_attention_heads"):
        if key not in model:
            raise ValueError(f"config has neither 'head_dim' nor {key!r}, which partial rotation needs")
        checks.number(key, model[key], at_least=1)
    return model["hidden_size"] // model["num_attention_heads"]


def _pairing(model: dict[str, Any], model_type: Any) -> bool:
    for key in ("rope_interleave", "rope_interleaved"):
        if key in model:
            return model[key]
    if model_type not in _HALF_SPLIT | _INTERLEAVED:
        raise ValueError(f"the pairing style of model_type {model_type!r} is not known; pass interleaved=True or False")
    return model_type in _INTERLEAVED
