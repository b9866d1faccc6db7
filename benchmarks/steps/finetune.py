"""The fine-tuning example on real weights, in full and with LoRA: `python -m benchmarks.steps.finetune TEXT`.

It takes the example's options, such as `--model` and `--batch`.
"""

import argparse
import itertools
import pathlib
import time
from typing import Any

import numpy as np

from benchmarks import harness, report, saved
from examples import finetune, llama_nnx

STEPS, UNTIMED = 12, 2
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
    parser.add_argument("--json", type=pathlib.Path, default=saved.RESULTS / "finetune.json")
    args, given = parser.parse_known_args()
    finetune.parse_arguments(given)  # Refuses bad ones here, once.
    harness.require_gpu()
    run: saved.Run = harness.machine(()) | {"models": {kind: {} for kind in KINDS}}
    keys = list(itertools.product(KINDS, WAYS))
    tasks = [([*given, *KINDS[kind].split(), *WAYS[way].split()],) for kind, way in keys]
    for (kind, way), result in zip(keys, harness.in_turns(prepare, tasks), strict=True):
        run["models"][kind][way] = result
        saved.save(args.json, run)
    print(report.finetune_table(run))


if __name__ == "__main__":
    main()
