"""Softmax and cross-entropy, forward plus backward; argmax, the sums and AWQ, forward."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

import jaxkern as jk
from benchmarks.ops.case import (
    OURS,
    Case,
    Contender,
    RowsCase,
    both_passes,
    eager_and_compiled,
    in_float32,
    in_jax,
    in_torch,
    installed,
    random,
    to_torch,
)
from jaxkern import reference

WIDTHS = {
    "softmax": (128, 1000, 1024, 4096, 16384, 50257, 131072),
    "log_softmax": (1024, 4096, 16384, 50257, 131072),
    "cross_entropy": (32000, 50257, 128256, 151936),
    **dict.fromkeys(("argmax", "row_sum", "col_sum"), (128, 4096, 50257, 131072)),
}


def _stock_loss(x: jax.Array, labels: jax.Array, softcap: float | None) -> Any:
    x = x.astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(softcap * jnp.tanh(x / softcap) if softcap else x, labels)


@dataclasses.dataclass(frozen=True)
class RowOp(RowsCase):
    softcap: float | None = None

    @property
    def label(self) -> str:
        return super().label + (f", softcap {self.softcap:g}" if self.softcap else "")

    @property
    def bytes(self) -> int:
        return 2 * self.rows * self.width * {"softmax": 5, "log_softmax": 5, "cross_entropy": 3}.get(self.op, 1)

    @property
    def differentiated(self) -> bool:
        return "softmax" in self.op or self.op == "cross_entropy"

    def inputs(self) -> Any:
        x = random(0, (self.rows, self.width), jnp.bfloat16)
        if self.op == "cross_entropy":
            return [x], [random(1, (self.rows,), jnp.float32)]
        return [x], [random(1, x.shape, x.dtype)] * self.differentiated

    def expected(self, inputs: Any) -> Sequence[jax.Array]:
        f = self._labelled(getattr(reference, self.op), self._labels())
        return in_float32(f, inputs) if self.differentiated else [f(inputs[0][0].astype(jnp.float32))]

    def contenders(self) -> dict[str, Contender]:
        stock: dict[str, Callable[..., Any]] = {
            "softmax": lambda x: jax.nn.softmax(x.astype(jnp.float32)).astype(x.dtype),
            "log_softmax": lambda x: jax.nn.log_softmax(x.astype(jnp.float32)).astype(x.dtype),
            "cross_entropy": _stock_loss,
            "argmax": lambda x: jnp.argmax(x, -1),
            "row_sum": lambda x: x.sum(-1),
            "col_sum": lambda x: x.sum(0),
        }

        def timed(f: Callable[..., Any]) -> Contender:
            f = self._labelled(f, self._labels())
            return in_jax(both_passes(f) if self.differentiated else lambda args, _: [f(*args)])

        found = {OURS: timed(getattr(jk, self.op)), "stock JAX": timed(stock[self.op])}
        if self.op.endswith("_sum"):  # "auto" leaves these to XLA.
            found["the kernel"] = timed(lambda x: getattr(jk, self.op)(x, backend="mosaic"))
        return found | (self._torch() if self.differentiated and not self.softcap and installed("torch") else {})

    def _labels(self) -> jax.Array:
        return jnp.arange(self.rows) * 7919 % self.width

    def _labelled(self, f: Callable[..., Any], labels: Any) -> Callable[..., Any]:
        return (lambda x: f(x, labels, softcap=self.softcap)) if self.op == "cross_entropy" else f

    def _torch(self) -> dict[str, Contender]:
        from torch.nn import functional

        labels = to_torch(self._labels()).long()
        stock = {
            "softmax": lambda x: x.softmax(-1),
            "log_softmax": lambda x: x.log_softmax(-1),
            "cross_entropy": lambda x: functional.cross_entropy(x.float(), labels, reduction="none"),
        }[self.op]
        found = eager_and_compiled(stock)
        if installed("liger_kernel") and self.op != "log_softmax":
            from liger_kernel.transformers import functional as liger

            def loss(x: Any) -> Any:
                return liger.liger_cross_entropy(x, labels, reduction="none").float()

            found["Liger"] = in_torch(liger.liger_softmax if self.op == "softmax" else loss)
        return found


@dataclasses.dataclass(frozen=True)
class Awq(Case):
    rows: int
    columns: int
    group: int
    op = "dequantize_awq"
    tolerance = 0

    @property
    def label(self) -> str:
        return f"{self.rows} x {self.columns}, G = {self.group}"

    @property
    def bytes(self) -> int:
        return (self.rows + self.rows // self.group) * self.columns * 5 // 2

    def inputs(self) -> Any:
        groups = self.rows // self.group
        words = [
            jax.random.bits(jax.random.key(n), (n, self.columns // 8)).view(jnp.int32) for n in (self.rows, groups)
        ]
        return words[0], random(0, (groups, self.columns), jnp.bfloat16), words[1]

    def expected(self, inputs: Any) -> Sequence[jax.Array]:
        return [jax.jit(reference.dequantize_awq)(*inputs)]

    def contenders(self) -> dict[str, Contender]:
        return {
            OURS: in_jax(lambda *args: [jk.dequantize_awq(*args)]),
            "stock JAX": in_jax(lambda *args: [reference.dequantize_awq(*args)]),
        }


def cases(op: str) -> list[Case]:
    if op == "dequantize_awq":
        return [Awq(8192, 8192, 128), Awq(8192, 8192, 32), Awq(4096, 18944, 128)]
    elements = 1 << (27 if op == "cross_entropy" else 26)
    plain: list[Case] = [RowOp(op, -(-elements // width), width) for width in WIDTHS[op]]
    return plain + [RowOp(op, elements // 262144, 262144, softcap=30.0)] * (op == "cross_entropy")
