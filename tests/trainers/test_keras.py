import os

import numpy as np
import pytest

pytestmark = pytest.mark.download
RNG = np.random.default_rng(0)
TOKENS, ONES = RNG.integers(1, 64, (24, 129), np.int32), np.ones((24, 128), np.int32)


def llama(hub):
    sizes = {"num_query_heads": 4, "num_key_value_heads": 2, "hidden_dim": 256, "intermediate_dim": 512}
    model = hub.models.Llama3CausalLM(hub.models.Llama3Backbone(512, num_layers=2, **sizes))
    return model, {"token_ids": TOKENS[:, :-1], "padding_mask": ONES}, TOKENS[:, 1:]


def bert(hub):
    """With dropout, whose seeds are state."""
    model = hub.models.BertMaskedLM(hub.models.BertBackbone(512, 2, 4, 256, 1024, max_sequence_length=128))
    inputs = {"token_ids": TOKENS[:, :-1], "padding_mask": ONES, "segment_ids": 0 * ONES}
    return model, inputs | {"mask_positions": TOKENS[:, :32]}, TOKENS[:, -32:]


@pytest.mark.parametrize(("make", "more"), [(llama, {"rope"}), (bert, set())])
def test_fit_has_stocks_losses(make, more, follow, families, tmp_path):
    os.environ["KERAS_BACKEND"] = "jax"
    keras, keras_hub = map(pytest.importorskip, ("keras", "keras_hub"))

    def fit(accelerated):
        keras.config.set_dtype_policy("mixed_bfloat16")
        keras.utils.set_random_seed(0)
        model, x, y = make(keras_hub)
        model.compile(optimizer=keras.optimizers.AdamW(1e-3))
        if accelerated:
            follow("Keras 3", model=model)
        losses = model.fit(x, y, batch_size=8, epochs=3, shuffle=False, verbose=0).history["loss"]
        model.save(tmp_path / "model.keras")  # The new attribute must not get in its way.
        return [*losses, model.evaluate(x, y, batch_size=8, verbose=0)[0]]

    stock = fit(False)
    assert not families and stock[2] < stock[0] - 0.5
    np.testing.assert_allclose(fit(True), stock, rtol=4e-3)
    assert families >= {"attention", "norm", "mlp", *more} and families & {"softmax", "linear_loss"}
