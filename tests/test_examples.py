import json
import re
import sys

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from examples import generate, pretrained, train
from tests.support import normal


def run(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["train.py", *map(str, arguments)])
    monkeypatch.setattr(train, "LARGE", train.SMALL)
    monkeypatch.setattr(train.jax, "make_mesh", lambda _, names, **kw: jax.sharding.Mesh(jax.devices("cpu"), names))
    train.main()


@pytest.mark.slow
def test_trains_on_a_file_as_stock_does(monkeypatch, tmp_path, capsys):
    (tmp_path / "text").write_text("the quick brown fox jumps over the lazy dog. " * 20)
    losses = []
    for flags in ([], ["--stock"]):
        run(monkeypatch, "--text", tmp_path / "text", "--steps", 12, "--log", tmp_path / "log", *flags)
        losses.append(json.loads((tmp_path / "log").read_text())["losses"])
    np.testing.assert_allclose(*losses, rtol=1e-3)
    assert len(losses[0]) == 12 and losses[0][-1] < losses[0][0] / 2
    output = capsys.readouterr().out
    assert all(word in output for word in ("tokens/s", "sample:"))
    for op in ("add_layer_norm", "rms_norm_rope", "cross_entropy", "adam"):
        assert re.search(f"^{op} +[0-9]+ +yes .*train.py:[0-9]+", output, re.MULTILINE)


@pytest.mark.slow
def test_precision_reaches_accelerate(monkeypatch, capsys):
    run(monkeypatch, "--steps", 1, "--precision", "bfloat16", "--width", 128, "--layers", 1)
    assert re.search("^bfloat16 .*train.py:[0-9]+ +lowered from float32", capsys.readouterr().out, re.MULTILINE)


@pytest.mark.parametrize("flags", [["--stock", "--precision", "float8"], ["--width", 100], ["--layers", 0]])
def test_bad_options_are_named(monkeypatch, capsys, flags):
    with pytest.raises(SystemExit):
        run(monkeypatch, *flags)
    assert flags[-2] in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize(
    ("name", "message"),
    [("missing", "cannot read .*missing: No such file"), ("short", "has 2 bytes"), ("utf-16", "has NUL characters")],
)
def test_a_bad_file_gets_one_line(monkeypatch, tmp_path, name, message):
    (tmp_path / "short").write_text("hi")
    (tmp_path / "utf-16").write_text("hello " * 200, "utf-16")
    with pytest.raises(SystemExit, match=f"^error: [^\n]*{message}[^\n]*$"):
        run(monkeypatch, "--text", tmp_path / name)


TINY_LLAMA = {
    "model_type": "llama",
    **{"vocab_size": 8, "hidden_size": 8, "intermediate_size": 4, "num_hidden_layers": 1, "num_attention_heads": 2},
}


def save_tiny_weights(folder):
    shapes = {"embed_tokens": (8, 8), "lm_head": (8, 8), "norm": 8, "layers.0.mlp.down_proj": (8, 4)}
    shapes |= {f"layers.0.self_attn.{name}_proj": (8, 8) for name in "qkvo"}
    shapes |= {f"layers.0.mlp.{name}_proj": (4, 8) for name in ("gate", "up")}
    shapes |= {f"layers.0.{name}_layernorm": 8 for name in ("input", "post_attention")}
    shapes |= {name.replace(".0.", ".1."): shape for name, shape in shapes.items()}
    weights = {f"{name}.weight": normal(i, shape) for i, (name, shape) in enumerate(shapes.items())}
    save_file(weights, folder / "model.safetensors")


@pytest.fixture
def load_llama(tmp_path):
    """Loads a folder with tiny weights and the given config.json, and returns some logits."""
    save_tiny_weights(tmp_path)

    def load(text, encoding="utf-8"):
        (tmp_path / "config.json").write_text(text if isinstance(text, str) else json.dumps(text), encoding)
        model, variables = pretrained.load(tmp_path)
        return jax.jit(model.apply)(variables, np.array([[1, 2, 3]]))

    return load


def test_configs_as_people_save_them(load_llama):
    want = load_llama(TINY_LLAMA | {"num_key_value_heads": 2, "hidden_act": "silu", "rms_norm_eps": 1e-6})
    np.testing.assert_array_equal(load_llama(TINY_LLAMA, "utf-8-sig"), want)
    assert np.abs(load_llama(TINY_LLAMA | {"hidden_act": "gelu"}) - want).max() > 1e-3


def test_tied_embeddings_are_read_as_transformers_reads_them(load_llama, tmp_path):
    tied, file = TINY_LLAMA | {"tie_word_embeddings": True}, tmp_path / "model.safetensors"
    np.testing.assert_array_equal(load_llama(tied), load_llama(TINY_LLAMA))  # Its head differs, so it is not tied.
    weights = load_file(file)
    save_file(weights | {"embed_tokens.weight": weights["lm_head.weight"].copy()}, file)
    want = load_llama(TINY_LLAMA)
    save_file({name: x for name, x in weights.items() if name != "embed_tokens.weight"}, file)
    np.testing.assert_allclose(load_llama(tied), want, rtol=1e-5)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ('{"model_type": "llama",', "Expecting property name"),
        ("[]", "model types llama and gpt2"),
        (TINY_LLAMA | {"hidden_act": "mish"}, "hidden_act must be one of"),
        (TINY_LLAMA | {"attention_bias": True}, "needs attention_bias to be false"),
        (TINY_LLAMA | {"hidden_size": "8"}, "hidden_size must be a positive integer"),
        (TINY_LLAMA | {"num_key_value_heads": 0}, "num_key_value_heads must be a positive integer"),
        (TINY_LLAMA | {"num_key_value_heads": 3}, "num_key_value_heads must divide"),
        (TINY_LLAMA | {"rope_theta": "1e4"}, "'rope_theta' must be a real number"),
    ],
)
def test_a_bad_config_gets_one_line_that_names_it(load_llama, config, message):
    with pytest.raises(ValueError, match=f"^[^\n]*config.json: [^\n]*{message}[^\n]*$"):
        load_llama(config)


@pytest.mark.download
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def test_pretrained_models_equal_transformers(name):
    import torch
    import transformers

    folder = pretrained.fetch(name)
    model, variables = pretrained.load(folder)
    prompt = pretrained.load_tokenizer(folder).encode("The capital of France is").ids
    stock, tokens = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), list(prompt)
    with torch.no_grad():
        for _ in range(8):
            logits = stock(torch.tensor([tokens])).logits
            tokens.append(int(logits[0, -1].argmax()))
    np.testing.assert_allclose(jax.jit(model.apply)(variables, np.array([tokens[:-1]])), logits, atol=1e-3, rtol=0)
    assert list(generate.greedy(model, variables, prompt, 8)) == tokens[len(prompt) :]
