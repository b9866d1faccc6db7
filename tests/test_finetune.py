import json
import sys
from pydoc_data.topics import topics

import jax
import numpy as np
import pytest
import tokenizers
from flax import nnx

from examples import finetune, generate, llama_nnx, pretrained
from jaxkern._gpu import card
from tests.test_examples import TINY_LLAMA, save_tiny_weights

WORDS = ["?", "the", "quick", "brown", "fox", "jumps", "over", "it"]
TEXT = "the quick brown fox\njumps over it\n" * 8


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs the example on a tiny model in `tmp_path`, and on the program that `accelerate` would give a GPU."""
    monkeypatch.setattr(card, "attached_cards", lambda: (card.Card(),))
    monkeypatch.chdir(tmp_path)
    (model := tmp_path / "tiny").mkdir()
    save_tiny_weights(model)
    (model / "config.json").write_text(json.dumps(TINY_LLAMA | {"num_hidden_layers": 2}))
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, "?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(model / "tokenizer.json"))
    (tmp_path / "text").write_text(TEXT)

    def run(*arguments, text="text"):
        usual = "--model tiny --steps 4 --context 8 --accumulate 2 --save-every 2 --learning-rate 0.1"
        monkeypatch.setattr(sys, "argv", ["finetune", text, *usual.split(), *arguments])
        return finetune.main()

    return run


def change_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


def logits(folder):
    model, variables = pretrained.load(folder)
    return jax.jit(model.apply)(variables, np.array([[1, 2, 3]]))


@pytest.mark.slow
def test_it_trains_as_stock_does_and_resumes_to_the_same_bits(run, tmp_path, monkeypatch, capsys):
    losses = run("--output", "unbroken")
    assert "add_rms_norm" in capsys.readouterr().out
    np.testing.assert_allclose(losses, run("--stock", "--output", "stock"), rtol=1e-3)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        windows_of = finetune.windows_of

        def killed_at_the_last_step(tokens, step, args):
            if step == 4:
                raise KeyboardInterrupt
            return windows_of(tokens, step, args)

        patch.setattr(finetune, "windows_of", killed_at_the_last_step)
        run()
    (tmp_path / "saved on Windows").write_text(TEXT, "utf-8-sig", newline="\r\n")
    assert run("--model", "tiny/", text="saved on Windows") == losses[2:]
    np.testing.assert_array_equal(logits(tmp_path / "finetuned"), logits(tmp_path / "unbroken"))
    assert abs(logits(tmp_path / "finetuned") - logits(tmp_path / "tiny")).max() > 0.1

    with pytest.raises(SystemExit, match="holds a run with another batch"):
        run("--batch", "3")
    with pytest.raises(SystemExit, match=r"^error: finetuned holds a run of 4 steps, more than --steps 3$"):
        run("--steps", "3")
    with pytest.raises(SystemExit, match="holds a run with another pretrained model"):
        run("--model", "stock")
    change_config(tmp_path / "tiny", rope_theta=500.0)
    with pytest.raises(SystemExit, match="holds a run with another rope_theta"):
        run()
    change_config(tmp_path / "tiny", rope_theta=1e4)
    for file in (tmp_path / "finetuned/checkpoints").glob("**/d/*"):  # Not each of them is read.
        file.write_bytes(file.read_bytes()[:100])
    with pytest.raises(SystemExit, match=r"^error: the checkpoint [^\n]* is damaged or cut short[^\n]*$"):
        run()
    monkeypatch.setattr(sys, "argv", ["generate", "the quick", "--model", "finetuned", "--tokens", "2"])
    generate.main()
    assert capsys.readouterr().out.splitlines()[-1].startswith("the quick ")


@pytest.mark.slow
def test_lora_trains_only_adapters_and_leaves_a_merged_model(run, tmp_path, monkeypatch, capsys):
    losses = run("--lora", "2", "--output", "unbroken")
    np.testing.assert_allclose(losses, run("--lora", "2", "--stock", "--output", "stock"), rtol=1e-3)
    run("--lora", "2", "--steps", "2")
    assert run("--lora", "2") == losses[2:]
    with pytest.raises(SystemExit, match="holds a run with another lora"):
        run()

    before, after = (pretrained.load(tmp_path / each)[1]["params"] for each in ("tiny", "finetuned"))
    for name, change in jax.tree.map(np.subtract, after, before).items():
        (change,) = change.values()
        assert np.linalg.matrix_rank(np.atleast_2d(change), tol=1e-5) == 2 * name.endswith("_proj"), name
    monkeypatch.setattr(sys, "argv", ["generate", "the quick", "--model", "finetuned", "--tokens", "2"])
    generate.main()
    assert capsys.readouterr().out.splitlines()[-1].startswith("the quick ")


def test_merging_keeps_what_the_adapters_give(run, tmp_path):
    model, tokens = llama_nnx.load(tmp_path / "tiny", np.float32), np.array([[1, 2, 3]])
    llama_nnx.add_adapters(model, 2)
    nnx.update(model, jax.tree.map(lambda x: x + 0.1, nnx.state(model, nnx.LoRAParam)))
    want = model(tokens)
    llama_nnx.merge_adapters(model)
    np.testing.assert_allclose(model(tokens), want, rtol=1e-4, atol=1e-4)
    assert abs(want - logits(tmp_path / "tiny")).max() > 0.01


def test_the_nnx_model_is_the_linen_one_and_saves_what_it_loaded(run, tmp_path):
    model, want = llama_nnx.load(tmp_path / "tiny", np.float32), logits(tmp_path / "tiny")
    np.testing.assert_allclose(model(np.array([[1, 2, 3]])), want, rtol=1e-4, atol=1e-4)
    change_config(tmp_path / "tiny", torch_dtype="bfloat16", tie_word_embeddings=True)
    (tmp_path / "tiny/chat_template.jinja").write_text("{{ messages }}")
    llama_nnx.save(model, tmp_path, tmp_path / "tiny")
    np.testing.assert_array_equal(logits(tmp_path), want)
    config = json.loads((tmp_path / "config.json").read_text())
    assert (config["dtype"], config["torch_dtype"], config["tie_word_embeddings"]) == ("float32", "float32", False)
    assert (tmp_path / "chat_template.jinja").read_text() == "{{ messages }}"


def test_a_tokenizer_that_saved_truncation_and_padding_gives_the_whole_text(run, tmp_path):
    tokenizer = pretrained.load_tokenizer(tmp_path / "tiny")
    want = tokenizer.encode(TEXT).ids
    tokenizer.enable_truncation(16)
    tokenizer.enable_padding(length=99)
    tokenizer.save(str(tmp_path / "tiny/tokenizer.json"))
    assert pretrained.load_tokenizer(tmp_path / "tiny").encode(TEXT).ids == want


def test_a_token_that_the_model_lacks_gets_one_line(run, tmp_path):
    tokenizer = pretrained.load_tokenizer(tmp_path / "tiny")
    tokenizer.add_tokens(["quick brown"])
    tokenizer.save(str(tmp_path / "tiny/tokenizer.json"))
    with pytest.raises(SystemExit, match=r"^error: tokenizer.json gives the token 8, but .* vocab_size is only 8$"):
        run()


@pytest.mark.parametrize(
    ("arguments", "text", "message"),
    [
        ([], "missing", "No such file or directory: 'missing'"),
        ([], "tiny", "Is a directory: 'tiny'"),
        ([], "utf-16", "utf-16: 'utf-8' codec can't decode"),
        ([], "utf-16-le", "utf-16-le: it has NUL characters"),
        (["--context", "4096"], "text", "--context 4096 is more than the model's 2048 positions"),
        (["--context", "56"], "text", "text has 56 tokens, and needs more than --context 56"),
        (["--output", "tiny"], "text", "tiny holds another model"),
        (["--output", "text"], "text", "File exists: 'text'"),
    ],
)
def test_bad_input_gets_one_line(run, tmp_path, arguments, text, message):
    for encoding in ("utf-16", "utf-16-le"):
        (tmp_path / encoding).write_text(TEXT, encoding)
    with pytest.raises(SystemExit, match=f"^error: [^\n]*{message}[^\n]*$"):
        run(*arguments, text=text)


@pytest.mark.download
def test_the_first_losses_on_real_weights_are_those_without_jaxkern(run, tmp_path):
    (tmp_path / "text").write_text(topics["types"], "utf-8")
    flags = (
        "--model",
        pretrained.DEFAULT,
        "--steps",
        "3",
        "--context",
        "32",
        "--learning-rate",
        "1e-3",
        "--save-every",
        "3",
    )
    ours, stock = run(*flags), run(*flags, "--stock", "--output", "stock")
    np.testing.assert_allclose(ours, stock, rtol=1e-4)
    assert max(ours) < 5  # Untrained weights would give 10.8.


@pytest.mark.download
def test_transformers_loads_the_saved_model_unrounded_and_with_its_chat_template(tmp_path):
    import transformers

    folder = pretrained.fetch(pretrained.DEFAULT)
    model = llama_nnx.load(folder, np.float32)
    model.norm.scale[...] += 1e-4
    llama_nnx.save(model, tmp_path, folder)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    np.testing.assert_array_equal(loaded.model.norm.weight.detach().numpy(), model.norm.scale[...])
    chat = [{"role": "user", "content": "Hello"}]
    saved, original = map(transformers.AutoTokenizer.from_pretrained, (tmp_path, folder))
    assert saved.apply_chat_template(chat, tokenize=False) == original.apply_chat_template(chat, tokenize=False)
