"""The op: when the kernels can take attention and pay, and their derivative."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jaxkern._core.backend import Backend
from jaxkern._core.op import Composite
from jaxkern._core.signature import Signature
from jaxkern._ops.attention import masks
from jaxkern._ops.attention.kernels import OUTPUT, Backward, BackwardOperands, Forward, axis_names
from jaxkern._ops.attention.reference import Operands, Options


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Static:
    """Takes a kernel from the forward pass to the backward pass, among the saved arrays."""

    kernel: Backward


@dataclasses.dataclass(frozen=True)
class Attention(Composite):
    """Its passes take the operands with their masks prepared."""

    options: Options
    zero_if_empty: bool = False

    def signature_for(self, operands: Operands) -> Signature:
        return Signature(axis_names(operands), OUTPUT)

    def reference(self, operands: Operands) -> jax.Array:
        return self.options.reference(operands)

    def differentiable(self, backend: Backend, operands: Operands) -> jax.Array:
        if backend == "xla" or not all(x.size for x in operands[:3]):
            return self.reference(operands)
        hiding, queries, keys = self.options.hiding, operands.query.shape[1], operands.key.shape[1]
        bias = operands.bias
        if bias is not None:
            bias = jnp.broadcast_to(bias, (*bias.shape[:-1], keys))
        read = jax.lax.stop_gradient(bias) if masks.depends_on_bias(operands.mask, hiding) else None
        tiles = masks.prepare(operands.mask, read, hiding, queries, keys, bias is not None)
        keep = None if operands.keep is None else masks.packed(operands.keep, keys)
        op = dataclasses.replace(self, zero_if_empty=hiding.zero_if_blind or operands.mask.query_lengths is not None)
        return Composite.differentiable(op, backend, operands._replace(bias=bias, keep=keep, mask=tiles))

    def forward(self, backend: Backend, operands: Operands, differentiated: Any) -> tuple[jax.Array, Any]:
        kernel = Forward(self.options, self.zero_if_empty, plan=self.plan)
        results = kernel(backend, operands)
        backward = Backward(kernel, bool(differentiated and differentiated.bias), plan=self.plan)
        return results.output, (_Static(backward), operands, results)

    def backward(self, backend: Backend, saved: Any, doutput: jax.Array, dtypes: Operands) -> Operands:
        static, operands, results = saved
        return Operands(*static.kernel(backend, BackwardOperands(operands, results, doutput)), keep=None, mask=None)
