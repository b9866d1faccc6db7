"""Trains a small byte-level transformer on English text.

The model is stock flax. jaxkern comes in on the two lines marked "Changed", and --stock leaves those out.
"""

import argparse
import dataclasses
import functools
import json
import pathlib
import sys
import time
from pydoc_data.topics import topics
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.training import train_state
from rich import progress

import jaxkern as jk
from jaxkern import linen, optim


@dataclasses.dataclass(frozen=True)
class Size:
    width: int
    layers: int
    context: int
    batch: int  # On each device.
    steps: int
    learning_rate: float
    dtype: Any


SMALL = Size(width=64, layers=2, context=64, batch=16, steps=400, learning_rate=6e-3, dtype=jnp.float32)
LARGE = Size(width=768, layers=6, context=512, batch=32, steps=400, learning_rate=6e-4, dtype=jnp.bfloat16)
HEAD = 64
SIZE_OPTIONS = ("width", "layers", "batch")
BFLOAT16_RECIPES = {
    "master": lambda seed: {"master_weights": True, "mu_dtype": jnp.float32, "nu_dtype": jnp.float32},
    "stochastic": lambda seed: {"seed": seed},  # Stochastic rounding is the default.
}


def rope(x: jax.Array) -> jax.Array:
    angles = jnp.arange(x.shape[1])[:, None, None] * 10000.0 ** (-jnp.arange(0, HEAD, 2) / HEAD)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    a, b = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1).astype(x.dtype)


