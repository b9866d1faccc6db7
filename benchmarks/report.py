"""Turns saved results into the tables and charts of the docs: `python -m benchmarks.report`."""

import re
from collections.abc import Iterable, Sequence

import numpy as np

from benchmarks.ops.case import OURS
from benchmarks.saved import RESULTS, ROOT, Run, case_of, load, percent_of_copy

PAGES = (ROOT / "docs/performance.md", RESULTS / "ops.md", RESULTS / "steps.md")
_STOCK = ("flax", "optax", "stock JAX", "stock JAX, rotate_half", "reference")
_PYTORCH = ("PyTorch", "PyTorch fused", "torch.compile", "Liger", "FlexAttention")
# The manual's rows: a title, and the case's file, op and label.
_SUMMARY = {
    "LayerNorm, width 4096": ("ops", "layer_norm", "16384 x 4096 bfloat16"),
    "RMSNorm, width 4096": ("ops", "rms_norm", "16384 x 4096 bfloat16"),
    "RoPE": ("ops", "rope", "4 x 4096 x 32 x 128"),
    "RMSNorm and RoPE": ("ops", "rms_norm_rope", "4 x 4096 x 32 x 128"),
    "AdamW, GPT-2": ("adam", "adam", "GPT-2 124M"),
    "AdamW, clipped": ("adam", "adam", "GPT-2 124M, clipped"),
    "Cross-entropy": ("ops", "cross_entropy", "1047 x 128256"),
    "KL divergence": ("distributions", "kl_divergence", "884 x 151936"),
    "Attention, causal": ("attention", "", "Causal, 4 x 2048 x 16 / 8 x 128"),
    "Attention, packed documents": ("attention", "", "Packed documents, 2 x 4096 x 16 / 4 x 128"),
    "Gated MLP, width 1024": ("products", "gated_mlp", "8192 x 1024 x 3072"),
    "Linear loss, width 1024": ("products", "linear_cross_entropy", "8192 x 1024 x 151936"),
}


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---", *["--:"] * (len(header) - 1)], *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def machine(run: Run) -> str:
    copy = f", copy speed {run['copy_gb_per_s']:,.0f} GB/s" if "copy_gb_per_s" in run else ""
    return f"{run['card']}{copy}; {', '.join(f'{name} {version}' for name, version in run['versions'].items())}."


def op_table(run: Run, op: str) -> str:
    """Our time and share of copy speed, and how many times as long each peer takes."""
    cases = [case for case in run["cases"] if case["op"] == op]
    peers = list(dict.fromkeys(name for case in cases for name in case["contenders"] if name != OURS))

    def row(case: Run) -> list[str]:
        ours = case["contenders"][OURS]
        if "error" in ours:
            return [case["label"], ours["error"], *[""] * (len(peers) + 1)]
        results = [case["contenders"].get(name) for name in peers]
        ratios = [
            "" if not each else f"{each['us'] / ours['us']:.2f}x" if "us" in each else "fails" for each in results
        ]
        return [case["label"], f"{ours['us']:.1f}", f"{percent_of_copy(run, case, OURS):.1f}%", *ratios]

    return table([op, "µs", "of copy speed", *peers], map(row, cases))


def every_op_table(run: Run) -> str:
    ops = dict.fromkeys(case["op"] for case in run["cases"])
    return "\n\n".join(op_table(run, op) for op in ops)


def card_table(run: Run) -> str:
    """For each op and dtype, the range over the widths, and the shape with the lowest share of copy speed."""
    groups: dict[str, list[Run]] = {}
    for case in run["cases"]:
        groups.setdefault(case["op"] + ", float32" * case["label"].endswith("float32"), []).append(case)

    def row(name: str, cases: list[Run]) -> list[str]:
        if any("error" in each for case in cases for each in case["contenders"].values()):
            return [name, "fails", "", ""]
        shares = {case["label"]: percent_of_copy(run, case, OURS) or 0 for case in cases}
        times = [{peer: each["us"] for peer, each in case["contenders"].items()} for case in cases]
        gains = [min(us for peer, us in each.items() if peer != OURS) / each[OURS] for each in times]
        lowest = min(shares, key=shares.__getitem__).removesuffix(" bfloat16").removesuffix(" float32")
        share = f"{min(shares.values()):.1f} to {max(shares.values()):.1f}%"
        return [name, share, lowest, f"{min(gains):.2f} to {max(gains):.2f}x"]

    return table(["op", "of copy speed", "lowest at", "stock JAX"], (row(*each) for each in groups.items()))


