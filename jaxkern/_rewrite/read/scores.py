"""What has been done to the scores of attention so far, in the terms in which the kernel can do it.

Hidden scores keep the program's meaning. Under `where`, a fill below `HIDES` is skipped, and a higher one, or one with
a cap after it, counts as a score. An added fill is skipped if it is below `HIDES` or rounds every score away, and is
otherwise a bias. A row that sees nothing averages all values under `where`, and gives what the sum does if it is added.
"""

import dataclasses
import enum
import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxkern._ops.attention.masks import HIDES
from jaxkern._rewrite.graph.nodes import Mismatch, Node
from jaxkern._rewrite.read import axes, masks
from jaxkern._rewrite.read.axes import Operand, Order
from jaxkern._rewrite.read.masks import Condition, Term

_ABSORBING_SPACING = 32  # A sum with a fill whose neighbours are so far apart keeps nothing of a score.
_FAINT = -500  # An added fill that is scaled down to this still hides.


class Stage(enum.Enum):
    SCORES = "scores"
    LOG_PROBABILITIES = "log-probabilities"
    EXPONENTIALS = "exponentials"
    PROBABILITIES = "probabilities"


class Factor(NamedTuple):
    """An array that multiplies, or that divides."""

    term: Term
    divides: bool


@dataclasses.dataclass(frozen=True)
class Scores:
    """`cap * tanh(scale * factors * matmul / cap) + biases`, masked, at some stage of its softmax and its dropout.

    Attributes:
        fill: What stands where one of the `masks` does not hold, or is `added` there.
        absorbed: Whether an added fill leaves nothing of the score.
        shifted: The axes along which a maximum has been subtracted.
        keys: The axes of the softmax, once they are known.
        gains: Factors of the probabilities that are not constants, such as a traced dropout rate.
        values: The other operand of the second matmul, once that has run.
    """

    order: Order
    scale: float = 1.0
    factors: tuple[Factor, ...] = ()
    cap: float | None = None
    biases: tuple[tuple[Term, float], ...] = ()
    masks: tuple[Condition, ...] = ()
    fill: float = -math.inf
    added: bool = False
    absorbed: bool = False
    shifted: Order | None = None
    stage: Stage = Stage.SCORES
    exponential: Node | None = None
    keys: Order = ()
    keeps: tuple[Condition, ...] = ()
    keep_scale: float = 1.0
    gains: tuple[Factor, ...] = ()
    values: Operand | None = None
    second: Node | None = None

    def terms(self) -> list[Term]:
        return [each[0] for each in (*self.factors, *self.biases, *self.masks, *self.keeps, *self.gains)]

    def times(self, number: float) -> "Scores":
        if self.stage in (Stage.EXPONENTIALS, Stage.PROBABILITIES):
            return dataclasses.replace(self, keep_scale=self.keep_scale * number)
        if self.stage != Stage.SCORES or not 0 < number < math.inf or (self.added and self.fill * number > _FAINT):
            raise Mismatch(f"its {self.stage.value} are multiplied by {number:g}")
        biases = tuple((term, factor * number) for term, factor in self.biases)
        cap = self.cap and self.cap * number
        return dataclasses.replace(self, scale=self.scale * number, cap=cap, biases=biases, fill=self.fill * number)

    def hidden(self, where: Condition, fill: float, *, added: bool = False, absorbed: bool = False) -> "Scores":
        if self.stage != Stage.SCORES or math.isnan(fill) or fill == math.inf:
            raise Mismatch(f"some of its {self.stage.value} are set to {fill:g}")
        if self.masks and (fill, added) != (self.fill, self.added):
            raise Mismatch("two masks hide its scores in different ways; combine them, and apply the result once")
        conditions = (*self.masks, *masks.conjuncts(where))
        return dataclasses.replace(self, masks=conditions, fill=fill, added=added, absorbed=absorbed)

    def plus(self, term: Term, sign: float, dtype: np.dtype) -> "Scores":
        if self.stage != Stage.SCORES:
            raise Mismatch(f"something is added to its {self.stage.value}")
        if (found := masks.zero_or_number(term)) and (fill := sign * found[1]) < 0:
            visible = found[0]
            if fill == -math.inf and (not self.masks or self.fill == fill):
                return self.hidden(visible, fill)
            absorbed = -fill * float(jnp.finfo(dtype).eps) >= _ABSORBING_SPACING - 1
            if not self.masks and (absorbed or fill <= HIDES):
                return self.hidden(visible, fill, added=True, absorbed=absorbed)
        if self.masks and not self.added and self.fill > -math.inf:
            raise Mismatch("a bias is added to its scores after their mask; add it before")
        return dataclasses.replace(self, biases=(*self.biases, (term, sign)))

    def held_in(self, dtype: np.dtype) -> "Scores":
        """Until the maximum is subtracted, a fill can overflow."""
        if self.stage != Stage.SCORES or self.shifted is not None:
            return self
        with np.errstate(over="ignore"):
            return dataclasses.replace(self, fill=float(np.float32(self.fill).astype(dtype)))

    def capped(self) -> "Scores":
        if self.stage != Stage.SCORES or self.cap or self.biases or self.added or self.shifted is not None:
            raise Mismatch("its soft cap does not come first; apply the cap before any bias or added mask")
        return dataclasses.replace(self, cap=1.0, fill=math.tanh(self.fill) if self.masks else self.fill)

    def normalised(self, keys: Order, stage: Stage) -> "Scores":
        if self.shifted is not None and not set(axes.finest(keys)) <= set(axes.finest(self.shifted)):
            raise Mismatch("its maximum and its sum are taken along different axes")
        return dataclasses.replace(self, keys=keys, stage=stage)
