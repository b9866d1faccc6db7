"""What ops leave in a traced program, for `jaxkern.explain` and `jaxkern.accelerate` to read.

Every op is traced under a name scope. While `explain` traces, whatever stays off a kernel also marks an
array with a `Note`. The mark is an equation, so it is counted as often as the program holds the call.
"""

from typing import Any, NamedTuple

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

SCOPE = "jaxkern."
# A user context is part of jit's cache key, so no program with notes in it is ever used for a real call.
explaining = jax.make_user_context(False)
note_p = Primitive("jaxkern_note")


class Note(NamedTuple):
    op: str | None  # None for a change to the program that involves no op.
    reason: str


def scope(name: str) -> Any:
    return jax.named_scope(SCOPE + name)


def mark[T](arrays: T, note: Note) -> T:
    """Returns the tree. While `explain` traces, its first array has been through the note."""
    if not explaining.value:
        return arrays
    leaves, tree = jax.tree.flatten(arrays)
    return jax.tree.unflatten(tree, [*(note_p.bind(x, note=note) for x in leaves[:1]), *leaves[1:]])


note_p.def_impl(lambda x, note: x)
note_p.def_abstract_eval(lambda x, note: x)
ad.primitive_jvps[note_p] = lambda primals, tangents, note: (note_p.bind(*primals, note=note), tangents[0])
batching.defvectorized(note_p)
mlir.register_lowering(note_p, lambda ctx, x, note: [x])