class Transformer(nn.Module):
    size: Size

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        width, dtype = self.size.width, self.size.dtype
        dense = functools.partial(nn.DenseGeneral, use_bias=False, dtype=dtype)
        attention: Any = "cudnn" if dtype == jnp.bfloat16 else "xla"

        x = nn.Embed(256, width)(tokens).astype(dtype)  # A byte's gradient sums thousands of terms: in float32.
        for _ in range(self.size.layers):
            h = nn.LayerNorm(dtype=dtype)(x)
            q, k, v = (dense((width // HEAD, HEAD))(h) for _ in range(3))
            q, k = (rope(nn.RMSNorm(dtype=dtype)(each)) for each in (q, k))
            h = jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation=attention)
            x += dense(width, axis=(-2, -1))(h)
            x += dense(width)(nn.gelu(dense(4 * width)(nn.LayerNorm(dtype=dtype)(x))))
        return dense(256)(nn.LayerNorm(dtype=dtype)(x))


def create_state(size: Size, args: argparse.Namespace) -> Any:
    model = Transformer(size)
    params = model.init(jax.random.key(args.seed), jnp.zeros((1, size.context), jnp.int32))
    steps = args.steps or size.steps
    schedule = optax.warmup_cosine_decay_schedule(0, size.learning_rate, steps // 10, steps)
    settings: dict[str, Any] = {"learning_rate": schedule, "b2": 0.95, "weight_decay": 0.1, "max_grad_norm": 1.0}
    if args.stock:
        tx = optax.chain(optax.clip_by_global_norm(settings.pop("max_grad_norm")), optax.adamw(**settings))
        return train_state.TrainState.create(apply_fn=model.apply, params=params, tx=tx)
    if args.moment_bits:
        settings |= {"moment_bits": args.moment_bits, "mu_dtype": None, "nu_dtype": None}
    if args.weights != "float32":
        params, settings = optax.tree.cast(params, jnp.bfloat16), BFLOAT16_RECIPES[args.weights](args.seed) | settings
    return linen.TrainState.create(apply_fn=model.apply, params=params, tx=optim.adamw(**settings))  # Changed.


@functools.partial(jax.jit, static_argnames=("stock", "precision"), donate_argnums=0)  # The optimizer works in place.
def train_step(state: Any, windows: jax.Array, stock: bool, precision: Any = None) -> tuple[Any, jax.Array]:
    def loss_fn(params: Any) -> jax.Array:
        logits = state.apply_fn(params, windows[:, :-1]).astype(jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, windows[:, 1:]).mean()

    if not stock:
        loss_fn = jk.accelerate(loss_fn, precision=precision)  # Changed.
    loss, grads = jax.value_and_grad(loss_fn)(state.params)
    return state.apply_gradients(grads=grads), loss


def sample(state: Any, prompt: Any, length: int = 240) -> str:
    params = jax.tree.map(lambda x: x.addressable_data(0), state.params)

    def extend(params: Any, window: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        logits = state.apply_fn(params, window[None])[0, -1].astype(jnp.float32)
        token = jax.random.categorical(key, logits / 0.7)
        return jnp.append(window[1:], token), token

    keys = jax.random.split(jax.random.key(0), length)
    tokens = jax.jit(lambda params: jax.lax.scan(functools.partial(extend, params), prompt, keys)[1])(params)
    return bytes(tokens.tolist()).decode(errors="replace")


def read_text(path: pathlib.Path | None, at_least: int) -> np.ndarray:
    try:
        text = path.read_bytes() if path else "\n".join(topics.values()).encode()
    except OSError as error:
        sys.exit(f"error: cannot read {path}: {error.strerror}")
    if len(text) < at_least:
        sys.exit(f"error: {path} has {len(text)} bytes, and training needs at least {at_least}")
    if b"\0" in text:
        sys.exit(f"error: {path} has NUL characters, as UTF-16 and binary files do; save it as UTF-8")
    return np.frombuffer(text, np.uint8)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=pathlib.Path, metavar="FILE", help="train on this, not on Python's manual")
    parser.add_argument("--steps", type=int, metavar="N", help=f"default: {SMALL.steps}")
    parser.add_argument("--stock", action="store_true", help="use plain flax and optax")
    parser.add_argument(
        "--weights",
        choices=["float32", *BFLOAT16_RECIPES],
        default="float32",
        help="or bfloat16 weights, with a float32 master copy or with stochastic rounding",
    )
    parser.add_argument("--moment-bits", type=int, choices=[8], help="store Adam's moments in 8 bits")
    parser.add_argument("--precision", choices=["bfloat16", "float8"], help="of the large matmuls, on a GPU")
    for name in SIZE_OPTIONS:
        parser.add_argument(f"--{name}", type=int, metavar="N", help=f"default on a GPU: {getattr(LARGE, name)}")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--log", type=pathlib.Path, metavar="FILE", help="save the losses and the step time as JSON")
    parser.add_argument(
        "--distributed",
        nargs="*",
        metavar="ARG",
        help="run on several hosts: HOST:PORT PROCESSES INDEX, or nothing under Slurm, MPI or Kubernetes",
    )
    args = parser.parse_args()
    for name in ("steps", *SIZE_OPTIONS):
        if (number := getattr(args, name)) is not None and number < 1:
            parser.error(f"--{name} must be at least 1; got {number}")
    if args.width and args.width % HEAD:
        parser.error(f"--width must be a multiple of {HEAD}; got {args.width}")
    if args.stock and args.precision:
        parser.error("--precision is an argument of accelerate, which --stock leaves out")
    if args.stock and args.weights != "float32":
        parser.error("optax has no 16-bit training, so --stock needs --weights float32")
    if args.stock and args.moment_bits:
        parser.error("optax has no 8-bit moments, so --stock cannot have --moment-bits")
    if args.distributed and (len(args.distributed) != 3 or not "".join(args.distributed[1:]).isdigit()):
        parser.error("--distributed takes HOST:PORT PROCESSES INDEX, or nothing")
    if args.log and not args.log.parent.is_dir():
        parser.error(f"--log: there is no folder {args.log.parent}")
    return args


def main() -> None:
    args = parse_arguments()
    if args.distributed is not None:
        jax.distributed.initialize(*args.distributed[:1], *map(int, args.distributed[1:]))
    size = LARGE if jax.default_backend() == "gpu" else SMALL
    size = dataclasses.replace(size, **{name: getattr(args, name) for name in SIZE_OPTIONS if getattr(args, name)})
    steps, batch, leads = args.steps or size.steps, size.batch * jax.device_count(), jax.process_index() == 0
    text = read_text(args.text, size.context + 1)

    # Every device holds the whole model and takes its part of the batch.
    mesh = jax.make_mesh((jax.device_count(),), ("batch",), axis_types=(jax.sharding.AxisType.Auto,))
    state = jax.jit(lambda: create_state(size, args), out_shardings=jax.NamedSharding(mesh, jax.P()))()
    rng = np.random.default_rng(args.seed)

    def next_batch() -> jax.Array:
        starts = rng.integers(len(text) - size.context, size=(batch, 1))
        windows = text[starts + np.arange(size.context + 1)].astype(np.int32)
        return jax.make_array_from_callback(windows.shape, jax.NamedSharding(mesh, jax.P("batch")), windows.__getitem__)

    windows, take_step = next_batch(), functools.partial(train_step, stock=args.stock, precision=args.precision)
    if leads:
        count = sum(x.size for x in jax.tree.leaves(state.params))
        print(
            f"{count / 1e6:.2f}M parameters, {len(text)} bytes on {jax.device_count()} x {jax.devices()[0].device_kind}"
        )
        print("stock flax and optax" if args.stock else jk.explain(take_step, state, windows))
    state, loss = take_step(state, windows)

    losses = []
    columns = (progress.BarColumn(), progress.MofNCompleteColumn(), progress.TextColumn("{task.description}"))
    with progress.Progress(*columns, disable=not leads) as bar:
        task = bar.add_task("", total=steps, completed=1)
        started = time.perf_counter()
        for step in range(1, steps):
            previous, (state, loss) = loss, take_step(state, next_batch())
            losses.append(float(previous))  # One step behind, so that the device never waits for the host.
            if step == min(5, steps - 1):  # Time from here, when every compilation is over.
                started, first = time.perf_counter(), step
            rate = (step - first) * batch * size.context / (time.perf_counter() - started) if step > 5 else 0
            bar.update(task, advance=1, description=f"loss {losses[-1]:.3f}, {rate:,.0f} tokens/s")
    losses.append(float(loss))
    step_ms = (time.perf_counter() - started) / (steps - 5) * 1e3 if steps > 5 else None

    if leads:
        print(f"final loss {np.mean(losses[-10:]):.3f}" + (f", {step_ms:.2f} ms a step" if step_ms else ""))
        if args.log:
            args.log.write_text(
                json.dumps({"card": jax.devices()[0].device_kind, "step_ms": step_ms, "losses": losses})
            )
        print(f"sample:\n{sample(state, text[: size.context].astype(np.int32))}")


if __name__ == "__main__":
    main()
