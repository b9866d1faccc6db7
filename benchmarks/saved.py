"""The saved results in benchmarks/results/."""

import json
import pathlib
import shutil
import subprocess
from typing import Any

ROOT = pathlib.Path(__file__).parents[1]
RESULTS = ROOT / "benchmarks/results"

type Run = dict[str, Any]


def commit() -> str:
    """The checkout's commit, marked if the package differs from it. Empty without git or outside a clone."""

    def git(*args: str) -> str:
        return subprocess.run(["git", *args], cwd=ROOT, capture_output=True, text=True, check=False).stdout.strip()

    if not shutil.which("git"):
        return ""
    return git("rev-parse", "--short", "HEAD") + "-dirty" * bool(git("status", "--porcelain", "jaxkern"))


def save(path: pathlib.Path, run: Run) -> None:
    """Writes JSON with one case a line."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(run).replace('{"op"', '\n{"op"') + "\n")


def load() -> dict[str, Run]:
    """Every saved run, by its file's name."""
    return {path.stem: json.loads(path.read_text()) for path in sorted(RESULTS.glob("*.json"))}


def case_of(run: Run, op: str, label: str) -> Run:
    (case,) = (each for each in run["cases"] if (each["op"], each["label"]) == (op, label))
    return case


def percent_of_copy(run: Run, case: Run, name: str) -> float | None:
    """A contender's speed, in percent of the copy speed."""
    us = case["contenders"].get(name, {}).get("us")
    return us and case["bytes"] / us / run["copy_gb_per_s"] / 10
