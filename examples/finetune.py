"""Fine-tunes a pretrained Llama on your text. Run the same command again to go on from the last checkpoint.

The model is stock nnx. jaxkern comes in on the two lines marked "Changed", and --stock leaves those out.
"""

import argparse
import hashlib
import os
import pathlib
import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax import nnx
from rich import progress

import jaxkern as jk
import jaxkern.nnx
from examples import llama_nnx, pretrained
from jaxkern import optim

# A run goes on only with the same values of these, the same model and the same text.
SETTINGS = ("batch", "accumulate", "context", "learning_rate", "lora")


def create_optimizer(model: nnx.Module, args: argparse.Namespace) -> nnx.Optimizer:
    library: Any
    library, kind = (optax, nnx.Optimizer) if args.stock else (optim, jaxkern.nnx.Optimizer)  # Changed.
    adamw = library.adamw(optax.linear_schedule(args.learning_rate / 10, args.learning_rate, 10), b2=0.95)
    tx = library.MultiSteps(library.chain(optax.clip_by_global_norm(1.0), adamw), args.accumulate)
    return kind(model, tx, wrt=nnx.LoRAParam if args.lora else nnx.Param)


@nnx.jit(static_argnums=3, donate_argnums=(0, 1))  # Donation lets the optimizer work in place.
def microbatch(model: Any, optimizer: nnx.Optimizer, windows: jax.Array, stock: bool) -> jax.Array:
    def loss_fn(model: Any) -> jax.Array:
        logits = model(windows[:, :-1]).astype(jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, windows[:, 1:]).mean()

    differentiated = loss_fn if stock else jk.accelerate(loss_fn)  # Changed.
    loss, grads = nnx.value_and_grad(differentiated, argnums=nnx.DiffState(0, optimizer.wrt))(model)
    optimizer.update(model, grads)
    return loss


def windows_of(tokens: np.ndarray, step: int, args: argparse.Namespace) -> np.ndarray:
    """A step's microbatches. They depend on its number alone, so a resumed run sees the same ones."""
    starts = np.random.default_rng(step).integers(len(tokens) - args.context, size=(args.accumulate, args.batch, 1))
    return tokens[starts + np.arange(args.context + 1)]


def update(model: Any, optimizer: nnx.Optimizer, tokens: np.ndarray, step: int, args: argparse.Namespace) -> float:
    """Takes one step, and returns its loss."""
    return float(np.mean([microbatch(model, optimizer, each, args.stock) for each in windows_of(tokens, step, args)]))


def identity(model: llama_nnx.Llama, tokens: np.ndarray, args: argparse.Namespace) -> dict[str, Any]:
    """What makes two commands the same run. The model counts by its contents, not by the name that it was given."""
    weights, layers = hashlib.sha256(), model.layers
    for array in jax.tree.leaves(nnx.state(model)):
        weights.update(np.ascontiguousarray(array).data)
    return {name: getattr(args, name) for name in SETTINGS} | {
        "rope_theta": layers.theta,
        "rms_norm_eps": model.norm.epsilon,
        "hidden_act": layers.activation,
        "head_dim": layers.head,
        "pretrained model": weights.hexdigest(),
        "text": hashlib.sha256(tokens.data).hexdigest(),
    }


def checkpointed(trained: Any, args: argparse.Namespace) -> nnx.State:
    """What a checkpoint holds of the model and the optimizer: all but frozen weights."""
    return nnx.state(trained, nnx.Any(nnx.LoRAParam, nnx.Not(nnx.Param)) if args.lora else ...)


def resume(checkpoints: ocp.CheckpointManager, trained: Any, run: dict[str, Any], args: argparse.Namespace) -> int:
    """Loads the last checkpoint, if there is one, into the model and the optimizer. Returns the steps done."""
    if not (done := checkpoints.latest_step()):
        return 0
    if done > args.steps:
        sys.exit(f"error: {args.output} holds a run of {done} steps, more than --steps {args.steps}")
    # After one read fails, each that is still under way would print a traceback of its own.
    usual_hook, sys.unraisablehook = sys.unraisablehook, lambda _: None
    try:
        saved = checkpoints.metadata(done).custom_metadata or {}
        if "model" in saved:  # A checkpoint of jaxkern 0.3 knows its model only by name.
            saved, run = (
                saved | {"model": os.path.abspath(saved["model"])},
                run | {"model": os.path.abspath(args.model)},
            )
        if not saved:
            raise ValueError("its metadata is missing")
        if changed := [name for name, value in ({"lora": 0} | saved).items() if value != run.get(name)]:
            sys.exit(f"error: {args.output} holds a run with another {changed[0]}; choose another --output")
        nnx.update(trained, checkpoints.restore(done, args=ocp.args.StandardRestore(checkpointed(trained, args))))
    except Exception as error:  # orbax and tensorstore raise many kinds, and bare ones.
        cause = str(error).partition("\n")[0][:200]
        sys.exit(f"error: the checkpoint {checkpoints.directory / str(done)} is damaged or cut short: {cause}")
    sys.unraisablehook = usual_hook
    print(f"resumed after step {done}")
    return done


