"""Whole train steps, on stock flax and optax and on jaxkern: `python -m benchmarks.train_step`."""

import argparse
import json
import pathlib
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from benchmarks import harness, report, saved, tracing
from benchmarks.models import MODELS, WAYS, Kit

# Both sides use cuBLAS for every product, as is usual on Hopper: it also compiles several times faster.
COMPILER_OPTIONS: dict[str, Any] = {"xla_gpu_enable_triton_gemm": False}
# XLA merges the q, k and v products into one, and must then copy slices out of it for any kernel but its own.
UNMERGED = {"xla_gpu_dot_merger_threshold_mb": 0}
# Tuning the products on a vocabulary this large, in several processes at once, does not fit in the GPU's memory.
UNTUNED_ABOVE, UNTUNED = 100_000, {"xla_gpu_autotune_level": 0}
PROFILED_STEPS = 4


def prepare(name: str, way: Any, merge_products: bool) -> Callable[[], dict[str, Any]]:
    """Compiles a step, and returns the function that measures it."""
    kind, vocabulary, (batch, length) = MODELS[name]
    kit = Kit(way)
    model = kind(kit, vocabulary)
    tokens = np.random.default_rng(0).integers(0, vocabulary, (batch, length + 1), np.int32)
    create = jax.jit(lambda: kit.state(model, tokens[:1, :-1])).lower()
    start = time.perf_counter()
    step = jax.jit(kit.step, donate_argnums=0).lower(create.out_info, tokens)
    options = COMPILER_OPTIONS | ({} if merge_products else UNMERGED) | (UNTUNED if vocabulary > UNTUNED_ABOVE else {})
    compiled = step.compile(options)
    compile_s = time.perf_counter() - start
    initial, memory = create.compile(options), compiled.memory_analysis()
    assert memory is not None

    def measure() -> dict[str, Any]:
        state, on_device, losses = initial(), jax.device_put(tokens), []

        def run() -> jax.Array:
            nonlocal state
            state, loss = compiled(state, on_device)
            losses.append(loss)
            return loss

        return {
            "ms": harness.wall_ms(run, steps=10),
            "peak_bytes": memory.argument_size_in_bytes + memory.temp_size_in_bytes,
            "compile_s": round(compile_s, 1),
            "loss_at_step_10": round(float(losses[9]), 3),
            **tracing.summary(tracing.record(run, PROFILED_STEPS), PROFILED_STEPS),
        }

    return measure


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.train_step", description=__doc__)
    parser.add_argument("model", nargs="?", default="", help="part of a name; the other models' results are kept")
    parser.add_argument("--json", type=pathlib.Path, default=saved.RESULTS / "train_step.json")
    args = parser.parse_args()
    names = [name for name in MODELS if args.model in name]
    if not names:
        parser.error(f"no model's name has {args.model!r}; they are {', '.join(map(repr, MODELS))}")
    harness.require_gpu()
    jobs = [(name, way, False) for name in names for way in WAYS] + [(name, "stock", True) for name in names]
    models = json.loads(args.json.read_text())["models"] if args.model and args.json.exists() else {}
    models |= {name: {} for name in names}
    run = harness.machine() | {"models": models}
    for (name, way, merged), result in zip(jobs, harness.in_turns(prepare, jobs), strict=True):
        if way not in models[name] or result.get("ms", np.inf) < models[name][way].get("ms", np.inf):
            models[name][way] = result | {"merged_products": merged}  # Stock gets whichever is faster.
        saved.save(args.json, run)
    print(report.step_tables(run))


if __name__ == "__main__":
    main()
