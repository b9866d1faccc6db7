"""How a kernel names the axes of its operands and results. Sharding and vmap follow from the names."""

import dataclasses
import math
from collections.abc import Iterable
from typing import Any

import jax
from jax.sharding import PartitionSpec

type Names = tuple[str, ...]
type Placement = dict[str, tuple[str, ...]]  # An axis's name -> the mesh axes that split it.


@dataclasses.dataclass(frozen=True)
class Signature:
    """Trees shaped like a kernel's operands and results, with a string such as `"*rows D"` for each array or subtree.

    A lower-case axis may be split over devices; an upper-case one must stay whole. `*rows` stands for any
    number of lower-case axes, and the kernel must accept any number. As in einsum, a result is summed
    over the axes that it lacks.

    Attributes:
        separate: The operands form groups that share no axis, such as the leaves of a tree, and one mesh axis
            may split several groups. A result with a group's axes depends on that group alone. A result with
            no lower-case axis is a sum over all of them. That sum meets a replicated operand once on each
            device, so `Target.replicas` tells the kernel how many times, in a tree shaped like the operands.
    """

    operands: Any
    results: Any
    separate: bool = False

    def axes(self, operands: Any, results: Any = None, vmap_axes: int = 0) -> "Axes":
        """Applies it to trees of arrays, which all have `vmap_axes` more leading axes."""

        def tokens(strings: Any, tree: Any) -> list[list[str]]:
            return [] if tree is None else [each.split() for each in jax.tree.leaves(jax.tree.broadcast(strings, tree))]

        operand_tokens, result_tokens = tokens(self.operands, operands), tokens(self.results, results)
        ranks = {
            token: x.ndim - vmap_axes - len(entry) + 1
            for entry, x in zip(operand_tokens, jax.tree.leaves(operands), strict=True)
            for token in entry
            if token.startswith("*")
        }

        def names(entry: list[str]) -> Names:
            result = [f"vmap{i}" for i in range(vmap_axes)]
            for token in entry:
                result += [f"{token[1:]}_{i}" for i in range(ranks[token])] if token in ranks else [token]
            return tuple(result)

        return Axes(
            operands=tuple(map(names, operand_tokens)),
            results=tuple(map(names, result_tokens)),
            starred_operands=tuple(any(token in ranks for token in entry) for entry in operand_tokens),
            starred_results=tuple(any(token in ranks for token in entry) for entry in result_tokens),
            total_results=tuple(all(map(is_whole, entry)) for entry in result_tokens),
            separate=self.separate,
        )


@dataclasses.dataclass(frozen=True)
class Axes:
    """A signature applied to arrays: the name of every axis of every array, in the order of `jax.tree.leaves`."""

    operands: tuple[Names, ...]
    results: tuple[Names, ...]
    starred_operands: tuple[bool, ...]  # Whether each takes any number of leading axes.
    starred_results: tuple[bool, ...]
    total_results: tuple[bool, ...]  # Whether each was declared with no lower-case axis.
    separate: bool

    def whole(self) -> Names:
        """The upper-case names in order of first appearance, which Shardy requires."""
        return tuple(dict.fromkeys(name for names in self.operands + self.results for name in names if is_whole(name)))

    def place(self, specs: Iterable[PartitionSpec], shapes: Iterable[Any], mesh_shape: dict[str, int]) -> Placement:
        """Splits each axis as the first operand that has it does, but uses no mesh axis for two names."""
        placement: Placement = {}
        operands = list(zip(self.operands, specs, shapes, strict=True))
        if self.separate:  # Here the most finely split operand comes first, so that none of its group is gathered.
            operands.sort(key=lambda operand: -shard_count(operand[1], mesh_shape))
        for names, spec, shape in operands:
            for name, entry, size in zip(names, (*spec.partitions, *[None] * len(names)), shape, strict=False):
                # Two names on one mesh axis would pair only equal shards, and miss the rest of their product.
                rivals = names if self.separate or is_whole(name) else [*names, *splittable(placement)]
                taken = mesh_axes(placement, rivals)
                split = tuple(a for a in (entry if isinstance(entry, tuple) else (entry,)) if a and a not in taken)
                # An uneven split pads the last shard with garbage, which a sum would count.
                placement.setdefault(name, () if size % math.prod(mesh_shape[a] for a in split) else split)
        return placement

    def summed_over(self, placement: Placement) -> list[tuple[str, ...]]:
        """For each result, the mesh axes that split an axis which it lacks."""
        return [
            () if self.separate and not is_total else mesh_axes(placement, (n for n in placement if n not in names))
            for names, is_total in zip(self.results, self.total_results, strict=True)
        ]

    def replicas(self, placement: Placement, mesh_shape: dict[str, int]) -> tuple[int, ...]:
        """For each operand, how many of the devices that a result is summed over hold the same shard of it."""
        summed = set().union(*self.summed_over(placement))
        unsplit = (summed - set(mesh_axes(placement, names)) for names in self.operands)
        return tuple(math.prod(mesh_shape[axis] for axis in axes) for axes in unsplit)


def shard_count(spec: PartitionSpec, mesh_shape: dict[str, int]) -> int:
    return math.prod(mesh_shape[axis] for axis in jax.tree.leaves(tuple(spec.partitions)))


def is_whole(name: str) -> bool:
    return name[0].isupper()


def splittable(placement: Placement) -> Placement:
    """The placement with no whole axis split."""
    return {name: split for name, split in placement.items() if not is_whole(name)}


def mesh_axes(placement: Placement, names: Iterable[str]) -> tuple[str, ...]:
    """The mesh axes that split any of `names`."""
    return tuple(dict.fromkeys(axis for name in names for axis in placement.get(name, ())))


def spec(placement: Placement, names: Names) -> PartitionSpec:
    return PartitionSpec(*(placement.get(name) or None for name in names))
