"""Adam's step on many leaves, in one launch."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
from jax import lax

from jaxkern import _compat
from jaxkern._core.op import Op
from jaxkern._core.signature import Signature
from jaxkern._engines.leaves.chunk import Chunk
from jaxkern._engines.leaves.kernel import map_chunks
from jaxkern._gpu.card import Target
from jaxkern._gpu.launch import overwrite
from jaxkern._ops.adam import eight_bits, plans, reference
from jaxkern._ops.adam.blocks import BLOCK
from jaxkern._ops.adam.reference import Coefficients, Leaf, Options
from jaxkern._ops.adam.state import Quantized


@functools.partial(jax.jit, static_argnums=0)  # Traced once a shape, not once a leaf.
def _step_array(options: Options, c: Coefficients, leaf: Leaf, salt: jax.Array) -> Leaf:
    return (eight_bits if isinstance(leaf.mu, Quantized) else reference).step_array(options, c, leaf, salt)


class StepOperands(NamedTuple):
    leaves: Any  # A tuple of `Leaf`s that all have the same dtypes.
    coefficients: Any  # The `Coefficients`, stacked.
    salts: Any  # The `Salts`, for stochastic rounding.

    @property
    def in_8_bits(self) -> bool:
        """Whether the moments are `Quantized`. The leaves then come from `blocks.cut`."""
        return isinstance(self.leaves[0].mu, Quantized)


@dataclasses.dataclass(frozen=True)
class Step(Op):
    """Returns each new `Leaf`."""

    options: Options
    in_place = True

    def signature_for(self, operands: StepOperands) -> Signature:
        def in_blocks(blocks: str) -> Leaf:
            elements = f"{blocks} Block"
            moment = Quantized(codes=elements, scales=f"{blocks} One")
            return Leaf(param=elements, gradient=elements, mu=moment, nu=moment, master=elements)

        names = (f"*leaf{i}" for i in range(len(operands.leaves)))
        leaves = tuple(map(in_blocks, names) if operands.in_8_bits else names)
        coefficients = "Coefficients" if operands.coefficients.ndim == 1 else "Coefficients *leaf0"
        salts = operands.salts and operands.salts._replace(step="One", leaves="Leaves")
        return Signature(StepOperands(leaves, coefficients, salts), results=leaves, separate=True)

    def obstacle(self, operands: StepOperands) -> str | None:
        return "a hyperparameter is an array, and the kernel takes scalars" if operands.coefficients.ndim > 1 else None

    def drawback(self, operands: StepOperands) -> str | None:
        if operands.in_8_bits:
            return None
        if self.options.apply:
            return _compat.in_place_drawback()
        return "it is an update, which XLA fuses with the code around it"

    def reference(self, operands: StepOperands) -> tuple[Leaf, ...]:
        c, salts = Coefficients(*operands.coefficients), operands.salts
        return tuple(
            _step_array(self.options, c, leaf, salts and salts.of(i)) for i, leaf in enumerate(operands.leaves)
        )

    def launch(self, target: Target, operands: StepOperands) -> tuple[Leaf, ...]:
        options, leaves = self.options, operands.leaves
        sizes = [leaf.gradient.size for leaf in leaves]
        update = jax.eval_shape(self.reference, operands._replace(leaves=leaves[:1]))[0].gradient
        # Each field becomes a list with a flat array for each leaf. Those that change are written through refs.
        old = jax.tree.map(lambda *each: [x.ravel() for x in each], *leaves)
        updates = None if update is None else [lax.empty((size,), update.dtype) for size in sizes]
        written = old._replace(gradient=updates, param=old.param if options.apply else None)
        read_only = Leaf(param=None if options.apply else old.param, gradient=old.gradient)

        def write(written: Leaf) -> None:
            def formula(chunk: Chunk, refs: StepOperands) -> None:
                sources = written._replace(gradient=refs.leaves.gradient, param=refs.leaves.param or written.param)
                leaf = chunk.load(sources)
                c = Coefficients(*(refs.coefficients[i] for i in range(len(Coefficients._fields))))
                salt = refs.salts and refs.salts.step[0] + refs.salts.leaves[chunk.leaf]
                if operands.in_8_bits:
                    block_max = functools.partial(chunk.max_of_runs, length=BLOCK)
                    chunk.store(written, eight_bits.step(options, c, leaf, chunk.index, salt, block_max, chunk.sqrt))
                else:
                    chunk.store(written, reference.step(options, c, leaf, chunk.index, salt, chunk.sqrt))

            inputs = operands._replace(leaves=read_only)
            name = "adam_8_bits" if operands.in_8_bits else "adam"
            map_chunks(formula, inputs, sizes=sizes, chunk_size=plans.CHUNK, target=target, name=name)

        new = overwrite(written, write)

        def result(i: int) -> Leaf:
            like = leaves[i]._replace(gradient=updates and leaves[i].gradient, param=new.param and leaves[i].param)
            return jax.tree.map(lambda old, arrays: arrays[i].reshape(old.shape), like, new)

        return tuple(map(result, range(len(leaves))))
