"""Lowered launches in the folder of JAX's persistent compilation cache.

JAX looks a program up only once it has lowered it, and Pallas takes most of that time.
"""

import contextlib
import gzip
import pathlib
import uuid
import zlib
from typing import Any

import jax
import jaxlib

from jaxkern._core import digest
from jaxkern._gpu import ptxas


def path_for(*settings: Any) -> pathlib.Path | None:
    """None if there is no cache, or it is remote, or it has a limit on its size, which JAX would not apply here."""
    config = jax.config.values
    folder = config["jax_enable_compilation_cache"] and config["jax_compilation_cache_dir"]
    if not folder or "://" in folder or config["jax_compilation_cache_max_size"] >= 0:
        return None
    if " at 0x" in repr(settings):  # In another process, that address may be another object's.
        return None
    if not (isa := ptxas.isa_version()):
        return None
    flags = sorted((name, repr(value)) for name, value in config.items() if "cache" not in name)
    return pathlib.Path(folder, "jaxkern", digest.of_launch(settings, flags, isa, jax.__version__, jaxlib.__version__))


def read(path: pathlib.Path) -> bytes | None:
    """None for a file that is missing or damaged."""
    try:
        return gzip.decompress(path.read_bytes()) or None
    except (OSError, EOFError, zlib.error):
        return None


def write(path: pathlib.Path, module: bytes) -> None:
    """Other processes see all of the file or none. A cache that is read-only or full only costs time."""
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(f".{uuid.uuid4().hex}")
        partial.write_bytes(gzip.compress(module, compresslevel=1))
        partial.replace(path)
