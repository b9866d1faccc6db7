"""The fine-tuning example on real weights, in full and with LoRA: `python -m benchmarks.steps.finetune TEXT`."""

import argparse
import itertools
import pathlib
import time
from typing import Any

import numpy as np

from benchmarks import harness, report, saved
from examples import finetune, llama_nnx, pretrained

STEPS, UNTIMED = 24, 4
SIZES = {"4 x 2 x 256": "", "2 x 16 x 1024": "--accumulate 2 --batch 16 --context 1024"}
KINDS = {"in full": "", "LoRA": "--lora 16 --learning-rate 5e-4"}
WAYS = {"stock": "--stock", "accelerate": ""}


def prepare(arguments: list[str]) -> harness.Measure:
    args = finetune.parse_arguments(arguments)
    model, tokens, _ = finetune.load(args)
    if args.lora:
        llama_nnx.add_adapters(model, args.lora)
    optimizer = finetune.create_optimizer(model, args)
    losses = [finetune.update(model, optimizer, tokens, 1, args)]

    def measure() -> dict[str, Any]:
        seconds = []
        for step in range(2, STEPS + 1):
            started = time.perf_counter()
            losses.append(finetune.update(model, optimizer, tokens, step, args))
            seconds.append(time.perf_counter() - started)
        return {"ms": round(1e3 * float(np.median(seconds[UNTIMED:])), 1), "losses": [round(x, 4) for x in losses]}

    return measure


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.steps.finetune", description=__doc__)
    parser.add_argument("text", help="a file of text, in UTF-8")
    parser.add_argument("--model", default=pretrained.DEFAULT, help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("--json", type=pathlib.Path, default=saved.RESULTS / "finetune.json")
    args = parser.parse_args()
    harness.require_gpu()
    run: saved.Run = harness.machine(()) | {"models": {}}
    for size in SIZES:  # All eight at once would not fit in the GPU's memory.
        keys = list(itertools.product(KINDS, WAYS))
        flags = (f"{SIZES[size]} {KINDS[kind]} {WAYS[way]}".split() for kind, way in keys)
        results = harness.in_turns(prepare, [([args.text, "--model", args.model, *each],) for each in flags])
        for (kind, way), result in zip(keys, results, strict=True):
            run["models"].setdefault(f"{kind}, {size}", {})[way] = result
            saved.save(args.json, run)
    print(report.finetune_table(run))


if __name__ == "__main__":
    main()
