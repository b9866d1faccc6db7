"""One AdamW step on a tree, with donated buffers: alone, in a wrapper, on 16-bit weights, or with 8-bit moments."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

from benchmarks.ops.case import OURS, Case, Contender, compile_once, installed, random, to_torch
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
RATE, DECAY, MICROBATCHES = 0.1, 0.1, 4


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


@dataclasses.dataclass(frozen=True)
class Recipe(Adam):
    """Clipped AdamW in a wrapper. A run of `MultiSteps` is one whole cycle."""

    wrapper: str = "partition"
    clip: bool = True
    op = "adam_wrapped"

    @property
    def label(self) -> str:
        return f"{self.tree}, {self.wrapper}"

    @property
    def steps(self) -> int:
        return MICROBATCHES if self.wrapper == "MultiSteps" else 1

    @property
    def bytes(self) -> int:
        # Accumulating moves 12 bytes a parameter on each microbatch.
        return super().bytes + (12 * self.steps if self.steps > 1 else 0) * sum(map(math.prod, TREES[self.tree]))

    def contenders(self) -> dict[str, Contender]:
        ways = {OURS: (optim, optim), "optax": (optax, optax), "our Adam in optax's": (optax, optim)}
        return {name: stepping(self.build(*libraries), self.steps) for name, libraries in ways.items()}

    def build(self, wrappers: Any, adams: Any) -> Any:
        def adamw(rate: Any) -> Any:
            return adams.adamw(rate, weight_decay=DECAY)

        def clipped(tx: Any) -> Any:
            return wrappers.chain(optax.clip_by_global_norm(1.0), tx)

        if self.wrapper == "unwrapped":
            return clipped(adamw(RATE))
        if self.wrapper == "partition":
            labels = ["matrices" if len(shape) > 1 else "vectors" for shape in TREES[self.tree]]
            return clipped(wrappers.partition({"matrices": adamw(RATE), "vectors": adamw(RATE)}, labels))
        if self.wrapper == "inject_hyperparams":
            return wrappers.inject_hyperparams(lambda rate: clipped(adamw(rate)))(RATE)
        return getattr(wrappers, self.wrapper)(clipped(adamw(RATE)), MICROBATCHES)


@dataclasses.dataclass(frozen=True)
class SixteenBits(Adam):
    """The default step on 16-bit parameters and gradients, which rounds stochastically. optax's does not."""

    dtype: str = "bfloat16"
    op = "adam_16_bits"
    tolerance = 4e-3

    @property
    def label(self) -> str:
        return f"{super().label}, {self.dtype}"

    @property
    def bytes(self) -> int:
        return ((14 if self.dtype == "bfloat16" else 18) + 2 * self.clip) * sum(map(math.prod, TREES[self.tree]))

    def inputs(self) -> Any:
        return optax.tree.cast(super().inputs(), self.dtype)

    def expected(self, inputs: Any) -> Sequence[jax.Array]:
        return super().expected(optax.tree.cast(inputs, jnp.float32))

    def contenders(self) -> dict[str, Contender]:
        def clipped(wrappers: Any, adams: Any) -> Contender:
            adamw = adams.adamw(RATE, weight_decay=DECAY)
            return stepping(wrappers.chain(*[optax.clip_by_global_norm(1.0)] * self.clip, adamw))

        found = {OURS: clipped(optim, optim)}
        if self.dtype == "float16":  # optax's moments underflow there.
            return found
        return found | {"optax": clipped(optax, optax), "our Adam in optax's": clipped(optax, optim)}


@dataclasses.dataclass(frozen=True)
class EightBits(Adam):
    """A first step does not depend on how its moments are stored, so the check is the same."""

    op = "adam_8_bits"

    @property
    def bytes(self) -> int:
        params = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in TREES[self.tree]]
        state = jax.tree.leaves(jax.eval_shape(optim.adam(RATE, moment_bits=8).init, params))
        return 12 * sum(x.size for x in params) + 2 * sum(x.size * x.dtype.itemsize for x in state)

    def contenders(self) -> dict[str, Contender]:
        ways = {OURS: 8, "our float32": None}
        return {name: stepping(optim.adamw(RATE, weight_decay=DECAY, moment_bits=bits)) for name, bits in ways.items()}


def donating_step(tx: optax.GradientTransformation) -> Any:
    """Takes the donated arguments in the order of the results, so that each array is paired with itself."""
    return jax.jit(lambda params, state, grads: optim.step(tx, grads, state, params), donate_argnums=(0, 1))


def stepping(tx: optax.GradientTransformation, steps: int = 1) -> Contender:
    facts: dict[str, float] = {}
    step = compile_once(donating_step(tx), facts)

    def bind(inputs: Any) -> Callable[[], Sequence[Any]]:
        params, grads = [x.copy() for x in inputs[0]], inputs[1]
        state = tx.init(params)

        def run() -> Sequence[Any]:
            nonlocal params, state
            for _ in range(steps):
                params, state = step(params, state, grads)
            return _sample(params)

        return run

    return Contender(bind, facts)


def _sample(leaves: Sequence[Any]) -> list[Any]:
    return [*leaves[:16], leaves[-1]]


def cases(op: str) -> list[Case]:
    models = ("GPT-2 124M", "Llama-shaped 362M")
    if op == "adam_wrapped":
        wrappers = ("unwrapped", "partition", "inject_hyperparams", "apply_if_finite", "MultiSteps")
        return [Recipe(tree, wrapper=wrapper) for tree in models for wrapper in wrappers]
    if op == "adam_16_bits":
        return [SixteenBits(tree, **way) for tree in models for way in ({}, {"clip": True}, {"dtype": "float16"})]
    if op == "adam_8_bits":
        return [EightBits(tree) for tree in models]
    found: list[Case] = [Adam(tree) for tree in reversed(TREES)]
    found += [Adam(tree, clip=True) for tree in models]
    return found + [Adam(tree, two_passes=True) for tree in ("one leaf of 128M", "GPT-2 124M", "200 leaves of 16384")]
