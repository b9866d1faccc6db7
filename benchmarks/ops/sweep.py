"""Times the kernels over launch shapes, to fit each op's `plans.py`: `python -m benchmarks.ops.sweep --help`."""

import argparse
import dataclasses
import itertools
import os
import pathlib
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import harness, saved
from benchmarks.ops import runner
from benchmarks.ops.case import OURS, Case, Contender, in_jax, overwriting, random
from benchmarks.ops.norms import ARRAY_BYTES
from jaxkern._engines.rows.plan import Plan
from jaxkern._gpu.card import Target
from jaxkern._ops.norm import kernels as norm
from jaxkern._ops.norm import reference as norm_reference
from jaxkern._ops.reduce import kernels as reduce
from jaxkern._ops.rope import angles, rotation
from jaxkern._ops.rope import kernels as rope
from jaxkern._ops.rope.config import RopeConfig, frequencies
from jaxkern._ops.softmax import kernels as softmax
from jaxkern._ops.softmax import loss_kernels as loss
from jaxkern._ops.softmax import reference as loss_reference

NORMS = ("layer_norm", "rms_norm", "add_layer_norm", "add_rms_norm", "gated_layer_norm")
ON_CHIP = (*NORMS, "softmax", "rope", "rope_in_place", "rms_norm_rope")
SPLIT = ("cross_entropy", "argmax", "row_sum", "col_sum")


@dataclasses.dataclass(frozen=True)
class Sweep(Case):
    """One kernel under several plans. In `operands`, a shape and dtype stands for a random array."""

    op: str
    label: str = ""
    kernel: Any = None
    operands: Any = None
    plans: tuple[Plan, ...] = ()

    @property
    def bytes(self) -> int:
        arrays = jax.tree.leaves([self.operands, jax.eval_shape(self.kernel.reference, self.operands)])
        return sum(x.size * x.dtype.itemsize for x in arrays)

    def inputs(self) -> Any:
        leaves, tree = jax.tree.flatten(self.operands)
        arrays = [
            random(i, x.shape, x.dtype) if isinstance(x, jax.ShapeDtypeStruct) else x for i, x in enumerate(leaves)
        ]
        return [jax.device_put(jax.tree.unflatten(tree, arrays))]

    def expected(self, inputs: Any) -> Sequence[jax.Array]:
        return jax.tree.leaves(jax.jit(self.kernel.reference)(*inputs))

    def contenders(self) -> dict[str, Contender]:
        def planned(plan: Plan) -> Contender:
            def call(operands: Any) -> list[jax.Array]:
                return jax.tree.leaves(dataclasses.replace(self.kernel, plan=plan)("mosaic", operands))

            return overwriting(call, 1) if self.kernel.in_place else in_jax(call)

        return {f"{OURS} {dataclasses.astuple(plan)}": planned(plan) for plan in self.plans}


