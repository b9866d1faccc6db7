"""The op on our own kernels, and the choice between those, cuDNN and the reference."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxkern._core.backend import Backend, requested
from jaxkern._core.op import Composite, Op, Static
from jaxkern._core.signature import Signature
from jaxkern._gpu import card
from jaxkern._gpu.boxes import ALIGNMENT, BOX
from jaxkern._ops.attention import cudnn, masks, plans
from jaxkern._ops.attention.kernels import Backward, Forward
from jaxkern._ops.attention.reference import BackwardOperands, Operands, Options
from jaxkern._ops.attention.signatures import OUTPUT, axis_names

SPLIT_SEQUENCE = "a sequence is split over devices, and the kernel would gather it; split the batch or the heads"
_MIN_ROWS = 2048  # Of all heads together. With fewer, most multiprocessors have no tile.
_FEW_HEADS = 264  # So many take two waves of tiles, which last about as long as a launch.


def best(options: Options, operands: Operands, backend: Backend | None) -> Op:
    """The op to apply. If it has objections, those are the reasons for the reference."""
    own, library = Attention(options), cudnn.Attention(options)
    if requested(backend) != "auto" or not card.non_hoppers() or any(library.objections(operands).values()):
        return own
    if _unsupported(operands) or own.drawback(operands) or cudnn.obstacle(options, operands):
        return own
    return library


def _unsupported(operands: Operands) -> str | None:
    """Why neither our kernels nor cuDNN can take these arrays, if they cannot."""
    query, _, value, bias = operands[:4]
    if query.dtype not in (jnp.bfloat16, jnp.float16):
        return f"the kernels take bfloat16 and float16, and this attention is in {query.dtype}; cast its three operands"
    if any(x.shape[-1] % ALIGNMENT or x.shape[-1] > plans.MAX_WIDTH for x in (query, value)):
        widths = " and ".join(map(str, dict.fromkeys(x.shape[-1] for x in (query, value))))
        return f"the kernels take head widths that {ALIGNMENT} divides, up to {plans.MAX_WIDTH}, not {widths}"
    if bias is not None and bias.shape[-2] * operands.key.shape[1] >= 2**31:
        return "one head's bias must have fewer than 2**31 elements"
    return None


def _has_split_sequence(x: jax.Array) -> bool:
    sharding = jax.typeof(x).sharding
    return any(sharding.mesh.shape[axis] > 1 for axis in jax.tree.leaves(sharding.spec.partitions[1]))


@dataclasses.dataclass(frozen=True)
class Attention(Composite):
    """Its passes take the operands with their masks prepared."""

    options: Options
    zero_if_empty: bool = False

    def signature_for(self, operands: Operands) -> Signature:
        return Signature(axis_names(operands), OUTPUT)

    def obstacle(self, operands: Operands) -> str | None:
        if reason := _unsupported(operands):
            return reason
        for gpu in card.non_hoppers():
            reason = f"the attention kernels need compute capability 9.0, and {gpu.name} has {gpu.compute_capability}"
            return "; ".join(filter(None, [reason, cudnn.obstacle(self.options, operands) or self.drawback(operands)]))
        return None

    def drawback(self, operands: Operands) -> str | None:
        (batch, queries, *heads, _), keys = operands.query.shape, operands.key.shape[1]
        if any(map(_has_split_sequence, operands[:3])):
            return SPLIT_SEQUENCE
        count = batch * math.prod(heads)
        if queries < min(BOX, keys) or (count * queries < _MIN_ROWS and keys > 4 * queries):
            return f"{queries} queries against {keys} keys, as in decoding, are too few to fill the kernel's tiles"
        if min(queries, keys) < BOX and count * -(-queries // (2 * BOX)) > _FEW_HEADS:
            return f"with {queries} queries and {keys} keys, most of each of the kernel's tiles would be padding"
        return None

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

    def forward(self, backend: Backend, operands: Operands, differentiated: Operands | None) -> tuple[jax.Array, Any]:
        kernel = Forward(self.options, self.zero_if_empty)
        results = kernel(backend, operands)
        backward = Backward(kernel, bool(differentiated and differentiated.bias))
        return results.output, (Static(backward), operands, results)

    def backward(self, backend: Backend, saved: Any, doutput: jax.Array, dtypes: Operands) -> Operands:
        static, operands, results = saved
        return Operands.cotangents(*static.value(backend, BackwardOperands(operands, results, doutput)))
