"""A jaxpr in the normal form that patterns read and change.

Calls of jit are inlined, dead code is gone, constants are folded, each value knows its users, and a call of one
of our ops is one node. Equal expressions are not merged, for that would change how gradients are rounded.
Nodes with effects, such as callbacks and the reads and writes of a Ref, all stay, and keep their order.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import source_info_util
from jax.extend.core import Jaxpr, JaxprEqn, Literal, jaxprs_in_params

from jaxkern._core import backend as backends
from jaxkern._core import notes
from jaxkern._core.op import Op, OpWithBackward
from jaxkern._core.partition import varying_axes
from jaxkern._core.primitive import kernel_p
from jaxkern._rewrite import checkpoints, facts, sources
from jaxkern._rewrite.nodes import Facts, Mismatch, Node, Recomputed, Value

PLACED = "placed"  # The scope of a kernel that a pattern has put in.
_SUBSTANTIAL = {"dot_general", "conv_general_dilated", "scan", "while", kernel_p.name}


class Graph:
    """`inputs` stand for the jaxpr's arguments, and `inputs` of the node `end` for its results.

    Args:
        known: Facts about the arguments.
        eager: No jit encloses the jaxpr, so a large jit inside it must stay one compiled program.
        refusal: If given, nothing is replaced, and each pattern that is found gets this reason instead.
        recomputed: What the checkpoints around the jaxpr recompute.
    """

    def __init__(
        self,
        jaxpr: Jaxpr,
        known: Sequence[Facts],
        *,
        eager: bool,
        refusal: str | None,
        recomputed: Recomputed = Recomputed.NOTHING,
    ) -> None:
        self.eager, self.refusal, self.recomputed, self.changed = eager, refusal, recomputed, False
        self._positions = itertools.count()
        self._nodes: list[Node] = []
        self.inputs = [
            Value(aval, constant=None if each.number is None else np.asarray(each.number, aval.dtype), facts=each)
            for aval, each in zip(jaxpr.in_avals, known, strict=True)
        ]
        results = self._add(jaxpr, self.inputs)
        self.end = Node(None, "end", None, results, next(self._positions))  # type: ignore[arg-type]
        for value in results:
            value.users[self.end] = None
        for earlier, later in itertools.pairwise(node for node in self._nodes if node.has_effects):
            earlier.next_effect, later.previous_effect = later, earlier
        self._prune(self._nodes)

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
        self._nodes = list(order)
        return list(order)

    def replace(self, old: Sequence[Value], function: Callable[..., Any], *inputs: Any, at: Node) -> list[Value]:
        """Computes `old` as `function(*inputs)` instead, or raises `Mismatch` and changes nothing.

        `inputs` are trees of values. The results are cast and reshaped to fit. `at` lends its source line.
        """
        if self.refusal:
            raise Mismatch(self.refusal)
        leaves, tree = jax.tree.flatten(inputs)
        self._check_order(leaves, old)
        _check_annotations(_removed(old, leaves), at)

        def typed(*arrays: Any) -> list[jax.Array]:
            results = jax.tree.leaves(function(*jax.tree.unflatten(tree, arrays)))
            return [_fitted(y, value.aval) for y, value in zip(results, old, strict=True)]

        try:
            with at.eqn.ctx.manager:
                jaxpr = jax.make_jaxpr(typed)(*(x.aval for x in leaves))
        except Exception as error:
            if type(error).__name__ != "ShardingTypeError":  # JAX does not export it.
                raise
            raise Mismatch("its shardings on the Explicit mesh do not carry over to the kernel") from error
        if list(map(_type, jaxpr.out_avals)) != [_type(value.aval) for value in old]:
            raise Mismatch("the kernel's result would have another type")
        self.changed, first = True, len(self._nodes)
        position = max(x.node.position for x in (*old, *leaves) if x.node)
        new = self._add(jaxpr, leaves, source=at.source, position=position)
        for before, after in zip(old, new, strict=True):
            after.notes += before.notes
            for user in before.users:
                user.inputs = [after if x is before else x for x in user.inputs]
            after.users |= before.users
            _postpone(before.users, position)
            before.users = {}
        self._prune([*(x.node for x in old if x.node), *self._nodes[first:]])
        return new

    def copy_for(self, users: Sequence[Node], value: Value) -> Value:
        """Gives some of a value's users a copy, which can then be replaced for them alone."""
        first = min(users, key=lambda user: user.position)
        with first.eqn.ctx.manager:
            jaxpr = jax.make_jaxpr(jnp.copy)(value.aval)
        (copy,) = self._add(jaxpr, [value], source=first.source, position=first.position)
        for user in users:
            user.inputs = [copy if x is value else x for x in user.inputs]
            copy.users[user] = value.users.pop(user)
        return copy

    def _add(self, jaxpr: Jaxpr, inputs: Sequence[Value], source: Any = None, position: Any = None) -> list[Value]:
        """Adds the equations. `source` is that of the call, where the jaxpr has no lines of the user's."""
        values = dict(zip(jaxpr.invars, inputs, strict=True))
        values |= {var: _closed_over(var.aval, x) for var, x in zip(jaxpr.constvars, jaxpr.consts, strict=True)}

        def read(atom: Any) -> Value:
            return Value(atom.aval, constant=atom.val) if isinstance(atom, Literal) else values[atom]

        for eqn in jaxpr.eqns:
            own, arguments = sources.inside(source, eqn.source_info), list(map(read, eqn.invars))
            call, name = _op_call(eqn), "remat2" if checkpoints.params(eqn) else eqn.primitive.name
            if call or notes.SCOPE in str(eqn.source_info.name_stack):
                name = "op" if call else "settled"
            if name == "jit" and (_is_small(eqn) if self.eager else _is_plain(eqn)):
                inner = eqn.params["jaxpr"]
                results = self._add(inner, arguments, sources.of_call(own, inner), position)
            elif eqn.primitive.name == "reshard" and arguments[0].aval == eqn.outvars[0].aval:
                results = arguments
            else:
                node = Node(
                    eqn, name, own, arguments, next(self._positions) if position is None else position, call=call
                )
                results = node.outputs = [Value(var.aval, node) for var in eqn.outvars]
                if (constant := facts.fold(node)) is not None:
                    node.output.constant = constant
                for value in arguments:
                    value.users[node] = None
                self._nodes.append(node)
            values |= zip(eqn.outvars, results, strict=True)
        return list(map(read, jaxpr.outvars))

    def _prune(self, nodes: Iterable[Node]) -> None:
        pending = list(nodes)
        while pending:
            node = pending.pop()
            needed = node.has_effects or node.eqn.primitive is notes.note_p or any(x.users for x in node.outputs)
            if node.live and not needed:
                node.live = False
                for value in node.inputs:
                    value.users.pop(node, None)
                pending += [x.node for x in node.inputs if x.node]

    def _check_order(self, inputs: Sequence[Value], old: Sequence[Value]) -> None:
        """The new nodes must run before the users of `old`, and so must all that they need."""
        start, replaced = min(x.node.position for x in old if x.node), {x for x in old if x.node}
        cycle = "the kernel would read an array that depends on its own result, or on a later effect"
        if replaced.intersection(inputs):
            raise Mismatch(cycle)
        pending, seen = [x.node for x in inputs if x.node], set()
        while pending:
            node = pending.pop()
            if node.position >= start and node not in seen:
                if replaced.intersection(node.inputs) or (node.has_effects and node.position > start):
                    raise Mismatch(cycle)
                seen.add(node)
                pending += node.predecessors


