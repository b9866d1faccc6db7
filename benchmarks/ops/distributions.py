"""The losses of GRPO, mixup and distillation on bfloat16 logits, forward plus backward. Targets get no gradient."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

import jaxkern as jk
from benchmarks.ops.case import OURS, Case, Contender, RowsCase, in_jax, installed, random, to_torch

OPS = ("entropy", "soft_labels", "kl_divergence")
_TEMPERATURE = 2.0

type Loss = Callable[[Any, Any], Any]  # Of the logits, and the labels or the targets.


def _stock_entropy(x: jax.Array, labels: jax.Array) -> jax.Array:
    log_p = jax.nn.log_softmax(x.astype(jnp.float32) / _TEMPERATURE)
    return -jnp.take_along_axis(log_p, labels[:, None], -1)[:, 0] - (jnp.exp(log_p) * log_p).sum(-1)


def _stock_divergence(x: jax.Array, target: jax.Array) -> jax.Array:
    x, target = (each.astype(jnp.float32) / _TEMPERATURE for each in (x, target))
    return optax.kl_divergence(jax.nn.log_softmax(x), jax.nn.softmax(target))


_OURS: dict[str, Loss] = {
    "entropy": lambda x, labels: sum(jk.cross_entropy(x, labels, temperature=_TEMPERATURE, return_entropy=True)),
    "soft_labels": jk.cross_entropy,
    "kl_divergence": lambda x, target: jk.kl_divergence(x, target, temperature=_TEMPERATURE),
}
_STOCK: dict[str, Loss] = {
    "entropy": _stock_entropy,
    "soft_labels": lambda x, target: optax.softmax_cross_entropy(x.astype(jnp.float32), target),
    "kl_divergence": _stock_divergence,
}


def _with_gradient(loss: Loss) -> Callable[..., list[jax.Array]]:
    def run(x: jax.Array, target: jax.Array) -> list[jax.Array]:
        losses, pullback = jax.vjp(lambda x: loss(x, target), x)
        losses, ones = jax.lax.optimization_barrier((losses, jnp.ones_like(losses)))
        return [losses, *pullback(ones)]

    return run


def _in_torch(loss: Loss) -> Contender:
    import torch

    def bind(inputs: Any) -> Callable[[], Sequence[Any]]:
        x, target = map(to_torch, inputs)
        x, target = x.requires_grad_(), target if target.is_floating_point() else target.long()
        ones = torch.ones(len(x), device=x.device)

        def run() -> Sequence[Any]:
            losses = loss(x, target)
            return [losses, *torch.autograd.grad(losses, x, ones)]

        return run

    return Contender(bind)


@dataclasses.dataclass(frozen=True)
class Distribution(RowsCase):
    @property
    def bytes(self) -> int:
        return 2 * self.rows * self.width * (3 if self.op == "entropy" else 5)

    def inputs(self) -> Any:
        x, other = (random(seed, (self.rows, self.width), jnp.bfloat16) for seed in (0, 1))
        if self.op == "entropy":
            return x, jnp.arange(self.rows) * 7919 % self.width
        return x, jax.nn.softmax(other) if self.op == "soft_labels" else other

    def expected(self, inputs: Any) -> Sequence[jax.Array]:
        return jax.jit(_with_gradient(_STOCK[self.op]))(inputs[0].astype(jnp.float32), inputs[1])

    def contenders(self) -> dict[str, Contender]:
        found = {OURS: in_jax(_with_gradient(_OURS[self.op])), "stock JAX": in_jax(_with_gradient(_STOCK[self.op]))}
        return found | (self._torch() if installed("torch") else {})

    def _torch(self) -> dict[str, Contender]:
        import torch
        from torch.nn import functional

        def log_softmax(x: Any) -> Any:
            return (x.float() / _TEMPERATURE).log_softmax(-1)

        def entropy(x: Any, labels: Any) -> Any:
            log_p = log_softmax(x)
            return functional.nll_loss(log_p, labels, reduction="none") - (log_p.exp() * log_p).sum(-1)

        def divergence(x: Any, target: Any) -> Any:
            return functional.kl_div(log_softmax(x), log_softmax(target), reduction="none", log_target=True).sum(-1)

        def soft_labels(x: Any, target: Any) -> Any:
            return functional.cross_entropy(x.float(), target.float(), reduction="none")

        stock = {"entropy": entropy, "soft_labels": soft_labels, "kl_divergence": divergence}[self.op]
        found = {"torch.compile": _in_torch(torch.compile(stock, dynamic=False, fullgraph=True))}
        # Liger's divergence starts from log-probabilities. It has no kernel for the other two.
        if installed("liger_kernel") and self.op == "kl_divergence":
            from liger_kernel.transformers import functional as liger

            def by_liger(x: Any, target: Any) -> Any:
                return liger.liger_kl_div(log_softmax(x), log_softmax(target), reduction="none", log_target=True).sum(
                    -1
                )

            found["Liger"] = _in_torch(by_liger)
        return found


def cases(op: str) -> list[Case]:
    return [Distribution(op, -(-(1 << 27) // width), width) for width in (1000, 32000, 151936)[op != "soft_labels" :]]
