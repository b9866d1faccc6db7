"""Scalings, and config.json files as they come."""
# ruff: noqa: E501

import copy
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkern as jk
from jaxkern._ops.rope.config import frequencies

LLAMA = {
    "model_type": "llama",
    "hidden_size": 256,
    "num_attention_heads": 4,
    "max_position_embeddings": 4096,
    "rope_theta": 500000,
}
YARN = {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 1024}
FACTORS = {"short_factor": [1 + i / 32 for i in range(24)], "long_factor": list(range(1, 25))}
GEMMA = LLAMA | {
    "model_type": "gemma3_text",
    "head_dim": 64,
    "rope_local_base_freq": 10000,
    "rope_scaling": {"rope_type": "linear", "factor": 8},
}
CONFIGS = {
    "linear": LLAMA | {"rope_scaling": {"type": "linear", "factor": 2}},
    "dynamic": LLAMA | {"rope_scaling": {"type": "dynamic", "factor": 2.0}},
    "llama3": LLAMA | {"rope_scaling": {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 512}},
    "yarn": LLAMA | {"rope_scaling": YARN | {"beta_fast": None}},
    "yarn-mscale": LLAMA | {"rope_parameters": YARN | {"rope_theta": 1e4, "mscale": 1, "mscale_all_dim": 0.7, "truncate": False}},
    "yarn-attention": LLAMA | {"rope_parameters": YARN | {"attention_factor": 1.5, "factor": None, "partial_rotary_factor": 0.5}},
    "longrope": LLAMA | {"model_type": "phi3", "partial_rotary_factor": 0.75, "original_max_position_embeddings": 1024, "rope_scaling": {"type": "longrope", **FACTORS}},
    "proportional": LLAMA | {"rope_parameters": {"rope_type": "proportional", "partial_rotary_factor": 0.25}},
}  # fmt: skip


@pytest.mark.download
@pytest.mark.parametrize("length", [100, 10000])
@pytest.mark.parametrize("name", [*CONFIGS, "gemma3"])
def test_frequencies_equal_transformers(name, length):
    from transformers import AutoConfig
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    mapping, layer = (GEMMA, "full_attention") if name == "gemma3" else (CONFIGS[name], None)
    theirs = AutoConfig.for_model(**copy.deepcopy(mapping))
    kind = (theirs.rope_parameters[layer] if layer else theirs.rope_parameters)["rope_type"]
    want, gain = ROPE_INIT_FUNCTIONS[kind](theirs, seq_len=length, layer_type=layer)
    for source in (mapping, theirs.to_dict()):  # As an old file has it, and as transformers saves it today.
        config = jk.RopeConfig.from_hf(source, layer_type=layer)
        np.testing.assert_allclose(frequencies(config, config.rotary_dim or 64, float(length)), want, rtol=3e-6)
        assert config.scaling.gain == pytest.approx(gain)


