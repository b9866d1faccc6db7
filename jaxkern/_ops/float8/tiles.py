"""Runs an elementwise formula on a matrix's tiles, and stores its results in both layouts or finds their maxima.

cuBLASLt needs the summed axis last, hence both layouts. A thread transposes its block in its registers, which takes no
shared memory and runs on any card with fp8.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxkern._gpu import inline
from jaxkern._gpu.card import Target
from jaxkern._gpu.launch import Ref, launch, store
from jaxkern._gpu.layouts import Layout, block_layout
from jaxkern._ops.float8 import reference
from jaxkern._ops.float8.plans import Plan
from jaxkern._ops.float8.reference import Formula, Quantized


class Layouts[T](NamedTuple):
    values: T
    transposed: T


@dataclasses.dataclass(frozen=True)
class Tiles:
    """Of a matrix of this shape. Mosaic's loads have no mask, so the last tile along each axis is moved back to fit."""

    target: Target
    plan: Plan
    shape: tuple[int, int]

    def maxima(self, formula: Formula, arrays: Sequence[jax.Array], count: int) -> list[jax.Array]:
        """The largest finite magnitude of each of the formula's `count` results."""

        def body(refs: Sequence[Ref], *outs: Ref) -> None:
            for out, y in zip(outs, formula(*self._load(refs)), strict=True):
                inline.store_amax(self.target, out.at[lax.axis_index("cluster")], y, self._layout())

        out_type = [jax.ShapeDtypeStruct((self._blocks, inline.WARPS), jnp.float32)] * count
        return list(map(jnp.max, self._launch(body, "amax", out_type)(list(map(self._padded, arrays)))))

    def quantize(
        self,
        formula: Formula,
        arrays: Sequence[jax.Array],
        maxima: Sequence[jax.Array],
        dtype: np.dtype,
        wanted: Sequence[Layouts[bool]],
    ) -> list[Quantized]:
        """Each of the formula's results over its scale, in the layouts that are wanted."""

        def body(refs: Sequence[Ref], maxima: Sequence[Ref], *outs: Ref) -> None:
            rows, columns = self._place()
            for out, amax, y in zip(outs, maxima, formula(*self._load(refs)), strict=True):
                scale = reference.scale_for(amax[0], dtype)
                pl.when(lax.axis_index("cluster") == 0)(functools.partial(out.scale.__setitem__, 0, scale))
                y = reference.scaled(y, scale)
                if out.values is not None:
                    store(out.values.at[rows, columns], y.astype(dtype))
                if out.transposed is not None:
                    y = inline.transpose(self.target, y, self._layout(), self._layout(transposed=True))
                    store(out.transposed.at[columns, rows], y.astype(dtype))

        def out_type(own: Layouts[bool]) -> tuple[object, ...]:
            values, transposed = (jax.ShapeDtypeStruct(shape, dtype) for shape in (self._whole, self._whole[::-1]))
            scale: Any = jax.ShapeDtypeStruct((1,), jnp.float32)
            return Quantized(values if own.values else None, transposed if own.transposed else None, scale)  # type: ignore[arg-type]

        def cut(shape: tuple[int, ...], y: jax.Array | None) -> jax.Array | None:
            return None if y is None else lax.slice(y, (0, 0), shape)

        kernel = self._launch(body, "quantize", list(map(out_type, wanted)))
        results = kernel(list(map(self._padded, arrays)), list(map(jnp.ravel, maxima)))
        return [
            Quantized(cut(self.shape, y), cut(self.shape[::-1], transposed), scale[0])
            for y, transposed, scale in results
        ]

    @property
    def _whole(self) -> tuple[int, ...]:
        """The shape after padding. The race detector cannot tell that overlapping tiles store the same bits."""
        tile = self.plan.tile
        units = tile if self.target.interpret else (self.plan.rows, self.plan.columns)
        return tuple(max(n + -n % unit, least) for n, unit, least in zip(self.shape, units, tile, strict=True))

    @property
    def _counts(self) -> list[int]:
        return list(map(pl.cdiv, self._whole, self.plan.tile))

    @property
    def _blocks(self) -> int:
        return math.prod(self._counts)

    def _padded(self, x: jax.Array) -> jax.Array:
        """With copies of its edge, which change no maximum."""
        x = x.reshape(self.shape)
        if self._whole == self.shape:
            return x
        return jnp.pad(x, [(0, whole - n) for whole, n in zip(self._whole, self.shape, strict=True)], "edge")

    def _launch(self, body: Callable[..., None], name: str, out_type: Sequence[object]) -> Callable[..., Any]:
        return launch(body, self.target, name=name, clusters=self._blocks, out_type=out_type, approx_math=True)

    def _layout(self, *, transposed: bool = False) -> Layout:
        plan = self.plan
        return block_layout(plan.warps, plan.lanes, (plan.rows, plan.columns), transposed=transposed)

    def _place(self) -> list[pl.Slice]:
        """This block's rows and columns. The grid starts at the end, which the pass before it has left in L2."""
        index = self._blocks - 1 - lax.axis_index("cluster")
        numbers = (f(index, jnp.int32(self._counts[1])) for f in (lax.div, lax.rem))
        triples = zip(numbers, self.plan.tile, self._whole, strict=True)
        return [pl.Slice(jnp.minimum(number * size, whole - size), size) for number, size, whole in triples]

    def _load(self, refs: Sequence[Ref]) -> list[jax.Array]:
        place = tuple(self._place())
        return [plgpu.load(ref.at[place], layout=self._layout(), optimized=False).astype(jnp.float32) for ref in refs]
