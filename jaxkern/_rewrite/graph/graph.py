"""A jaxpr as a graph that rules read and change.

Calls of jit are inlined, dead code is gone, constants are folded, each value knows its users, and a call of one of our
ops is one node. Constraints and names are marks on a value. Equal expressions are not merged, for that would change how
gradients are rounded. Nodes with effects, such as callbacks and the uses of a Ref, all stay, in their order.
"""

import collections
import dataclasses
import heapq
import itertools
import math
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params
from jax.extend.source_info_util import SourceInfo

from jaxkern._core import notes
from jaxkern._core.op import OpWithBackward
from jaxkern._core.primitive import Call, kernel_p
from jaxkern._rewrite.graph import checkpoints, facts, marks, sources
from jaxkern._rewrite.graph.nodes import MATMULS, Facts, Mismatch, Node, Value
from jaxkern._rewrite.graph.replacement import Replacement

_SUBSTANTIAL = {"dot_general", "conv_general_dilated", "scan", "while", kernel_p.name}


class Context(NamedTuple):
    """Where a jaxpr stands, and what the user has asked for."""

    eager: bool = False  # No jit encloses it, so a large jit inside it must stay one compiled program.
    policies: tuple[checkpoints.Policy, ...] = ()  # One for each checkpoint around it.
    skip: frozenset[str] = frozenset()
    precision: str | None = None
    is_outermost: bool = True  # Whether it is the accelerated function itself.
    returns_logits: bool = False  # Whether a loss reads its results. Only fp8 needs to know.
    refusal: str | None = None  # If given, nothing is replaced, and each op that is found gets this reason instead.


