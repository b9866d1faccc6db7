"""The PTX version that ptxas takes, by which Mosaic picks instructions while it lowers a kernel.

JAX does not promise the function that finds it. Without that, launches are only lowered more slowly, and never stored.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from jax.experimental.mosaic.gpu import fragmented_array

_QUERY = "_get_ptxas_isa_version"


def _extension() -> Any:
    return getattr(getattr(fragmented_array, "mgpu_lib", None), "_mosaic_gpu_ext", None)


@functools.cache
def isa_version() -> int | None:
    """None without a CUDA plugin or a ptxas."""
    try:
        return getattr(_extension(), _QUERY)()
    except (AttributeError, RuntimeError):
        return None


@contextlib.contextmanager
def asked_once() -> Iterator[None]:
    """Mosaic would start ptxas anew for each cast of a mask or of 8 bits, which is a sixth of a step's lowering."""
    query, version = getattr(_extension(), _QUERY, None), isa_version()
    if query is None or version is None:
        yield
        return
    setattr(_extension(), _QUERY, lambda: version)
    try:
        yield
    finally:
        setattr(_extension(), _QUERY, query)
