"""Keeps a scan's gradient of float32 matrices in bfloat16, if the body uses them only in bfloat16.

JAX would cast each layer's gradient up and stack those. With one cast after the scan, the stack is half the size,
and the optimizer can read it as it is. The numbers are the same, and so is the forward pass.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Jaxpr, jaxpr_as_fun

from jaxkern._core.notes import Note
from jaxkern._gpu.card import Target
from jaxkern._rewrite import checkpoints
from jaxkern._rewrite.graph import Graph
from jaxkern._rewrite.nodes import Node

_TILE = 128 * 128  # The part of a product that cuBLAS typically gives one block.


def rewrite(graph: Graph, node: Node) -> None:
    if node.name != "scan" or node.has_effects or graph.eager:  # An eager call would compile the new scan every time.
        return
    body, (consts, carried, *_) = node.params["jaxpr"], map(len, node.params["ft_in"].unpack())
    first = consts + carried
    matrices = (i for i, x in enumerate(node.inputs) if i >= first and x.dtype == jnp.float32 and len(x.shape) > 2)
    if not (chosen := [i for i in matrices if _is_only_narrowed(body, body.invars[i])]):
        return

    def replacement(*arrays: Any) -> Any:
        def step(carry: Any, layer: Any) -> Any:
            slices, narrow = layer
            slices = [_differentiated_as(x, narrow[i]) if i in narrow else x for i, x in enumerate(slices, first)]
            results = jaxpr_as_fun(body)(*arrays[:consts], *carry, *slices)
            return tuple(results[:carried]), results[carried:]

        # Nothing reads the numbers of these casts, so XLA removes them.
        layers = arrays[first:], {i: arrays[i].astype(jnp.bfloat16) for i in chosen}
        return lax.scan(
            step, arrays[consts:first], layers, **{key: node.params[key] for key in ("length", "reverse", "unroll")}
        )

    new = graph.replace(node.outputs, replacement, *node.inputs, at=node)
    used = next(value for value in new if value.users)
    used.notes.append(Note(None, f"gradients of {len(chosen)} scanned matrices kept in bfloat16"))


@jax.custom_jvp
def _differentiated_as(x: jax.Array, narrow: jax.Array) -> jax.Array:
    """x, whose cotangent goes to `narrow`, its cast to bfloat16."""
    return x


@_differentiated_as.defjvp
def _differentiated_as_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    (x, _), (_, tangent) = primals, tangents
    # XLA would have the gradient's product write straight into the stack, and it does not tune such a product.
    # One with fewer tiles than there are multiprocessors then misses split-K, which costs more than a copy.
    if x.size < _TILE * Target.of(interpret=False).card.multiprocessors:
        tangent = lax.optimization_barrier(tangent)
    return x, tangent.astype(x.dtype)


def _is_only_narrowed(jaxpr: Jaxpr, var: Any) -> bool:
    """Whether its one use is a cast to bfloat16. The cotangents of several uses would be summed in float32."""
    uses = [(eqn, i) for eqn in jaxpr.eqns for i, each in enumerate(eqn.invars) if each is var]
    if len(uses) != 1 or any(each is var for each in jaxpr.outvars):
        return False
    ((eqn, i),) = uses
    if (params := checkpoints.params(eqn)) or eqn.primitive.name in ("jit", "closed_call"):
        inner = (params or eqn.params).get("jaxpr") or eqn.params["call_jaxpr"]
        return _is_only_narrowed(inner, inner.invars[i])
    if eqn.primitive.name in ("reshape", "transpose", "sharding_constraint"):
        return _is_only_narrowed(jaxpr, eqn.outvars[0])
    return eqn.primitive.name == "convert_element_type" and eqn.params["new_dtype"] == jnp.bfloat16