class Graph:
    """`inputs` stand for the jaxpr's arguments, of which the facts are `known`. Those of `end` are its results."""

    def __init__(self, jaxpr: Jaxpr, known: Sequence[Facts], context: Context) -> None:
        self.context, self.changed = context, False
        self.ops: set[str | None] = set()  # The names of those that it calls.
        self._positions = itertools.count()
        self._nodes: list[Node] = []
        self._by_name: dict[str, list[Node]] = collections.defaultdict(list)
        self.inputs = [
            Value(aval, constant=None if each.constant is None else np.asarray(each.constant, aval.dtype), facts=each)
            for aval, each in zip(jaxpr.in_avals, known, strict=True)
        ]
        results = self._add(jaxpr, self.inputs)
        self.end = Node(None, "end", None, results, next(self._positions))  # type: ignore[arg-type]
        for value in results:
            value.users[self.end] = None
        for earlier, later in itertools.pairwise(node for node in self._nodes if node.has_effects):
            earlier.next_effect, later.previous_effect = later, earlier
        self._tidy(self._nodes)

    def nodes(self) -> list[Node]:
        """In an order in which they can run, and otherwise in the jaxpr's."""
        order: dict[Node, None] = {}
        pending = [node for node in reversed(self._nodes) if node.live]
        while pending:
            missing = [node for node in pending[-1].predecessors if node not in order]
            if missing:
                pending += reversed(missing)
            else:
                order.setdefault(pending.pop())
        return list(order)

    def named(self, *names: str) -> list[Node]:
        """The nodes of these names, in the program's order."""
        found = (node for name in names for node in self._by_name[name] if node.live and node.name == name)
        return sorted(found, key=lambda node: node.position)

    def replace(self, replacement: Replacement, at: Node) -> str | None:
        """Makes it, or returns why it may not be made. `at` lends its source line."""
        if replacement.hands_on:
            old = [*replacement.old, self._copy_for(*replacement.hands_on)]
            replacement = dataclasses.replace(replacement, old=old)
        try:
            jaxpr = replacement.traced(at)
        except Mismatch as mismatch:
            return str(mismatch)
        old, leaves, first = list(replacement.old), jax.tree.leaves(replacement.inputs), len(self._nodes)
        position = max(x.node.position for x in (*old, *leaves) if x.node)
        dots = [node for node in replacement.removed() if node.name in MATMULS] if self.context.precision else []
        new = self._add(jaxpr, leaves, source=at.source, position=position)
        for node in self._nodes[first:]:
            node.placed = True
            if dots and node.name in MATMULS:
                node.lowered, node.float8 = all(dot.lowered for dot in dots), all(dot.float8 for dot in dots)
        for before, after in zip(old, new, strict=True):
            after.notes += before.notes
            _postpone(before.users, position)
            _redirect(before.users, before, after)
        next((value for value in new if value.users), new[0]).notes += replacement.notes
        self._tidy([*(x.node for x in old if x.node), *self._nodes[first:]])
        for each in replacement.then:
            self.replace(each, at=each.old[0].node or at)
        return None

    def bypass(self, node: Node, source: Value) -> None:
        """Has a node of one result give `source`, which is equal to that and comes before it."""
        operands, node.inputs, node.name = node.inputs, [source], "identity"
        for value in operands:
            value.users.pop(node, None)
        source.users[node] = None
        self._tidy([*(x.node for x in operands if x.node), node])

    def _copy_for(self, value: Value, users: Sequence[Node]) -> Value:
        """Gives some of a value's users a copy, which can then be replaced for them alone."""
        first = min(users, key=lambda user: user.position)
        with first.eqn.ctx.manager:
            jaxpr = jax.make_jaxpr(jnp.copy)(value.aval)
        (copy,) = self._add(jaxpr, [value], source=first.source, position=first.position)
        _redirect(users, value, copy)
        return copy

    def _add(
        self, jaxpr: Jaxpr, inputs: Sequence[Value], source: SourceInfo | None = None, position: float | None = None
    ) -> list[Value]:
        """Adds the equations. `source` is that of the call, where the jaxpr has no lines of the user's."""
        values = dict(zip(jaxpr.invars, inputs, strict=True))
        values |= {var: _closed_over(var.aval, x) for var, x in zip(jaxpr.constvars, jaxpr.consts, strict=True)}

        def read(atom: Var | Literal) -> Value:
            return Value(atom.aval, constant=atom.val) if isinstance(atom, Literal) else values[atom]

        for eqn in jaxpr.eqns:
            own, arguments = sources.inside(source, eqn.source_info), list(map(read, eqn.invars))
            is_jit = eqn.primitive.name == "jit" and not is_ours(eqn)
            is_inlined = is_jit and (_is_small(eqn) if self.context.eager else _is_plain(eqn))
            if is_inlined:  # This goes only as deep as the user's own calls of jit have.
                inner = eqn.params["jaxpr"]
                results = self._add(inner, arguments, sources.of_call(own, inner), position)
            elif eqn.primitive.name == "reshard" and arguments[0].aval == eqn.outvars[0].aval:
                results = arguments
            else:
                results = self._add_node(eqn, own, arguments, next(self._positions) if position is None else position)
            values |= zip(eqn.outvars, results, strict=True)
        return list(map(read, jaxpr.outvars))

    def _add_node(self, eqn: JaxprEqn, source: SourceInfo, inputs: list[Value], position: float) -> list[Value]:
        mark, call = marks.of(eqn, source, self.context.policies), _op_call(eqn)
        node = Node(eqn, "identity" if mark else "op" if call else _name(eqn), source, inputs, position, call=call)
        node.outputs = [Value(var.aval, node, marks=[mark] if mark else []) for var in eqn.outvars]
        if node.name in ("op", "inside_op"):
            self.ops.add(op := notes.innermost(str(eqn.source_info.name_stack)))
            node.skipped = op in self.context.skip
        if (constant := facts.fold(node)) is not None:
            node.output.constant = constant
        for value in inputs:
            value.users[node] = None
        self._nodes.append(node)
        self._by_name[node.name].append(node)
        return node.outputs

    def _tidy(self, nodes: Sequence[Node]) -> None:
        """Removes those of these nodes that are dead, and the identities that can go."""
        pending = list(nodes)
        while pending:
            node = pending.pop()
            needed = node.has_effects or node.eqn.primitive is notes.note_p or any(x.users for x in node.outputs)
            if node.live and not needed:
                _remove(node)
                pending += [x.node for x in node.inputs if x.node]
        for node in (node for node in nodes if node.live and node.name == "identity"):
            (operand,), result = node.inputs, node.output
            if (maker := operand.node) and len(operand.users) == 1:
                result.node, maker.outputs[maker.outputs.index(operand)] = maker, result
                result.marks, result.notes = operand.marks + result.marks, operand.notes + result.notes
                _remove(node)
            elif not result.marks and not result.notes:  # A mark must not reach the operand's other users.
                _redirect(result.users, result, operand)
                _remove(node)


