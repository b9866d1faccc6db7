"""The three passes of attention, as formulas for the engine. Each computes the scores again, and none stores them.

The gradients of the queries and of the keys have a pass each, so every sum belongs to one thread and has one order.
"""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxkern._engines.attention import wgmma
from jaxkern._engines.attention.plan import FILLED, FULL, TILE
from jaxkern._engines.attention.tiles import ROW_LAYOUT, Rows, Step
from jaxkern._gpu import inline
from jaxkern._gpu.boxes import BOX, LAYOUT, spread
from jaxkern._gpu.launch import Ref
from jaxkern._ops.attention.reference import Options

LOG2_E = math.log2(math.e)
_LOWEST = float(np.finfo(np.float32).min)  # A maximum starts here, since infinity minus infinity is NaN.


class Results(NamedTuple):
    """A probability is `2 ** ((score - peak) * unit * log2(e) - shift)`, with the score and the peak in `unit`s.

    The peak is a row's largest score. It can be so large that a sum with it would lose the normaliser, and a product
    with it more than the exponential's range. So it is subtracted first.
    """

    output: Any
    shift: Any
    peak: Any


def unit(options: Options, biased: bool) -> float:
    """Until the exponential, scores are counted in this, which spares each a multiplication."""
    return 1.0 if biased else options.softcap or options.scale


@dataclasses.dataclass(frozen=True)
class _Scores:
    """One step's scores."""

    options: Options
    step: Step
    row_vectors: dict[str, jax.Array]
    bias: jax.Array | None

    @classmethod
    def started(cls, options: Options, rows: Rows, index: jax.Array | int, vectors: dict[str, jax.Array]) -> "_Scores":
        """Waits for a step's first matrix. What it reads from global memory is then on its way."""
        step = rows.step(index)
        _, bias = step.position, None if rows.inputs.bias is None else step.bias()
        step.wait(0)
        return cls(options, step, vectors, bias)

    @property
    def unit(self) -> float:
        return unit(self.options, self.bias is not None)

    def has(self, name: str) -> bool:
        inputs = self.step.rows.inputs
        return name in inputs.rows.vectors | inputs.columns.vectors | inputs.words

    def vector(self, name: str) -> jax.Array:
        return self.step.spread(self.row_vectors[name]) if name in self.row_vectors else self.step.vector(name)

    def masked(self, products: jax.Array) -> tuple[jax.Array, jax.Array | None]:
        """The scores, and the cap's slope if there is one."""
        options, step, slope = self.options, self.step, None
        x = products
        if options.softcap:  # The hardware's own tanh is right to only 11 bits.
            x = 1 - 2 * inline.reciprocal(
                step.rows.target, jnp.exp2(x * (2 * LOG2_E * options.scale / options.softcap)) + 1, LAYOUT
            )
            slope = 1 - x * x
        if self.bias is not None:
            x = x * (options.softcap or options.scale) + self.bias.astype(jnp.float32)
        if self._has_mask() or self._ragged_keys():
            x = lax.cond(step.position.kind != FULL, self._hidden, lambda x: x, x)
        return x, slope

    def probabilities(self, x: jax.Array) -> jax.Array:
        return jnp.exp2((x - self.vector("peak")) * (self.unit * LOG2_E) - self.vector("shift"))

    def kept(self, x: jax.Array) -> jax.Array:
        return jnp.where(self.step.bits("keep"), x, 0.0) if self.has("keep") else x

    def cotangent(self, probabilities: jax.Array, dprobabilities: jax.Array) -> jax.Array:
        """Of the scores after the cap and the bias."""
        dx = probabilities * (self.kept(dprobabilities) * self.options.keep_scale - self.vector("delta"))
        if not self.has("fill") or self.options.hiding.added:
            return dx
        return lax.cond(self.step.position.kind == FILLED, lambda: jnp.where(self._visible(), dx, 0.0), lambda: dx)

    def _has_mask(self) -> bool:
        return any(map(self.has, ("words", "first", "query_segments")))

    def _ragged_keys(self) -> int | None:
        """The number of keys, if they are the columns and end within a tile."""
        keys = self.step.rows.inputs.columns.matrices[0].shape[1]
        return keys if keys % TILE and self.step.rows.pipeline.by_query else None

    def _visible(self) -> jax.Array:
        conditions = [self.step.bits("words")] if self.has("words") else []
        if self.has("first"):
            _, key = self.step.queries_and_keys()
            conditions += [self.vector("first") <= key, key < self.vector("stop")]
        if self.has("query_segments"):
            conditions.append(self.vector("query_segments") == self.vector("key_segments"))
        return functools.reduce(lax.bitwise_and, conditions)

    def _hidden(self, x: jax.Array) -> jax.Array:
        if self._has_mask():
            fill = self.vector("fill") * (1 / self.unit) if self.has("fill") else -np.inf
            adds = self.options.hiding.added and self.bias is not None
            x = jnp.where(self._visible(), x, x + fill if adds else fill)
        if keys := self._ragged_keys():
            x = jnp.where(self.step.queries_and_keys()[1] < keys, x, -np.inf)
        return x


