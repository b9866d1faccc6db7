"""Lining up the trees of an optimizer step, leaf by leaf."""

from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax.tree_util import KeyPath, keystr

from jaxkern._core.precision import is_gradient
from jaxkern._ops.adam.reference import Leaf
from jaxkern._ops.adam.state import Pieces, Quantized

_ONE_LEAF = Pieces | Quantized | None
_NAMES = Leaf("params", "the gradients", "the state's mu", "the state's nu", "the state's master weights")


def flatten(trees: Leaf, check: Callable[[str, Leaf], None]) -> tuple[list[Leaf], list[str]]:
    """The `Leaf` of every parameter, and its path. Only the paths must agree: flax's annotations on them may differ.

    A tree that is None is absent; a None inside a tree is a hole, and keeps its place. Each leaf
    with a gradient is also handed to `check`, after its path.
    """
    flat = [{keystr(path) or "the root": x for path, x in _leaves_with_path(tree)} for tree in trees]
    paths = Leaf(*flat).mu.keys()
    for name, tree, own in zip(_NAMES, trees, flat, strict=True):
        if tree is not None and list(own) != list(paths):
            extra, missing = [path for path in own if path not in paths], [path for path in paths if path not in own]
            cause = (
                f"{extra[0]} is only in"
                if extra
                else f"{missing[0]} is missing from"
                if missing
                else "order differs in"
            )
            raise ValueError(f"{name} and {_NAMES.mu} must be the same tree, but {cause} {name}")
    leaves = [Leaf(*(_array(own.get(path)) for own in flat)) for path in paths]
    for path, leaf in zip(paths, leaves, strict=True):
        if is_gradient(leaf.gradient):
            _check(path, leaf, has_params=trees.param is not None)
            check(path, leaf)
    return leaves, list(paths)


def refilled(tree: Any, leaves: Iterable[Any]) -> Any:
    """`tree` with other arrays, in order. Its own containers stay, even where `retyped` would replace them."""
    return jax.tree.unflatten(jax.tree.structure(tree), jax.tree.leaves(list(leaves)))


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


def _leaves_with_path(tree: Any) -> list[tuple[KeyPath, Any]]:
    return jax.tree.leaves_with_path(tree, is_leaf=lambda x: isinstance(x, _ONE_LEAF))


def _array(x: Any) -> Any:
    return x if isinstance(x, jax.Array | _ONE_LEAF) or not is_gradient(x) else jnp.asarray(x)


def _check(path: str, leaf: Leaf, has_params: bool) -> None:
    for name, x in zip(_NAMES, leaf, strict=True):
        if x is None:
            if name in (_NAMES.mu, _NAMES.nu) or (name == _NAMES.param and has_params):
                raise ValueError(f"{path} has a gradient, but is None in {name}")
        elif x.shape != leaf.gradient.shape:
            raise ValueError(f"{path} has shape {leaf.gradient.shape} in the gradients but {x.shape} in {name}")
        elif name != _NAMES.gradient and not jnp.issubdtype(x.dtype, jnp.inexact):
            raise TypeError(f"{path} must be floating-point in {name}; got {x.dtype}")
