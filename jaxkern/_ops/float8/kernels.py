"""The kernels that quantise, and the matmul that cuBLASLt runs on their results."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern._core import dot, partition, precision
from jaxkern._core.op import Kernel
from jaxkern._core.signature import Signature
from jaxkern._gpu.card import Target
from jaxkern._ops.float8 import plans, reference
from jaxkern._ops.float8.reference import ALIGNMENT, Formula, Quantized
from jaxkern._ops.float8.tiles import Layouts, Tiles

type Arrays = tuple[jax.Array, ...]


class ToQuantize(NamedTuple):
    arrays: Arrays  # The formula's arguments, all of one shape.
    maxima: Arrays  # A bound on the magnitude of each of its results.


class Factors(NamedTuple):
    a: jax.Array
    b: jax.Array
    scale: jax.Array


def axes(name: str, count: int) -> str:
    """For a `Signature`. Each axis keeps its own name, so that any of them may be split over devices."""
    return " ".join(f"{name}{i}" for i in range(count))


@dataclasses.dataclass(frozen=True)
class _Elementwise(Kernel):
    formula: Formula
    row_axes: int
    counted_by_explain = False

    def _results(self, arrays: Arrays) -> Sequence[jax.Array]:
        return self.formula(*(x.astype(jnp.float32) for x in arrays))

    def _axes(self, x: jax.Array) -> Layouts[str]:
        rows, columns = axes("row", self.row_axes), axes("column", x.ndim - self.row_axes)
        return Layouts(f"{rows} {columns}", f"{columns} {rows}")

    def _tiles(self, target: Target, arrays: Arrays) -> Tiles:
        shape, plan = arrays[0].shape, self.plan or plans.Plan()
        return Tiles(target, plan, (math.prod(shape[: self.row_axes]), math.prod(shape[self.row_axes :])))


@dataclasses.dataclass(frozen=True)
class Amax(_Elementwise):
    """The largest finite magnitude of each of the formula's results, none of which is stored."""

    def signature_for(self, arrays: Arrays) -> Signature:
        return Signature(self._axes(arrays[0]).values, "")

    def reference(self, arrays: Arrays) -> Arrays:
        return tuple(map(precision.amax, self._results(arrays)))

    def launch(self, target: Target, arrays: Arrays) -> Arrays:
        count = len(jax.eval_shape(self._results, arrays))
        return tuple(self._tiles(target, arrays).maxima(self.formula, arrays, count))

    def merge(self, results: Arrays, over: Sequence[tuple[str, ...]]) -> Arrays:
        return tuple(map(partition.max_over, results, over))


@dataclasses.dataclass(frozen=True)
class Quantize(_Elementwise):
    """Each of the formula's results over its scale, in the layouts that are `wanted`."""

    dtype: np.dtype
    wanted: tuple[Layouts[bool], ...]

    def signature_for(self, operands: ToQuantize) -> Signature:
        names = self._axes(operands.arrays[0])
        return Signature(ToQuantize(names.values, ""), (Quantized(*names, ""),) * len(self.wanted))  # type: ignore[arg-type]

    def without_unused(self, used: tuple[Quantized, ...]) -> Kernel | None:
        wanted = tuple(Layouts(bool(each.values), bool(each.transposed)) for each in used)
        return None if wanted == self.wanted else dataclasses.replace(self, wanted=wanted)

    def reference(self, operands: ToQuantize) -> tuple[Quantized, ...]:
        def quantized(y: jax.Array, amax: jax.Array, wanted: Layouts[bool]) -> Quantized:
            scale = reference.scale_for(amax, self.dtype)
            y = reference.scaled(y, scale).astype(self.dtype)
            transposed = reference.transposed(y, self.row_axes)
            return Quantized(y if wanted.values else None, transposed if wanted.transposed else None, scale)

        return tuple(map(quantized, self._results(operands.arrays), operands.maxima, self.wanted))

    def launch(self, target: Target, operands: ToQuantize) -> tuple[Quantized, ...]:
        tiles, types = self._tiles(target, operands.arrays), jax.eval_shape(self.reference, operands)
        results = tiles.quantize(self.formula, *operands, self.dtype, self.wanted)
        return jax.tree.map(lambda y, like: y.reshape(like.shape), tuple(results), types)

    def merge(self, results: tuple[Quantized, ...], over: object) -> tuple[Quantized, ...]:
        """All devices have worked out the same scales."""
        return results


@dataclasses.dataclass(frozen=True)
class Matmul(Kernel):
    """`scale * a @ b`, summed over so many last axes of a. They are b's last ones too, unless `b_sums_first`.

    XLA hands an fp8 `dot_general` that names its algorithm, and the scalar factor after it, to cuBLASLt. With scaled
    operands it would take Triton in bfloat16. XLA does not promise this, and `.ci/ptxas` fails if it changes.
    """

    summed: int
    dtype: np.dtype
    b_sums_first: bool = False
    counted_by_explain: bool = False  # type: ignore[misc]
    takes_vmap_axes = True

    def signature_for(self, factors: Factors) -> Signature:
        summed = axes("summed", self.summed)
        rows, columns = axes("row", factors.a.ndim - self.summed), axes("column", factors.b.ndim - self.summed)
        of_b = f"{summed} {columns}" if self.b_sums_first else f"{columns} {summed}"
        return Signature(Factors(f"{rows} {summed}", of_b, ""), f"{rows} {columns}")  # type: ignore[arg-type]

    def reference(self, factors: Factors) -> jax.Array:
        a, b = (x.astype(jnp.float32) for x in factors[:2])
        of_b = range(self.summed) if self.b_sums_first else range(b.ndim)[-self.summed :]
        return (dot.contract(a, b, range(a.ndim)[-self.summed :], of_b, jnp.float32) * factors.scale).astype(self.dtype)

    def launch(self, target: Target, factors: Factors) -> jax.Array:
        if factors.scale.ndim:  # cuBLASLt takes one scale for a whole batch.
            return lax.map(functools.partial(self.launch, target), factors)
        if target.interpret:
            return self.reference(factors)
        a, b, scale = factors
        b = reference.transposed(b, self.summed) if self.b_sums_first else b
        rows, columns = a.shape[: -self.summed], b.shape[: -self.summed]
        # Without the barrier, XLA would merge matmuls that share an operand, and scale their results in a pass.
        a, b = lax.optimization_barrier((_as_matrix(a, rows), _as_matrix(b, columns)))
        # XLA hands cuBLASLt the scale if it comes directly after the matmul. Until then, float16 would overflow.
        dtype = jnp.bfloat16 if self.dtype == jnp.float16 else self.dtype
        # Triton, which XLA would otherwise try, lacks this algorithm.
        algorithm = lax.DotAlgorithmPreset.ANY_F8_ANY_F8_F32
        y = lax.dot_general(a, b, (((1,), (1,)), ((), ())), algorithm, dtype) * scale.astype(dtype)
        return y[: math.prod(rows), : math.prod(columns)].reshape(*rows, *columns).astype(self.dtype)


def _as_matrix(x: jax.Array, rows: Sequence[int]) -> jax.Array:
    x = x.reshape(math.prod(rows), -1)
    return lax.pad(x, np.zeros((), x.dtype), [(0, -size % ALIGNMENT, 0) for size in x.shape])
