"""`explain`, which reads what the ops and `accelerate` leave in a traced program."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import Jaxpr, jaxprs_in_params

from jaxkern._core import backend, notes
from jaxkern._core.primitive import Call, kernel_p
from jaxkern._core.signature import is_whole
from jaxkern._gpu import card
from jaxkern._ops.adam.kernels import Step
from jaxkern._rewrite import driver, tracing
from jaxkern._rewrite.accelerate import Accelerated
from jaxkern._rewrite.graph import facts, sources, walks
from jaxkern._rewrite.graph.graph import Context, Graph
from jaxkern._rewrite.graph.nodes import RESHAPES, Facts, Node
from jaxkern._rewrite.report import Finding, Report
from jaxkern._rewrite.rules.order import RULES
from jaxkern._rewrite.rules.rule import PLACED, Phase

_NOT_ACCELERATED = "it is plain jnp outside jaxkern.accelerate; apply that to the loss, before grad"
_OWN_RULE = (
    "it is inside {}, which has a derivative rule of its own that accelerate may not change; "
    "call the function without that rule, or jaxkern's op in its place"
)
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
        fun, args = _accelerating(fun), (inner, *args)
    with notes.explaining(True):
        jaxpr, arrays = tracing.trace_abstractly(fun, args, kwargs)
        known = [Facts(split=facts.splits_last_axis(getattr(x, "sharding", None), x.shape)) for x in arrays]
        findings = list(_walk(jaxpr, known, _Place(scopes="", line="", times=1, in_jit=False)))
    cards = card.target_cards()
    where = "Mosaic GPU's interpreter" if backend.requested(None) == "interpret" else cards[0].name if cards else None
    absent = f"There is no NVIDIA GPU here, so this is what an {card.Card().name} would run:"
    return Report.of(findings, heading=f"For {where}:" if where else absent)


def _accelerating(like: Accelerated) -> Callable[..., Any]:
    return lambda fun, /, *args, **kwargs: like.around(fun)(*args, **kwargs)


class _Place(NamedTuple):
    """Where a jaxpr is called."""

    scopes: str
    line: str
    times: int
    in_jit: bool
    refusal: str | None = _NOT_ACCELERATED  # Why plain jnp stays as it is here. None if notes already say so.


def _walk(jaxpr: Jaxpr, known: Sequence[Facts], place: _Place) -> Iterator[Finding]:
    """For the forward pass alone."""
    graph = Graph(jaxpr, known, Context(eager=True, refusal=place.refusal))
    if place.refusal:
        driver.apply(graph, Phase.FIND, Phase.REPORT)
    for node in graph.nodes():
        scopes = f"{place.scopes}/{node.source.name_stack}"
        if "transpose(" in scopes:
            continue
        here = place._replace(scopes=scopes, line=sources.line(node.source) or place.line)
        for note in (note for value in node.outputs for note in value.notes if note.kind == "miss"):
            yield Finding(_as_placed(note, here), False, here.line, here.times)
        if node.eqn.primitive is notes.note_p:
            if (note := node.params["note"]).kind != "remark":
                yield Finding(_as_placed(note, here._replace(refusal=None)), False, note.line or here.line, here.times)
        elif call := node.call or (node.params["call"] if node.eqn.primitive is kernel_p else None):
            leaves_note = isinstance(call.kernel, Step) and not call.kernel.options.apply
            if call.kernel.counted_by_explain and not leaves_note:
                note = notes.Note(notes.innermost(scopes) or "", _remarks(node, call, scopes))
                yield Finding(note, True, here.line, here.times)
        else:
            name = node.eqn.primitive.name
            here = here._replace(times=here.times * (node.params["length"] if name == "scan" else 1))
            if name in ("custom_vjp_call", "custom_jvp_call") and notes.innermost(scopes) in (None, "accelerate"):
                body = node.params["call_jaxpr"]
                is_users = sources.is_users_function(body)
                here = here._replace(refusal=_OWN_RULE.format(body.debug_info.func_name) if is_users else None)
            elif node.name == "inside_op":
                here = here._replace(refusal=None)
            for body, inner in _bodies(node, place.in_jit):
                yield from _walk(body, inner, here._replace(in_jit=place.in_jit or name == "jit"))


def _as_placed(note: notes.Note, place: _Place) -> notes.Note:
    """With the reason that the user has to act on first. It concerns only the ops that `accelerate` can place."""
    if not any(note.op in rule.ops for rule in RULES if rule.phase == Phase.FIND):
        return note
    if place.refusal not in (None, _NOT_ACCELERATED):
        return note._replace(reason=place.refusal)
    return note._replace(reason=driver.DIFFERENTIATED) if place.refusal and "jvp(" in place.scopes else note


def _bodies(node: Node, in_jit: bool) -> list[tuple[Jaxpr, list[Facts]]]:
    found = [body for each in driver.bodies(node).values() for body in each]
    if node.eqn.primitive.name == "jit" and not in_jit and notes.SCOPE not in str(node.source.name_stack):
        ((body, known),) = found
        shardings, donated = node.params["in_shardings"], node.params["donated_invars"]
        splits = map(facts.splits_last_axis, shardings, (x.shape for x in node.inputs))
        triples = zip(known, donated, splits, strict=True)
        return [(body, [each._replace(donated=gives, split=each.split or split) for each, gives, split in triples])]
    return found or [(body, [Facts()] * len(body.in_avals)) for body in jaxprs_in_params(node.params)]


def _remarks(node: Node, call: Call, scopes: str) -> str:
    """What there is to say of a call that runs on its kernel."""
    remarks = ["placed by accelerate"] if notes.SCOPE + PLACED in scopes else []
    remarks += filter(None, [call.kernel.remark])

    def passes(user: Node) -> bool:
        if user.eqn.primitive is notes.note_p and user.params["note"].kind == "remark":
            remarks.append(user.params["note"].reason)
        return user.eqn.primitive.name in {notes.note_p.name, "convert_element_type", "transpose", *RESHAPES}

    walks.downstream(node.output, passes)
    first = call.axes([x.aval for x in node.inputs]).operands[0]
    if first and is_whole(first[-1]) and facts.split(node.inputs[0]):
        remarks.append(_GATHERED)
    if isinstance(call.kernel, Step):
        written = [leaf._replace(gradient=None) for leaf in call.operand_tree.unflatten(node.inputs).leaves]
        given = (walks.behind(x, lambda each: each.eqn.primitive.name == "reshard") for x in jax.tree.leaves(written))
        remarks += [_NOT_DONATED] * any(x.facts.donated is False for x in given)
    return "; ".join(remarks)