def summary_table(runs: dict[str, Run]) -> str:
    """A few cases, each beside the fastest of stock JAX's spellings and of PyTorch's."""

    def row(title: str, file: str, op: str, label: str) -> list[str]:
        run, share = runs[file], ""
        if "cases" in run:
            case = case_of(run, op, label)
            contenders, share = case["contenders"], f"{percent_of_copy(run, case, OURS):.0f}%"
        else:
            contenders = (run["ops"][op] if op else run["jobs"])[label]
        times = {name: each.get("us") or each.get("ms", np.inf) for name, each in contenders.items()}
        ratios = (min(times.get(name, np.inf) for name in names) / times[OURS] for names in (_STOCK, _PYTORCH))
        return [title, share, *(f"{each:.2f}x" for each in ratios)]

    header = ["", "of copy speed", "stock JAX", "PyTorch or Liger"]
    return table(header, (row(title, *place) for title, place in _SUMMARY.items()))


def offload_table(run: Run) -> str:
    def cells(each: Run) -> list[str]:
        if "error" in each:
            return [each["error"], ""]
        return [f"{each['ms']:.0f}", f"{each['gpu_bytes'] / 1e9:.2f}" if "gpu_bytes" in each else ""]

    header = [f"{run['parameters'] / 1e9:.2f}B parameters", "ms a step", "peak GPU memory, GB"]
    return table(header, ([name, *cells(each)] for name, each in run["contenders"].items()))


def memory_table(run: Run) -> str:
    def row(case: Run) -> list[str]:
        return [
            case["label"],
            *(f"{case['contenders'][name]['temporary_bytes'] / 1e6:.1f}" for name in (OURS, "stock JAX")),
        ]

    cases = [case for case in run["cases"] if case["op"] == "cross_entropy"]
    return table(["peak memory beyond logits and gradient, MB", OURS, "optax"], map(row, cases))


def _against(stock: Run, ours: Run) -> list[str]:
    """Both steps' times and peak memory, and our speed. A dagger marks a step whose losses were wrong."""

    def cell(each: Run) -> str:
        if "ms" not in each:
            return each["error"]
        return f"{each['ms']:.1f} ({each['peak_bytes'] / 1e9:.1f})" + "†" * ("error" in each)

    return [cell(stock), cell(ours), f"{stock['ms'] / ours['ms']:.2f}x" if "ms" in stock and "ms" in ours else ""]


def step_table(run: Run) -> str:
    """Each model's row, and one more if it has a setting of its own."""
    rows = (
        ["↳ own setting" if suffix else name, *_against(ways["stock" + suffix], ways["accelerate" + suffix])]
        for name, ways in run["models"].items()
        for suffix in ("", ", own setting")
        if "stock" + suffix in ways
    )
    return table(["ms (GB)", "stock", "accelerate", "speed"], rows)


def precision_table(run: Run) -> str:
    rows = (
        [f"{name}, {way}", *_against(ways["stock"], each)[1:]]
        for name, ways in run["models"].items()
        for way, each in ways.items()
    )
    return table(["", "ms (GB)", "speed"], rows)


def finetune_table(run: Run) -> str:
    def row(name: str, ways: Run) -> list[str]:
        stock, ours = ways["stock"], ways["accelerate"]
        if "error" in stock or "error" in ours:
            return [name, stock.get("error", ""), ours.get("error", ""), "", ""]
        gap = np.abs(np.subtract(stock["losses"], ours["losses"])).max()
        return [name, f"{stock['ms']:.0f}", f"{ours['ms']:.0f}", f"{stock['ms'] / ours['ms']:.2f}x", f"{gap:.3f}"]

    header = ["ms an update", "stock", "accelerate", "speed", "largest gap in loss"]
    return table(header, (row(*each) for each in run["models"].items()))


def product_tables(run: Run) -> str:
    """For each op, our time and how many times as long each peer takes. For the loss, the temporaries too."""

    def cell(each: Run | None, ours: Run, with_memory: bool) -> str:
        if not each or "ms" not in each or "ms" not in ours:
            return "fails" if each else ""
        time = f"{each['ms']:.3g} ms" if each is ours else f"{each['ms'] / ours['ms']:.2f}x"
        return time + f", {each['temporary_bytes'] / 1e9:.2f} GB" * with_memory

    def of(op: str, jobs: Run) -> str:
        names, with_memory = list(dict.fromkeys(name for job in jobs.values() for name in job)), "entropy" in op
        rows = (
            [label, *(cell(job.get(name), job[OURS], with_memory) for name in names)] for label, job in jobs.items()
        )
        return table([op, *names], rows)

    return "\n\n".join(of(*each) for each in run["ops"].items())


