"""The forward and the backward kernel: what they take, their references, and their launches."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern._core.op import Kernel
from jaxkern._core.signature import Signature
from jaxkern._engines.attention.kernel import map_tiles
from jaxkern._engines.attention.pipeline import Inputs, Pipeline, Side, box_count
from jaxkern._engines.attention.plan import TILE, WORD, Plan
from jaxkern._engines.attention.schedule import Schedule
from jaxkern._gpu.card import Target
from jaxkern._ops.attention import formulas, masks, plans
from jaxkern._ops.attention.formulas import LOG2_E, Results
from jaxkern._ops.attention.reference import Operands, Options
from jaxkern._ops.attention.signatures import OUTPUT, PER_QUERY, axis_names


class BackwardOperands(NamedTuple):
    operands: Operands
    results: Results
    doutput: Any


class Gradients(NamedTuple):
    query: Any
    key: Any
    value: Any
    bias: Any


@dataclasses.dataclass(frozen=True)
class Forward(Kernel):
    """Takes `Operands` with `Tiles` for the mask and words for dropout's, and returns `Results`."""

    options: Options
    zero_if_empty: bool  # Whether a row of scores that are all minus infinity gives zeros, and not NaN.
    takes_vmap_axes = True

    def signature_for(self, operands: Operands) -> Signature:
        return Signature(axis_names(operands), Results(OUTPUT, PER_QUERY, PER_QUERY))

    def reference(self, operands: Operands) -> Results:
        x, tiles = self.options.scores(operands), operands.mask
        queries, keys = x.shape[3:]
        if (visible := tiles.visible(queries, keys)) is not None:
            fill = -np.inf if tiles.fill is None else tiles.fill[..., :queries, None]
            if self.options.hiding.added:
                fill += x if operands.bias is not None else x - lax.stop_gradient(x)
            x = jnp.where(visible, x, fill)
        peak = lax.stop_gradient(jnp.max(x, axis=-1, keepdims=True, initial=jnp.finfo(x.dtype).min))
        weights = jnp.exp(x - peak)
        total = weights.sum(-1, keepdims=True)
        total = jnp.where(total == 0, 1, total) if self.zero_if_empty else total
        keep = None if operands.keep is None else masks.unpacked(operands.keep, queries, keys)
        output = self.options.weighted_sum(weights / total, operands._replace(keep=keep))
        shift = lax.stop_gradient(jnp.log2(total))
        statistics = (shift + peak * LOG2_E, None) if operands.bias is None else (shift, peak)
        padding = [(0, 0)] * 3 + [(0, -queries % TILE)]
        return Results(output, *jax.tree.map(lambda each: jnp.pad(each[..., 0], padding), statistics))

    def launch(self, target: Target, operands: Operands) -> Results:
        if _cannot_interpret(target):
            return _by_reference(self, operands, operands.query)
        flat = _Flat.of(operands)
        batch, queries, heads, _ = flat.query.shape
        per_query = jax.ShapeDtypeStruct((batch, heads, queries + -queries % TILE), jnp.float32)
        output = jax.ShapeDtypeStruct((batch, queries, heads, flat.value.shape[-1]), flat.value.dtype)
        inputs = flat.inputs((flat.query,), (flat.key, flat.value), {}, by_query=True)
        plan = self.plan.forward if self.plan and self.plan.forward else _plan(inputs, [output], 1.5)
        pipeline = Pipeline(target, plan, flat.schedule(target, by_query=True), by_query=True, group=1)
        formula = functools.partial(formulas.forward, self.options, self.zero_if_empty)
        out_type = Results(output, per_query, None if flat.bias is None else per_query)
        out, _ = map_tiles(formula, inputs, pipeline, name="attention_forward", out_type=out_type)
        *leading, _, heads, group, _ = operands.query.shape
        statistics = jax.tree.map(lambda x: x.reshape(*leading, heads, group, -1), out[1:])
        return Results(out.output.reshape(*operands.query.shape[:-1], -1), *statistics)


