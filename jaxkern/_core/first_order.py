"""Refuses a derivative that would otherwise come out as zero, in silence."""

from collections.abc import Sequence
from typing import Any, NoReturn

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

# A `custom_jvp` could not do this job: `scan` drops that rule when it linearises its body.
_first_order_p = Primitive("jaxkern_first_order")


def first_order_only(message: str, x: jax.Array, *sources: jax.Array) -> jax.Array:
    """x, for use in a derivative rule. Raises `NotImplementedError` if any source is differentiated again."""
    return _first_order_p.bind(x, *sources, message=message)


def _jvp(*_: Any, message: str) -> NoReturn:
    raise NotImplementedError(message)


def _vmap(arrays: Sequence[jax.Array], dims: Sequence[int | None], *, message: str) -> tuple[jax.Array, int | None]:
    return first_order_only(message, *arrays), dims[0]


_first_order_p.def_impl(lambda x, *_, message: x)
_first_order_p.def_abstract_eval(lambda x, *_, message: x)
ad.primitive_jvps[_first_order_p] = _jvp
batching.primitive_batchers[_first_order_p] = _vmap
mlir.register_lowering(_first_order_p, lambda ctx, x, *_, message: [x])
