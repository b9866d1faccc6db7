"""Train steps with `precision=`, beside flax's fp8 and torchao's: `python -m benchmarks.steps.precision`."""

import argparse
import dataclasses
import pathlib
from typing import Any

import flax.linen as nn
import jax.numpy as jnp

from benchmarks import harness, report, saved
from benchmarks.ops.case import installed
from benchmarks.steps import jobs, timing
from benchmarks.steps.models.ordinary import Llama, Shape

MODELS: dict[str, Any] = {
    "float32, width 1024": Llama(32000, 8, (8, 1024), Shape(1024, 16, 4, 64, 2816, dtype=jnp.float32)),
    "Llama-3.2-1B": Llama(32000, 12, (4, 2048), Shape(2048, 32, 8, 64, 8192)),
    "Llama-3.1-8B": Llama(32000, 6, (2, 4096), Shape(4096, 32, 8, 128, 14336)),
}
FLAX, TORCH = "flax's fp8", "torchao's fp8"


def ways(model: Any) -> list[str]:
    if model.shape.dtype == jnp.float32:
        return ["stock", "accelerate", "bfloat16"]
    return ["stock", "accelerate", "float8", FLAX, *[TORCH] * installed("torchao")]


def prepare(name: str, way: str) -> harness.Measure:
    model = MODELS[name]
    if way == TORCH:
        from benchmarks.steps.models import torch_llama

        return torch_llama.prepare(model)
    if way == FLAX:
        model, way = model.clone(shape=dataclasses.replace(model.shape, dot=nn.Fp8DirectDotGeneralOp)), "stock"
    return timing.Compiled.of(jobs.in_flax(model, way), harness.UNTUNED).measure


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.steps.precision", description=__doc__)
    parser.add_argument("--json", type=pathlib.Path, default=saved.RESULTS / "precision.json")
    args = parser.parse_args()
    harness.require_gpu()
    tasks = [(name, way) for name, model in MODELS.items() for way in ways(model)]
    run: saved.Run = harness.machine() | {"models": {name: {} for name in MODELS}}
    for (name, way), result in zip(tasks, harness.in_turns(prepare, tasks), strict=True):
        run["models"][name][way] = result
        saved.save(args.json, run)
    print(report.precision_table(run))


if __name__ == "__main__":
    main()
