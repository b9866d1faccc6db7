"""Norms whose feature axis is split over devices, as under tensor parallelism.

Each device takes the moments of its part of every row. The devices exchange those, and a second kernel does the rest.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._core.op import Kernel
from jaxkern._gpu.card import Target
from jaxkern._ops.norm import formulas, launches, reference
from jaxkern._ops.norm.formulas import Moments
from jaxkern._ops.norm.launches import Measured
from jaxkern._ops.norm.reference import BackwardOperands, Operands, Options, Results


@dataclasses.dataclass(frozen=True)
class Measure(Kernel):
    """Takes the operands of either pass."""

    options: Options

    def reference(self, operands: Operands | BackwardOperands) -> Measured:
        options = self.options
        if isinstance(operands, Operands):
            total, g = reference.norm(options, operands).total, None
        else:
            total, g = None, reference.affine(options, operands.dy.astype(jnp.float32), operands.scale)
        x = (operands.x if total is None else total).astype(jnp.float32)
        origin = jnp.mean(x, axis=-1) if options.centre else None
        terms = formulas.terms(options, _minus(x, origin), g)
        return Measured(jax.tree.map(lambda each: jnp.mean(each, axis=-1), terms)._replace(origin=origin), total)

    def launch(self, target: Target, operands: Operands | BackwardOperands) -> Measured:
        return launches.moments(self.options, target, operands)

    def merge(self, results: Measured, over: Measured) -> Measured:
        moments, devices, origin = results.moments, over.moments.xx, None
        if self.options.centre:
            origin = lax.pmean(moments.origin, devices)
            moments = formulas.moved(moments, moments.origin - origin, length=1.0)
        leaves, tree = jax.tree.flatten(moments)
        moments = jax.tree.unflatten(tree, jnp.unstack(lax.pmean(jnp.stack(leaves), devices)))
        return results._replace(moments=moments._replace(origin=origin))


@dataclasses.dataclass(frozen=True)
class Forward(Kernel):
    options: Options

    def reference(self, given: tuple[Operands, Measured]) -> Results:
        operands, (moments, total) = given
        y, _ = _normalised(self.options, operands.x if total is None else total, moments)
        y = reference.affine(self.options, y, operands.scale, operands.bias)
        return self.options.results(y, total)

    def launch(self, target: Target, given: tuple[Operands, Measured]) -> Results:
        return launches.forward_after_moments(self.options, target, *given)


@dataclasses.dataclass(frozen=True)
class Backward(Kernel):
    options: Options
    dtypes: Operands

    def reference(self, given: tuple[BackwardOperands, Measured]) -> Operands:
        options, (operands, (moments, _)) = self.options, given
        (y, rstd), dy = _normalised(options, operands.x, moments), operands.dy.astype(jnp.float32)
        projection = formulas.projection(options, moments, rstd)[..., None]
        dx = (_minus(reference.affine(options, dy, operands.scale), moments.g) - y * projection) * rstd[..., None]
        dscale = None if operands.scale is None else options.sum_over_tokens(dy * y)
        return reference.all_cotangents(options, self.dtypes, operands, Operands(dx, scale=dscale))

    def launch(self, target: Target, given: tuple[BackwardOperands, Measured]) -> Operands:
        operands, (moments, _) = given
        return launches.backward(self.options, target, operands, moments, dtypes=self.dtypes)


def _minus(x: jax.Array, per_row: Any) -> jax.Array:
    return x if per_row is None else x - per_row[..., None]


def _normalised(options: Options, x: jax.Array, moments: Moments) -> tuple[jax.Array, jax.Array]:
    rstd = formulas.reciprocal_deviation(options, moments)
    return _minus(_minus(x.astype(jnp.float32), moments.origin), moments.x) * rstd[..., None], rstd