@dataclasses.dataclass(frozen=True)
class Backward(Kernel):
    """Returns `Gradients`."""

    forward: Forward
    bias_gradient: bool
    takes_vmap_axes = True

    def signature_for(self, operands: BackwardOperands) -> Signature:
        forward = self.forward.signature_for(operands.operands)
        return Signature(BackwardOperands(forward.operands, forward.results, OUTPUT), Gradients(*forward.operands[:4]))

    def reference(self, operands: BackwardOperands) -> Gradients:
        given = operands.operands

        def output(*arrays: jax.Array) -> jax.Array:
            return self.forward.reference(given.with_arrays(*arrays)).output

        gradients = Gradients(*jax.vjp(output, *given[:4])[1](operands.doutput))
        return gradients._replace(bias=gradients.bias.astype(jnp.float32) if self.bias_gradient else None)

    def launch(self, target: Target, operands: BackwardOperands) -> Gradients:
        given, results, doutput = operands
        if _cannot_interpret(target):
            return _by_reference(self, operands, given.query)
        flat, delta = _Flat.of(given), jnp.sum(doutput.astype(jnp.float32) * results.output.astype(jnp.float32), -1)
        delta = jnp.moveaxis(delta, -3, -1)
        delta = jnp.pad(delta, [(0, 0)] * (delta.ndim - 1) + [(0, -delta.shape[-1] % TILE)])
        vectors = {"shift": results.shift, "peak": results.peak, "delta": delta}
        vectors = {name: _merged(x, 1) for name, x in vectors.items() if x is not None}
        doutput = doutput.reshape(*flat.query.shape[:-1], -1)
        dquery, dbias = self._by_query(target, flat, doutput, vectors)
        gradients = Gradients(dquery, *self._by_key(target, flat, doutput, vectors), dbias)  # type: ignore[call-arg]
        return Gradients(*(None if g is None else g.reshape(x.shape) for g, x in zip(gradients, given, strict=False)))

    def _by_query(self, target: Target, flat: "_Flat", doutput: jax.Array, vectors: dict[str, Any]) -> tuple[Any, Any]:
        inputs = flat.inputs((flat.query, doutput), (flat.key, flat.value), vectors, by_query=True)
        schedule, sums = flat.schedule(target, by_query=True), None
        if self.bias_gradient:
            batch, heads, queries, keys = flat.bias.shape
            shared = schedule.shape[0] // batch, schedule.shape[1] // heads, schedule.shape[2] if queries == 1 else 1
            schedule = dataclasses.replace(schedule, shared=shared)
            sums = jnp.zeros(
                (schedule.copies, batch, heads, queries + -queries % TILE, keys + -keys % TILE), jnp.float32
            )
        plan = self.plan.queries if self.plan and self.plan.queries else _plan(inputs, [flat.query], self._tiles(2))
        pipeline = Pipeline(target, plan, schedule, by_query=True, group=1)
        formula, out_type = (
            self._formula(formulas.query_gradient),
            jax.ShapeDtypeStruct(flat.query.shape, flat.query.dtype),
        )
        dquery, sums = map_tiles(formula, inputs, pipeline, name="attention_dquery", out_type=out_type, sums=sums)
        if sums is None:
            return dquery, None
        return dquery, (sums.sum((0, 3))[:, :, None] if queries == 1 else sums.sum(0)[:, :, :queries])[..., :keys]

    def _by_key(self, target: Target, flat: "_Flat", doutput: jax.Array, vectors: dict[str, Any]) -> list[jax.Array]:
        matrices, schedule = (flat.key, flat.value), flat.schedule(target, by_query=False)
        batch, keys, key_heads, _ = flat.key.shape
        heads, group = schedule.shape[1], flat.query.shape[2] // schedule.shape[1]
        apart = plans.splits_key_pass(sum(map(box_count, matrices)))
        gradients: dict[int, jax.Array] = {}
        for wanted in [(0,), (1,)] if apart else [(0, 1)]:
            inputs = flat.inputs((flat.query, doutput), matrices[: 2 - min(wanted)], vectors, by_query=False)
            out_type = {
                i: jax.ShapeDtypeStruct((batch, keys, heads, matrices[i].shape[-1]), flat.key.dtype) for i in wanted
            }
            plan = (
                self.plan.keys
                if self.plan and self.plan.keys
                else _plan(inputs, out_type.values(), self._tiles(2 - min(wanted)))
            )
            pipeline = Pipeline(target, plan, schedule, by_query=False, group=group)
            formula = self._formula(formulas.key_gradients)
            gradients |= map_tiles(formula, inputs, pipeline, name="attention_dkey", out_type=out_type)[0]
        return [gradients[i].reshape(batch, keys, key_heads, heads // key_heads, -1).sum(3) for i in range(2)]

    def _formula(self, formula: Callable[..., None]) -> Callable[..., None]:
        return functools.partial(formula, self.forward.options)

    def _tiles(self, matmuls: int) -> int:
        return matmuls + bool(self.forward.options.softcap)


class _Flat(NamedTuple):
    """One device's operands as the engine takes them: with one axis for all examples and one for all heads."""

    query: jax.Array
    key: jax.Array
    value: jax.Array
    bias: Any
    keep: Any
    tiles: masks.Tiles

    @classmethod
    def of(cls, operands: Operands) -> "_Flat":
        query, key, value, bias, keep, tiles = operands
        query = query.reshape(-1, query.shape[-4], math.prod(query.shape[-3:-1]), query.shape[-1])
        key, value = (x.reshape(-1, *x.shape[-3:]) for x in (key, value))
        trailing = masks.Tiles(by_query=2, by_key=2, words=2, first=1, stop=1, segments=1, fill=1)
        return cls(query, key, value, _merged(bias, 2), _merged(keep, 2), masks.Tiles(*map(_merged, tiles, trailing)))

    def inputs(
        self, of_queries: tuple[Any, ...], of_keys: tuple[Any, ...], vectors: dict[str, Any], *, by_query: bool
    ) -> Inputs:
        def present(**arrays: Any) -> dict[str, Any]:
            return {name: x for name, x in arrays.items() if x is not None}

        tiles = self.tiles
        vectors = vectors | present(first=tiles.first, stop=tiles.stop, fill=tiles.fill, query_segments=tiles.segments)
        queries, keys = Side(of_queries, vectors), Side(of_keys, present(key_segments=tiles.segments))
        sides = (queries, keys, tiles.by_query) if by_query else (keys, queries, tiles.by_key)
        return Inputs(*sides, present(words=tiles.words, keep=self.keep), self.bias)

    def schedule(self, target: Target, *, by_query: bool) -> Schedule:
        batch, length, heads, _ = (self.query if by_query else self.key).shape
        tiles, all_heads = -(-length // TILE), self.query.shape[2]
        if not by_query:
            # A task takes a whole group of heads, unless that leaves too few tasks or their masks differ.
            counts = (n for n in range(max(heads, self.tiles.by_key.shape[1]), all_heads, heads) if all_heads % n == 0)
            heads = next((n for n in counts if 2 * batch * n * tiles >= 3 * target.multiprocessors), all_heads)
        return Schedule((batch, heads, tiles), target.multiprocessors, last_first=by_query)


def _cannot_interpret(target: Target) -> bool:
    """On several devices, the interpreter cannot run a kernel that has barriers."""
    return target.interpret and jax.sharding.get_abstract_mesh().size > 1


def _by_reference(kernel: Kernel, operands: Any, query: jax.Array) -> Any:
    return functools.reduce(lambda f, _: jax.vmap(f), query.shape[5:], kernel.reference)(operands)


def _merged(x: jax.Array | None, trailing: int) -> jax.Array | None:
    """(..., batch, heads, group) and so many more axes, as (examples, heads) and those."""
    if x is None:
        return None
    return x.reshape(-1, math.prod(x.shape[-trailing - 2 : -trailing]), *x.shape[-trailing:])


def _plan(inputs: Inputs, results: Any, score_tiles: float) -> Plan:
    return plans.plan(
        row_boxes=sum(map(box_count, inputs.rows.matrices)),
        column_boxes=sum(map(box_count, inputs.columns.matrices)),
        result_boxes=sum(map(box_count, results)),
        score_tiles=score_tiles + (inputs.bias is not None),
        extras=[4] * len(inputs.columns.vectors) + [4 * TILE // WORD] * len(inputs.words),
    )
