"""Reads the RoPE settings out of a Hugging Face config.json, in any of its generations."""

import re
from collections.abc import Mapping
from typing import Any

from jaxkern._core import checks
from jaxkern._ops.rope import model_types, scaling, sections

# The spellings of each setting.
_THETA = ("rope_theta", "rotary_emb_base", "rotary_embedding_base")
_FRACTION = ("partial_rotary_factor", "rotary_pct", "rope_pct", "rotary_emb_fraction")
_PAIRING = ("rope_interleave", "rope_interleaved", "rotary_emb_interleaved")
_SECTIONS = ("mrope_section", "mrope_interleaved")
_THETA_OF_LAYER = {
    "global_rope_theta": "full_attention",
    "local_rope_theta": "sliding_attention",
    "rope_local_base_freq": "sliding_attention",
    "swa_rope_theta": "sliding_attention",
}
_HEAD_DIM_OF_LAYER = {"full_attention": "global_head_dim", "sliding_attention": "swa_head_dim"}

# A key with one of these words in it could change the rotation, so it must be among the three groups below.
_ABOUT_ROTATION = re.compile(r"(^|_)((m|xd|long)?rope|rotary|ntk|yarn|alibi)(_|$)")
_READ = {
    *(*_THETA, *_FRACTION, *_PAIRING, *_THETA_OF_LAYER),
    *("rope_parameters", "rope_scaling", "rotary_dim", "qk_rope_head_dim", "no_rope_layers"),
}
_NO_EFFECT = {"flash_rotary", "indexer_rope_interleave", "no_rope_layer_interval", "ignore_keys_at_rope_validation"}
_NO_EFFECT_AT = {
    **dict.fromkeys(("rotary", "use_rope", "use_rotary_embedding"), True),
    **dict.fromkeys(("alibi", "use_dynamic_ntk", "rope_traditional", "use_mrope", "use_xdrope"), False),
    **dict.fromkeys(("rope_ratio", "rotary_scaling_factor"), 1),
}
# Keys inside the scaling that transformers does not use for the rotation either.
_UNUSED = {"finetuned", "attn_factor", "llama_4_scaling_beta"}
_LENGTHS = ("max_position_embeddings", "original_max_position_embeddings")


def read(config: Mapping[str, Any], layer_type: str | None, interleaved: bool | None) -> dict[str, Any]:
    """The arguments of `RopeConfig`."""
    model = _text_model(config)
    model_type: Any = model.get("model_type", config.get("model_type"))
    _check_keys(model, model_type)
    _check_layer_rotates(model, model_type, layer_type)
    rope = _for_layer(model, model_type, layer_type)

    name = rope.get("rope_type", rope.get("type", "default"))
    if name == "su" or (name == "yarn" and model_type in model_types.PHI3_FAMILY):
        name = "longrope"
    elif name == "mrope" and model_type in model_types.SECTIONS:
        name = "default"
    kind = scaling.type_named(name)

    theta = _number(_THETA, rope, model) or model_types.DEFAULT_THETA.get(model_type)
    if theta is None:
        raise ValueError(f"config has no 'rope_theta', and model_type {model_type!r} has no known default")

    fraction, rotary_dim = _number(_FRACTION, rope, model, at_most=1), _number(["rotary_dim"], model)
    # GPT-J writes a null rotary_dim to mean the whole head.
    if not (rotary_dim or fraction) and model_type in model_types.NEED_FRACTION and "rotary_dim" not in config:
        raise ValueError(
            f"config has no 'partial_rotary_factor' or 'rotary_dim', which model_type {model_type!r} needs"
        )
    if rotary_dim is None and fraction not in (None, 1) and kind is not scaling.Proportional:
        rotary_dim = int(_head_dim(model, model_type, layer_type) * fraction)

    consumed = {"rope_type", "type", "rope_theta", "partial_rotary_factor", *_LENGTHS, *_UNUSED, *_SECTIONS}
    settings = {key: value for key, value in rope.items() if key not in consumed}
    longest = _number(["max_position_embeddings"], model)
    # As in transformers, Phi-3's top-level original length wins over the scaling's own.
    original = _number(["original_max_position_embeddings"], model, rope) or longest
    implied = {
        "partial_rotary_factor": fraction,
        "max_position_embeddings": longest,
        "original_max_position_embeddings": original,
    }
    if longest and (kind is scaling.LongRope or (kind is scaling.Yarn and original != longest)):
        implied["factor"] = longest / original
    settings = {key: value for key, value in implied.items() if key in scaling.keys(kind)} | settings
    return {
        "theta": theta,
        "rotary_dim": int(rotary_dim) if isinstance(rotary_dim, float) and rotary_dim.is_integer() else rotary_dim,
        "interleaved": _pairing(model, model_type) if interleaved is None else interleaved,
        "scaling": {"rope_type": name, **settings},
        **_sections(rope, model, model_type, rotary_dim),
    }


