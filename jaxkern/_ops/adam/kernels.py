"""The kernels over many leaves: Adam's step, and the gradients' norm that clipping needs first."""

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
from jaxkern._gpu.launch import overwrite
from jaxkern._ops.adam import chains, reference
from jaxkern._ops.adam.reference import Coefficients, Leaf, Options, Squares

# XLA fuses the updates of a leaf into `optax.apply_updates`, which a kernel that returns them
# prevents. Below this many elements, saving a launch is worth more than the extra traffic.
LARGE_LEAF = 1 << 16
_step_array = jax.jit(reference.step_array, static_argnums=0)  # Traced once a shape, not once a leaf.


class StepOperands(NamedTuple):
    leaves: Any  # A tuple of `Leaf`s that all have the same dtypes.
    coefficients: Any  # The `Coefficients`, stacked.
    salts: Any  # For stochastic rounding, a uint32 for each leaf.


class NormOperands(NamedTuple):
    gradients: Any  # A tuple of arrays of one dtype.
    scale: Any  # Of shape (1,).


@dataclasses.dataclass(frozen=True)
class Step(Op):
    """Returns each new `Leaf`."""

    options: Options
    in_place = True

    def signature_for(self, operands: StepOperands) -> Signature:
        leaves = tuple(f"*leaf{i}" for i in range(len(operands.leaves)))
        coefficients = "Coefficients" if operands.coefficients.ndim == 1 else "Coefficients *leaf0"
        return Signature(StepOperands(leaves, coefficients, salts="Salts"), results=leaves, separate=True)

    def obstacle(self, operands: StepOperands) -> str | None:
        return "a hyperparameter is an array, and the kernel takes scalars" if operands.coefficients.ndim > 1 else None

    def drawback(self, operands: StepOperands) -> str | None:
        if self.options.apply:
            return None
        if len(operands.leaves) > 1 and size(operands.leaves[0].mu) < LARGE_LEAF:
            return chains.conditional_drawback()
        return "XLA fuses large or lone updates with optax.apply_updates"

    def reference(self, operands: StepOperands) -> tuple[Leaf, ...]:
        c, salts = Coefficients(*operands.coefficients), operands.salts
        return tuple(
            _step_array(self.options, c, leaf, None if salts is None else salts[i])
            for i, leaf in enumerate(operands.leaves)
        )

    def launch(self, target: Target, operands: StepOperands) -> tuple[Leaf, ...]:
        options, leaves = self.options, operands.leaves
        sizes = [leaf.gradient.size for leaf in leaves]
        update = jax.eval_shape(self.reference, operands._replace(leaves=leaves[:1]))[0].gradient
        # Each field becomes a list with a flat array for each leaf. Those that change are written through refs.
        old = Leaf(*(None if each[0] is None else [x.ravel() for x in each] for each in zip(*leaves, strict=True)))
        updates = None if update is None else [lax.empty((size,), update.dtype) for size in sizes]
        written = old._replace(gradient=updates, param=old.param if options.apply else None)
        read_only = Leaf(param=None if options.apply else old.param, gradient=old.gradient)

        def write(written: Leaf) -> None:
            def formula(chunk: Chunk, refs: StepOperands) -> None:
                sources = written._replace(gradient=refs.leaves.gradient, param=refs.leaves.param or written.param)
                leaf = chunk.load(sources)
                c = Coefficients(*(refs.coefficients[i] for i in range(len(Coefficients._fields))))
                salt = None if refs.salts is None else refs.salts[chunk.leaf]
                chunk.store(written, reference.step(options, c, leaf, chunk.index, salt))

            inputs = operands._replace(leaves=read_only)
            map_chunks(formula, inputs, sizes=sizes, chunk_size=1024, target=target, name="adam")

        new = overwrite(written, write)
        return tuple(Leaf(*(field and field[i].reshape(x.mu.shape) for field in new)) for i, x in enumerate(leaves))


class SumOfSquares(Op):
    def signature_for(self, operands: NormOperands) -> Signature:
        gradients = tuple(f"*leaf{i}" for i in range(len(operands.gradients)))
        return Signature(NormOperands(gradients, scale="One"), results="", separate=True)

    def drawback(self, operands: NormOperands) -> str | None:
        return chains.conditional_drawback()

    def reference(self, operands: NormOperands) -> Squares:
        return reference.sums_of_squares(operands.gradients, operands.scale[0])

    def launch(self, target: Target, operands: NormOperands) -> Squares:
        def formula(chunk: Chunk, refs: tuple[NormOperands, Any]) -> list[jax.Array]:
            own, weights = refs
            scale, weight, shrink = own.scale[0], weights[chunk.leaf], reference.shrink(jnp.float32)

            def sum_of_squares(shrink: float) -> jax.Array:  # A second call loads again, which spares registers.
                return jnp.sum(jnp.square(chunk.load(list(own.gradients)).astype(jnp.float32) * scale * shrink))

            total = sum_of_squares(1.0)
            shrunk = lax.cond(total < jnp.inf, lambda: total * shrink * shrink, lambda: sum_of_squares(shrink))
            return [total * weight, shrunk * weight]

        # The sum over devices meets a replicated leaf several times, so each copy counts for a fraction.
        inputs = jax.tree.map(jnp.ravel, operands), 1 / np.array(target.replicas.gradients, np.float32)
        sizes, name = [g.size for g in operands.gradients], "sum_of_squares"
        return Squares(*map_chunks(formula, inputs, sizes=sizes, chunk_size=8192, target=target, name=name, sums=2))


def size(x: jax.Array) -> int:
    """The size to sort leaves by. A symbolic one counts as large."""
    return x.size if isinstance(x.size, int) else LARGE_LEAF