def _remove(node: Node) -> None:
    node.live = False
    for value in node.inputs:
        value.users.pop(node, None)


def _redirect(users: Iterable[Node], old: Value, new: Value) -> None:
    for user in list(users):
        user.inputs = [new if x is old else x for x in user.inputs]
        new.users[user] = old.users.pop(user)


def _postpone(users: Iterable[Node], position: float) -> None:
    """Moves them and what follows from them behind this position. They keep their order, which walks rely on."""
    count, behind = itertools.count(), dict.fromkeys(users, position)
    pending = sorted((node.position, next(count), node) for node in behind)
    while pending:
        *_, node = heapq.heappop(pending)
        if node.position > (after := behind.pop(node)):
            continue
        node.position = math.nextafter(after, math.inf)
        for each in node.successors:
            if each not in behind:
                heapq.heappush(pending, (each.position, next(count), each))
            behind[each] = max(behind.get(each, 0), node.position)


def _closed_over(aval: Any, x: object) -> Value:
    is_known = isinstance(aval, jax.core.ShapedArray) and not isinstance(x, jax.core.Tracer)
    return Value(aval, constant=x) if is_known else Value(aval, closed_over=x)


def holds(eqn: JaxprEqn, primitives: Collection[str]) -> bool:
    """Whether it, or any equation inside it, is of one of these primitives."""
    pending = [eqn]
    while pending and pending[-1].primitive.name not in primitives:
        pending += [each for jaxpr in jaxprs_in_params(pending.pop().params) for each in jaxpr.eqns]
    return bool(pending)


def is_ours(eqn: JaxprEqn) -> bool:
    return notes.SCOPE in str(eqn.source_info.name_stack)


def _name(eqn: JaxprEqn) -> str:
    if is_ours(eqn):
        return "inside_op"
    return "remat2" if checkpoints.params(eqn) else eqn.primitive.name


def _is_plain(eqn: JaxprEqn) -> bool:
    """Whether a call of jit means no more than its body does."""
    params = eqn.params
    placed = any(
        isinstance(each, jax.sharding.Sharding) for each in (*params["in_shardings"], *params["out_shardings"])
    )
    return not (placed or any((*params["in_layouts"], *params["out_layouts"])) or params["compiler_options_kvs"])


def _is_small(eqn: JaxprEqn) -> bool:
    """Whether a call of jit is plain, and so light that running its body eagerly costs little."""
    return not holds(eqn, _SUBSTANTIAL) and _is_plain(eqn) and not any(eqn.params["donated_invars"])


def _op_call(eqn: JaxprEqn) -> Call | None:
    """The call that an equation makes, if that is exactly one of an `OpWithBackward`."""
    if eqn.primitive.name != "custom_vjp_call":
        return None
    for name, key in (("jit", "call_jaxpr"), (kernel_p.name, "jaxpr")):
        body = eqn.params[key]
        if len(body.eqns) != 1 or (eqn := body.eqns[0]).primitive.name != name:
            return None
        if list(eqn.invars) != list(body.invars) or list(eqn.outvars) != list(body.outvars):
            return None
    call = eqn.params["call"]
    return call if isinstance(call.kernel, OpWithBackward) and not call.vmap_axes else None
