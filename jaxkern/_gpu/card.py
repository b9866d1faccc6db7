"""The GPU that a kernel is built for."""

import dataclasses
import functools
from typing import Any

import jax

WARP = 32
WARPGROUP = 128


@dataclasses.dataclass(frozen=True)
class Card:
    """What a launch plan may know about a GPU. The defaults are an H100's."""

    name: str = "H100"
    compute_capability: str = "9.0"
    multiprocessors: int = 132
    shared_memory_bytes: int = 227 * 1024  # The most that one block can have.
    max_cluster_size: int = 16
    max_load_bytes: int = 16  # What one thread can load with one instruction.
    # The loads that one multiprocessor should have under way. Fewer leave the memory idle. With more,
    # some blocks run ahead and the rest finish alone.
    bytes_in_flight: int = 40 * 1024


@dataclasses.dataclass(frozen=True)
class Target:
    """Where one launch runs. `replicas` comes from `Signature.separate`, which explains it."""

    card: Card
    interpret: bool
    replicas: Any = None

    @classmethod
    def of(cls, *, interpret: bool, replicas: Any = None) -> "Target":
        if interpret:  # One multiprocessor, so that even small tests go round the kernels' loops.
            return cls(Card("interpreter", multiprocessors=1, shared_memory_bytes=0), interpret, replicas)
        return cls(next(iter(attached_cards()), Card()), interpret, replicas)


@functools.cache
def attached_cards() -> tuple[Card, ...]:
    """This process's NVIDIA GPUs."""
    try:
        gpus = jax.local_devices(backend="cuda")
    except RuntimeError:
        return ()
    return tuple(Card(d.device_kind, d.compute_capability, d.core_count, d.shared_memory_per_block_optin) for d in gpus)
