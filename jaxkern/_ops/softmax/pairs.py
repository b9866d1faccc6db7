"""Sums over the classes of two arrays at once, in plain jnp: logits, and other logits or probabilities.

Each array has a weight and a logarithm for every class. For logits those are `exp(logit - largest)` and
`logit - largest`. For probabilities they are the number itself and its logarithm.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._ops.softmax.reference import Loss
from jaxkern._ops.softmax.reference import Operands as LossOperands

SIDES = (0, 1)
_TINY = float(jnp.finfo(jnp.float32).tiny)  # The GPU's logarithm takes anything smaller for zero.


class Side(NamedTuple):
    values: Any
    bias: Any = None  # One number a class, added to logits in float32.

    def biased(self) -> jax.Array:
        return LossOperands(self.values, None, None, self.bias).biased_logits()


class Sums(NamedTuple):
    """One number a row in each array."""

    largest: Any  # For each side that holds logits.
    totals: Any  # Of each side's weights.
    weighted: Any  # Under `(i, j)`, the sum of side i's weights times side j's logarithms.


class Terms(NamedTuple):
    """One side's numbers for each class."""

    weights: jax.Array
    logarithms: jax.Array


@dataclasses.dataclass(frozen=True)
class Pair:
    """The static settings.

    Attributes:
        losses: Each side's preprocessing. The second is None for probabilities.
        asked: The keys of `Sums.weighted`. Probabilities' logarithms go only with their own weights.
        share, floor: Probabilities are smoothed to `share * probability + floor`.
    """

    losses: tuple[Loss, Loss | None]
    asked: frozenset[tuple[int, int]]
    share: float = 1.0
    floor: float = 0.0

    def terms(self, side: int, x: jax.Array, largest: jax.Array | None) -> Terms:
        """From preprocessed logits and their row's largest, or from probabilities."""
        if self.losses[side]:
            return Terms(jnp.exp(gaps := x - largest), gaps)  # type: ignore[operator]
        weights = x * self.share + self.floor if self.floor else x
        return Terms(weights, jnp.log(jnp.where(_is_zero(weights), 1.0, weights)))

    def logarithms(self, terms: Sequence[Terms], i: int, j: int) -> jax.Array:
        """Side j's, as side i's weights multiply them: a class without weight counts for nothing."""
        weights, logarithms = terms[i].weights, terms[j].logarithms
        # For probabilities, a finite logarithm stays, as it is the derivative by the weight.
        has_none = weights == 0 if self.losses[i] else (weights == 0) & (logarithms == -jnp.inf)
        return jnp.where(has_none, 0.0, logarithms)

    def summands(self, terms: Sequence[Terms]) -> Sums:
        weighted = {(i, j): terms[i].weights * self.logarithms(terms, i, j) for i, j in sorted(self.asked)}
        return Sums((None, None), tuple(each.weights for each in terms), weighted)

    def preprocessed(self, sides: tuple[Side, Side]) -> tuple[Any, Any]:
        """Each side's values in float32, and the slopes of their preprocessing."""
        given = zip(self.losses, sides, strict=True)
        each = (loss.preprocessed(x.biased()) if loss else (x.biased(), None) for loss, x in given)
        xs, slopes = zip(*each, strict=True)
        return xs, slopes

    def sums(self, sides: tuple[Side, Side]) -> Sums:
        xs, _ = self.preprocessed(sides)
        largest = tuple(
            lax.stop_gradient(jnp.max(x, axis=-1, initial=jnp.finfo(x.dtype).min)) if loss else None
            for loss, x in zip(self.losses, xs, strict=True)
        )
        shifts = jax.tree.map(lambda each: each[..., None], largest)
        summands = self.summands(list(map(self.terms, SIDES, xs, shifts)))
        return jax.tree.map(lambda each: jnp.sum(each, axis=-1), summands)._replace(largest=largest)

    def cotangent(self, side: int, terms: Sequence[Terms], dsums: Sums) -> jax.Array:
        """Of one side's preprocessed logits or its probabilities, from those of the sums."""
        (weights, _), dweights = terms[side], dsums.totals[side]
        for (i, j), each in dsums.weighted.items():
            dweights += each * self.logarithms(terms, i, j) if i == side else 0.0
        if not self.losses[side]:
            own = dsums.weighted.get((side, side))
            return (dweights if own is None else dweights + jnp.where(_is_zero(weights), 0.0, own)) * self.share
        dlogarithms = (each * terms[i].weights for (i, j), each in dsums.weighted.items() if j == side)
        return sum(dlogarithms, weights * dweights)


def _is_zero(probabilities: jax.Array) -> jax.Array:
    return jnp.abs(probabilities) < _TINY
