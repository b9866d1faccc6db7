"""Tunix's Qwen3 1.7B in bfloat16, with 12 of its 28 layers, under the losses of its trainers."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import qwix
from flax import nnx
from tunix.models.qwen3 import model as qwen3
from tunix.rl import algo_core, common
from tunix.rl.grpo import grpo_learner
from tunix.sft import peft_trainer, utils

from benchmarks.steps.models import in_nnx
from benchmarks.steps.timing import Job

CONFIG = dataclasses.replace(qwen3.ModelConfig.qwen3_1p7b(), num_layers=12, dtype=jnp.bfloat16)


def sft(wrap: Callable[..., Any], own_setting: bool = False, *, rank: int = 0) -> Job:
    """The first quarter of each sequence is a prompt."""
    trainers_loss, tokens = wrap(peft_trainer._default_loss_fn), _tokens(8, 1024)

    def loss_fn(model: Any, batch: Any) -> jax.Array:
        tokens, trained = batch
        positions, mask = utils.build_positions_from_mask(tokens != 0), utils.make_causal_attn_mask(tokens != 0)
        return trainers_loss(model, tokens, trained, positions, mask).primary_loss.compute()

    batch = tokens, np.tile(np.arange(1024) >= 256, (8, 1))
    return in_nnx.job(_maker(own_setting, rank), loss_fn, batch, nnx.LoRAParam if rank else nnx.Param)


lora = functools.partial(sft, rank=16)


def grpo(wrap: Callable[..., Any], own_setting: bool = False) -> Job:
    """The actor's update, without the rollout."""
    trainers_loss, config = wrap(algo_core.grpo_loss_fn), grpo_learner.GRPOConfig()
    config.temperature = 0.9  # The rollout's default, which the learner copies.
    prompts, completions = np.split(_tokens(8, 768), [256], axis=1)
    batch = {
        "prompt_ids": prompts,
        "prompt_mask": prompts > 0,
        "completion_ids": completions,
        "completion_mask": np.ones_like(completions),
        "advantages": np.random.default_rng(0).standard_normal(8, np.float32),
        "ref_per_token_logps": np.full(completions.shape, -np.log(CONFIG.vocab_size), np.float32),
        "old_per_token_logps": None,
    }

    def loss_fn(model: Any, batch: Any) -> jax.Array:
        return trainers_loss(model, common.TrainExample(**batch), config, 0, -1).primary_loss.compute()

    return in_nnx.job(_maker(own_setting, 0), loss_fn, batch)


def _maker(flash: bool, rank: int) -> Callable[[jax.Array], Any]:
    config = dataclasses.replace(CONFIG, use_flash_attention=flash, param_dtype=jnp.bfloat16 if rank else jnp.float32)

    def make(key: jax.Array) -> Any:
        rngs = nnx.Rngs(key)
        model = qwen3.Qwen3(config, rngs=rngs)
        if not rank:
            return model
        adapters = qwix.LoraProvider(module_path=".*_proj", rank=rank, alpha=2.0)
        return qwix.apply_lora_to_model(model, adapters, rngs=rngs, **model.get_model_input())

    return make


def _tokens(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).integers(1, CONFIG.vocab_size, shape, np.int32)
