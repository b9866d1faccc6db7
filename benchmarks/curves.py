"""The example's loss curves and step time, on jaxkern and on stock: `python -m benchmarks.curves`.

Without a GPU it trains the example's small model on the references, and times nothing.
"""

import argparse
import json
import os
import pathlib
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks import harness, report, saved
from benchmarks.steps import COMPILER_OPTIONS
from examples import train

STEPS = 500
RUNS = {
    "stock": ["--stock"],
    "jaxkern": [],
    "stock, another seed": ["--stock", "--seed", "1"],
    "jaxkern, bf16 with master weights": ["--weights", "master"],
    "jaxkern, bf16 with stochastic rounding": ["--weights", "stochastic"],
    "jaxkern, 8-bit moments": ["--moment-bits", "8"],
}
TIMED = ("stock", "jaxkern")


def losses(name: str, folder: pathlib.Path) -> list[float]:
    """Runs the example as a user does."""
    environment = os.environ | {
        "JAX_COMPILATION_CACHE_DIR": str(folder / "cache"),
        "XLA_FLAGS": "--xla_gpu_enable_triton_gemm=false",
    }
    log = folder / f"{name}.json"
    command = [sys.executable, "-m", "examples.train", "--steps", str(STEPS), "--log", str(log), *RUNS[name]]
    subprocess.run(command, env=environment, cwd=saved.ROOT, check=True)
    return [round(loss, 4) for loss in json.loads(log.read_text())["losses"]]


def prepare(name: str) -> Callable[[], dict[str, Any]]:
    """Compiles the example's step, and returns the function that times it."""
    size, stock = train.LARGE, name == "stock"
    settings = argparse.Namespace(stock=stock, seed=0, steps=STEPS, weights="float32", moment_bits=None)
    state = jax.jit(lambda: train.create_state(size, settings))()
    count = size.batch * (size.context + 1)
    windows = jnp.asarray(train.read_text(None, count)[:count].reshape(size.batch, -1), jnp.int32)
    compiled = train.train_step.lower(state, windows, stock).compile(COMPILER_OPTIONS)

    def step() -> jax.Array:
        nonlocal state
        state, loss = compiled(state, windows)
        return loss

    return lambda: {"ms": harness.wall_ms(step, steps=20)}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.curves", description=__doc__)
    parser.add_argument("--json", type=pathlib.Path, help="default: benchmarks/results/curves.json or curves_cpu.json")
    args = parser.parse_args()
    on_gpu = harness.share_gpu()
    path = args.json or saved.RESULTS / ("curves.json" if on_gpu else "curves_cpu.json")
    run: dict[str, Any] = harness.machine() | {"step_ms": {}, "losses": {}}
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(len(RUNS) if on_gpu else 3) as pool:
        for name, curve in zip(RUNS, pool.map(lambda name: losses(name, pathlib.Path(folder)), RUNS), strict=True):
            run["losses"][name] = curve
            saved.save(path, run)
    if on_gpu:
        times = zip(TIMED, harness.in_turns(prepare, [(name,) for name in TIMED]), strict=True)
        run["step_ms"] = {name: result.get("ms", result.get("error")) for name, result in times}
        saved.save(path, run)
    print(report.curve_table(run))


if __name__ == "__main__":
    main()