def forward(options: Options, zero_if_empty: bool, rows: Rows, out: Results, sums: None) -> None:
    """The rows are queries, and the columns keys and values. One step's softmax overlaps the last step's sum."""
    target, vectors, dtype = rows.target, rows.vectors(), out.output.dtype

    def softmax(scores: _Scores, products: jax.Array, old: jax.Array) -> tuple[jax.Array, ...]:
        """The weights, the new maximum, the factor for all that was summed under the old one, and the weights' sum."""
        step, (x, _) = scores.step, scores.masked(products)
        new, to_base_2 = jnp.maximum(old, jnp.max(x, axis=1)), scores.unit * LOG2_E
        weights, factor = jnp.exp2((x - step.spread(new)) * to_base_2), jnp.exp2((old - new) * to_base_2)
        kept = scores.kept(weights)
        step.release(0)
        return kept, new, factor, jnp.sum(weights, axis=1)

    def next_step(i: jax.Array, state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        total, weights, largest, normaliser = state
        scores, last = _Scores.started(options, rows, i, vectors), rows.step(i - 1)
        products = scores.step.scores(0)
        last.wait(1)
        total = last.accumulate(total, weights, 1)
        (products,) = wgmma.finish(target, products, pending=1)
        weights, largest, factor, row_sum = softmax(scores, products, largest)
        total, weights = wgmma.finish(target, total, after=weights)
        last.release(1)
        return (
            total * spread(factor, total.shape, axis=0),
            weights.astype(dtype),
            largest,
            normaliser * factor + row_sum,
        )

    scores = _Scores.started(options, rows, 0, vectors)
    lowest = plgpu.layout_cast(jnp.full((BOX,), _LOWEST, jnp.float32), ROW_LAYOUT)
    (products,) = wgmma.finish(target, scores.step.scores(0))
    weights, largest, _, normaliser = softmax(scores, products, lowest)
    state = rows.zeros(1), weights.astype(dtype), largest, normaliser
    total, weights, largest, normaliser = lax.fori_loop(jnp.int32(1), rows.steps, next_step, state)
    rows.release()
    last = rows.step(rows.steps - 1)
    last.wait(1)
    (total,) = wgmma.finish(target, last.accumulate(total, weights, 1))
    last.release(1)
    factor = options.keep_scale / normaliser
    factor = jnp.where(normaliser == 0, 0.0, factor) if zero_if_empty else factor
    if "keep" in rows.inputs.words:  # A row of NaN of which nothing is kept gives zeros.
        factor = jnp.where(normaliser != normaliser, 0.0, factor)
    shift = jnp.where(normaliser == 0, np.inf, jnp.log(normaliser) * LOG2_E)
    rows.store_vector(out.shift, shift)
    rows.store_vector(out.peak, largest)
    rows.store_matrices([out.output], [total * spread(factor, total.shape, axis=0)])


def query_gradient(options: Options, rows: Rows, dquery: Ref, dbias: Ref) -> None:
    """The rows are queries and the output's cotangent, and the columns keys and values."""
    target, vectors = rows.target, rows.vectors()

    def next_step(i: jax.Array, total: jax.Array) -> jax.Array:
        scores, _, dx, slope = _recomputed(options, rows, i, vectors)
        scores.step.release(1)
        if dbias is not None:
            scores.step.add_to(dbias, dx)
        dx = (dx if slope is None else dx * slope).astype(dquery.dtype)
        (total,) = wgmma.finish(target, scores.step.accumulate(total, dx, 0))
        scores.step.release(0)
        return total

    total = lax.fori_loop(jnp.int32(0), rows.steps, next_step, rows.zeros(0))
    rows.release()
    rows.store_matrices([dquery], [total * options.scale])


def key_gradients(options: Options, rows: Rows, out: dict[int, Ref], _: None) -> None:
    """The rows are keys and values, and the columns queries and the output's cotangent.

    `out` has the keys' gradient at 0, the values' at 1, or both. The values' alone needs no values among the rows.
    """
    target, vectors, dtype = rows.target, rows.vectors(), rows.inputs.rows.matrices[0].dtype

    def next_step(i: jax.Array, totals: list[jax.Array]) -> list[jax.Array]:
        scores, probabilities, dx, slope = _recomputed(options, rows, i, vectors)
        weights = [
            (scores.kept(probabilities) if which else dx if slope is None else dx * slope).astype(dtype)
            for which in out
        ]
        started = [scores.step.accumulate(*each) for each in zip(totals, weights, out, strict=True)]
        totals = list(wgmma.finish(target, *started))
        scores.step.release(0)
        scores.step.release(1)
        return totals

    totals = lax.fori_loop(jnp.int32(0), rows.steps, next_step, [rows.zeros(which) for which in out])
    rows.release()
    factors = options.scale, options.keep_scale
    rows.store_matrices(list(out.values()), [total * factors[which] for which, total in zip(out, totals, strict=True)])


def _recomputed(
    options: Options, rows: Rows, index: jax.Array, vectors: dict[str, jax.Array]
) -> tuple[_Scores, jax.Array, Any, jax.Array | None]:
    """A step's probabilities, the scores' cotangent if the rows have a second matrix, and the cap's slope."""
    scores = _Scores.started(options, rows, index, vectors)
    target, step, products = rows.target, scores.step, scores.step.scores(0)
    step.wait(1)
    second = [step.scores(1)] if len(rows.inputs.rows.matrices) > 1 else []
    x, slope = scores.masked(*wgmma.finish(target, products, pending=len(second)))
    if not second:
        return scores, scores.probabilities(x), None, slope
    dprobabilities, probabilities = wgmma.finish(target, *second, after=scores.probabilities(x))
    return scores, probabilities, scores.cotangent(probabilities, dprobabilities), slope
