"""The sum of squares of many leaves, in one launch."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern._core.op import Op
from jaxkern._core.signature import Signature
from jaxkern._engines.leaves.chunk import Chunk
from jaxkern._engines.leaves.kernel import map_chunks
from jaxkern._gpu.card import Target
from jaxkern._gpu.launch import Ref
from jaxkern._ops.global_norm import plans, reference
from jaxkern._ops.global_norm.reference import Squares


class Operands(NamedTuple):
    gradients: tuple[Any, ...]  # Arrays of one dtype.


@dataclasses.dataclass(frozen=True)
class SumOfSquares(Op):
    in_update: bool  # Whether this is part of an optax `update`, around which a kernel would keep XLA from fusing.

    def signature_for(self, operands: Operands) -> Signature:
        return Signature(
            Operands(tuple(f"*leaf{i}" for i in range(len(operands.gradients)))), results="", separate=True
        )

    def drawback(self, operands: Operands) -> str | None:
        return "it is part of an update, which XLA fuses with the code around it" if self.in_update else None

    def reference(self, operands: Operands) -> Squares:
        return reference.sums_of_squares(operands.gradients)

    def launch(self, target: Target, operands: Operands) -> Squares:
        def formula(chunk: Chunk, refs: tuple[list[Ref], Ref]) -> list[jax.Array]:
            gradients, weights = refs
            weight, shrink = weights[chunk.leaf], reference.shrink(jnp.float32)

            def sum_of_squares(shrink: float) -> jax.Array:  # A second call loads again, which spares registers.
                return jnp.sum(jnp.square(chunk.load(gradients).astype(jnp.float32) * shrink))

            total = sum_of_squares(1.0)
            shrunk = lax.cond(total < jnp.inf, lambda: total * shrink * shrink, lambda: sum_of_squares(shrink))
            return [total * weight, shrunk * weight]

        # The sum over devices meets a replicated leaf several times, so each copy counts for a fraction.
        inputs = [g.ravel() for g in operands.gradients], 1 / np.array(target.replicas.gradients, np.float32)
        sizes, name = [g.size for g in operands.gradients], "sum_of_squares"
        sums = map_chunks(formula, inputs, sizes=sizes, chunk_size=plans.CHUNK, target=target, name=name, sums=2)
        return Squares(*sums)
