"""How a kernel declares which of its axes are rows.

A signature reads like einsum's: `"*rows D, D -> *rows D"`. A lower-case axis may be split over
devices; an upper-case one must stay whole. `*name` stands for any number of leading lower-case
axes, and the kernel must accept any number. A result with no lower-case axis is a sum over all rows.
Otherwise, if no result has some lower-case axis, `Kernel.merge` joins the results of the devices that split it.
"""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any

import jax
from jax.sharding import PartitionSpec

type Maybe = jax.Array | None
type Names = tuple[str, ...]
type Placement = dict[str, tuple[str, ...]]  # An axis's name -> the mesh axes that split it.
type Operands = Sequence[jax.Array | None]


@dataclasses.dataclass(frozen=True)
class Axes:
    """A signature applied to arrays: the name of every axis of every operand that is not None, and of every result."""

    operands: tuple[Names, ...]
    results: tuple[Names, ...]
    starred: tuple[bool, ...]  # Which operands take any number of leading axes.
    summed: tuple[bool, ...]  # Which results are sums over rows.

    @classmethod
    def parse(cls, signature: str, operands: Operands, groups: int = 0) -> "Axes":
        """`groups` axes, left by vmap, lead every operand and result."""
        left, right = ([entry.split() for entry in side.split(",")] for side in signature.split("->"))
        given = [(entry, x) for entry, x in zip(left, operands, strict=True) if x is not None]
        ranks = {e[0]: x.ndim - groups - len(e) + 1 for e, x in given if e and e[0].startswith("*")}

        def names(entry: list[str]) -> Names:
            result = [f"vmap{i}" for i in range(groups)]
            for token in entry:
                result += [f"{token[1:]}_{i}" for i in range(ranks[token])] if token in ranks else [token]
            return tuple(result)

        return cls(
            operands=tuple(names(entry) for entry, _ in given),
            results=tuple(map(names, right)),
            starred=tuple(any(token in ranks for token in entry) for entry, _ in given),
            summed=tuple(all(map(is_whole, entry)) for entry in right),
        )

    def whole(self) -> Names:
        """In order of first appearance, which Shardy requires."""
        return tuple(dict.fromkeys(name for names in self.operands + self.results for name in names if is_whole(name)))

    def place(
        self, specs: Iterable[PartitionSpec], shapes: Iterable[Sequence[int]], mesh_shape: dict[str, int]
    ) -> Placement:
        """Splits each axis as the first operand that has it does."""
        placement: Placement = {}
        for names, spec, shape in zip(self.operands, specs, shapes, strict=True):
            for name, entry, size in zip(names, (*spec.partitions, *[None] * len(names)), shape, strict=False):
                taken = mesh_axes(placement, names)
                split = tuple(a for a in (entry if isinstance(entry, tuple) else (entry,)) if a and a not in taken)
                # An uneven split pads the last shard with garbage, which a sum over rows would count.
                placement.setdefault(name, () if size % math.prod(mesh_shape[a] for a in split) else split)
        return placement


def is_whole(name: str) -> bool:
    return name[0].isupper()


def rows_only(placement: Placement) -> Placement:
    """The placement with no whole axis split."""
    return {name: split for name, split in placement.items() if not is_whole(name)}


def mesh_axes(placement: Placement, names: Iterable[str]) -> tuple[str, ...]:
    """The mesh axes that split any of `names`."""
    return tuple(dict.fromkeys(axis for name in names for axis in placement.get(name, ())))


def spec(placement: Placement, names: Names) -> PartitionSpec:
    return PartitionSpec(*(placement.get(name) or None for name in names))


def present[T](operands: Iterable[T | None]) -> list[T]:
    return [x for x in operands if x is not None]


def restore[T](arrays: Iterable[T], like: Iterable[Any]) -> list[T | None]:
    """Undoes `present`."""
    remaining = iter(arrays)
    return [None if x is None else next(remaining) for x in like]
