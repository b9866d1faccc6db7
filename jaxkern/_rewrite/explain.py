"""`explain`, which reads what the ops and `accelerate` leave in a traced program."""

import collections
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import Jaxpr, jaxprs_in_params

from jaxkern._core import backend, notes
from jaxkern._core.primitive import kernel_p
from jaxkern._core.signature import is_whole
from jaxkern._gpu import card
from jaxkern._ops.adam.kernels import Step
from jaxkern._rewrite import facts, graph, rewrite, sources, tracing
from jaxkern._rewrite.accelerate import Accelerated
from jaxkern._rewrite.nodes import Facts, Node, Value
from jaxkern._rewrite.report import Entry, Report

_SCOPES = re.compile(re.escape(notes.SCOPE) + r"([\w ]+)")
_NOT_ACCELERATED = "it is plain jnp outside jaxkern.accelerate; apply that to the loss, before grad"
_OWN_RULE = "it is inside a function with a derivative rule of its own, which accelerate leaves alone"
_GATHERED = "its rows are split over devices and will be gathered; shard another axis, or use an Explicit mesh"
_NOT_DONATED = "parameters or optimizer state are not donated, so XLA copies them first; set jit's donate_argnums"


def explain(fun: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Says which ops in `fun(*args, **kwargs)` run on kernels, and why the others do not. It only traces.

    `fun` is a loss or a whole step. Pass a step with its `jax.jit`, so that donation shows. Any array may be a
    `jax.ShapeDtypeStruct`. Print the report, or read its `entries`.

    >>> import jax, jax.numpy as jnp, jaxkern as jk
    >>> (entry,) = jk.explain(jk.row_sum, jax.ShapeDtypeStruct((8, 128), jnp.float32)).entries
    >>> entry.op, entry.kernel, entry.count
    ('row_sum', False, 1)
    """
    if not callable(fun):
        raise TypeError(f"fun must be a function, such as a loss or a train step; got {type(fun).__name__}")
    if isinstance(fun, Accelerated):  # A module that it wraps has to be among the arguments, which are copied.
        inner, args, kwargs = tracing.unbound(fun.__wrapped__, args, kwargs)
        fun, args = lambda inner, /, *args, **kwargs: Accelerated(inner)(*args, **kwargs), (inner, *args)
    with notes.explaining(True):
        jaxpr, arrays = tracing.trace_abstractly(fun, args, kwargs)
        known = [Facts(split=facts.splits_last_axis(getattr(x, "sharding", None), x.shape)) for x in arrays]
        counts: collections.Counter[Any] = collections.Counter()
        for key, count in _walk(jaxpr, known, _Place(scopes="", line="", times=1, in_jit=False)):
            counts[key] += count
    found = [Entry(op, kernel, reason, source, count) for (op, kernel, reason, source), count in counts.items()]
    cards = card.target_cards()
    where = "Mosaic GPU's interpreter" if backend.requested(None) == "interpret" else cards[0].name if cards else None
    return Report(
        entries=tuple(entry for entry in found if entry.op),
        changes=tuple(entry for entry in found if not entry.op),
        heading=f"For {where}:"
        if where
        else f"There is no NVIDIA GPU here, so this is what an {card.Card().name} would run:",
    )


class _Place(NamedTuple):
    """Where a jaxpr is called."""

    scopes: str
    line: str
    times: int
    in_jit: bool
    refusal: str | None = _NOT_ACCELERATED  # Why plain jnp stays as it is here. None if notes already say so.


def _walk(jaxpr: Jaxpr, known: Sequence[Facts], place: _Place) -> Iterator[tuple[Any, int]]:
    """Yields `(op, kernel, reason, source)` and a count, for the forward pass alone."""
    program = graph.Graph(jaxpr, known, eager=True, refusal=place.refusal)
    if place.refusal:
        rewrite.apply(program, rewrite.FINDERS)
    for node in program.nodes():
        scopes = f"{place.scopes}/{node.source.name_stack}"
        if "transpose(" in scopes:
            continue
        here = place._replace(scopes=scopes, line=sources.line(node.source) or place.line)
        for note in (note for value in node.outputs for note in value.notes):
            yield (note.op, False, note.reason, here.line), here.times
        if node.eqn.primitive is notes.note_p:
            yield (node.params["note"].op or "", False, node.params["note"].reason, here.line), here.times
        elif call := node.call or (node.params["call"] if node.eqn.primitive is kernel_p else None):
            leaves_note = isinstance(call.kernel, Step) and not call.kernel.options.apply
            if call.kernel.listed and not leaves_note:
                yield (_SCOPES.findall(scopes)[-1], True, _remarks(node, call, scopes), here.line), here.times
        else:
            here = here._replace(times=here.times * (node.params["length"] if node.eqn.primitive.name == "scan" else 1))
            innermost = _SCOPES.findall(scopes)[-1:]
            if node.eqn.primitive.name in ("custom_vjp_call", "custom_jvp_call") and innermost in ([], ["accelerate"]):
                here = here._replace(
                    refusal=_OWN_RULE if sources.is_users_function(node.params["call_jaxpr"]) else None
                )
            elif node.name == "settled":
                here = here._replace(refusal=None)
            for body, inner in _bodies(node, place.in_jit):
                yield from _walk(body, inner, here._replace(in_jit=place.in_jit or node.eqn.primitive.name == "jit"))


def _bodies(node: Node, in_jit: bool) -> list[tuple[Jaxpr, list[Facts]]]:
    found = [body for each in rewrite.bodies(node).values() for body in each]
    if node.eqn.primitive.name == "jit" and not in_jit and notes.SCOPE not in str(node.source.name_stack):
        ((body, known),) = found
        shardings, donated = node.params["in_shardings"], node.params["donated_invars"]
        splits = map(facts.splits_last_axis, shardings, (x.shape for x in node.inputs))
        return [
            (
                body,
                [
                    each._replace(donated=d, split=each.split or s)
                    for each, d, s in zip(known, donated, splits, strict=True)
                ],
            )
        ]
    return found or [(body, [Facts()] * len(body.in_avals)) for body in jaxprs_in_params(node.params)]


def _remarks(node: Node, call: Any, scopes: str) -> str:
    """What there is to say of a call that runs on its kernel."""
    remarks = ["placed by accelerate"] if graph.PLACED in _SCOPES.findall(scopes) else []
    first = call.axes([x.aval for x in node.inputs]).operands[0]
    if first and is_whole(first[-1]) and facts.split(node.inputs[0]):
        remarks.append(_GATHERED)
    if isinstance(call.kernel, Step):
        written = [leaf._replace(gradient=None) for leaf in call.operand_tree.unflatten(node.inputs).leaves]
        remarks += [_NOT_DONATED] * any(_donated(x) is False for x in jax.tree.leaves(written))
    return "; ".join(remarks)


def _donated(value: Value) -> bool | None:
    return (
        _donated(node.inputs[0])
        if value.node and (node := value.node).eqn.primitive.name == "reshard"
        else value.facts.donated
    )
