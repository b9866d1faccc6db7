"""What ops leave in a traced program, for `jaxkern.explain` and `jaxkern.accelerate` to read.

Every op is traced under a name scope. While `explain` traces, whatever stays off a kernel also marks an
array with a `Note`. The mark is an equation, so it is counted as often as the program holds the call.
"""

import re
from contextlib import AbstractContextManager
from typing import Literal, NamedTuple

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

SCOPE = "jaxkern."
# A user context is part of jit's cache key, so no program with notes in it is ever used for a real call.
explaining = jax.make_user_context(False)
note_p = Primitive("jaxkern_note")


class Note(NamedTuple):
    """An op that stays off its kernel, a remark on one that is on it, a change that is no op, or a matmul's dtype."""

    op: str
    reason: str
    kind: Literal["miss", "remark", "change", "matmul"] = "miss"
    size: int = 0  # How many elements the op works on. `mark` counts them if this is zero.
    line: str | None = None  # In the user's code, if that is not the line of the array that it marks.


def scope(name: str) -> AbstractContextManager[None]:
    return jax.named_scope(SCOPE + name)


def innermost(name_stack: str) -> str | None:
    """The name of the last `scope` in it."""
    return next(reversed(re.findall(re.escape(SCOPE) + r"([\w ]+)", name_stack)), None)


def mark[T](arrays: T, note: Note) -> T:
    """Returns the tree. While `explain` traces, its first array has been through the note."""
    if not explaining.value:
        return arrays
    leaves, tree = jax.tree.flatten(arrays)
    note = note._replace(size=note.size or sum(x.size for x in leaves if isinstance(x.size, int)))
    return jax.tree.unflatten(tree, [*(note_p.bind(x, note=note) for x in leaves[:1]), *leaves[1:]])


note_p.def_impl(lambda x, note: x)
note_p.def_abstract_eval(lambda x, note: x)
ad.primitive_jvps[note_p] = lambda primals, tangents, note: (note_p.bind(*primals, note=note), tangents[0])
batching.defvectorized(note_p)
mlir.register_lowering(note_p, lambda ctx, x, note: [x])
