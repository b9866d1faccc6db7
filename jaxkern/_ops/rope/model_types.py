"""What each `model_type` of Hugging Face fixes in its code, and so leaves out of config.json."""

from typing import Any

# For M-RoPE: the sections that their code takes if the file has none, and whether it interleaves them.
SECTIONS: dict[str, tuple[tuple[int, ...], bool]] = {
    **dict.fromkeys(("qwen2_vl", "qwen2_vl_text", "qwen2_5_vl", "qwen2_5_vl_text"), ((16, 24, 24), False)),
    **dict.fromkeys(("qwen3_vl_text", "qwen3_vl_moe_text"), ((24, 20, 20), True)),
    **dict.fromkeys(("qwen3_5_text", "qwen3_5_moe_text"), ((11, 11, 10), True)),
}

HALF_SPLIT = {
    *("llama", "mistral", "mixtral", "ministral", "ministral3", "mllama_text_model", "smollm3", "starcoder2"),
    *("qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "qwen3_next", *SECTIONS),
    *("olmo", "olmo2", "olmo3", "olmoe", "gpt_oss", "granite", "granitemoe", "falcon", "minimax_m2", "mimo_v2_flash"),
    *("gemma", "gemma2", "gemma3_text", "gemma3n_text", "gemma4_text", "modernbert", "glm4_moe", "seed_oss"),
    *("gpt_neox", "phi", "phi3", "phi3_v", "stablelm", "persimmon", "nemotron"),
}
INTERLEAVED = {
    *("gptj", "codegen", "cohere", "cohere2", "glm", "glm4", "llama4_text", "helium", "ernie4_5", "ernie4_5_moe"),
    *("deepseek_v2", "deepseek_v3", "mistral4"),
}

DEFAULT_THETA = {
    **dict.fromkeys(("llama", "gptj", "codegen", "gpt_neox", "falcon", "gemma", "gemma2", "phi", "phi3"), 1e4),
    "gpt_oss": 1.5e5,
}
DEFAULT_THETA_BY_LAYER = {
    "gemma3_text": {"full_attention": 1e6, "sliding_attention": 1e4},
    "gemma3n_text": {"full_attention": 1e6, "sliding_attention": 1e4},
}
DEFAULT_SCALING: dict[str, dict[str, Any]] = {
    "gpt_oss": {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096},
}

# Their code fills in rope_parameters of its own if the file has none.
NEED_PARAMETERS = {
    *("ministral3", "mistral4", "mistral_large4_text", "gemma4_text", "gemma4_unified_text", "diffusion_gemma_text"),
    *("apertus", "apertus1p5_text", "cwm", "higgs_audio_v2", "laguna", "openai_privacy_filter", "zaya"),
}
# Their code turns only a part of each head if the file does not say how much.
NEED_FRACTION = {
    *("gptj", "codegen", "gpt_neox", "phi", "stablelm", "persimmon", "nemotron", "glm", "glm4", "glm4_moe"),
    *("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text", "bamba", "recurrent_gemma", "glm4v_moe_text"),
    *("mimo_v2_flash", "moonshine", "moonshine_streaming", "glmasr_encoder"),
}
# Their attention has no RoPE, even where the file has a rope_theta.
NO_ROPE = {"nemotron_h", "jamba", "kimi_linear"}
# Early files of these call longrope "su" or "yarn".
PHI3_FAMILY = {"phi3", "phi3_v", "phi4mm", "phi4_multimodal"}
# Only their local layers rotate. EXAONE's full layers do too, in a model that has no sliding window.
LOCAL_ROPE_ONLY = {"cohere2", "cohere2_moe", "llama4_text", "afmoe"}
LOCAL_ROPE_ONLY_IF_SLIDING = {"exaone4", "exaone_moe"}
