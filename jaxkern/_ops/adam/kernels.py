"""The multi-tensor kernels: Adam's step, and the gradient norm that clipping needs first."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern._ops.adam import reference
from jaxkern._ops.adam.reference import Coefficients, Leaf, Options
from jaxkern._runtime import leaves, mosaic
from jaxkern._runtime.axes import present, restore
from jaxkern._runtime.kernel import Kernel
from jaxkern._runtime.mosaic import Ref, Target


@dataclasses.dataclass(frozen=True)
class Step(Kernel):
    """Steps leaves that all have the same dtypes, in place.

    Operands: the fields of each `Leaf` in turn, the `Coefficients` as a vector, and one salt a leaf
    or None. Results: the fields of each new `Leaf` that are not None.
    """

    options: Options
    chunk: int = 1024
    in_place = True

    def result_types(self, leaf: Leaf) -> Leaf:
        """Shapes and dtypes, for one element of `leaf`."""
        c = Coefficients(*[jax.ShapeDtypeStruct((), jnp.float32)] * len(Coefficients._fields))
        one = jax.tree.map(lambda x: jax.ShapeDtypeStruct((1,), x.dtype), leaf)
        return jax.eval_shape(lambda c, leaf: reference.step_array(self.options, c, leaf, jnp.uint32(0)), c, one)

    def signature(self, *operands: Any) -> str:
        group = _group(operands)
        sides = [
            ", ".join(f"*leaf{i}" for i in range(len(group)) for _ in range(count))
            for count in (len(Leaf._fields), len(present(self.result_types(group[0]))))
        ]
        return f"{sides[0]}, Coefficients, Salts -> {sides[1]}"

    def reference(self, *operands: Any) -> list[jax.Array]:
        *_, coefficients, salts = operands
        c = Coefficients(*coefficients)
        return [
            x
            for i, leaf in enumerate(_group(operands))
            for x in present(_step_array(self.options, c, leaf, None if salts is None else salts[i]))
        ]

    def run(self, target: Target, *operands: Any) -> list[jax.Array]:
        *_, coefficients, salts = operands
        group = _group(operands)
        types = self.result_types(group[0])
        sizes = [leaf.gradient.size for leaf in group]
        blocks, table = leaves.directory(sizes, self.chunk)
        # Field by field, a list of flat arrays. Those that change are written through refs.
        old = Leaf(*(None if each[0] is None else [x.ravel() for x in each] for each in zip(*group, strict=True)))
        updates = None if types.gradient is None else [lax.empty((size,), types.gradient.dtype) for size in sizes]
        written = old._replace(gradient=updates, param=old.param if self.options.apply else None)
        read_only = old.gradient, None if self.options.apply else old.param

        def launch(refs: Leaf) -> None:
            def body(gradient: Any, param: Any, coefficients: Ref, salts: Ref, table: Ref) -> None:
                chunk = leaves.locate(target, sizes, self.chunk, table)
                sources = refs._replace(gradient=gradient, param=param or refs.param)
                leaf = Leaf(*restore(chunk.load(present(sources)), sources))
                c = Coefficients(*(coefficients[i] for i in range(len(Coefficients._fields))))
                new = reference.step(self.options, c, leaf, chunk.index, None if salts is None else salts[chunk.leaf])
                chunk.store(present(refs), present(new))

            mosaic.launch(body, target, name="adam", blocks=blocks)(*read_only, coefficients, salts, table)

        new = present(mosaic.overwrite(written, launch))
        return [field[i].reshape(leaf.gradient.shape) for i, leaf in enumerate(group) for field in new]


@dataclasses.dataclass(frozen=True)
class SumOfSquares(Kernel):
    """Operands: gradients of one dtype, then a scale. Result: `reference.sums_of_squares`."""

    chunk: int = 8192

    def signature(self, *operands: Any) -> str:
        return "".join(f"*leaf{i}, " for i in range(len(operands) - 1)) + "One -> Two"

    def reference(self, *operands: Any) -> list[jax.Array]:
        return [reference.sums_of_squares(operands[:-1], operands[-1][0])]

    def run(self, target: Target, *operands: Any) -> list[jax.Array]:
        *gradients, scale = operands
        sizes = [g.size for g in gradients]
        # The sum over devices meets a replicated leaf several times, so each copy counts for a part.
        shares = np.float32(1) / np.array(target.copies[:-1], np.float32)

        def body(gradients: list[Ref], scale: Ref, shares: Ref, table: Ref, partials: Ref) -> None:
            chunk = leaves.locate(target, sizes, self.chunk, table)
            g = chunk.load([gradients])[0].astype(jnp.float32) * scale[0]
            block, share, shrink = lax.axis_index("block"), shares[chunk.leaf], reference.shrink(jnp.float32)
            total = jnp.sum(g * g)
            shrunk = lax.cond(
                total < jnp.inf, lambda: (total * shrink) * shrink, lambda: jnp.sum(jnp.square(g * shrink))
            )
            partials[0, block], partials[1, block] = total * share, shrunk * share

        count, table = leaves.directory(sizes, self.chunk)
        out_type = jax.ShapeDtypeStruct((2, count), jnp.float32)
        launch = mosaic.launch(body, target, name="sum_of_squares", blocks=count, out_type=out_type)
        return [jnp.sum(launch([g.ravel() for g in gradients], scale, shares, table), axis=1)]


_step_array = jax.jit(reference.step_array, static_argnums=0)  # Traced once a shape, not once a leaf.


def _group(operands: Sequence[Any]) -> list[Leaf]:
    return [Leaf(*fields) for fields in itertools.batched(operands[:-2], len(Leaf._fields))]
