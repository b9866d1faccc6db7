"""The forward and the backward kernel: what they take and give, and their references."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern._core.op import Kernel
from jaxkern._core.signature import Signature
from jaxkern._gpu.card import Target
from jaxkern._ops.attention import launches, masks
from jaxkern._ops.attention.formulas import Results, unit
from jaxkern._ops.attention.reference import BackwardOperands, Operands, Options
from jaxkern._ops.attention.signatures import OUTPUT, PER_QUERY, axis_names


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
        statistics = lax.stop_gradient(jnp.log2(total)), peak / unit(self.options, operands.bias is not None)
        return Results(output, *jax.tree.map(lambda each: masks.padded(each[..., 0]), statistics))

    def launch(self, target: Target, operands: Operands) -> Results:
        if not target.runs_barriers:
            return _by_reference(self, operands, operands.query)
        return launches.forward(self.options, self.zero_if_empty, target, operands)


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
        if not target.runs_barriers:
            return _by_reference(self, operands, operands.operands.query)
        return Gradients(*launches.backward(self.forward.options, target, *operands, of_bias=self.bias_gradient))


def _by_reference(kernel: Kernel, operands: Any, query: jax.Array) -> Any:
    return functools.reduce(lambda f, _: jax.vmap(f), query.shape[5:], kernel.reference)(operands)
