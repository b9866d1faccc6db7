"""The frequency scalings of long-context models, under the names and keys of Hugging Face's configs."""

import abc
import dataclasses
import math
from collections.abc import Mapping
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np

from jaxkern._core import checks


@dataclasses.dataclass(frozen=True, kw_only=True)
class Scaling(abc.ABC):
    """Every field but a flag is a number, or a tuple of them, greater than 0."""

    # Whether the frequencies depend on the length of the sequence, as they then do in transformers.
    uses_length: ClassVar[bool] = False

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            name, value = f"scaling[{field.name!r}]", getattr(self, field.name)
            if field.type is bool:
                value = checks.flag(name, value)
            elif field.type == tuple[float, ...]:
                if np.ndim(value) != 1:
                    raise TypeError(f"{name} must be a list of numbers; got {value!r}")
                value = tuple(checks.number(name, each, above=0) for each in value)
            elif value is not None:
                bound = {"at_least": 0} if field.name.startswith("mscale") else {"above": 0}
                value = checks.number(name, value, **bound)
            object.__setattr__(self, field.name, value)

    @abc.abstractmethod
    def frequencies(self, base: np.ndarray, theta: float, length: Any) -> Any:
        """The scaled `base` frequencies, in float64. `length` is a float64 scalar, maybe traced, if `uses_length`."""

    @property
    def gain(self) -> float:
        """What multiplies the cosines and sines."""
        return 1.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class Linear(Scaling):
    factor: float

    def frequencies(self, base: np.ndarray, theta: float, length: Any) -> Any:
        return base / self.factor


@dataclasses.dataclass(frozen=True, kw_only=True)
class Proportional(Scaling):
    """Turns only the first pairs, but pairs and frequencies are those of the whole head."""

    partial_rotary_factor: float = 1.0
    factor: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.partial_rotary_factor > 1:
            raise ValueError(f"scaling['partial_rotary_factor'] must be at most 1; got {self.partial_rotary_factor}")

    def frequencies(self, base: np.ndarray, theta: float, length: Any) -> Any:
        return np.where(np.arange(len(base)) < int(self.partial_rotary_factor * len(base)), base / self.factor, 0)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Dynamic(Scaling):
    """Dynamic NTK: theta grows once a sequence passes `max_position_embeddings`."""

    factor: float
    max_position_embeddings: float
    uses_length = True

    def frequencies(self, base: np.ndarray, theta: float, length: Any) -> Any:
        xp = np if isinstance(length, float) else jnp
        growth = self.factor * (xp.maximum(length / self.max_position_embeddings, 1.0) - 1) + 1
        return base * growth ** -np.linspace(0, 1, len(base))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Llama3(Scaling):
    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_max_position_embeddings: float

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.high_freq_factor < self.low_freq_factor:
            raise ValueError(
                f"scaling['high_freq_factor'] must be at least low_freq_factor, {self.low_freq_factor}; "
                f"got {self.high_freq_factor}"
            )

    def frequencies(self, base: np.ndarray, theta: float, length: Any) -> Any:
        turns = base * self.original_max_position_embeddings / (2 * math.pi)
        return base * np.interp(turns, [self.low_freq_factor, self.high_freq_factor], [1 / self.factor, 1])


@dataclasses.dataclass(frozen=True, kw_only=True)
class Yarn(Scaling):
    factor: float
    original_max_position_embeddings: float
    attention_factor: float | None = None
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    mscale: float | None = None
    mscale_all_dim: float | None = None
    truncate: bool = True

    def frequencies(self, base: np.ndarray, theta: float, length: Any) -> Any:
        def pair_that_makes(turns: float) -> float:  # In the original context.
            return len(base) * math.log(self.original_max_position_embeddings / (2 * math.pi * turns), theta)

        first, last = pair_that_makes(self.beta_fast), pair_that_makes(self.beta_slow)
        if self.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, 2 * len(base) - 1)
        stretched = np.clip((np.arange(len(base)) - first) / (last - first or 1e-3), 0, 1)
        return base * (1 - stretched + stretched / self.factor)

    @property
    def gain(self) -> float:
        if self.attention_factor is not None:
            return self.attention_factor
        slope = 0.1 * math.log(max(self.factor, 1))
        if self.mscale and self.mscale_all_dim:
            return (1 + slope * self.mscale) / (1 + slope * self.mscale_all_dim)
        return 1 + slope


@dataclasses.dataclass(frozen=True, kw_only=True)
class LongRope(Scaling):
    """One factor a pair, from `long_factor` once a sequence passes the original context."""

    short_factor: tuple[float, ...]
    long_factor: tuple[float, ...]
    original_max_position_embeddings: float
    factor: float | None = None
    attention_factor: float | None = None
    uses_length = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.factor is None and self.attention_factor is None:
            raise ValueError("scaling of type 'longrope' needs the key 'factor' or 'attention_factor'")

    def frequencies(self, base: np.ndarray, theta: float, length: Any) -> Any:
        for name in ("short_factor", "long_factor"):
            if (count := len(getattr(self, name))) != len(base):
                raise ValueError(f"scaling[{name!r}] must have one entry for each of {len(base)} pairs; got {count}")
        xp = np if isinstance(length, float) else jnp
        return xp.where(
            length > self.original_max_position_embeddings, base / self.long_factor, base / self.short_factor
        )

    @property
    def gain(self) -> float:
        if self.attention_factor is not None:
            return self.attention_factor
        return math.sqrt(1 + math.log(max(self.factor or 1, 1), self.original_max_position_embeddings))


TYPES: dict[str, type[Scaling] | None] = {
    "default": None,
    "linear": Linear,
    "dynamic": Dynamic,
    "llama3": Llama3,
    "yarn": Yarn,
    "longrope": LongRope,
    "proportional": Proportional,
}


def type_named(name: Any) -> type[Scaling] | None:
    if name not in TYPES:
        raise ValueError(f"unknown rope_type {name!r}; the known ones are {', '.join(TYPES)}")
    return TYPES[name]


def keys(kind: type[Scaling] | None) -> list[str]:
    return [] if kind is None else [field.name for field in dataclasses.fields(kind)]


def parse(mapping: Mapping[str, Any]) -> Scaling | None:
    """The scaling that `mapping` names with "rope_type" or "type". A null value counts as absent."""
    values = {key: value for key, value in mapping.items() if value is not None}
    name = values.pop("type", None)
    name = values.pop("rope_type", name)
    if name is None:
        raise ValueError(f"scaling needs the key 'rope_type'; got the keys {sorted(values)}")
    kind = type_named(name)
    if unknown := [key for key in values if key not in keys(kind)]:
        raise ValueError(f"scaling of type {name!r} has no key {unknown[0]!r}; it takes {keys(kind)}")
    if kind is None:
        return None
    for field in dataclasses.fields(kind):
        if field.default is dataclasses.MISSING and field.name not in values:
            raise ValueError(f"scaling of type {name!r} needs the key {field.name!r}")
    return kind(**values)
