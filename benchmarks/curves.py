"""The example's loss curves, on jaxkern and on stock: `python -m benchmarks.curves`.

Without a GPU it trains the example's small model on the references. `--float8 TEXT` compares fp8 with bfloat16 instead.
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
FLOAT8_MODEL = ["--width", "1024", "--layers", "4", "--batch", "16", "--steps", "3000"]
FLOAT8_RUNS = {
    f"{name}, seed {seed}": [*FLOAT8_MODEL, "--precision", name, "--seed", seed]
    for seed in "01"
    for name in ("bfloat16", "float8")
}


def losses(name: str, arguments: list[str], folder: pathlib.Path) -> list[float]:
    """Runs the example as a user does."""
    environment = os.environ | {
        "JAX_COMPILATION_CACHE_DIR": str(folder / "cache"),
        "XLA_FLAGS": f"--xla_gpu_enable_triton_gemm=false {os.environ.get('XLA_FLAGS', '')}",
    }
    if name in FLOAT8_RUNS:  # "auto" would leave layers of this width in bfloat16.
        environment["JAXKERN_BACKEND"] = "mosaic"
    log = folder / f"{name}.json"
    command = [sys.executable, "-m", "examples.train", "--steps", str(STEPS), "--log", str(log), *arguments]
    subprocess.run(command, env=environment, cwd=saved.ROOT, check=True)
    return [round(loss, 4) for loss in json.loads(log.read_text())["losses"]]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.curves", description=__doc__)
    parser.add_argument("--json", type=pathlib.Path, help="default: benchmarks/results/curves*.json")
    parser.add_argument("--float8", type=pathlib.Path, metavar="TEXT", help="a file of 20 MB or more; needs a GPU")
    args = parser.parse_args()
    on_gpu = harness.share_gpu()
    runs, default = RUNS, "curves.json" if on_gpu else "curves_cpu.json"
    if args.float8:
        harness.require_gpu()
        runs = {name: [*each, "--text", str(args.float8.resolve())] for name, each in FLOAT8_RUNS.items()}
        default = "curves_float8.json"
    path = args.json or saved.RESULTS / default
    run: dict[str, Any] = harness.machine() | {"losses": {}}
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(len(runs) if on_gpu else 3) as pool:
        for name, curve in zip(
            runs, pool.map(lambda name: losses(name, runs[name], pathlib.Path(folder)), runs), strict=True
        ):
            run["losses"][name] = curve
            saved.save(path, run)
    print((report.float8_curve_table if args.float8 else report.curve_table)(run))


if __name__ == "__main__":
    main()
