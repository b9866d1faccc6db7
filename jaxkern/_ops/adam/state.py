"""The layout of Adam's state.

Users save it, so a change needs a migration. That includes moving these classes, which pickles name.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax

from jaxkern._core.checks import state_mismatch as mismatch
from jaxkern._ops.adam.settings import Settings


class ExtraState(NamedTuple):
    """What the keyword options add to optax's state. A field whose option is off is None."""

    grad_norm: jax.Array | None
    skipped_steps: jax.Array | None
    master: Any


class Quantized(NamedTuple):
    """One parameter's moment in 8 bits, with a scale for each block. A step treats it as one float32 leaf."""

    codes: Any
    scales: Any

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape

    @property
    def size(self) -> int:
        return self.codes.size

    @property
    def dtype(self) -> Any:
        return self.scales.dtype


class Pieces(NamedTuple):
    """The state of one large parameter, cut along its first axis. A step treats it as one leaf."""

    parts: tuple[Any, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return (sum(part.shape[0] for part in self.parts), *self.parts[0].shape[1:])

    @property
    def dtype(self) -> Any:
        return self.parts[0].dtype


def retyped(tree: Any, like: Any) -> Any:
    """With `Pieces` and `Quantized` where flax's `nnx.Optimizer` has left mappings. `like` has the parameters' tree."""

    def one(x: Any) -> Any:
        keys = set(x) if isinstance(x, Mapping) else None
        if keys == set(Pieces._fields):
            return Pieces(tuple(one(x["parts"][i]) for i in range(len(x["parts"]))))
        return Quantized(**x) if keys == set(Quantized._fields) else x

    if tree is None:
        return None
    try:
        return jax.tree.map(lambda _, x: one(x), like, tree, is_leaf=lambda x: x is None)
    except ValueError:  # `trees.flatten` says how the trees differ.
        return tree


def parts_of(x: Any) -> tuple[Any, ...]:
    return x.parts if isinstance(x, Pieces) else (x,)


def pack(settings: Settings, moments: Any, link_states: list[Any], extra: ExtraState) -> Any:
    state = (moments, *link_states, *[extra] * _has_extra(settings))
    return state if len(state) > 1 else moments


def unpack(settings: Settings, state: Any) -> tuple[Any, list[Any], ExtraState]:
    """Undoes `pack`. State that was made under other settings is refused, so that no part of it is dropped."""
    parts = [state] if hasattr(state, "mu") or not isinstance(state, tuple | list) else list(state)
    links, has_extra = len(settings.links), _has_extra(settings)
    is_extra = [hasattr(part, "master") for part in parts]
    if is_extra != [False] * (1 + links) + [True] * has_extra or not hasattr(parts[0], "mu"):
        expected = ["Adam's moments", *(f"a part for {name}" for name in settings.links), *["ExtraState"] * has_extra]
        raise mismatch(f"that gives ({', '.join(expected)}); got ({', '.join(type(each).__name__ for each in parts)})")
    link_states, extra = parts[1 : 1 + links], parts[-1] if has_extra else ExtraState(None, None, None)
    for (name, value), link_state in zip(settings.links.items(), link_states, strict=True):
        if callable(value) and not jax.tree.leaves(link_state):
            raise mismatch(f"{name} is a schedule, and the state has no step count for it")
    for field, wanted, options in (
        ("grad_norm", settings.needs_norm, "max_grad_norm or skip_nonfinite"),
        ("skipped_steps", settings.skip_nonfinite, "skip_nonfinite"),
    ):
        if (getattr(extra, field) is not None) != wanted:
            raise mismatch(f"the state was made {'without' if wanted else 'with'} {options}")
    if jax.tree.leaves(extra.master) and not settings.master_weights:
        raise mismatch("the state was made with master_weights")
    return parts[0], link_states, extra


def _has_extra(settings: Settings) -> bool:
    return settings.needs_norm or settings.master_weights
