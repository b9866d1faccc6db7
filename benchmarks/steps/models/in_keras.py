"""KerasHub's tasks in mixed bfloat16, with their default optimizer and metrics. The step is that of `model.fit`."""

import os
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.steps.timing import Job

os.environ["KERAS_BACKEND"] = "jax"

import keras
import keras_hub


def llama(wrap: Callable[..., Any]) -> Job:
    """Llama 3.2 1B, with 8 of its 16 layers. Keras gives its attention to cuDNN."""
    tokens = np.random.default_rng(0).integers(1, 128256, (8, 1025), np.int32)

    def task() -> Any:
        sizes = {"num_query_heads": 32, "num_key_value_heads": 8, "hidden_dim": 2048, "intermediate_dim": 8192}
        backbone = keras_hub.models.Llama3Backbone(128256, num_layers=8, tie_word_embeddings=True, **sizes)
        return keras_hub.models.Llama3CausalLM(backbone, compile=False)

    inputs = {"token_ids": tokens[:, :-1], "padding_mask": np.ones((8, 1024), np.int32)}
    return _fit(task, wrap, inputs, tokens[:, 1:])


def bert(wrap: Callable[..., Any]) -> Job:
    """BERT-base as a masked language model, with dropout."""
    rng, ones = np.random.default_rng(0), np.ones((64, 512), np.int32)

    def task() -> Any:
        return keras_hub.models.BertMaskedLM(keras_hub.models.BertBackbone(30522, 12, 12, 768, 3072), compile=False)

    inputs = {
        "token_ids": rng.integers(1, 30522, ones.shape, np.int32),
        "segment_ids": 0 * ones,
        "padding_mask": ones,
        "mask_positions": rng.integers(0, 512, (64, 80), np.int32),
    }
    return _fit(task, wrap, inputs, rng.integers(1, 30522, (64, 80), np.int32))


def _fit(task: Callable[[], Any], wrap: Callable[..., Any], x: Any, y: np.ndarray) -> Job:
    batch = x, y, np.ones(y.shape, np.float32)
    keras.utils.set_random_seed(0)
    keras.config.set_dtype_policy("mixed_bfloat16")
    with keras.StatelessScope(initialize_variables=False):  # Allocates no weights.
        model = task()
    keras.utils.clear_session()  # Or the end of the next scope would allocate them.
    with jax.default_device(jax.devices("cpu")[0]):
        model.compile()
        model._symbolic_build(data_batch=batch)  # As `fit` does first: it builds the optimizer and the metrics.
    model.compute_loss_and_updates = wrap(model.compute_loss_and_updates)

    def weight(seed: int, variable: Any) -> jax.Array:
        """Keras's own random matrices would take long to compile."""
        if variable.ndim < 2:
            return variable.value
        return 0.02 * jax.random.normal(jax.random.key(seed, impl="rbg"), variable.shape, variable.dtype)

    def create() -> Any:
        return (
            [weight(*each) for each in enumerate(model.trainable_variables)],
            [each.value for each in model.non_trainable_variables],
            [jnp.zeros(each.shape, each.dtype) if each.ndim else each.numpy() for each in model.optimizer.variables],
            [each.numpy() for each in model.metrics_variables],
        )

    def step(state: Any, batch: Any) -> tuple[Any, jax.Array]:
        logs, state = model.train_step(state, batch)
        return state, logs["loss"]

    return Job(create, step, batch)