def kernel(op: Op, name: str, operands: Any, backend: Any = None) -> Any:
    """`op.apply`, for a replacement. Raises `Mismatch` where the op would not take its kernel."""
    if reason := backends.why_not(backend, **op.objections(operands)):
        raise Mismatch(reason)
    with notes.scope(PLACED):
        return op.apply(name, operands, backend)


def run(nodes: Iterable[Node], arrays: dict[Value, Any], calls: dict[Node, Callable[..., Any]] | None = None) -> Any:
    """Evaluates nodes in the current trace, given the arrays of their inputs. Returns a function that reads a value.

    `calls` evaluate some of the nodes in another way.
    """

    def read(value: Value) -> Any:
        return arrays.get(value, value.closed_over if value.constant is None else value.constant)

    for node in nodes:
        names = source_info_util.current_name_stack() + node.source.name_stack
        with source_info_util.user_context(node.source.traceback, name_stack=names), node.eqn.ctx.manager:
            inputs = list(map(read, node.inputs))
            results = calls[node](*inputs) if calls and node in calls else rebind(node, inputs, node.params)
            for value, result in zip(node.outputs, results, strict=True):
                arrays[value] = functools.reduce(notes.mark, value.notes, result)
    return read


def rebind(node: Node, inputs: Sequence[Any], params: dict[str, Any]) -> list[Any]:
    primitive = node.eqn.primitive
    results = primitive.bind(*inputs, **primitive.get_bind_params(params))
    return results if primitive.multiple_results else [results]


