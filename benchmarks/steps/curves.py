"""The example's loss curves, on jaxkern and on stock: `python -m benchmarks.steps.curves`.

Without a GPU it trains the example's small model on the references.
"""

import argparse
import json
import os
import pathlib
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from benchmarks import harness, report, saved

STEPS = 500
RUNS = {
    "stock": ["--stock"],
    "jaxkern": [],
    "stock, another seed": ["--stock", "--seed", "1"],
    "jaxkern, bf16 with master weights": ["--weights", "master"],
    "jaxkern, bf16 by default": ["--weights", "stochastic"],
    "jaxkern, 8-bit moments": ["--moment-bits", "8"],
}


def losses(name: str, arguments: list[str], folder: pathlib.Path) -> list[float]:
    """Runs the example as a user does."""
    environment = os.environ | {
        "JAX_COMPILATION_CACHE_DIR": str(folder / "cache"),
        "XLA_FLAGS": f"--xla_gpu_enable_triton_gemm=false {os.environ.get('XLA_FLAGS', '')}",
    }
    log = folder / f"{name}.json"
    command = [sys.executable, "-m", "examples.train", "--steps", str(STEPS), "--log", str(log), *arguments]
    subprocess.run(command, env=environment, cwd=saved.ROOT, check=True)
    return [round(loss, 4) for loss in json.loads(log.read_text())["losses"]]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.steps.curves", description=__doc__)
    parser.add_argument("--json", type=pathlib.Path, help="default: benchmarks/results/curves*.json")
    args = parser.parse_args()
    on_gpu = harness.share_gpu()
    path = args.json or saved.RESULTS / ("curves.json" if on_gpu else "curves_cpu.json")
    run: dict[str, Any] = harness.machine() | {"losses": {}}
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(len(RUNS) if on_gpu else 3) as pool:
        for name, curve in zip(
            RUNS, pool.map(lambda name: losses(name, RUNS[name], pathlib.Path(folder)), RUNS), strict=True
        ):
            run["losses"][name] = curve
            saved.save(path, run)
    print(report.curve_table(run))


if __name__ == "__main__":
    main()
