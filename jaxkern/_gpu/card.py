"""The GPU that a kernel is built for."""

import dataclasses
import functools
import os
from typing import Any

import jax

WARP = 32
WARPGROUP = 128
ARCH_VARIABLE = "JAXKERN_ARCH"
_PORTABLE_CLUSTER_SIZE = 8


@dataclasses.dataclass(frozen=True)
class Card:
    """What a launch plan may know about a GPU. The defaults are an H100's."""

    name: str = "H100"
    compute_capability: str = "9.0"
    multiprocessors: int = 132
    shared_memory_bytes: int = 227 * 1024  # The most that one block can have.
    max_cluster_size: int = 16
    max_load_bytes: int = 16  # What one thread can load with one instruction.
    fast_memory: bool = False  # An H200's, which has 1.4 times the bandwidth for each multiprocessor.

    @classmethod
    def of(cls, name: str, compute_capability: str, multiprocessors: int, shared_memory_bytes: int) -> "Card":
        """With the largest cluster that such a card is sure to grant."""
        card = cls(name, compute_capability, multiprocessors, shared_memory_bytes, max_cluster_size=1)
        if card.major < 9:
            return card
        # A whole H100 or H200 grants 16. Cards with fewer multiprocessors, such as the H20, say 9.0 too and may not.
        if compute_capability == cls.compute_capability and multiprocessors >= cls.multiprocessors:
            return dataclasses.replace(card, max_cluster_size=cls.max_cluster_size, fast_memory="H200" in name)
        fits = 1 << (multiprocessors.bit_length() - 1)  # A MIG slice can be too small for the portable size.
        return dataclasses.replace(card, max_cluster_size=min(_PORTABLE_CLUSTER_SIZE, fits))

    @property
    def major(self) -> int:
        return int(self.compute_capability.partition(".")[0])

    @property
    def bytes_in_flight(self) -> int:
        """The loads that one multiprocessor should have under way.

        Fewer leave the memory idle. With more, some blocks run ahead and the rest finish alone.
        """
        return (44 if self.fast_memory else 40) * 1024


# A card of each compute capability that the kernels are written for.
KNOWN = {
    capability: Card.of(name, capability, multiprocessors, kilobytes * 1024)
    for name, capability, multiprocessors, kilobytes in [
        ("A100", "8.0", 108, 163),
        ("RTX 3090", "8.6", 82, 99),
        ("Orin", "8.7", 16, 163),
        ("RTX 4090", "8.9", 128, 99),
        ("H100", "9.0", 132, 227),
        ("B200", "10.0", 148, 227),
        ("B300", "10.3", 148, 227),
        ("Thor", "11.0", 20, 227),
        ("RTX 5090", "12.0", 170, 99),
        ("DGX Spark", "12.1", 48, 99),
    ]
}


@dataclasses.dataclass(frozen=True)
class Target:
    """Where one launch runs. `replicas` comes from `Signature.separate`, which explains it."""

    card: Card
    interpret: bool
    replicas: Any = None
    side_by_side: int = 1  # Launches like this one that share its grid, and so the card.

    @classmethod
    def of(cls, *, interpret: bool, replicas: Any = None) -> "Target":
        card = _within_limits_of(*target_cards() or [Card()])
        if interpret:  # One multiprocessor, so that even small tests go round the kernels' loops.
            card = dataclasses.replace(card, name="interpreter", multiprocessors=1, shared_memory_bytes=0)
        return cls(card, interpret, replicas)

    @property
    def runs_barriers(self) -> bool:
        """On several devices, the interpreter cannot run a kernel that has barriers."""
        return not self.interpret or jax.sharding.get_abstract_mesh().size <= 1

    @property
    def multiprocessors(self) -> int:
        """This launch's share of the card."""
        return max(self.card.multiprocessors // self.side_by_side, 1)


def target_cards() -> tuple[Card, ...]:
    """The cards that kernels are built for: the attached ones, unless the environment names a compute capability."""
    attached = attached_cards()
    if not (capability := named_capability()):
        return attached
    card = dataclasses.replace(KNOWN[capability], name=f"a card like the {KNOWN[capability].name} ({ARCH_VARIABLE})")
    # Code for an older card may run on the attached one, which it should then fill and must fit.
    if hosts := [each for each in attached if float(each.compute_capability) >= float(capability)]:
        card = dataclasses.replace(_within_limits_of(card, *hosts), multiprocessors=hosts[0].multiprocessors)
    return (card,)


def non_hoppers() -> list[Card]:
    """The target cards that have no wgmma, which only compute capability 9.0 has."""
    return [gpu for gpu in target_cards() if gpu.compute_capability != "9.0"]


def named_capability() -> str | None:
    capability = os.environ.get(ARCH_VARIABLE) or None
    if capability and capability not in KNOWN:
        raise ValueError(f"{ARCH_VARIABLE} must be a compute capability, one of {', '.join(KNOWN)}; got {capability!r}")
    return capability


def built_as() -> str:
    """What to print after a device's name if the kernels are built for another card."""
    return f", built as for {named}" if (named := named_capability()) else ""


@functools.cache
def attached_cards() -> tuple[Card, ...]:
    """This process's NVIDIA GPUs."""
    try:
        gpus = jax.local_devices(backend="cuda")
    except RuntimeError:
        return ()
    return tuple(
        Card.of(d.device_kind, d.compute_capability, d.core_count, d.shared_memory_per_block_optin) for d in gpus
    )


def _within_limits_of(*cards: Card) -> Card:
    """The oldest of the cards, with limits that none of them exceeds."""
    return dataclasses.replace(
        min(cards, key=lambda card: float(card.compute_capability)),
        shared_memory_bytes=min(card.shared_memory_bytes for card in cards),
        max_cluster_size=min(card.max_cluster_size for card in cards),
    )
