"""The forward and backward kernels of LayerNorm and RMSNorm, with or without a residual."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern._ops.norm import formulas, plans, reference
from jaxkern._ops.norm.reference import Options
from jaxkern._runtime import precision
from jaxkern._runtime.axes import Maybe, present
from jaxkern._runtime.kernel import Kernel
from jaxkern._runtime.mosaic import Ref, Target
from jaxkern._runtime.plan import Plan
from jaxkern._runtime.rows import Rows, Tiles, map_rows


@dataclasses.dataclass(frozen=True)
class Forward(Kernel):
    """Returns `[y]`, or `[y, x + residual]`. Only the sweep passes a `plan`."""

    options: Options
    plan: Plan | None = None

    def signature(self, x: jax.Array, residual: Maybe, scale: Maybe, bias: Maybe) -> str:
        return "*rows D, *rows D, D, D -> *rows D" + ("" if residual is None else ", *rows D")

    def reference(self, x: jax.Array, residual: Maybe, scale: Maybe, bias: Maybe) -> list[jax.Array]:
        return reference.norm(self.options, x, residual, scale, bias)

    def run(self, target: Target, x: jax.Array, residual: Maybe, scale: Maybe, bias: Maybe) -> list[jax.Array]:
        options = self.options
        dtypes = [options.dtype] + ([] if residual is None else [precision.promote(x.dtype, residual.dtype)])

        def formula(rows: Rows, x: jax.Array, residual: Maybe, scale: Maybe, bias: Maybe) -> Tiles:
            if residual is not None:
                x = (x + residual).astype(dtypes[1]).astype(jnp.float32)
            return [formulas.forward(options, rows, x, scale, bias), x][: len(dtypes)], []

        read = [a.dtype for a in present((x, residual))]
        return map_rows(
            formula,
            self.plan or plans.forward(x.shape[-1], read, dtypes, centre=options.centre),
            target,
            name=f"{options.name}_forward",
            arrays=(x, residual),
            vectors=(scale, bias),
            out_dtypes=dtypes,
        )


@dataclasses.dataclass(frozen=True)
class Backward(Kernel):
    """Returns x's cotangent in each of `dtypes`, then the scale's and the bias's, if any, in float32.

    With a residual, `x` is the sum that the forward pass returned and `dsum` is its cotangent.
    """

    options: Options
    dtypes: tuple[np.dtype, ...]
    has_bias: bool
    plan: Plan | None = None

    def signature(self, x: jax.Array, dy: jax.Array, dsum: Maybe, scale: Maybe) -> str:
        results = ["*rows D"] * len(self.dtypes) + ["D"] * ((scale is not None) + self.has_bias)
        return "*rows D, *rows D, *rows D, D -> " + ", ".join(results)

    def reference(self, x: jax.Array, dy: jax.Array, dsum: Maybe, scale: Maybe) -> list[jax.Array]:
        dy = dy.astype(jnp.float32)
        dx, *dscale = reference.backward(self.options, x, dy, scale)
        dx = dx if dsum is None else dx + dsum.astype(jnp.float32)
        dbias = [jnp.sum(dy, axis=tuple(range(dy.ndim - 1)))] if self.has_bias else []
        return [dx.astype(dtype) for dtype in self.dtypes] + dscale + dbias

    def run(self, target: Target, x: jax.Array, dy: jax.Array, dsum: Maybe, scale: Maybe) -> list[jax.Array]:
        options = self.options

        def formula(rows: Rows, x: jax.Array, dy: jax.Array, dsum: Maybe, scale: Maybe, *merged: Ref) -> Tiles:
            dx, dscale = formulas.backward(options, rows, x, dy, scale, *map(rows.lookup, merged))
            return [dx if dsum is None else dx + dsum] * len(self.dtypes), dscale + [dy] * self.has_bias

        read = [a.dtype for a in present((x, dy, dsum))]
        plan = self.plan or plans.backward(x.shape[-1], read, self.dtypes, centre=options.centre)
        return map_rows(
            formula,
            plan,
            target,
            name=f"{options.name}_backward",
            arrays=(x, dy, dsum),
            vectors=(scale,),
            tables=self._moments(target, x, dy, scale) if plan.splits > 1 else (),
            out_dtypes=self.dtypes,
            sums=(scale is not None) + self.has_bias,
        )

    def _moments(self, target: Target, x: jax.Array, dy: jax.Array, scale: Maybe) -> list[jax.Array]:
        """A first pass over rows that the blocks of the second cannot sum between them."""
        sums = map_rows(
            lambda rows, *tiles: (formulas.part_sums(self.options, rows, *tiles), []),
            plans.moments(x.shape[-1], [x.dtype, dy.dtype]),
            target,
            name=f"{self.options.name}_moments",
            arrays=(x, dy),
            vectors=(scale,),
            row_dtypes=[jnp.float32] * (6 if self.options.centre else 2),
        )
        return [each.ravel() for each in formulas.merge(self.options, x.shape[-1], sums)]
