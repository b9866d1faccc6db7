"""One AdamW step on a tree of float32 leaves, with donated buffers."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

from benchmarks.case import OURS, Case, Contender, compile_once, installed, random, to_torch
from jaxkern import optim

_GPT2_LAYER = [(768,)] * 6 + [(768, 2304), (2304,), (768, 768), (768, 3072), (3072,), (3072, 768)]
_LLAMA_LAYER = [(960,)] * 2 + [(960, 960), (960, 320)] * 2 + [(960, 2560)] * 2 + [(2560, 960)]
TREES: dict[str, list[Any]] = {
    "one leaf of 128M": [(1 << 27,)],
    "GPT-2 124M": [(50257, 768), (1024, 768), (768,), (768,), *_GPT2_LAYER * 12],
    "Llama-shaped 362M": [(49152, 960), (960,), *_LLAMA_LAYER * 32],
    "200 leaves of 16384": [(16384,)] * 200,
    "1000 leaves of 4096 to 11264": [(4096 + 1024 * (i % 8),) for i in range(1000)],
}
RATE, DECAY = 0.1, 0.1


@dataclasses.dataclass(frozen=True)
class Adam(Case):
    """`two_passes` times `tx.update` and `optax.apply_updates` in place of `optim.step`."""

    tree: str
    clip: bool = False
    two_passes: bool = False
    op = "adam"
    tolerance = 2e-6

    @property
    def needs_memory(self) -> bool:
        return self.bytes > 1 << 30

    @property
    def label(self) -> str:
        return self.tree + ", clipped" * self.clip + ", update + apply_updates" * self.two_passes

    @property
    def bytes(self) -> int:
        return (32 if self.clip else 28) * sum(map(math.prod, TREES[self.tree]))

    def inputs(self) -> Any:
        return [[random(2 * i + j, shape, jnp.float32) for i, shape in enumerate(TREES[self.tree])] for j in (0, 1)]

    def expected(self, inputs: Any) -> Sequence[jax.Array]:
        params, grads = inputs
        scale = 1 / math.sqrt(sum(float(jnp.vdot(g, g, precision="highest")) for g in grads)) if self.clip else 1
        first_step = jax.jit(lambda p, g: p - RATE * (g * scale / (jnp.abs(g * scale) + 1e-8) + DECAY * p))
        return list(map(first_step, _sample(params), _sample(grads)))

    def contenders(self) -> dict[str, Contender]:
        ours = optim.adamw(RATE, weight_decay=DECAY, max_grad_norm=1.0 if self.clip else None)
        stock = optax.chain(*[optax.clip_by_global_norm(1.0)] * self.clip, optax.adamw(RATE, weight_decay=DECAY))
        found = {OURS: stepping(optax.chain(ours) if self.two_passes else ours), "optax": stepping(stock)}
        return found | (
            {"PyTorch fused": Contender(self._bind_torch)} if installed("torch") and not self.two_passes else {}
        )

    def _bind_torch(self, inputs: Any) -> Callable[[], Sequence[Any]]:
        import torch

        params, grads = jax.tree.map(to_torch, inputs)
        for param, grad in zip(params, grads, strict=True):
            param.grad = grad
        optimizer = torch.optim.AdamW(params, RATE, weight_decay=DECAY, fused=True)

        def run() -> Sequence[Any]:
            if self.clip:
                torch.nn.utils.clip_grad_norm_(params, 1.0, foreach=True)
            optimizer.step()
            return _sample(params)

        return run


def donating_step(tx: optax.GradientTransformation) -> Any:
    """Takes the donated arguments in the order of the results, so that each array is paired with itself."""
    return jax.jit(lambda params, state, grads: optim.step(tx, grads, state, params), donate_argnums=(0, 1))


def stepping(tx: optax.GradientTransformation) -> Contender:
    facts: dict[str, float] = {}
    step = compile_once(donating_step(tx), facts)

    def bind(inputs: Any) -> Callable[[], Sequence[Any]]:
        params, grads = [x.copy() for x in inputs[0]], inputs[1]
        state = tx.init(params)

        def run() -> Sequence[Any]:
            nonlocal params, state
            params, state = step(params, state, grads)
            return _sample(params)

        return run

    return Contender(bind, facts)


def _sample(leaves: Sequence[Any]) -> list[Any]:
    return [*leaves[:16], leaves[-1]]


def cases(op: str) -> list[Case]:
    found: list[Case] = [Adam(tree) for tree in reversed(TREES)]
    found += [Adam(tree, clip=True) for tree in ("GPT-2 124M", "Llama-shaped 362M")]
    return found + [Adam(tree, two_passes=True) for tree in ("one leaf of 128M", "GPT-2 124M", "200 leaves of 16384")]