def _sections(rope: dict[str, Any], model: dict[str, Any], model_type: Any, rotary_dim: Any) -> dict[str, Any]:
    """The arguments for M-RoPE. Models lay their sections out in many ways, and only their code says which."""
    if model_type not in model_types.SECTIONS:
        for key in filter(rope.__contains__, _SECTIONS):
            raise ValueError(
                f"config has {key!r}, but how model_type {model_type!r} lays out its sections is not known; "
                "build the RopeConfig yourself, with sections and interleaved_sections"
            )
        return {}
    sizes, interleaved = model_types.SECTIONS[model_type]
    if checks.flag("config's 'mrope_interleaved'", rope.get("mrope_interleaved", interleaved)) != interleaved:
        raise ValueError(f"config's 'mrope_interleaved' must be {interleaved}, as in the code of {model_type!r}")
    if "mrope_section" in rope:
        sizes = sections.checked_sizes("config's 'mrope_section'", rope["mrope_section"])
    else:  # The default sections serve only the heads that they were made for.
        has_heads = "head_dim" in model or {"hidden_size", "num_attention_heads"} <= model.keys()
        if 2 * sum(sizes) != (rotary_dim or (has_heads and _head_dim(model, model_type, None))):
            return {}
    return {"sections": sizes, "interleaved_sections": interleaved}


def _given(mapping: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in mapping.items() if value is not None}


def _number(keys: Any, *mappings: Mapping[str, Any], at_most: float = float("inf")) -> Any:
    """The positive number under the first of `keys` in the first mapping that has one, or None."""
    for key, value in ((key, mapping[key]) for mapping in mappings for key in keys if key in mapping):
        if checks.number(f"config's {key!r}", value, above=0) > at_most:
            raise ValueError(f"config's {key!r} must be at most {at_most}; got {value}")
        return float(value)
    return None


def _text_model(config: Any) -> dict[str, Any]:
    """The language model's settings, without nulls."""
    if not isinstance(config, Mapping):
        raise TypeError(f"config must be a mapping, as in config.json (try .to_dict()); got {type(config).__name__}")
    if not config.get("text_config"):
        return _given(config)
    model = _text_model(config["text_config"])
    for key in _given(config):
        if _ABOUT_ROTATION.search(key) and key not in model and "rope_parameters" not in model:
            raise ValueError(f"config has {key!r} outside 'text_config'; move it in if it is the language model's")
    return model


def _check_keys(model: dict[str, Any], model_type: Any) -> None:
    if model_type in model_types.NO_ROPE:
        raise ValueError(
            f"model_type {model_type!r} does not use RoPE, whatever its config says; leave the heads unrotated"
        )
    if model.get("alibi"):
        raise ValueError("config has alibi=true, so the model does not use RoPE")
    kind = model.get("position_embedding_type", "rope")
    if kind not in ("rope", "rotary") and model_type != "modernbert":  # Its files say "absolute", and it rotates.
        raise ValueError(f"config has position_embedding_type={kind!r}, so the model does not use RoPE")
    for key, value in model.items():
        if not _ABOUT_ROTATION.search(key) or key in _READ | _NO_EFFECT or _NO_EFFECT_AT.get(key) == value:
            continue
        # transformers saves DeepSeek-V4's second theta twice.
        if key != "compress_rope_theta" or "compress" not in model.get("rope_parameters", ()):
            raise ValueError(
                f"config's {key!r} could change the rotation, and is not understood. "
                "Remove it if it does not, or build the RopeConfig yourself."
            )


