"""How long a train step takes to trace and compile, stock and accelerated: `python -m benchmarks.steps.startup`.

Each start has a process, and the machine to itself. The second of a pair finds the first's persistent cache.
"""

import argparse
import functools
import itertools
import pathlib
import tempfile
import time
from collections.abc import Callable
from typing import Any

import jax

from benchmarks import harness, report, saved
from benchmarks.steps import jobs
from benchmarks.steps.timing import Job

MODELS = ("flax SmolLM2-135M", "flax Llama-3.2-1B")


def _build(name: str, way: str) -> Job:
    return jobs.MODELS[name].build(way)


def _prepare(build: Callable[[str, str], Job], name: str, way: str, cache: str) -> harness.Measure:
    jax.config.update("jax_compilation_cache_dir", cache)
    create, step, batch = build(name, way)
    state = jax.eval_shape(create)

    def measure() -> dict[str, Any]:
        started = time.perf_counter()
        jax.jit(step, donate_argnums=0).lower(state, batch).compile(harness.UNTUNED)
        return {"seconds": round(time.perf_counter() - started, 1)}

    return measure


def seconds(names: tuple[str, ...], build: Callable[[str, str], Job] = _build) -> dict[str, Any]:
    """By model, way and start."""
    models: dict[str, Any] = {name: {way: {} for way in jobs.WAYS} for name in names}
    starts = list(itertools.product(names, jobs.WAYS, ("cold", "warm")))
    with tempfile.TemporaryDirectory() as folder:
        tasks = [(name, way, f"{folder}/{name} {way}") for name, way, _ in starts]
        results = harness.in_turns(functools.partial(_prepare, build), tasks)
        for (name, way, start), result in zip(starts, results, strict=True):
            if "error" in result:
                raise RuntimeError(f"{name}, {way}: {result['error']}")
            models[name][way][start] = result["seconds"]
    return models


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.steps.startup", description=__doc__)
    parser.add_argument("--json", type=pathlib.Path, default=saved.RESULTS / "startup.json")
    args = parser.parse_args()
    harness.require_gpu()
    run = harness.machine(()) | {"models": seconds(MODELS)}
    saved.save(args.json, run)
    print(report.startup_table(run))


if __name__ == "__main__":
    main()
