"""A loss with the 16-bit matmul that makes its logits, and any argmax of those.

The function may also return the logits. The kernel then stores them too, unless the step never reads them.

A float32 table that also makes the embeddings goes in uncast. JAX would scatter the embeddings' gradient into zeros,
and add the matmul's to that in a pass over the table. If both are float32, XLA scatters straight into the matmul's.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxkern._core import dot, notes
from jaxkern._core.backend import why_not
from jaxkern._ops.linear_loss import ops
from jaxkern._ops.linear_loss.chunks import Operands
from jaxkern._ops.linear_loss.reference import Options
from jaxkern._ops.softmax.loss_kernels import CrossEntropy
from jaxkern._rewrite.graph.evaluate import rebind
from jaxkern._rewrite.graph.graph import Graph
from jaxkern._rewrite.graph.lowering import uncast
from jaxkern._rewrite.graph.nodes import Mismatch, Node, Value, is_cast
from jaxkern._rewrite.graph.replacement import Replacement
from jaxkern._rewrite.read import contraction
from jaxkern._rewrite.read.logits import DROPPED_ROWS, MOST_ROWS, LogitsPreprocessing
from jaxkern._rewrite.rules.rule import PLACED, Phase, Refusal, Rule, changes


class Match(NamedTuple):
    node: Node
    before: LogitsPreprocessing
    head: contraction.Contraction
    argmaxes: dict[Value, LogitsPreprocessing]
    returns_logits: bool


def match(graph: Graph, node: Node) -> Match | Refusal | None:
    if not (op := node.op(CrossEntropy)) or op.loss.padding_from:
        return None
    before = LogitsPreprocessing.to(node.operands.logits, op.loss, node.operands.bias)
    logits, head = before.start, contraction.Contraction.of(before.start)
    if not head or head.x.dtype.itemsize != 2 or head.columns != logits.shape[-1]:
        return None
    reason = head.obstacle() or head.saved(graph.context)
    if not reason and (head.bias or logits.dtype != head.x.dtype):
        reason = "the logits are rounded again, or get a second bias, one before a clip, or a float32 one on float16"
    argmaxes, ends = {}, [end for end in before.ends() if end is not node]
    for end in ends:
        if own := _argmax(end, before):
            argmaxes[end.output] = own
        elif end is not graph.end or before.is_frozen:
            use = "returned" if end is graph.end else f"read by {end.eqn.primitive.name}"
            reason = reason or f"the logits are also {use}, and only an argmax can share the kernel"
    return Refusal(ops.NAME, reason) if reason else Match(node, before, head, argmaxes, graph.end in ends)


def drawback(found: Match) -> str | None:
    return found.head.drawback()


def build(found: Match) -> Replacement:
    (node, before, head, argmaxes, returns_logits), count = found, found.head.columns
    options = Options(before.loss, head.transposed, argmax=bool(argmaxes), returns_logits=returns_logits)
    drops_rows = (
        before.kept_share <= MOST_ROWS and not returns_logits and all(map(before.keeps_same_rows, argmaxes.values()))
    )
    table, lookups = _tied(head)

    def loss(given: contraction.Operands[jax.Array], labels: jax.Array) -> Any:
        x, matrix, bias = before.entering(head.flattened(given))
        if drops_rows:
            x = before.for_kept_rows(x.reshape(*before.start.shape[:-1], x.shape[-1]))
        labels = labels if drops_rows else before.for_all_rows(labels)
        operands = Operands(x, matrix, bias, labels.reshape(x.shape[:-1]), jnp.arange(count, dtype=jnp.int32))
        padded, operands = ops.prepared(options, operands)
        if reason := why_not(node.call.backend, **ops.Composed(padded).objections(operands)):
            raise Mismatch(reason)
        with notes.scope(PLACED):
            statistics, argmax, logits = ops.results(padded, operands, node.call.backend)
        per_row = [(before, statistics._replace(terms=None)), *((each, argmax) for each in argmaxes.values())]
        shaped = ((each, jax.tree.map(lambda y: y.reshape(labels.shape), tree)) for each, tree in per_row)
        kept = [tree if drops_rows else each.for_kept_rows(tree) for each, tree in shaped]
        return kept, None if logits is None else logits[..., :count]

    made = before.changes(node.call.kernel.loss)
    made += [f"vocabulary of {count} padded to {count + dot.padding(count)}"] * bool(dot.padding(count))
    made += [DROPPED_ROWS] * drops_rows
    made += ["logits stored only if the step reads them"] * returns_logits
    made += ["tied table's two gradients added without a pass of their own"] * (table is not uncast(head.matrix))
    read = jax.tree.leaves(node.results._replace(terms=None))  # Only the plain loss's own merge needs that.
    old = [*read, *argmaxes, *[before.start] * returns_logits]
    inputs = contraction.Operands(head.x, table, before.bias), node.operands.labels
    return Replacement(
        old, loss, inputs, op=ops.NAME, notes=changes(ops.NAME, *made), then=[_uncast(each, table) for each in lookups]
    )


def _argmax(node: Node, to_loss: LogitsPreprocessing) -> LogitsPreprocessing | None:
    """What comes before the node, if it is an argmax of the loss's logits. A clip could make two of them equal."""
    if node.name != "argmax" or node.params["axes"] != (len(node.inputs[0].shape) - 1,):
        return None
    own = LogitsPreprocessing.to(node.inputs[0])
    is_same = own.start is to_loss.start and own.bias is to_loss.bias
    return own if is_same and not own.loss.clip and not to_loss.loss.clips_nan else None


def _tied(head: contraction.Contraction) -> tuple[Value, list[Node]]:
    """The float32 table that the matrix is a cast of, if only gathers share it, and those of them that read a cast."""
    cast, untied = head.matrix.node, (uncast(head.matrix), list[Node]())
    if not (cast and is_cast(cast) and head.transposed and len(head.matrix.users) == 1):
        return untied
    table = cast.inputs[0]
    others = [user for user in table.users if user is not cast]
    readers = [reader for user in others for reader in (user.output.users if is_cast(user) else [user])]
    if table.dtype != jnp.float32 or not readers or any(reader.name != "gather" for reader in readers):
        return untied
    # Devices that add up their gradients would have twice the bytes to exchange.
    meshes = (each.aval.sharding.mesh for each in (head.x, table))
    if any(mesh.size > 1 or mesh.explicit_axes or mesh.manual_axes for mesh in meshes) or head.matrix.pinned:
        return untied
    return table, [each for each in readers if each.inputs[0] is not table and not each.inputs[0].pinned]


def _uncast(lookup: Node, table: Value) -> Replacement:
    """The gather reads the table itself, and its result is cast instead."""
    return Replacement([lookup.output], lambda *arrays: rebind(lookup, arrays), (table, lookup.inputs[1]))


RULE = Rule("linear_loss", Phase.FUSE, ("op",), match, build, drawback, ops=(ops.NAME,))
