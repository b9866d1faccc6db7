"""Times jaxkern's ops beside stock JAX, PyTorch, torch.compile and Liger, each where it is installed."""

import argparse
import math
import os
import pathlib
import sys

from benchmarks import harness, report, saved
from benchmarks.ops import adam, distributions, experts, modulated, norms, quantize, rope, rows, runner

OPS = {
    **dict.fromkeys(("adam", "adam_wrapped", "adam_16_bits", "adam_8_bits"), adam.cases),
    **dict.fromkeys(("layer_norm", "rms_norm", "add_layer_norm", "add_rms_norm", "wrappers"), norms.cases),
    **dict.fromkeys(("gated_norm", "norm_shard"), modulated.cases),
    **dict.fromkeys(("rope", "apply_rope", "rms_norm_rope", "mrope", "token_tables"), rope.cases),
    **dict.fromkeys((*rows.WIDTHS, "dequantize_awq"), rows.cases),
    **dict.fromkeys(distributions.OPS, distributions.cases),
    "ragged_dot": experts.cases,
    "quantize": quantize.cases,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.ops", description=__doc__)
    parser.add_argument("ops", nargs="*", metavar="op", help=f"any of {', '.join(OPS)}; all by default")
    parser.add_argument(
        "--json", type=pathlib.Path, help="default: benchmarks/results/ops.json, or OP.json for some ops"
    )
    parser.add_argument("--jobs", type=int, default=min(os.cpu_count() or 1, 14), help="processes that compile")
    parser.add_argument("--seconds", type=float, default=math.inf, help="leave out small cases not begun by then")
    args = parser.parse_args()
    if unknown := [op for op in args.ops if op not in OPS]:
        parser.error(f"unknown op {unknown[0]!r}; choose from {', '.join(OPS)}")
    harness.require_gpu()

    ops = list(dict.fromkeys(args.ops or OPS))
    run = None
    for run in runner.run([case for op in ops for case in OPS[op](op)], max(args.jobs, 1), args.seconds):
        saved.save(args.json or saved.RESULTS / f"{'-'.join(args.ops) or 'ops'}.json", run)
    if run is None:
        sys.exit(f"No case was begun within --seconds {args.seconds:g}.")
    print(report.machine(run), *(report.op_table(run, op) for op in ops), sep="\n\n")
    runner.exit_if_ours_failed(run)


if __name__ == "__main__":
    main()
