"""A digest of all that decides a launch. It is the same in every process, and wherever jaxkern is installed."""

import dataclasses
import hashlib
import os
import pathlib
from typing import Any

import jax

from jaxkern._gpu import card

# The version number would miss a change between two installs from git. It is read now, before an edit can come between.
# An install without source files gets a digest that no other process has.
_FILES = sorted(pathlib.Path(__file__).parents[1].rglob("*.py"))
_SOURCE = hashlib.sha256(b"".join(file.read_bytes() for file in _FILES) or os.urandom(32)).hexdigest()


def of_launch(*settings: Any) -> str:
    """`settings`, such as a `primitive.Call`, are dataclasses, tuples and sets of what has a complete repr."""
    # Inside the kernels, XLA's own ops take these two from JAX's configuration.
    modes = jax.enable_x64.value, jax.default_matmul_precision.value
    return hashlib.sha256(repr(_in_order((settings, card.target_cards(), modes, _SOURCE))).encode()).hexdigest()


def _in_order(x: Any) -> Any:
    """With its sets sorted, since the order of strings in one changes from process to process."""
    if dataclasses.is_dataclass(x):
        return type(x), [_in_order(getattr(x, field.name)) for field in dataclasses.fields(x)]
    if isinstance(x, frozenset):
        return sorted(map(repr, x))
    return (type(x), [*map(_in_order, x)]) if isinstance(x, tuple) else x