def _closed_over(aval: Any, x: Any) -> Value:
    is_known = isinstance(aval, jax.core.ShapedArray) and not isinstance(x, jax.core.Tracer)
    return Value(aval, constant=x) if is_known else Value(aval, closed_over=x)


def _removed(old: Sequence[Value], inputs: Sequence[Value]) -> list[Node]:
    """The nodes that nothing would need once `old` is computed from `inputs` in another way."""
    removed: dict[Node, None] = {}
    pending, replaced, kept = [x.node for x in old if x.node], set(old), set(inputs)
    while pending:
        node = pending.pop()
        needed = (x in kept or any(user not in removed for user in x.users) for x in node.outputs if x not in replaced)
        if node not in removed and not node.has_effects and not any(needed):
            removed[node] = None
            pending += [x.node for x in node.inputs if x.node and x.constant is None]
    return list(removed)


def _check_annotations(removed: Iterable[Node], at: Node) -> None:
    """Raises `Mismatch` if the program asks something of an equation that new ones, annotated as `at`, would lack."""
    for node in removed:
        if node.params.get("accuracy") is not None:
            raise Mismatch(f"{node.name} is asked for an accuracy of its own")
        if node.eqn.ctx.xla_metadata and node.eqn.ctx.xla_metadata != at.eqn.ctx.xla_metadata:
            raise Mismatch(f"{node.eqn.primitive.name} has XLA metadata of its own, which would be lost")


def _is_plain(eqn: JaxprEqn) -> bool:
    """Whether a call of jit means no more than its body does."""
    params = eqn.params
    placed = any(
        isinstance(each, jax.sharding.Sharding) for each in (*params["in_shardings"], *params["out_shardings"])
    )
    return not (placed or any((*params["in_layouts"], *params["out_layouts"])) or params["compiler_options_kvs"])


def _is_small(eqn: JaxprEqn) -> bool:
    """Whether a call of jit is plain, and so light that running its body eagerly costs little."""

    def substantial(eqn: JaxprEqn) -> bool:
        inner = (each for jaxpr in jaxprs_in_params(eqn.params) for each in jaxpr.eqns)
        return eqn.primitive.name in _SUBSTANTIAL or any(map(substantial, inner))

    return _is_plain(eqn) and not any(eqn.params["donated_invars"]) and not substantial(eqn)


def _op_call(eqn: JaxprEqn) -> Any:
    """The `primitive.Call` of an equation that is exactly one call of an `OpWithBackward`."""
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


def _postpone(users: Iterable[Node], position: int) -> None:
    pending = list(users)
    while pending:
        if (node := pending.pop()).position < position:
            node.position = position
            pending += node.successors


def _fitted(y: jax.Array, aval: Any) -> jax.Array:
    if jax.typeof(y) == aval:
        return y
    y = y.astype(aval.dtype)
    explicit = aval.sharding if aval.sharding.mesh.explicit_axes else None
    y = y if y.shape == aval.shape else lax.reshape(y, aval.shape, out_sharding=explicit)
    y = jax.reshard(y, explicit) if explicit and jax.typeof(y).sharding.spec != explicit.spec else y
    missing = aval.manual_axis_type.varying - varying_axes(y)
    return lax.pcast(y, tuple(sorted(missing)), to="varying") if missing else y


def _type(aval: Any) -> Any:
    return aval.weak_type, aval.manual_axis_type, aval.memory_space
