"""Which backend runs an op, and why."""

import contextlib
import logging
import os
from collections.abc import Iterator
from typing import Literal, cast, get_args

import jax

from jaxkern import _compat
from jaxkern._gpu import card

Backend = Literal["auto", "mosaic", "interpret", "xla"]

_VARIABLE = "JAXKERN_BACKEND"
_MAX_GPUS = 8
_FEWER = "; hide some with CUDA_VISIBLE_DEVICES"
_log = logging.getLogger("jaxkern")
# A user context is part of jit's cache key, so a change of backend retraces.
_scoped = jax.make_user_context(None)


@contextlib.contextmanager
def use_backend(backend: Backend) -> Iterator[None]:
    """Runs the ops traced inside the block on `backend`, unless a call names its own.

    >>> import jax.numpy as jnp, jaxkern as jk
    >>> with jk.use_backend("xla"):
    ...     jk.rms_norm(jnp.full((2,), 3.0), epsilon=0.0).round(3).tolist()
    [1.0, 1.0]
    """
    with _scoped(checked(backend, "backend")):
        yield


def checked(name: object, source: str) -> Backend:
    """`name` as a backend. `source` says where it came from, for the error."""
    if name not in get_args(Backend):
        raise ValueError(f"{source} must be one of {', '.join(map(repr, get_args(Backend)))}; got {name!r}")
    if name == "interpret" and (obstacle := _compat.interpreter_obstacle()):
        raise ValueError(f'{source} cannot be "interpret": {obstacle}. Upgrade JAX, or use "xla".')
    return cast(Backend, name)


def requested(backend: Backend | None) -> Backend:
    """The backend asked for: by the argument, else by `use_backend`, else by the environment."""
    if backend is not None:
        return checked(backend, "backend")
    return _scoped.value or checked(os.environ.get(_VARIABLE) or "auto", _VARIABLE)


def choose(op: str, backend: Backend | None, *, obstacle: str | None, drawback: str | None = None) -> Backend:
    """Settles the backend for one call, as far as it can be known while tracing.

    Args:
        op: Names the call in logs and errors.
        backend: The caller's argument.
        obstacle: Why the kernel cannot take this input, if it cannot.
        drawback: Why the reference would be faster, if it would. Only "auto" heeds it.

    Returns:
        "xla" for the reference; otherwise the backend to call a `Kernel` with. "auto" stands for the
        kernel if the program is compiled for CUDA and the reference if not.
    """
    asked, reason = requested(backend), why_not(backend, obstacle=obstacle, drawback=drawback)
    if asked == "auto":
        if reason:
            _log.debug("%s: xla, because %s", op, reason)
            return "xla"
        if card.attached_cards():
            _log.debug("%s: mosaic, because the GPU and the input suit it (xla if not compiled for CUDA)", op)
        else:
            _log.debug("%s: xla, because there is no NVIDIA GPU (mosaic if compiled for CUDA)", op)
        return asked
    if reason and asked != "xla":
        raise ValueError(f'{op} cannot run on backend "{asked}": {reason}. Use backend "auto" or "xla".')
    _log.debug("%s: %s, as requested", op, asked)
    return asked


def why_not(backend: Backend | None, *, obstacle: str | None = None, drawback: str | None = None) -> str | None:
    """Why `choose` will not take the kernel, if it will not."""
    asked = requested(backend)
    if asked == "xla":
        return f'backend "xla" was asked for, by the argument, use_backend or {_VARIABLE}'
    if asked == "interpret":
        return obstacle
    return obstacle or _gpu_obstacle() or ((_gpu_drawback() or drawback) if asked == "auto" else None)


def _gpu_obstacle() -> str | None:
    # Mosaic compiles each kernel once for a process, and keeps a fixed table of its GPUs.
    attached = card.attached_cards()
    if len(capabilities := sorted({gpu.compute_capability for gpu in attached}, key=float)) > 1:
        found = " and ".join(capabilities)
        return f"Mosaic GPU serves one compute capability in a process, and this one has {found}{_FEWER}"
    if len(attached) > _MAX_GPUS:
        return f"Mosaic GPU serves at most {_MAX_GPUS} GPUs in a process, and this one has {len(attached)}{_FEWER}"
    for gpu in card.target_cards():
        if gpu.major < 8:
            return f"the kernels need compute capability 8.0 or newer, and {gpu.name} has {gpu.compute_capability}"
    return None


def _gpu_drawback() -> str | None:
    """Why "auto" does not trust the kernels on this card, if it does not."""
    for gpu in card.target_cards():
        capability = gpu.compute_capability
        if capability not in card.KNOWN:
            return (
                f"{gpu.name} has compute capability {capability}, which this version of jaxkern does not know;"
                ' backend "mosaic" tries the kernels anyway'
            )
    return None