def attention_table(run: Run) -> str:
    """Each contender's time, and the temporaries of ours by flags."""
    names = list(dict.fromkeys(name for job in run["jobs"].values() for name in job))

    def row(label: str, job: Run) -> list[str]:
        times = (
            "" if name not in job else f"{job[name]['us']:.0f}" if "us" in job[name] else "fails" for name in names
        )
        temporaries = job.get(f"{OURS}, by flags", {}).get("temporary_bytes")
        return [label, *times, f"{temporaries / 1e6:.0f}" if temporaries else ""]

    return table(["µs", *names, "temporaries, MB"], (row(*each) for each in run["jobs"].items()))


def rewrite_table(run: Run) -> str:
    def row(layers: str, each: Run) -> list[str]:
        extra = each["accelerate"] - each["stock"]
        return [layers, f"{each['stock']:.2f}", f"{each['accelerate']:.2f}", f"{extra / int(layers) * 1e3:.0f}"]

    header = ["layers", "stock, s", "accelerate, s", "more for each layer, ms"]
    return table(header, (row(*each) for each in run["seconds"].items()))


def startup_table(run: Run) -> str:
    def row(name: str, ways: Run) -> list[str]:
        return [name, *(f"{ways[way][start]:.1f}" for start in ("cold", "warm") for way in ("stock", "accelerate"))]

    header = ["seconds", "cold, stock", "cold, accelerate", "warm, stock", "warm, accelerate"]
    return table(header, (row(*each) for each in run["models"].items()))


def curve_table(run: Run) -> str:
    """How far each run is from the stock one, in means over 25 steps."""
    means = {name: np.reshape(losses, (-1, 25)).mean(axis=1) for name, losses in run["losses"].items()}
    rows = ([name, f"{each[-1]:.3f}", f"{np.abs(each - means['stock']).max():.3f}"] for name, each in means.items())
    return table(["examples/train.py", "final loss", "largest gap to stock"], rows)


def float8_curve_table(run: Run) -> str:
    """Means over the seeds. The runs of a seed get the same weights and batches, so their gaps are taken in pairs."""
    last = 250 // run["mean_over"]
    finals = {
        way: np.array([(np.mean(each["losses"][-last:]), each["held_out"]) for each in seeds]).T
        for way, seeds in run["ways"].items()
    }

    def row(way: str) -> Iterable[str]:
        yield way
        for losses, baseline in zip(finals[way], finals["bfloat16"], strict=True):
            gaps = losses - baseline
            yield f"{losses.mean():.4f} ± {losses.std(ddof=1):.4f}"
            yield f"{gaps.mean():+.4f} ± {gaps.std(ddof=1):.4f}" if way != "bfloat16" else ""

    return table(["", "training loss", "gap", "held-out loss", "gap"], ([*row(way)] for way in finals))


def main() -> None:
    from benchmarks.charts import draw  # Only here, so that timing needs no matplotlib.

    runs = load()
    draw(runs)
    for page in PAGES:
        page.write_text(fill(page.read_text(), runs))


def fill(page: str, runs: dict[str, Run]) -> str:
    """Rewrites what stands between `<!-- RESULTS_FILE SECTION ... -->` and `<!-- end -->`."""

    def section(match: re.Match[str]) -> str:
        name, *parts = match[2].split()
        special = {
            "machine": machine,
            "every_op": every_op_table,
            "card": card_table,
            "summary": lambda _: summary_table(runs),
            "offload": offload_table,
            "memory": memory_table,
            "steps": step_table,
            "precision": precision_table,
            "finetune": finetune_table,
            "products": product_tables,
            "attention": attention_table,
            "rewrite": rewrite_table,
            "startup": startup_table,
            "curves": curve_table,
            "float8_curves": float8_curve_table,
        }
        texts = [special[part](runs[name]) if part in special else op_table(runs[name], part) for part in parts]
        return f"{match[1]}\n" + "\n\n".join(texts) + "\n<!-- end -->"

    return re.sub(r"(<!-- (?!end)(.*?) -->).*?<!-- end -->", section, page, flags=re.DOTALL)


if __name__ == "__main__":
    main()
