"""A digest of all that decides a launch, for the key of JAX's persistent compilation cache.

That key is made from the program before XLA partitions it. On an Auto mesh the launch is not yet in that program: a
callback makes it later. Without the digest, programs that differ only in a kernel's settings would share an entry.
"""

import functools
import hashlib
import pathlib
from typing import Any

import jax

from jaxkern._gpu import card


def of_launch(call: Any) -> str:
    """For a `primitive.Call`, whose repr has every setting and is the same in every process."""
    # Inside the kernels, XLA's own ops take these two from JAX's configuration.
    modes = jax.enable_x64.value, jax.default_matmul_precision.value
    return hashlib.sha256(repr((call, card.target_cards(), modes, _of_source())).encode()).hexdigest()


@functools.cache
def _of_source() -> str:
    """The version number would miss a change between two installs from git."""
    files = sorted(pathlib.Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
