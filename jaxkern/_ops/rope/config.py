"""`RopeConfig`: which rotation a model uses."""

import dataclasses
import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxkern._core import checks
from jaxkern._ops.rope import huggingface
from jaxkern._ops.rope import scaling as scalings
from jaxkern._ops.rope.sections import check_total, checked_sizes


@dataclasses.dataclass(frozen=True)
class RopeConfig:
    """Pair i of a head turns by `position * theta ** (-2 * i / rotary_dim)` radians.

    Attributes:
        theta: The base of the frequencies.
        rotary_dim: How many leading elements of a head turn; all by default.
        interleaved: Pair neighbours, as GPT-J does, not i with i + rotary_dim / 2, as Llama does.
        scaling: A mapping in the form of Hugging Face's `rope_scaling`. It is stored frozen.
        sections: For M-RoPE, how many pairs follow each of a token's positions. They add up to `rotary_dim / 2`.
        interleaved_sections: The sections alternate, as in Qwen3-VL, and do not lie in blocks, as in Qwen2-VL.

    >>> import jaxkern as jk
    >>> jk.RopeConfig(scaling={"rope_type": "linear", "factor": 4}).scaling
    Linear(factor=4.0)
    """

    theta: float = 10000.0
    rotary_dim: int | None = None
    interleaved: bool = False
    scaling: Any = None
    sections: tuple[int, ...] | None = None
    interleaved_sections: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "theta", checks.number("theta", self.theta, above=0))
        object.__setattr__(self, "interleaved", checks.flag("interleaved", self.interleaved))
        if self.rotary_dim is not None:
            if not isinstance(self.rotary_dim, numbers.Integral):
                raise TypeError(f"rotary_dim must be an integer or None; got {self.rotary_dim!r}")
            if self.rotary_dim <= 0 or self.rotary_dim % 2:
                raise ValueError(f"rotary_dim must be even and positive; got {self.rotary_dim}")
            object.__setattr__(self, "rotary_dim", int(self.rotary_dim))
        if isinstance(self.scaling, Mapping):
            object.__setattr__(self, "scaling", scalings.parse(self.scaling))
        elif self.scaling is not None and not isinstance(self.scaling, scalings.Scaling):
            raise TypeError(f"scaling must be a mapping with a 'rope_type', or None; got {self.scaling!r}")
        object.__setattr__(self, "interleaved_sections", checks.flag("interleaved_sections", self.interleaved_sections))
        if self.sections is not None:
            object.__setattr__(self, "sections", checked_sizes("sections", self.sections))
            if self.rotary_dim:
                check_total(self.sections, self.rotary_dim)
        elif self.interleaved_sections:
            raise ValueError("interleaved_sections says how the sections lie, so it needs them; got sections=None")

    @classmethod
    def from_hf(
        cls, config: Mapping[str, Any], *, layer_type: str | None = None, interleaved: bool | None = None
    ) -> "RopeConfig":
        """The rotation that a Hugging Face config.json describes.

        Args:
            config: The file's contents, as `json.load` gives them.
            layer_type: Such as "sliding_attention". Needed where the rotation differs between layers.
            interleaved: The pairing style. Needed where `model_type` is not one that is known.

        >>> import jaxkern as jk
        >>> config = jk.RopeConfig.from_hf({"model_type": "gptj", "rotary_dim": 64})
        >>> config.theta, config.rotary_dim, config.interleaved
        (10000.0, 64, True)
        """
        return cls(**huggingface.read(config, layer_type, interleaved))


def frequencies(config: RopeConfig, rotary_dim: int, length: Any) -> Any:
    """Each pair's radians a position, in float64."""
    base = config.theta ** (-np.arange(0, rotary_dim, 2) / rotary_dim)
    return base if config.scaling is None else config.scaling.frequencies(base, config.theta, length)
