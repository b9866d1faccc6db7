"""How long a train step takes to trace and compile, stock and accelerated: `python -m benchmarks.startup`.

Each start has a process and the machine to itself. The second of a pair finds the first's persistent cache.
"""

import argparse
import functools
import multiprocessing
import pathlib
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import jax

from benchmarks import harness, ordinary, report, saved, steps, train_step

MODELS = ("SmolLM2-135M", "Llama-3.2-1B")


def job(name: str, way: str) -> tuple[Callable[[], Any], Callable[..., Any], Any]:
    model = ordinary.MODELS[name]
    return functools.partial(train_step.create, model, way), functools.partial(train_step.step, way), model.batch()


def _start(make: Callable[[], Any], cache: str) -> float:
    jax.config.update("jax_compilation_cache_dir", cache)
    create, step, batch = make()
    state, started = jax.eval_shape(create), time.perf_counter()
    jax.jit(step, donate_argnums=0).lower(state, batch).compile(steps.COMPILER_OPTIONS | steps.UNTUNED)
    return round(time.perf_counter() - started, 1)


def seconds(make: Callable[[], Any]) -> dict[str, float]:
    """`make` is like `job` with its arguments bound."""
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as cache, ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool:
        return {start: pool.submit(_start, make, cache).result() for start in ("cold", "warm")}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.startup", description=__doc__)
    parser.add_argument("--json", type=pathlib.Path, default=saved.RESULTS / "startup.json")
    args = parser.parse_args()
    harness.require_gpu()
    ways = "stock", "accelerate"
    models = {name: {way: seconds(functools.partial(job, name, way)) for way in ways} for name in MODELS}
    run = harness.machine() | {"models": models}
    saved.save(args.json, run)
    print(report.startup_table(run))


if __name__ == "__main__":
    main()
