"""Lining up the trees of an optimizer step, leaf by leaf."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxkern._core.precision import is_gradient
from jaxkern._ops.adam.reference import Leaf
from jaxkern._ops.adam.state import Pieces, Quantized

_ONE_LEAF = Pieces | Quantized | None
_NAMES = Leaf("params", "the gradients", "the state's mu", "the state's nu", "the state's master weights")


def flatten(trees: Leaf, check: Callable[[str, Leaf], None]) -> tuple[list[Leaf], Any, list[str]]:
    """The `Leaf` of every parameter, the structure that the trees share, and each leaf's path.

    A tree that is None is absent; a None inside a tree is a hole, and keeps its place. Each leaf
    with a gradient is also handed to `check`, after its path.
    """
    flat = [jax.tree.flatten_with_path(tree, is_leaf=lambda x: isinstance(x, _ONE_LEAF)) for tree in trees]
    mu = Leaf._fields.index("mu")
    structure: Any = flat[mu][1]
    paths = _paths(flat[mu][0])
    for name, tree, (pairs, own_structure) in zip(_NAMES, trees, flat, strict=True):
        if tree is not None and own_structure != structure:
            difference = _difference(name, _paths(pairs), paths)
            raise ValueError(f"{name} and {_NAMES.mu} must be the same tree, but {difference}")
    columns = [
        [None] * structure.num_leaves if tree is None else [_array(x) for _, x in pairs]
        for tree, (pairs, _) in zip(trees, flat, strict=True)
    ]
    leaves = [Leaf(*fields) for fields in zip(*columns, strict=True)]
    for path, leaf in zip(paths, leaves, strict=True):
        if is_gradient(leaf.gradient):
            _check(path, leaf, has_params=trees.param is not None)
            check(path, leaf)
    return leaves, structure, paths


def mask_flags(mask: Any, tree: Any) -> list[bool]:
    """One flag for each leaf of `tree`, holes included, from a mask as `optax.masked` takes it."""
    parts = jax.tree.leaves(mask)
    if parts and all(map(callable, parts)):
        mask = mask(tree)
    flags: list[bool] = []

    def spread(flag: Any, subtree: Any) -> None:
        flags.extend([bool(flag)] * len(jax.tree.leaves(subtree, is_leaf=lambda x: x is None)))

    try:
        jax.tree.map(spread, True if mask is None else mask, tree, is_leaf=lambda x: x is None)
    except ValueError as error:
        raise ValueError(f"mask must be a tree of booleans that is a prefix of the parameters: {error}") from None
    return flags


def _paths(pairs: list[tuple[Any, Any]]) -> list[str]:
    return [jax.tree_util.keystr(path) or "the root" for path, _ in pairs]


def _array(x: Any) -> Any:
    return x if isinstance(x, jax.Array | _ONE_LEAF) or not is_gradient(x) else jnp.asarray(x)


def _difference(name: str, own: list[str], expected: list[str]) -> str:
    if extra := [path for path in own if path not in set(expected)]:
        return f"{extra[0]} is only in {name}"
    if missing := [path for path in expected if path not in set(own)]:
        return f"{missing[0]} is missing from {name}"
    return "their containers differ in type"


def _check(path: str, leaf: Leaf, has_params: bool) -> None:
    for name, x in zip(_NAMES, leaf, strict=True):
        if x is None:
            if name in (_NAMES.mu, _NAMES.nu) or (name == _NAMES.param and has_params):
                raise ValueError(f"{path} has a gradient, but is None in {name}")
        elif x.shape != leaf.gradient.shape:
            raise ValueError(f"{path} has shape {leaf.gradient.shape} in the gradients but {x.shape} in {name}")
        elif name != _NAMES.gradient and not jnp.issubdtype(x.dtype, jnp.inexact):
            raise TypeError(f"{path} must be floating-point in {name}; got {x.dtype}")