def kernels(op: str, width: int, dtype: str) -> dict[str, tuple[Any, Any]]:
    """Each of the op's kernels, with its operands."""
    x = jax.ShapeDtypeStruct((ARRAY_BYTES // jnp.dtype(dtype).itemsize // width, width), jnp.dtype(dtype))
    vector = jax.ShapeDtypeStruct((width,), jnp.float32)
    if op in NORMS:
        centre, residual = op.endswith("layer_norm"), x if op.startswith(("add_", "gated_")) else None
        gate, gated = (vector, x) if op.startswith("gated_") else (None, None)
        options = norm_reference.Options(centre=centre, epsilon=1e-6, scale_offset=0.0, dtype=x.dtype)
        operands = norm_reference.Operands(x, gated, scale=vector, bias=vector if centre else None, gate=gate)
        backward = norm.NormBackward(options, dtypes=jax.tree.map(jnp.result_type, operands))
        given = norm_reference.BackwardOperands(x, dy=x, dtotal=residual, scale=vector, gate=gate, gated=gated)
        return {"forward": (norm.Norm(options), operands._replace(residual=residual)), "backward": (backward, given)}
    if op == "softmax":
        forward = softmax.Softmax(log=False)
        return {"forward": (forward, x), "backward": (softmax.SoftmaxBackward(forward), softmax.BackwardOperands(x, x))}
    if op == "cross_entropy":
        labels, classes, ones = (
            np.zeros(len(x), np.int32),
            np.arange(width, dtype=np.int32),
            np.ones(len(x), np.float32),
        )
        plain = loss_reference.Loss()
        per_row = loss.PerRow(labels, largest=ones, dtotal=ones, dpicked=ones)
        return {
            "forward": (loss.CrossEntropy(plain), loss_reference.Operands(x, labels, classes)),
            "backward": (loss.CrossEntropyBackward(plain), loss.BackwardOperands(x, classes, None, per_row)),
        }
    if op == "rope":
        return {"half-split": _rotation(x, 1, in_place=False)}
    if op == "rms_norm_rope":
        plain, heads = _rotation(x, 1, in_place=False)
        normed = dataclasses.replace(plain.options, norm=norm_reference.Options(False, 1e-6, 0.0, x.dtype))
        return {
            "forward": (rope.Rotate(normed), heads._replace(scale=vector)),
            "backward": (
                rope.NormRotateBackward(normed),
                rope.BackwardOperands(heads.x, heads.x, vector, heads.angles),
            ),
        }
    if op == "rope_in_place":
        return {f"of {width * parts}, turning": _rotation(x, parts, in_place=True) for parts in (2, 4)}
    reductions = {"argmax": reduce.Argmax(), "row_sum": reduce.RowSum(x.dtype), "col_sum": reduce.ColumnSum(x.dtype)}
    return {"forward": (reductions[op], x)}


def _rotation(rows: jax.ShapeDtypeStruct, parts: int, *, in_place: bool) -> tuple[Any, Any]:
    """The kernel and its operands, for heads made of `parts` of these rows, of which the first turns."""
    count, width = rows.shape
    x = jax.ShapeDtypeStruct((count // (8 * parts), 8, width * parts), rows.dtype)
    units, radians = angles.split_frequencies(frequencies(RopeConfig(), width, None), np.float32)
    of_tokens = angles.Angles(np.arange(len(x), dtype=np.int32), units=units, radians=radians)
    kernel = rope.Rotate(rotation.Options(interleaved=False, reuse_input=in_place))
    return kernel, rotation.Operands(x, scale=None, angles=of_tokens)


def candidates(op: str, width: int, dtype: str, split: bool) -> Iterator[Plan]:
    width = width // 2 if "rope" in op else width
    card = Target.of(interpret=False).card
    for columns, elements, warpgroups in itertools.product((8, 16, 24, 32, 64), (16, 32, 48), (1, 4)):
        plan = Plan.fit(card, width, [dtype], columns=columns, elements=elements, warpgroups=warpgroups, split=split)
        yield from [plan, plan.persistent(6)]
        if op != "rope_in_place":  # It stages nothing.
            yield from (dataclasses.replace(plan.persistent(2), stages=n) for n in (1, 1.5, 2))
            yield plan.persistent(3)


def print_best(run: dict[str, Any], count: int) -> None:
    print(
        f"{run['card']}, copy speed {run['copy_gb_per_s']} GB/s. Plans: {[f.name for f in dataclasses.fields(Plan)]}."
    )
    for case in run["cases"]:
        timed = sorted((each["us"], name) for name, each in case["contenders"].items() if "us" in each)
        best = [f"{saved.percent_of_copy(run, case, name):.1f}%{name.removeprefix(OURS)}" for _, name in timed[:count]]
        print(f"{case['op']} {case['label']}: {', '.join(best)}; {len(case['contenders']) - len(timed)} failed")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.ops.sweep", description=__doc__)
    parser.add_argument("op", choices=[*ON_CHIP, *SPLIT])
    parser.add_argument("widths", type=int, nargs="+", help="of a row, or for RoPE of the part of a head that turns")
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--json", type=pathlib.Path, help="where to save every plan's time")
    args = parser.parse_args()
    harness.require_gpu()
    sweeps = []
    for width in args.widths:
        for name, (kernel, operands) in kernels(args.op, width, args.dtype).items():
            # A norm's backward pass can also split its rows, at the cost of a second pass.
            splits = (False, True) if isinstance(kernel, norm.NormBackward) and width > 65536 else (args.op in SPLIT,)
            plans = tuple(dict.fromkeys(plan for s in splits for plan in candidates(args.op, width, args.dtype, s)))
            sweeps.append(Sweep(args.op, f"{name} {width}", kernel, operands, plans))
    *_, run = runner.run(sweeps, os.cpu_count() or 1)
    print_best(run, 5)
    if args.json:
        saved.save(args.json, run)


if __name__ == "__main__":
    main()