def _check_layer_rotates(model: dict[str, Any], model_type: Any, layer_type: str | None) -> None:
    local_only = model_type in model_types.LOCAL_ROPE_ONLY or (
        model_type in model_types.LOCAL_ROPE_ONLY_IF_SLIDING and "sliding_window" in model
    )
    # Despite its name, no_rope_layers has 1 for a layer that rotates.
    layers = zip(model.get("layer_types", ()), model.get("no_rope_layers", ()), strict=False)
    if rotates := [flag for kind, flag in layers if kind == layer_type]:
        has_rope = any(rotates)
    else:
        has_rope = layer_type not in ("linear_attention", "mamba", "conv", *["full_attention"] * local_only)
    if not has_rope:
        raise _no_rope(layer_type)


def _no_rope(layer_type: str | None) -> ValueError:
    return ValueError(f"layers of type {layer_type!r} have no RoPE in this model; leave their heads unrotated")


def _for_layer(model: dict[str, Any], model_type: Any, layer_type: str | None) -> dict[str, Any]:
    """The RoPE mapping of one type of layer."""
    default = model_types.DEFAULT_SCALING.get(model_type, {})
    shared = model.get("rope_scaling") or model.get("rope_parameters") or default
    if not isinstance(shared, Mapping):
        raise TypeError(f"config's rope_parameters or rope_scaling must be a mapping; got {shared!r}")
    if not shared and model_type in model_types.NEED_PARAMETERS:
        raise ValueError(f"config has no 'rope_parameters' or 'rope_scaling', which model_type {model_type!r} needs")

    thetas = model_types.DEFAULT_THETA_BY_LAYER.get(model_type, {}).copy()
    if thetas and "rope_theta" in model:
        thetas["full_attention"] = _number(["rope_theta"], model)
    thetas |= {layer: _number([key], model) for key, layer in _THETA_OF_LAYER.items() if key in model}
    layers: Mapping[str, Any]
    if any(isinstance(value, Mapping) for value in shared.values()):
        layers = shared
    elif "global_rope_theta" in model:  # ModernBERT
        layers = {"full_attention": shared, "sliding_attention": shared}
        thetas.setdefault("sliding_attention", thetas["full_attention"])
    elif "swa_rope_theta" in model and shared and layer_type == "sliding_attention":
        raise ValueError("config has 'swa_rope_theta' and a scaling, and does not say if that scales sliding layers")
    elif thetas or (model_type == "olmo3" and shared):  # Only the full layers are scaled.
        layers = {"full_attention": shared, "sliding_attention": {}}
    else:
        known = sorted(set(model.get("layer_types", [layer_type])))
        if layer_type is not None and layer_type not in known:
            raise ValueError(f"layer_type must be one of {known}; got {layer_type!r}")
        return _given(shared)
    if layer_type is None or layer_type not in layers:
        raise ValueError(
            f"this model's RoPE differs by layer, so layer_type must be one of {sorted(layers)}; got {layer_type!r}"
        )
    if layers[layer_type] is None:
        raise _no_rope(layer_type)
    return _given({"rope_theta": thetas.get(layer_type)}) | _given(layers[layer_type])


def _head_dim(model: dict[str, Any], model_type: Any, layer_type: str | None) -> float:
    """The width that a partial rotary factor is a fraction of."""
    if model_type == "mistral4" and {"qk_nope_head_dim", "qk_rope_head_dim"} <= model.keys():
        return _number(["qk_nope_head_dim"], model) + _number(["qk_rope_head_dim"], model)
    keys = [_HEAD_DIM_OF_LAYER.get(layer_type or ""), "head_dim", "qk_rope_head_dim", "kv_channels"]
    if head_dim := _number(keys, model):
        return head_dim
    for key in ("hidden_size", "num_attention_heads"):
        if key not in model:
            raise ValueError(f"config has neither 'head_dim' nor {key!r}, which partial rotation needs")
        checks.number(key, model[key], at_least=1)
    return model["hidden_size"] // model["num_attention_heads"]


def _pairing(model: dict[str, Any], model_type: Any) -> bool:
    for key in _PAIRING:
        if key in model:
            return checks.flag(f"config's {key!r}", model[key])
    if model_type not in model_types.HALF_SPLIT | model_types.INTERLEAVED:
        raise ValueError(f"the pairing style of model_type {model_type!r} is not known; pass interleaved=True or False")
    return model_type in model_types.INTERLEAVED
