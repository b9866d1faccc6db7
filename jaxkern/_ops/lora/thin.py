"""The matmuls that have an adapter's rank as an axis. They take the time that it takes to read their large operand."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jaxkern._core import dot
from jaxkern._core.dot import Term
from jaxkern._ops.lora.reference import Adapter

type Adapters = Sequence[Adapter | None]
type Arrays = Sequence[jax.Array | None]  # One for each adapter that there is.


class Cotangents(NamedTuple):
    """The adapters' part of x's cotangent is `term` plus `masked`. Either may be None."""

    adapters: tuple[Adapter | None, ...]
    term: Term | None
    masked: jax.Array | None  # From those with dropout, whose mask comes after the matmul.


def cast(adapters: Adapters, dtype: DTypeLike) -> tuple[Adapter | None, ...]:
    return tuple(each and each._replace(a=each.a.astype(dtype), b=each.b.astype(dtype)) for each in adapters)


def reduced(x: jax.Array, adapters: Adapters) -> Arrays:
    """Each adapter's `x @ a`. Those without dropout read x once."""
    results: list[jax.Array | None] = [None] * len(adapters)
    for group in _by_input(adapters):
        joined = dot.project(_first(group).input(x), _side_by_side(each.a for each in group.values()), transposed=False)
        for i, part in _apart(joined, group).items():
            results[i] = part
    return tuple(results)


def term(adapters: Adapters, reduced: Arrays, *, transposed: bool) -> Term | None:
    """All their results as matmuls of one array. Each matrix has zeros in the rows of the other adapters."""
    present = {i: each for i, each in enumerate(adapters) if each}
    if not present:
        return None

    def matrix(own: int) -> jax.Array:
        rows = jnp.concatenate([each.b if i == own else jnp.zeros_like(each.b) for i, each in present.items()])
        return rows.T if transposed else rows

    return Term(_side_by_side(reduced[i] for i in present), tuple(map(matrix, range(len(adapters)))))


def cotangents(
    x: jax.Array | None, adapters: Adapters, reduced: Arrays, dys: Arrays, *, transposed: bool
) -> Cotangents:
    """From the cotangents of the matmuls' results. x is None if no `a` needs a gradient.

    `transposed` is the layout of the matmuls that give x's cotangent, which `term` then shares.
    """
    gradients: list[Adapter | None] = [each and Adapter(None, None) for each in adapters]
    shared, masked = None, []
    for group in _by_input([None if dy is None else each for each, dy in zip(adapters, dys, strict=True)]):
        first, a = _first(group), _side_by_side(each.a for each in group.values())
        dreduced = _side_by_side(dot.project(dys[i], each.b, transposed=True) for i, each in group.items())  # type: ignore[arg-type]
        das = {} if x is None else _apart(_matrix_cotangent(first.input(x), dreduced), group)
        for i in group:
            gradients[i] = Adapter(das.get(i), _matrix_cotangent(reduced[i], dys[i]))  # type: ignore[arg-type]
        if first.keep is None:
            shared = Term(dreduced, (a if transposed else a.T,))
        else:
            masked.append(first.input(dot.project(dreduced, a, transposed=True)))
    return Cotangents(tuple(gradients), shared, functools.reduce(lax.add, masked) if masked else None)


def reads_input(differentiated: Adapters) -> bool:
    """Whether their gradients need x. It has flags in the place of arrays."""
    return any(each and each.a for each in differentiated)


def _by_input(adapters: Adapters) -> list[dict[int, Adapter]]:
    """The groups that read the same array, each adapter under its index."""
    present = {i: each for i, each in enumerate(adapters) if each}
    shared = {i: each for i, each in present.items() if each.keep is None}
    return [*filter(None, [shared]), *({i: each} for i, each in present.items() if i not in shared)]


def _first(group: dict[int, Adapter]) -> Adapter:
    return next(iter(group.values()))


def _side_by_side(arrays: Any) -> jax.Array:
    return jnp.concatenate(list(arrays), axis=-1)


def _apart(joined: jax.Array, group: dict[int, Adapter]) -> dict[int, jax.Array]:
    *ends, _ = itertools.accumulate(each.a.shape[1] for each in group.values())
    return dict(zip(group, jnp.split(joined, ends, axis=-1), strict=True))


def _matrix_cotangent(x: jax.Array, dy: jax.Array) -> jax.Array:
    return dot.matrix_cotangent(x, dy, transposed=False, dtype=jnp.float32)
