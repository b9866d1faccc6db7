import json
import sys

import jax
import numpy as np
import pytest

from examples import train


def run(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["train.py", *map(str, arguments)])
    monkeypatch.setattr(train, "LARGE", train.SMALL)
    monkeypatch.setattr(train.jax, "make_mesh", lambda _, names, **kw: jax.sharding.Mesh(jax.devices("cpu"), names))
    monkeypatch.setattr(train.logging.getLogger("jaxkern"), "propagate", True)  # Restored afterwards.
    train.main()


def test_trains_on_a_file_as_stock_does(monkeypatch, tmp_path, capsys):
    (tmp_path / "text").write_text("the quick brown fox jumps over the lazy dog. " * 20)
    losses = []
    for flags in ([], ["--stock"]):
        run(monkeypatch, "--text", tmp_path / "text", "--steps", 12, "--log", tmp_path / "log", *flags)
        losses.append(json.loads((tmp_path / "log").read_text())["losses"])
    np.testing.assert_allclose(*losses, rtol=1e-3)
    assert len(losses[0]) == 12 and losses[0][-1] < losses[0][0] / 2
    output = capsys.readouterr().out
    assert all(word in output for word in ("layer_norm: ", "rms_norm: ", "rope: ", "adam: ", "tokens/s", "sample:"))


@pytest.mark.parametrize(
    ("name", "message"), [("missing", "cannot read .*missing: No such file"), ("short", "has 2 bytes")]
)
def test_a_bad_file_gets_one_line(monkeypatch, tmp_path, name, message):
    (tmp_path / "short").write_text("hi")
    with pytest.raises(SystemExit, match=f"^error: [^\n]*{message}[^\n]*$"):
        run(monkeypatch, "--text", tmp_path / name)


@pytest.mark.download
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def test_pretrained_models_equal_transformers(name):
    import torch
    import transformers
    from tokenizers import Tokenizer

    from examples import generate, pretrained

    folder = pretrained.fetch(name)
    model, variables = pretrained.load(folder)
    prompt = Tokenizer.from_file(str(folder / "tokenizer.json")).encode("The capital of France is").ids
    stock, tokens = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), list(prompt)
    with torch.no_grad():
        for _ in range(8):
            logits = stock(torch.tensor([tokens])).logits
            tokens.append(int(logits[0, -1].argmax()))
    np.testing.assert_allclose(jax.jit(model.apply)(variables, np.array([tokens[:-1]])), logits, atol=1e-3, rtol=0)
    assert list(generate.greedy(model, variables, prompt, 8)) == tokens[len(prompt) :]