@pytest.mark.parametrize("name", ["dynamic", "longrope", "yarn"])
def test_scaled_angles_are_exact_with_traced_positions(backend, name):
    config = jk.RopeConfig.from_hf(CONFIGS[name])
    width = config.rotary_dim or 64
    x = jnp.broadcast_to(jnp.repeat(jnp.array([1.0, 0.0]), width // 2), (2, 1, width))
    rope = jax.jit(lambda positions: jk.rope(x, positions, config)[:, 0] / config.scaling.gain)
    for last in (900, 2**24):
        angles = np.array([[5], [last]]) * frequencies(config, width, last + 1.0)
        np.testing.assert_allclose(rope(jnp.array([5, last])), np.hstack([np.cos(angles), np.sin(angles)]), atol=2e-6)
    changes = np.any(frequencies(config, width, 901.0) != frequencies(config, width, 2.0**24))
    assert changes == (name != "yarn")


@pytest.mark.parametrize(
    ("mapping", "options", "expected"),
    [
        (LLAMA | {"rope_scaling": None}, {}, jk.RopeConfig(5e5)),
        ({"model_type": "llava", "text_config": LLAMA}, {}, jk.RopeConfig(5e5)),
        (LLAMA | {"rope_parameters": {"rope_type": "default", "rope_theta": 7}}, {}, jk.RopeConfig(7)),
        ({"model_type": "gptj", "rotary_dim": 64}, {}, jk.RopeConfig(rotary_dim=64, interleaved=True)),
        ({"model_type": "gpt_neox", "hidden_size": 512, "num_attention_heads": 8, "rotary_pct": 0.25, "rotary_emb_base": 500}, {}, jk.RopeConfig(500, 16)),
        ({"model_type": "unheard_of", "rope_theta": 10}, {"interleaved": True}, jk.RopeConfig(10, interleaved=True)),
        (GEMMA, {"layer_type": "sliding_attention"}, jk.RopeConfig(1e4)),
        (GEMMA, {"layer_type": "full_attention"}, jk.RopeConfig(5e5, scaling={"rope_type": "linear", "factor": 8})),
        (LLAMA | {"rope_parameters": {"a": {"rope_theta": 1}, "b": {"rope_theta": 2}}}, {"layer_type": "b"}, jk.RopeConfig(2)),
        ({"model_type": "mistral4", "head_dim": 128, "qk_rope_head_dim": 64, "rope_parameters": {"rope_theta": 7, "partial_rotary_factor": 0.5}}, {}, jk.RopeConfig(7, 64, True)),
        (LLAMA | {"swa_rope_theta": 1e4}, {"layer_type": "sliding_attention"}, jk.RopeConfig(1e4)),
        (LLAMA | {"swa_rope_theta": 1e4}, {"layer_type": "full_attention"}, jk.RopeConfig(5e5)),
        (LLAMA | {"use_mrope": False}, {}, jk.RopeConfig(5e5)),
        (LLAMA | {"rope_pct": 0.25}, {}, jk.RopeConfig(5e5, 16)),
        (LLAMA | {"rotary_emb_fraction": 0.5, "rotary_emb_interleaved": True}, {}, jk.RopeConfig(5e5, 32, True)),
        (LLAMA | {"use_dynamic_ntk": False, "rotary": True, "compress_rope_theta": None}, {}, jk.RopeConfig(5e5)),
        ({"model_type": "gpt_oss"}, {}, jk.RopeConfig(1.5e5, scaling=YARN | {"factor": 32, "truncate": False, "original_max_position_embeddings": 4096})),
        (LLAMA | {"rope_scaling": YARN | {"attn_factor": 0.87}}, {}, jk.RopeConfig(5e5, scaling=YARN)),
        (LLAMA | {"model_type": "phi3_v", "rope_scaling": {"type": "su", **FACTORS}}, {}, jk.RopeConfig(5e5, scaling={"type": "longrope", "factor": 1, "original_max_position_embeddings": 4096, **FACTORS})),
        *((LLAMA | {"model_type": name}, {}, jk.RopeConfig(5e5)) for name in ("qwen3_vl_text", "mllama_text_model", "minimax_m2")),
        (LLAMA | {"model_type": "ministral3", "rope_parameters": YARN}, {}, jk.RopeConfig(5e5, scaling=YARN)),
    ],
)  # fmt: skip
def test_from_hf(mapping, options, expected):
    config = jk.RopeConfig.from_hf(mapping, **options)
    assert config == expected == dataclasses.replace(config) and hash(config) == hash(expected)


@pytest.mark.parametrize(
    ("mapping", "message"),
    [
        (LLAMA | {"rope_scaling": {"type": "mrope"}}, "unknown rope_type 'mrope'"),
        (LLAMA | {"rope_scaling": {"type": "linear"}}, "needs the key 'factor'"),
        (
            LLAMA | {"rope_scaling": {"rope_type": "default", "mrope_section": [1]}},
            "has 'mrope_section', but how .*'llama'",
        ),
        (LLAMA | {"rope_scaling": {"factor": 2}}, "has no key 'factor'"),
        (LLAMA | {"model_type": "unheard_of"}, "pairing style of model_type 'unheard_of' is not known"),
        ({"model_type": "qwen3"}, "no 'rope_theta'"),
        (LLAMA | {"compress_rope_theta": 1.6e5}, "'compress_rope_theta' could change the rotation"),
        (LLAMA | {"use_dynamic_ntk": True}, "'use_dynamic_ntk' could change the rotation"),
        (LLAMA | {"use_mrope": True}, "'use_mrope' could change the rotation"),
        (LLAMA | {"model_type": "nemotron_h", "rope_interleave": False}, "'nemotron_h' does not use RoPE"),
        (LLAMA | {"rotary": False}, "'rotary' could change the rotation"),
        (LLAMA | {"position_embedding_type": "nope"}, "does not use RoPE"),
        (LLAMA | {"swa_rope_theta": 1e4}, "differs by layer"),
        (LLAMA | {"model_type": "ministral3"}, "no 'rope_parameters' or 'rope_scaling'"),
        (LLAMA | {"partial_rotary_factor": 2}, "'partial_rotary_factor' must be at most 1"),
        ({"text_config": LLAMA, "rope_scaling": YARN}, "'rope_scaling' outside 'text_config'"),
        ({"model_type": "gpt_neox"}, "no 'partial_rotary_factor' or 'rotary_dim'"),
        ({"model_type": "phi", "partial_rotary_factor": 0.5}, "neither 'head_dim' nor 'hidden_size'"),
        (
            {"model_type": "phi", "partial_rotary_factor": 0.5, "hidden_size": 64, "num_attention_heads": 0},
            "num_attention_heads must be at least 1",
        ),
        (GEMMA, r"layer_type must be one of \['full_attention', 'sliding_attention'\]"),
    ],
)
def test_nothing_is_guessed(mapping, message):
    with pytest.raises(ValueError, match=message):
        jk.RopeConfig.from_hf(mapping)


@pytest.mark.parametrize("key", ["partial_rotary_factor", "rope_theta", "rotary_dim", "rope_interleaved"])
def test_a_quoted_value_is_refused_by_its_key(key):
    with pytest.raises(TypeError, match=f"config's '{key}' must be"):
        jk.RopeConfig.from_hf(LLAMA | {key: "0.5"})


@pytest.mark.parametrize(
    ("changes", "without", "with_rope"),
    [
        ({"model_type": "cohere2"}, "full_attention", "sliding_attention"),
        ({"model_type": "llama4_text"}, "full_attention", "chunked_attention"),
        ({"model_type": "exaone4", "sliding_window": 4096}, "full_attention", "sliding_attention"),
        ({"layer_types": ["linear_attention", "full_attention"]}, "linear_attention", "full_attention"),
        ({"layer_types": ["a", "b", "a"], "no_rope_layers": [1, 0, 0]}, "b", "a"),
    ],
)
def test_layers_that_have_no_rope(changes, without, with_rope):
    with pytest.raises(ValueError, match=f"layers of type '{without}' have no RoPE"):
        jk.RopeConfig.from_hf(LLAMA | changes, layer_type=without, interleaved=True)
    assert jk.RopeConfig.from_hf(LLAMA | changes, layer_type=with_rope, interleaved=True).theta == 5e5
