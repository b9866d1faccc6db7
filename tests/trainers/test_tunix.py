import dataclasses
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

pytestmark = pytest.mark.download
TOKENS, ONES = np.random.default_rng(0).integers(3, 64, (4, 128), np.int32), np.ones((4, 128), np.int32)
STEPS, LAYERS = 4, {"attention", "norm", "rope", "mlp"}


@pytest.fixture(autouse=True)
def has_tunix():
    pytest.importorskip("tunix")


def qwen3(seed=0, lora=False):
    import qwix
    from tunix.models.qwen3 import model as qwen3

    sizes = {"num_layers": 2, "vocab_size": 512, "embed_dim": 256, "hidden_dim": 512, "num_heads": 4, "num_kv_heads": 2}
    dtypes = {"dtype": jnp.bfloat16, "param_dtype": jnp.bfloat16 if lora else jnp.float32}
    config = dataclasses.replace(qwen3.ModelConfig.qwen3_0p6b(), **sizes, **dtypes, head_dim=64)
    model = qwen3.Qwen3(config, rngs=nnx.Rngs(seed))
    if not lora:
        return model
    provider = qwix.LoraProvider(module_path=".*_proj", rank=16, alpha=32.0)
    return qwix.apply_lora_to_model(model, provider, rngs=nnx.Rngs(1), **model.get_model_input())


def losses_of(trainer):
    """A list that gets each step's loss."""
    from tunix.sft import hooks

    losses = []
    nothing = dict.fromkeys(hooks.TrainingHooks.__abstractmethods__, lambda *_: None)
    record = {"on_train_step_end": lambda _, step, loss: losses.append(float(loss))}
    trainer.with_training_hooks(types.SimpleNamespace(**nothing | record))
    return losses


def model_inputs(tokens):
    from tunix.sft import utils

    positions, mask = utils.build_positions_from_mask(tokens != 0), utils.make_causal_attn_mask(tokens != 0)
    return {"input_tokens": tokens, "input_mask": tokens > 9, "positions": positions, "attention_mask": mask}


@pytest.mark.parametrize(("lora", "accumulated"), [(False, None), (True, 2)])
def test_peft_trainer_has_stocks_losses(lora, accumulated, follow, families):
    from tunix.sft import peft_trainer

    def train(accelerated):
        config = peft_trainer.TrainingConfig(eval_every_n_steps=99, gradient_accumulation_steps=accumulated)
        trainer = peft_trainer.PeftTrainer(qwen3(lora=lora), optax.adamw(1e-3), config)
        losses = losses_of(trainer.with_gen_model_input_fn(model_inputs))
        if accelerated:
            follow("Tunix", trainer=trainer)
        trainer.train([TOKENS] * STEPS * (accumulated or 1))
        return losses

    stock = train(False)
    assert not families and len(stock) >= STEPS - 1 and stock[-1] < stock[0] - 0.1
    np.testing.assert_allclose(train(True), stock, rtol=4e-3)
    assert families >= {*LAYERS, "linear_loss", *["lora"] * lora}


def test_distillation_has_stocks_losses(follow, families):
    from tunix.distillation import distillation_trainer, strategies

    def logits(model, input_tokens, positions, attention_mask, **_):
        return model(input_tokens, positions, None, attention_mask)[0]

    def train(accelerated):
        strategy = strategies.LogitStrategy(logits, logits, lambda input_tokens, **_: jax.nn.one_hot(input_tokens, 512))
        config = distillation_trainer.TrainingConfig(eval_every_n_steps=99)
        trainer = distillation_trainer.DistillationTrainer(qwen3(), qwen3(1), strategy, optax.adamw(1e-3), config)
        losses = losses_of(trainer.with_gen_model_input_fn(lambda batch: model_inputs(batch.input_tokens)))
        if accelerated:
            follow("Tunix", trainer=trainer)
        trainer.train([distillation_trainer.TrainingInput(input_tokens=TOKENS, input_mask=ONES)] * STEPS)
        return losses

    stock = train(False)
    assert not families and stock[-1] < stock[0] - 0.1
    np.testing.assert_allclose(train(True), stock, rtol=4e-3)
    assert families >= {*LAYERS, "softmax"}


def test_dpo_has_stocks_losses(follow, families, monkeypatch):
    from tunix.sft.dpo import dpo_trainer

    def train():
        config = dpo_trainer.DPOTrainingConfig(eval_every_n_steps=99)
        trainer = dpo_trainer.DPOTrainer(qwen3(), qwen3(), optax.adamw(2e-5), config)
        losses, (ids, mask) = losses_of(trainer), (TOKENS[:, :64], ONES[:, :64])
        trainer.train([dpo_trainer.TrainingInput(ids, mask, TOKENS[:, 64:], mask, ids[::-1], mask)] * STEPS)
        return losses

    stock = train()
    assert not families and stock[-1] < stock[0] - 0.1
    monkeypatch.setattr(dpo_trainer, "compute_logps", dpo_trainer.compute_logps)  # Restored afterwards.
    follow("DPO")
    np.testing.assert_allclose(train(), stock, atol=0.02)  # A margin adds up the roundings of 128 log-probabilities.
    assert families >= LAYERS


class Letters:
    def encode(self, text):
        return [ord(letter) for letter in text]

    def decode(self, ids):
        return "".join(map(chr, ids))

    bos_id, eos_id, pad_id = (lambda _: 1), (lambda _: 2), (lambda _: 0)


def test_grpo_has_stocks_losses(follow, families):
    from tunix.common import configs
    from tunix.rl import rl_cluster
    from tunix.rl.grpo import grpo_learner

    def reward(completions, **_):
        return [float(sum(map(ord, each)) % 7) for each in completions]

    def train(accelerated):
        mesh = jax.sharding.Mesh(np.array(jax.devices()[:1]).reshape(1, 1), ("fsdp", "tp"))
        cluster = configs.ClusterConfig(
            role_to_mesh=dict.fromkeys([configs.Role.ACTOR, configs.Role.REFERENCE, configs.Role.ROLLOUT], mesh),
            # With one rollout for all steps, a rounding cannot change what is sampled.
            training_config=configs.RLTrainingConfig(
                actor_optimizer=optax.adamw(1e-4), eval_every_n_steps=99, max_steps=STEPS
            ),
            rollout_config=configs.RolloutConfig(
                max_tokens_to_generate=64, max_prompt_length=64, kv_cache_size=160, return_logprobs=True
            ),
        )
        engine = rl_cluster.RLEngine(actor=qwen3(), reference=qwen3(), tokenizer=Letters(), cluster_config=cluster)
        learner = grpo_learner.GRPOLearner(
            engine, grpo_learner.GRPOConfig(num_generations=2, num_iterations=STEPS), reward
        )
        losses = losses_of(engine.actor_trainer)
        if accelerated:
            follow("GRPO", learner=learner)
        learner.train([{"prompts": ["one", "and two"]}])
        return losses

    stock = train(False)
    assert not families and stock[-1] < stock[0] - 0.05
    np.testing.assert_allclose(train(True), stock, atol=4e-3)
    assert families >= LAYERS
