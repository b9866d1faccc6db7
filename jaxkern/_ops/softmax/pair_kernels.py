"""The kernels that compare two arrays over their classes, in one pass each way. Blocks, and devices, split a row."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._core.backend import Backend
from jaxkern._core.op import Kernel, OpWithBackward, Static
from jaxkern._core.signature import Signature
from jaxkern._engines.rows.formula import Rows, without_fma
from jaxkern._engines.rows.kernel import Inputs, Outputs, map_rows
from jaxkern._engines.rows.plan import MAX_SPLIT, shape_obstacle
from jaxkern._gpu.card import Target
from jaxkern._ops.softmax import parts, plans, softcap
from jaxkern._ops.softmax.loss_kernels import LOGITS
from jaxkern._ops.softmax.pairs import SIDES, Pair, Side, Sums

type Sides = tuple[Side, Side]

_AXES = (Side(LOGITS, "classes"),) * 2


class BackwardOperands(NamedTuple):
    sides: Any
    per_row: Any  # `Sums`, with the largest logits as they were, and the cotangents of the others. It has no keys.


@dataclasses.dataclass(frozen=True)
class PairedSums(OpWithBackward):
    """Takes two `Side`s and returns their `Sums`, from which XLA works out the losses."""

    pair: Pair
    signature = Signature(_AXES, results="*rows")

    def obstacle(self, sides: Sides) -> str | None:
        return shape_obstacle(sides[0].values.shape, MAX_SPLIT)

    def reference(self, sides: Sides) -> Sums:
        return self.pair.sums(sides)

    def launch(self, target: Target, sides: Sides) -> Sums:
        pair = self.pair
        types, tree = jax.tree.flatten(jax.eval_shape(pair.sums, sides))
        names = list(map(str, range(len(types))))

        def formula(rows: Rows, **tiles: Any) -> dict[str, Any]:
            xs, _ = _preprocessed(pair, sides, tiles)
            largest = tuple(parts.largest(rows, x) if loss else None for loss, x in zip(pair.losses, xs, strict=True))
            terms = list(map(pair.terms, SIDES, xs, jax.tree.map(rows.tile.broadcast_columns, largest)))
            sums = rows.sum(pair.summands(terms))._replace(largest=largest)
            return dict(zip(names, jax.tree.leaves(sums), strict=True))

        plan = self.plan or plans.pair(target.card, [side.values for side in sides], backward=False)
        outputs, name = Outputs(per_row=dict.fromkeys(names, jnp.float32)), f"{_name(pair)}_forward"
        results = map_rows(formula, _inputs(sides), outputs, plan=plan, target=target, name=name, approx_math=True)
        by_part = jax.tree.unflatten(tree, (results[each] for each in names))
        largest = jax.tree.map(lambda each: jnp.max(each, axis=0), by_part.largest)
        sums = _merged(by_part, largest, parts.add)
        # XLA copies logits that are to be overwritten, unless it sees that every read of them comes first.
        return lax.optimization_barrier(sums) if any(loss and loss.reuse_logits for loss in pair.losses) else sums

    def merge(self, results: Sums, over: Sums) -> Sums:
        if not (axes := over.totals[0]):
            return results
        return _merged(results, lax.pmax(results.largest, axes), lambda each: lax.psum(each, axes))

    def save(self, sides: Sides, results: Sums, differentiated: Any) -> Any:
        wanted = tuple(i for i in SIDES if any(differentiated[i]))
        return sides, results.largest, Static(PairBackward(self.pair, wanted))

    def backward(self, backend: Backend, saved: Any, cotangents: Sums, dtypes: Any) -> Any:
        sides, largest, kernel = saved
        per_row = Sums(
            largest,  # It is only a shift.
            tuple(jnp.zeros_like(largest[0]) if each is None else each for each in cotangents.totals),
            tuple(cotangents.weighted[key] for key in sorted(self.pair.asked)),
        )
        results = kernel.value(backend, BackwardOperands(sides, per_row))

        def with_bias(dx: jax.Array | None, side: Side) -> Side:
            has_none = dx is None or side.bias is None
            return Side(dx, None if has_none else jnp.sum(dx, tuple(range(side.values.ndim - 1)), jnp.float32))  # type: ignore[arg-type]

        return tuple(map(with_bias, results, sides))


@dataclasses.dataclass(frozen=True)
class PairBackward(Kernel):
    """Returns the cotangent of each `wanted` side's values, and None for the other."""

    pair: Pair
    wanted: tuple[int, ...]
    signature = Signature(BackwardOperands(_AXES, per_row="*rows"), results=LOGITS)

    @property
    def in_place(self) -> bool:  # type: ignore[override]
        return all(loss and loss.reuse_logits for loss in (self.pair.losses[i] for i in self.wanted))

    def reference(self, operands: BackwardOperands) -> tuple[jax.Array | None, ...]:
        sides, per_row = operands
        xs, slopes = self.pair.preprocessed(sides)
        results = self._cotangents(xs, slopes, jax.tree.map(lambda each: each[..., None], per_row))
        return tuple(results[f"x{i}"].astype(sides[i].values.dtype) if i in self.wanted else None for i in SIDES)

    def launch(self, target: Target, operands: BackwardOperands) -> tuple[jax.Array | None, ...]:
        sides, arrays = operands.sides, [side.values for side in operands.sides]

        def formula(rows: Rows, per_row: Sums, **tiles: Any) -> dict[str, Any]:
            per_row = jax.tree.map(lambda ref: rows.tile.broadcast_columns(rows.lookup(ref)), per_row)
            return self._cotangents(*_preprocessed(self.pair, sides, tiles), per_row)

        inputs = dataclasses.replace(_inputs(sides), tables={"per_row": jax.tree.map(jnp.ravel, operands.per_row)})
        dtypes = {f"x{i}": arrays[i].dtype for i in self.wanted}
        outputs = Outputs(dtypes, in_place_columns=arrays[0].shape[-1] if self.in_place else None)
        plan, name = self.plan or plans.pair(target.card, arrays, backward=True), f"{_name(self.pair)}_backward"
        results = map_rows(formula, inputs, outputs, plan=plan, target=target, name=name, approx_math=True)
        return tuple(results.get(f"x{i}") for i in SIDES)

    def _cotangents(self, xs: Any, slopes: Any, per_row: Sums) -> dict[str, jax.Array]:
        terms = list(map(self.pair.terms, SIDES, xs, per_row.largest))
        weighted = zip(sorted(self.pair.asked), per_row.weighted, strict=True)
        per_row = per_row._replace(weighted={key: each for key, each in weighted if each is not None})
        results = {i: self.pair.cotangent(i, terms, per_row) for i in self.wanted}
        return {f"x{i}": each if slopes[i] is None else each * slopes[i] for i, each in results.items()}


