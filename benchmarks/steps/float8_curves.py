"""The example's training in bfloat16, in fp8, and with finer scales: `python -m benchmarks.steps.float8_curves`.

cuBLASLt gets only one scale an array from XLA, so the finer ones are emulated: rounded to fp8, multiplied in bfloat16.
"""

import argparse
import dataclasses
import functools
import math
import pathlib
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

import jaxkern as jk
from benchmarks import harness, report, saved
from examples import train
from jaxkern._ops.float8.reference import FORWARD, scale_for

SIZE = dataclasses.replace(train.LARGE, width=1024, layers=4, batch=16, steps=3000)
# The precision that `accelerate` gets, and how many numbers along the summed axis share an emulated scale.
WAYS = {
    "bfloat16": ("bfloat16", None),
    "float8": ("float8", None),
    "a scale for each row": ("bfloat16", 2**31),
    "a scale for each 128": ("bfloat16", 128),
}
MEAN_OVER = 50  # Steps, in the saved curves.
HELD_OUT_EVERY, PAGE = 40, 8192  # One page of bytes in so many is never trained on.


def rounded(x: jax.Array, group: int) -> jax.Array:
    """A matrix in e4m3, with a power of two as the scale of each `group` numbers of a row."""
    groups = x.astype(jnp.float32).reshape(len(x), -1, min(group, x.shape[1]))
    scale = scale_for(jnp.abs(groups).max(axis=-1, keepdims=True), FORWARD)
    values = lax.optimization_barrier((groups / scale).astype(FORWARD))  # XLA may drop a cast that is undone.
    return (values.astype(jnp.float32) * scale).astype(x.dtype).reshape(x.shape)


def emulated_dot(group: int, x: jax.Array, kernel: jax.Array, axes: Any, **_: Any) -> jax.Array:
    """For `nn.DenseGeneral`. Each of the three passes rounds both operands along the axis that it sums."""

    def matmul(a: jax.Array, b: jax.Array) -> jax.Array:
        return rounded(a, group) @ rounded(b.T, group).T

    @jax.custom_gradient
    def dot(x: jax.Array, kernel: jax.Array) -> tuple[jax.Array, Callable[..., Any]]:
        return matmul(x, kernel), lambda dy: (matmul(dy, kernel.T), matmul(x.T, dy))

    summed = len(axes[0][0])
    width = math.prod(kernel.shape[:summed])
    return dot(x.reshape(-1, width), kernel.reshape(width, -1)).reshape(*x.shape[:-summed], *kernel.shape[summed:])


def with_finer_scales(apply: Callable[..., Any], group: int) -> Callable[..., Any]:
    def intercept(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        layer = context.module
        if isinstance(layer, nn.DenseGeneral) and layer.features != 256:  # That one is the head.
            object.__setattr__(layer, "dot_general", functools.partial(emulated_dot, group))
        return call(*args, **kwargs)

    return nn.intercept_methods(intercept)(apply)


def trainer(way: str, size: train.Size, text: np.ndarray) -> Callable[[int], dict[str, Any]]:
    """A function of the seed, which decides the first weights and the batches. All seeds share one compiled step."""
    pages = text[: len(text) // PAGE * PAGE].reshape(-1, PAGE)
    seen, held_out = np.delete(pages, np.s_[::HELD_OUT_EVERY], axis=0).ravel(), pages[::HELD_OUT_EVERY]
    tests = held_out[:, : PAGE - PAGE % (size.context + 1)].reshape(len(held_out), -1, size.context + 1)
    precision, group = WAYS[way]
    apply: Any = train.Transformer(size).apply

    def create(seed: jax.Array) -> Any:
        options = argparse.Namespace(seed=seed, steps=None, stock=False, moment_bits=None, weights="float32")
        return train.create_state(size, options).replace(apply_fn=with_finer_scales(apply, group) if group else apply)

    def held_out_loss(params: Any, windows: jax.Array) -> jax.Array:
        logits = apply(params, windows[:, :-1]).astype(jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, windows[:, 1:]).mean()

    initial, evaluate = jax.jit(create), jax.jit(held_out_loss)

    def run(seed: int) -> dict[str, Any]:
        state, rng, losses = initial(seed), np.random.default_rng(seed), []
        for _ in range(size.steps):
            starts = rng.integers(len(seen) - size.context, size=(size.batch, 1))
            windows = seen[starts + np.arange(size.context + 1)].astype(np.int32)
            state, loss = train.train_step(state, windows, stock=False, precision=precision)
            losses.append(loss)
        means = np.reshape(jax.device_get(losses), (-1, MEAN_OVER)).mean(axis=1, dtype=float)
        final = np.mean([evaluate(state.params, windows.astype(np.int32)) for windows in tests], dtype=float)
        return {"losses": means.round(5).tolist(), "held_out": round(float(final), 5)}

    return run


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.steps.float8_curves", description=__doc__)
    parser.add_argument("text", type=pathlib.Path, help="a file of 20 MB or more")
    parser.add_argument("--seeds", type=int, default=4)
    parser.add_argument("--json", type=pathlib.Path, default=saved.RESULTS / "curves_float8.json")
    args = parser.parse_args()
    harness.require_gpu()
    text = train.read_text(args.text, HELD_OUT_EVERY * PAGE)
    trainers = {way: trainer(way, SIZE, text) for way in WAYS}
    run: saved.Run = harness.machine() | {"mean_over": MEAN_OVER, "ways": {way: [] for way in WAYS}}
    with jk.use_backend("mosaic"):  # "auto" would leave layers of this width in bfloat16.
        for seed in range(args.seeds):
            for way, train_from in trainers.items():
                run["ways"][way].append(train_from(seed))
                print(f"seed {seed}, {way}: {run['ways'][way][-1]['held_out']:.4f}", flush=True)
                saved.save(args.json, run)
    print(report.float8_curve_table(run))


if __name__ == "__main__":
    main()
