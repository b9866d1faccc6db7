"""Runs a jaxpr with the patterns applied, to it and to the jaxprs inside it."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import export
from jax.extend.core import Jaxpr, jaxpr_as_fun

from jaxkern._core import backend, notes
from jaxkern._rewrite import checkpoints, facts, graph, streams
from jaxkern._rewrite.nodes import Facts, Mismatch, NearMiss, Node, Recomputed, Value
from jaxkern._rewrite.patterns import (
    activation,
    gate,
    linear_loss,
    logits,
    loss,
    mlp,
    modulation,
    norm,
    norm_rope,
    packed,
    residual,
    rope,
    siblings,
    skip,
    stacked,
    wide_softmax,
)

# Those that find an op in plain jnp come before those that fuse around one.
FINDERS = (norm, loss, mlp, packed, rope)
_FUSERS = (modulation, residual, gate, norm_rope, skip, linear_loss, logits)
PATTERNS = (*FINDERS, *_FUSERS, activation, siblings, stacked, wide_softmax)
_INTERPRETED = 'backend "interpret" cannot run under jax.checkpoint'
_DIFFERENTIATED = "it is plain jnp that is already differentiated; apply jaxkern.accelerate to the loss, before grad"

# jit hands out one jaxpr for equal calls. Its rewrite must be one too, or each call would be compiled anew.
_versions: weakref.WeakKeyDictionary[Jaxpr, dict[Any, Jaxpr | None]] = weakref.WeakKeyDictionary()


@jax.numpy_dtype_promotion("standard")  # The user's strict modes are for the user's code.
@jax.numpy_rank_promotion("allow")
def apply(program: graph.Graph, patterns: Sequence[Any]) -> None:
    values = (value for node in program.nodes() for value in (*node.inputs, *node.outputs))
    if any(export.is_symbolic_dim(size) for value in values for size in value.shape):
        return
    for pattern in patterns:
        for node in program.nodes():
            try:
                if node.live:
                    pattern.rewrite(program, node)
            except (Mismatch, RecursionError):  # No op is spelled as a chain of a thousand steps.
                pass
            except NearMiss as miss:
                (op, reason), is_differentiated = miss.args, "jvp(" in str(node.source.name_stack)
                node.output.notes.append(notes.Note(op, _DIFFERENTIATED if is_differentiated else reason))


def rewritten(
    jaxpr: Jaxpr, known: Sequence[Facts], *, eager: bool = False, recomputed: Recomputed = Recomputed.NOTHING
) -> Callable[..., list[Any]] | None:
    """The function that evaluates the jaxpr with the patterns applied, or None if they change nothing.

    The arguments are as `Graph`'s.
    """
    refusal = _INTERPRETED if recomputed and backend.requested(None) == "interpret" else None
    program = graph.Graph(jaxpr, known, eager=eager, refusal=refusal, recomputed=recomputed)
    apply(program, PATTERNS)
    nodes = program.nodes()
    calls = {node: call for node in nodes if (call := _with_new_bodies(node, eager, recomputed))}

    def run(*arrays: Any) -> list[Any]:
        read = graph.run(nodes, dict(zip(program.inputs, arrays, strict=True)), calls | streams.calls(nodes))
        return list(map(read, program.end.inputs))

    return run if program.changed or calls or notes.explaining.value else None


def bodies(node: Node, *, eager: bool = False) -> dict[str, list[tuple[Jaxpr, list[Facts]]]]:
    """For each parameter that holds jaxprs to look into, those with what is known of their arguments.

    A function with a derivative rule of its own is not among them. An eager call tells a body nothing, or each
    new argument would have it compiled anew.
    """
    name, params = node.eqn.primitive.name, node.params
    if checkpoint := checkpoints.params(node.eqn):
        name, params = "remat2", checkpoint

    def body(jaxpr: Jaxpr, fixed: Sequence[Value]) -> tuple[Jaxpr, list[Facts]]:
        """`fixed` are its first arguments. The others change from one call to the next."""
        known = [
            facts.about(x) if x.shape == getattr(aval, "shape", ()) else Facts()
            for x, aval in zip(() if eager else fixed, jaxpr.in_avals, strict=False)
        ]
        return jaxpr, known + [Facts()] * (len(jaxpr.in_avals) - len(known))

    if name in ("jit", "remat2", "closed_call", "shard_map"):
        key = "call_jaxpr" if name == "closed_call" else "jaxpr"
        return {key: [body(params[key], node.inputs)]}
    if name == "scan":
        return {"jaxpr": [body(params["jaxpr"], node.inputs[: len(params["ft_in"].unpack()[0])])]}
    if name == "while":
        return {
            "body_jaxpr": [body(params["body_jaxpr"], node.inputs[params["cond_nconsts"] :][: params["body_nconsts"]])]
        }
    return {"branches": [body(branch, node.inputs[1:]) for branch in params["branches"]]} if name == "cond" else {}


def _with_new_bodies(node: Node, eager: bool, recomputed: Recomputed) -> Callable[..., list[Any]] | None:
    """What evaluates a node with the jaxprs inside it rewritten, or None if they stay as they are."""
    params = dict(checkpoints.params(node.eqn) or node.params)
    if node.name == "remat2":
        saves = params["policy"] not in (None, jax.checkpoint_policies.nothing_saveable)
        recomputed = max(recomputed, Recomputed.BY_POLICY if saves else Recomputed.ALL)
    for key, each in ({} if node.name == "settled" else bodies(node, eager=eager)).items():
        if node.name == "shard_map":  # Its body can be traced only inside it.
            return jax.shard_map(
                lambda *arrays, body=each[0]: (rewritten(*body, recomputed=recomputed) or jaxpr_as_fun(body[0]))(
                    *arrays
                ),
                in_specs=tuple(params["in_specs"]),
                out_specs=list(params["out_specs"]),
                mesh=params["mesh"],
                axis_names=params["newly_manual_axes"],
                check_vma=params["check_vma"],
            )
        new = [_rewritten_jaxpr(*body, recomputed) for body in each]
        if any(new):
            jaxprs = tuple(jaxpr or old for jaxpr, (old, _) in zip(new, each, strict=True))
            params[key] = jaxprs if node.name == "cond" else jaxprs[0]
            params = checkpoints.equation_params(node.eqn, params) if node.name == "remat2" else params
            return lambda *arrays: graph.rebind(node, arrays, params)
    return None


def _rewritten_jaxpr(jaxpr: Jaxpr, known: list[Facts], recomputed: Recomputed) -> Jaxpr | None:
    versions = _versions.setdefault(jaxpr, {})
    key = (*known, recomputed, backend.requested(None), notes.explaining.value)
    if key not in versions:
        run = rewritten(jaxpr, known, recomputed=recomputed)
        new = jax.make_jaxpr(run)(*jaxpr.in_avals) if run else None
        # The body of a loop or a checkpoint may have no constants of its own, but a jit inside it may.
        versions[key] = jax.make_jaxpr(jax.jit(jaxpr_as_fun(new)))(*jaxpr.in_avals) if new and new.consts else new
    return versions[key]