def _name(pair: Pair) -> str:
    return "kl_divergence" if pair.losses[1] else "soft_cross_entropy"


def _inputs(sides: Sides) -> Inputs:
    return Inputs({f"x{i}": sides[i].values for i in SIDES}, {f"bias{i}": sides[i].bias for i in SIDES})


def _preprocessed(pair: Pair, sides: Sides, tiles: dict[str, Any]) -> tuple[Any, Any]:
    """Each side's tile, and the slopes of their preprocessing."""

    def one(i: int) -> tuple[jax.Array, Any]:
        x, bias, loss = tiles[f"x{i}"], tiles[f"bias{i}"], pair.losses[i]
        return softcap.preprocessed(x if bias is None else x + bias, loss, sides[i].values.dtype) if loss else (x, None)

    xs, slopes = zip(*map(one, SIDES), strict=True)
    return xs, slopes


def _merged(own: Sums, largest: Any, add: Callable[[jax.Array], jax.Array]) -> Sums:
    """The sums of whole rows, from those of their parts. Each part has measured from its own largest logits."""
    shifts = jax.tree.map(lambda part, whole: part - lax.broadcast_to_rank(whole, part.ndim), own.largest, largest)
    factors = [1.0 if shift is None else jnp.exp(shift) for shift in shifts]
    totals = [without_fma(total * factor) for total, factor in zip(own.totals, factors, strict=True)]

    def weighted(i: int, j: int) -> jax.Array:
        moved = 0.0 if shifts[j] is None else without_fma(totals[i] * jnp.where(totals[i] == 0, 0, shifts[j]))
        return add(without_fma(jnp.where(factors[i] == 0, 0, own.weighted[i, j]) * factors[i]) + moved)

    return Sums(largest, tuple(map(add, totals)), {key: weighted(*key) for key in own.weighted})
