"""The charts in docs/."""

import pathlib

import matplotlib as mpl
import numpy as np
from matplotlib.figure import Figure

from benchmarks.ops.case import OURS
from benchmarks.saved import Run, percent_of_copy

HEADLINE = [
    ("layer_norm", "16384 x 4096 bfloat16", "LayerNorm\n4096 wide"),
    ("rms_norm", "65536 x 768 bfloat16", "RMSNorm\n768 wide"),
    ("rms_norm", "4096 x 16384 bfloat16", "RMSNorm\n16384 wide"),
    ("rope", "4 x 4096 x 32 x 128", "RoPE"),
    ("rms_norm_rope", "4 x 4096 x 32 x 128", "RMSNorm\nand RoPE"),
    ("cross_entropy", "1047 x 128256", "Cross-\nentropy"),
    ("adam", "GPT-2 124M, clipped", "AdamW,\nclipped"),
]
# Each bar's colour, and the contenders whose best it shows.
BARS = {
    OURS: ("#0072b2", [OURS]),
    "stock JAX, flax or optax": ("#999999", ["flax", "optax", "stock JAX", "stock JAX, rotate_half"]),
    "torch.compile or fused AdamW": ("#e69f00", ["torch.compile", "PyTorch fused"]),
    "Liger": ("#009e73", ["Liger"]),
}


def draw(runs: dict[str, Run], folder: pathlib.Path) -> None:
    with mpl.rc_context(
        {"svg.hashsalt": "jaxkern", "svg.fonttype": "none", "axes.spines.top": False, "axes.spines.right": False}
    ):
        for name, plot in (("steps", _steps), ("ops", _ops), ("curves", _curves), ("float8", _float8)):
            figure = Figure(figsize=(9, 3.6), layout="constrained")
            plot(figure, runs)
            figure.savefig(folder / f"{name}.svg", metadata={"Date": None})


def _steps(figure: Figure, runs: dict[str, Run]) -> None:
    models, (ours, _) = runs["train_step"]["models"], BARS[OURS]
    speed, memory = figure.subplots(1, 2, sharey=True)
    for offset, way, colour in ((-0.2, "stock", "#999999"), (0.2, "accelerate", ours)):
        places = np.arange(len(models)) + offset
        gains = [each["stock"]["ms"] / each[way]["ms"] for each in models.values()]
        bars = speed.barh(places, gains, 0.38, color=colour, label="stock flax and optax" if way == "stock" else OURS)
        speed.bar_label(bars, fmt="" if way == "stock" else "%.2fx", padding=2)
        peaks = [each[way]["peak_bytes"] / 1e9 for each in models.values()]
        memory.bar_label(memory.barh(places, peaks, 0.38, color=colour), fmt="%.1f", padding=2)
    speed.set_yticks(range(len(models)), list(models))
    speed.invert_yaxis()
    speed.set(xlabel=f"speed of a train step, on an {runs['train_step']['card']}", xmargin=0.12)
    memory.set(xlabel="peak memory, GB", xmargin=0.1)
    figure.legend(loc="outside upper center", ncols=2, frameon=False)


def _ops(figure: Figure, runs: dict[str, Run]) -> None:
    axes = figure.subplots()
    cases = {(case["op"], case["label"]): (run, case) for run in (runs["ops"], runs["adam"]) for case in run["cases"]}
    for i, (label, (colour, names)) in enumerate(BARS.items()):
        heights = [max(percent_of_copy(*cases[op, case], name) or 0 for name in names) for op, case, _ in HEADLINE]
        bars = axes.bar(np.arange(len(HEADLINE)) + 0.21 * (i - 1.5), heights, 0.2, color=colour, label=label)
        axes.bar_label(bars, [f"{height:.0f}" if height else "" for height in heights], fontsize=8)
    axes.set_xticks(range(len(HEADLINE)), [title for *_, title in HEADLINE])
    axes.set(ylabel=f"% of copy speed\n{runs['ops']['card']}", ylim=(0, 108))
    figure.legend(loc="outside upper center", ncols=len(BARS), frameon=False)


def _float8(figure: Figure, runs: dict[str, Run]) -> None:
    run, (curves, gaps) = runs["curves_float8"], figure.subplots(1, 2)
    losses = {way: np.array([each["losses"] for each in seeds]) for way, seeds in run["ways"].items()}
    baseline = losses.pop("bfloat16")
    steps = (np.arange(baseline.shape[1]) + 0.5) * run["mean_over"]
    for seed in range(2):
        curves.plot(steps, baseline[seed], "--", color=f"C{seed}", label=f"bfloat16, seed {seed}", linewidth=1.2)
        curves.plot(steps, losses["float8"][seed], color=f"C{seed}", label=f"float8, seed {seed}", linewidth=1.2)
    for i, (way, each) in enumerate(losses.items()):
        gaps.plot(steps, (each - baseline).mean(axis=0), color=f"C{i + 2}", label=way, linewidth=1.2)
    curves.set(title=run["card"], xlabel="step", ylabel=f"loss, mean over {run['mean_over']} steps", ylim=(0.85, 2))
    gaps.axhline(0, color="#999999", linewidth=0.8)
    gaps.set(title=f"gap to bfloat16, mean over {len(baseline)} seeds", xlabel="step")
    for axes in (curves, gaps):
        axes.legend(frameon=False, fontsize=9)


def _curves(figure: Figure, runs: dict[str, Run]) -> None:
    colours: dict[str, str] = {}
    for axes, run in zip(figure.subplots(1, 2), (runs["curves"], runs["curves_cpu"]), strict=True):
        for name, losses in run["losses"].items():
            means = np.reshape(losses, (-1, 5)).mean(axis=1)
            colour, style = colours.setdefault(name, f"C{len(colours)}"), "--" if name.startswith("stock") else "-"
            axes.plot(np.arange(len(means)) * 5 + 2, means, style, color=colour, label=name, linewidth=1.2)
        axes.set(title=run["card"], xlabel="step", ylabel="loss, mean over 5 steps")
        axes.legend(frameon=False, fontsize=9)
