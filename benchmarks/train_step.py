"""Whole train steps of six ordinary models, stock and with `accelerate`: `python -m benchmarks.train_step`."""

import argparse
import functools
import json
import math
import pathlib
from typing import Any

import jax
import optax
from flax.training import train_state

import jaxkern as jk
import jaxkern.linen
from benchmarks import by_hand, harness, ordinary, report, saved, steps
from benchmarks.case import installed
from jaxkern import optim

HAND_TUNED = {f"hand-tuned {way}": way for way in ("stock", "imports", "fused")}
SAME_OPTIONS = ("stock", "accelerate")


def create(model: Any, way: str) -> Any:
    optimizers, states = (optax, train_state) if way == "stock" else (optim, jaxkern.linen)
    tx = optimizers.chain(optax.clip_by_global_norm(1.0), optimizers.adamw(3e-4))
    params = model.init(jax.random.key(0, impl="rbg"), jax.tree.map(lambda x: x[:1], model.batch()))
    return states.TrainState.create(apply_fn=model.apply, params=params, tx=tx)


def step(way: str, state: Any, batch: Any) -> tuple[Any, jax.Array]:
    """`way` is "stock", "accelerate", or a precision for that."""
    precision: Any = None if way in SAME_OPTIONS else way
    loss_fn = state.apply_fn if way == "stock" else jk.accelerate(state.apply_fn, precision=precision)
    loss, grads = jax.value_and_grad(loss_fn)(state.params, batch)
    return state.apply_gradients(grads=grads), loss


def prepare(name: str, way: str, merge_products: bool) -> steps.Measure:
    model = ordinary.MODELS[name]
    if way in HAND_TUNED:
        return by_hand.prepare(name, HAND_TUNED[way], merge_products)
    if way == "torch.compile":
        from benchmarks import torch_step

        return torch_step.prepare(model)
    options = steps.options(getattr(model, "vocabulary", 0), merge_products)
    return steps.prepare(functools.partial(create, model, way), functools.partial(step, way), model.batch(), options)


def jobs_for(name: str, earlier: saved.Run) -> list[tuple[str, str, bool]]:
    """The ways that have a choice run with XLA's merging of products off and on, or as in the `earlier` results."""
    ways = [*SAME_OPTIONS, *(HAND_TUNED if name in by_hand.MODELS else ())]
    ways += ["torch.compile"] * (name == "Qwen3-0.6B" and installed("torch"))

    def choices(way: str) -> list[bool]:
        if way not in (*SAME_OPTIONS, "hand-tuned stock"):
            return [False]
        return [earlier[way]["merged_products"]] if way in earlier else [False, True]

    return [(name, way, merge_products) for way in ways for merge_products in choices(way)]


def with_stocks_options(results: dict[tuple[str, bool], dict[str, Any]]) -> dict[str, Any]:
    """One result for each way. Each baseline gets its faster options, and `accelerate` gets stock's."""

    def fastest(way: str) -> bool:
        return min((each.get("ms", math.inf), key[1]) for key, each in results.items() if key[0] == way)[1]

    merged = {way: fastest("stock" if way in SAME_OPTIONS else way) for way, _ in results}
    return {way: results[way, choice] | {"merged_products": choice} for way, choice in merged.items()}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.train_step", description=__doc__)
    parser.add_argument("model", nargs="?", default="", help="part of a name; the other models' results are kept")
    parser.add_argument("--json", type=pathlib.Path, default=saved.RESULTS / "train_step.json")
    parser.add_argument("--saved-options", action="store_true", help="run only the XLA options that won the saved run")
    args = parser.parse_args()
    names = [name for name in ordinary.MODELS if args.model in name]
    if not names:
        parser.error(f"no model's name has {args.model!r}; they are {', '.join(map(repr, ordinary.MODELS))}")
    harness.require_gpu()
    models = json.loads(args.json.read_text())["models"] if args.model and args.json.exists() else {}
    run = harness.machine() | {"models": models}
    earlier = saved.load()["train_step"]["models"] if args.saved_options else {}
    for group in [names] if earlier else (names[:3], names[3:]):  # At most 19 processes compile at once.
        jobs = [job for name in group for job in jobs_for(name, earlier.get(name, {}))]
        results = dict(zip(jobs, harness.in_turns(prepare, jobs), strict=True))
        for name in group:
            models[name] = with_stocks_options({job[1:]: each for job, each in results.items() if job[0] == name})
        saved.save(args.json, run)
    print(report.step_tables(run))


if __name__ == "__main__":
    main()
