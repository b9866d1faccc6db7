"""The norms beside flax, on any card or with `JAXKERN_ARCH` set: `python -m benchmarks.ops.cards NAME`."""

import argparse
import os
import pathlib

from benchmarks import harness, report, saved
from benchmarks.ops import norms, rope, runner
from benchmarks.ops.case import Case

WIDTHS = [width for width in norms.WIDTHS if width >= 128]


def cases() -> list[Case]:
    variants = [(op, dtype) for op in ("layer_norm", "rms_norm") for dtype in ("bfloat16", "float32")]
    variants += [(op, "bfloat16") for op in ("add_layer_norm", "add_rms_norm")]
    found: list[Case] = [rope.Rope("rms_norm_rope", shape, with_torch=False) for shape in rope.SHAPES]
    return found + [norms.filling(op, width, dtype, with_torch=False) for op, dtype in variants for width in WIDTHS]


def odd_cases() -> list[Case]:
    return [norms.filling(op, width) for op in ("layer_norm", "rms_norm") for width in norms.ODD_WIDTHS]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.ops.cards", description=__doc__)
    parser.add_argument("name", help="of the file in benchmarks/results/, such as h200")
    parser.add_argument("--json", type=pathlib.Path, help="another file to write")
    parser.add_argument("--odd", action="store_true", help="time odd widths instead, and beside PyTorch and Liger too")
    args = parser.parse_args()
    harness.require_gpu()
    for run in runner.run(odd_cases() if args.odd else cases(), os.cpu_count() or 1):
        saved.save(args.json or saved.RESULTS / f"{args.name}.json", run)
    print(report.machine(run), (report.every_op_table if args.odd else report.card_table)(run), sep="\n\n")
    runner.exit_if_ours_failed(run)


if __name__ == "__main__":
    main()
