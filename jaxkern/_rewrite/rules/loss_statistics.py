"""Which kernels give the statistics that a loss is made of, and how each follows from their results."""

import dataclasses
from collections.abc import Iterable

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._ops.softmax.loss_kernels import CrossEntropy
from jaxkern._ops.softmax.pair_kernels import PairedSums
from jaxkern._ops.softmax.pairs import Pair, Sums
from jaxkern._ops.softmax.reference import GAP_SCALE, Loss, Statistics
from jaxkern._rewrite.graph.nodes import Mismatch
from jaxkern._rewrite.read import statistics as st
from jaxkern._rewrite.read.algebra import Quantity
from jaxkern._rewrite.read.polynomial import Polynomial
from jaxkern._rewrite.read.statistics import Source, per_row

# What the kernels give. All are measured from the row's largest logit, which then cancels before anything is rounded.
_LARGEST, _TOTAL, _LOG_TOTAL, _BELOW, _GAPS = "largest", "total", "log total", "below largest", "gaps"
_MEAN_GAP, _WEIGHTED, _EXP_LARGEST = "mean gap", "weighted gaps", "exp of largest"


def is_known(quantity: Quantity) -> bool:
    if quantity.name == st.SUM_OF_EXP:
        return not quantity.argument[1].terms
    return quantity.name in (st.LOGSUMEXP, st.PICKED, st.SUM, st.SUM_X_LOG_X, st.EXPECTED, st.DOT)


@dataclasses.dataclass(frozen=True)
class Launches:
    """The ops to call, each under its sources."""

    singles: dict[Source, CrossEntropy]
    pairs: dict[tuple[Source, Source], PairedSums]
    probabilities: frozenset[Source]

    @classmethod
    def giving(cls, quantities: Iterable[Quantity]) -> "Launches":
        arguments: dict[str, list[tuple[Source, ...]]] = {}
        for name, _, argument in filter(is_known, quantities):
            sources = (argument,) if isinstance(argument, Source) else argument[: 1 if name == st.SUM_OF_EXP else 2]
            arguments.setdefault(name, []).append(sources)

        def of(*names: str) -> list[tuple[Source, ...]]:
            return sorted(each for name in names for each in arguments.get(name, ()))

        probabilities = frozenset(each[0] for each in of(st.DOT, st.SUM_X_LOG_X))
        logits = {source for each in of(st.LOGSUMEXP, st.PICKED, st.SUM_OF_EXP, st.EXPECTED) for source in each}
        logits |= {each[1] for each in of(st.DOT)} | {each for (each,) in of(st.SUM) if each not in probabilities}
        if probabilities & logits or not probabilities <= {each[0] for each in of(st.DOT)}:
            raise Mismatch("the targets are used both as probabilities and as logits")
        sums = of(st.EXPECTED, st.DOT) + [each * 2 for each in of(st.SUM_X_LOG_X)]
        pairs = {}
        for first, second in sorted({tuple(sorted(each)) for each in sums if len(set(each)) == 2}):
            place = {first: 0, second: 1}
            asked = frozenset((place[i], place[j]) for i, j in sums if i in place and j in place)
            pairs[first, second] = PairedSums(Pair((Loss(), None if second in probabilities else Loss()), asked))
        paired, singles = {source for each in pairs for source in each}, {}
        for source in sorted(logits):
            if source not in paired or (source,) in of(st.PICKED, st.SUM):
                wanted = {
                    "gaps": (source,) in of(st.SUM),
                    "weighted": (source, source) in sums and source not in paired,
                }
                singles[source] = CrossEntropy(Loss(asked=frozenset(name for name in wanted if wanted[name])))
        return cls(singles, pairs, probabilities)

    def from_results(self, form: Polynomial, width: int) -> Polynomial:
        """In the quantities that `arrays` has."""

        def expanded(name: str, argument: Source | tuple[Source, Source]) -> Polynomial:
            if name == st.SUM_OF_EXP:
                return per_row(_TOTAL, argument[0]) * per_row(_EXP_LARGEST, argument[0])
            if name == st.EXPECTED:
                return per_row(_LARGEST, argument[1]) + per_row(_MEAN_GAP, argument)
            if name == st.DOT:
                return per_row(_LARGEST, argument[1]) * per_row(_TOTAL, argument[0]) + per_row(_WEIGHTED, argument)
            if argument in self.probabilities:
                return per_row(_TOTAL, argument) if name == st.SUM else per_row(_WEIGHTED, (argument, argument))
            if name == st.SUM:
                return per_row(_LARGEST, argument) * width + per_row(_GAPS, argument) * (1 / GAP_SCALE)
            return per_row(_LARGEST, argument) + per_row(_LOG_TOTAL if name == st.LOGSUMEXP else _BELOW, argument)

        return form.substitute({each: expanded(each.name, each.argument) for each in filter(is_known, form.quantities)})

    def arrays(
        self, singles: dict[Source, Statistics], pairs: dict[tuple[Source, Source], Sums]
    ) -> tuple[dict[Quantity, jax.Array], dict[Quantity, jax.Array]]:
        """The quantities, and for some of them the rows in which they are NaN.

        Those are rows of -inf in logits that weight others, as a padded teacher's. They hold finite numbers here, so
        that the gradient is clean if the program masks them.
        """
        found: dict[tuple[str, object], jax.Array] = {}
        undefined: dict[Quantity, jax.Array] = {}
        for sources, (largest, totals, weighted) in pairs.items():
            totals = list(totals)
            for i, source in enumerate(sources):
                if source not in self.probabilities and (i, 1 - i) in weighted:
                    undefined[Quantity(_LOG_TOTAL, True, source)] = is_empty = totals[i] == 0
                    undefined[Quantity(_MEAN_GAP, True, (source, sources[1 - i]))] = is_empty
                    totals[i] = jnp.where(is_empty, 1, totals[i])
                found |= _of_rows(source, largest[i], totals[i])
            for (i, j), each in weighted.items():
                found[_WEIGHTED, (sources[i], sources[j])] = each
                found[_MEAN_GAP, (sources[i], sources[j])] = each / totals[i]
        for source, own in singles.items():
            if not any(source in sources for sources in pairs):
                found |= _of_rows(source, own.largest, own.total)
            found |= {(_BELOW, source): own.picked - lax.stop_gradient(own.largest), (_GAPS, source): own.gaps}
            if own.weighted is not None:
                found[_MEAN_GAP, (source, source)] = own.weighted / own.total
        return {Quantity(name, True, argument): each for (name, argument), each in found.items()}, undefined


def _of_rows(source: Source, largest: jax.Array | None, total: jax.Array) -> dict[tuple[str, object], jax.Array]:
    if largest is None:
        return {(_TOTAL, source): total}
    largest = lax.stop_gradient(largest)
    arrays = {_LOG_TOTAL: jnp.log(total), _LARGEST: largest, _TOTAL: total, _EXP_LARGEST: jnp.exp(largest)}
    return {(name, source): each for name, each in arrays.items()}