def train(model: llama_nnx.Llama, tokens: np.ndarray, args: argparse.Namespace) -> list[float]:
    """The losses of the steps that were left to take."""
    run = identity(model, tokens, args)
    if args.lora:
        llama_nnx.add_adapters(model, args.lora)
    optimizer, losses = create_optimizer(model, args), []
    options = ocp.CheckpointManagerOptions(max_to_keep=1, enable_async_checkpointing=False)
    folder, handler = args.output.resolve() / "checkpoints", ocp.StandardCheckpointHandler()
    with ocp.CheckpointManager(folder, options=options, item_handlers=handler) as checkpoints:
        done = resume(checkpoints, (model, optimizer), run, args)
        if not args.stock:
            print(jk.explain(microbatch, model, optimizer, windows_of(tokens, 0, args)[0], False))
        columns = (*progress.Progress.get_default_columns(), progress.MofNCompleteColumn())
        with progress.Progress(*columns) as bar:
            task = bar.add_task("compiling", total=args.steps, completed=done)
            for step in range(done + 1, args.steps + 1):
                losses.append(update(model, optimizer, tokens, step, args))
                if not np.isfinite(losses[-1]):
                    sys.exit(f"error: the loss is {losses[-1]} at step {step}; try a lower --learning-rate")
                bar.update(task, advance=1, description=f"loss {losses[-1]:.3f}")
                if step % args.save_every == 0 or step == args.steps:
                    checkpoints.save(
                        step, args=ocp.args.StandardSave(checkpointed((model, optimizer), args)), custom_metadata=run
                    )
    if args.lora:
        llama_nnx.merge_adapters(model)
    return losses


def parse_arguments(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m examples.finetune", description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("text", type=pathlib.Path, help="a file of text, in UTF-8")
    parser.add_argument("--model", default=pretrained.DEFAULT, help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("--output", type=pathlib.Path, default="finetuned", help="for checkpoints and the new model")
    numbers = {
        "--steps": (100, "updates in the whole run"),
        "--accumulate": (4, "microbatches in an update"),
        "--batch": (2, "sequences in a microbatch"),
        "--context": (256, "tokens in a sequence"),
        "--save-every": (20, "updates between checkpoints"),
        "--learning-rate": (5e-5, "after ten updates of warm-up; with --lora, try 5e-4"),
    }
    for flag, (default, meaning) in numbers.items():
        parser.add_argument(flag, type=type(default), default=default, help=meaning, metavar="N")
    parser.add_argument(
        "--lora", type=int, default=0, metavar="RANK", help="train only adapters, and merge them at the end"
    )
    parser.add_argument("--stock", action="store_true", help="use plain flax and optax")
    args = parser.parse_args(arguments)
    for flag in numbers:
        if not 0 < (value := getattr(args, flag[2:].replace("-", "_"))) < np.inf:
            parser.error(f"{flag} must be positive; got {value}")
    if not 0 <= args.lora <= 256:
        parser.error(f"--lora must be a rank from 1 to 256, or 0 to train every weight; got {args.lora}")
    return args


def load(args: argparse.Namespace) -> tuple[llama_nnx.Llama, np.ndarray, pathlib.Path]:
    """The pretrained model, the text's tokens, and the model's folder."""
    with pretrained.naming(args.text):
        text = args.text.read_text("utf-8-sig")
        if "\0" in text:
            raise ValueError("it has NUL characters, as UTF-16 and binary files do; save it as UTF-8")
    folder = pretrained.fetch(args.model)
    if folder.resolve() == args.output.resolve():
        raise ValueError("--output would overwrite --model; choose another folder")
    model = llama_nnx.load(folder, jnp.bfloat16 if jax.default_backend() == "gpu" else jnp.float32)
    if args.context > model.max_positions:
        raise ValueError(f"--context {args.context} is more than the model's {model.max_positions} positions")
    tokenizer = pretrained.load_tokenizer(folder)
    tokens = np.array(pretrained.encode(text, tokenizer, model.embed_tokens.num_embeddings), np.int32)
    if len(tokens) <= args.context:
        raise ValueError(f"{args.text} has {len(tokens)} tokens, and needs more than --context {args.context}")
    return model, tokens, folder


def main() -> list[float]:
    args = parse_arguments()
    try:
        if any(args.output.glob("*.safetensors")) and not (args.output / "checkpoints").is_dir():
            raise ValueError(f"{args.output} holds another model; choose another --output")
        model, tokens, folder = load(args)
        args.output.mkdir(parents=True, exist_ok=True)
    except (OSError, ValueError) as error:
        sys.exit(f"error: {str(error).splitlines()[0]}")
    losses = train(model, tokens, args)
    llama_nnx.save(model, args.output, folder)
    print(f"saved; try it with: python -m examples.generate --model {args.output}")
    return losses


if __name__ == "__main__":
    main()
