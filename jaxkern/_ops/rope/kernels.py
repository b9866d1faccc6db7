"""RoPE's kernels. A row is one head of one token.

A rotation's transpose is the rotation back, so `Rotate` serves both directions. Cosines and sines
are computed in the kernel: that hides behind the memory traffic, where a table would add to it.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._ops.norm import formulas as norm_formulas
from jaxkern._ops.norm import reference as norm_reference
from jaxkern._ops.rope import plans, rotation
from jaxkern._ops.rope.angles import Angles, angle
from jaxkern._ops.rope.rotation import Options
from jaxkern._runtime import inline
from jaxkern._runtime.axes import Maybe
from jaxkern._runtime.kernel import Kernel
from jaxkern._runtime.mosaic import Ref, Target
from jaxkern._runtime.plan import Plan
from jaxkern._runtime.rows import Rows, Tiles, map_rows
from jaxkern._runtime.tiles import Tile

HEADS = "*batch seq heads D"


@dataclasses.dataclass(frozen=True)
class Rotate(Kernel):
    """Operands: x, a norm's scale or None, and the fields of `Angles`. Result: x rotated, after the norm if any."""

    options: Options
    plan: Plan | None = None

    @property
    def in_place(self) -> bool:
        return self.options.reuse_input

    def signature(self, x: jax.Array, scale: Maybe, *angles: Any) -> str:
        return f"{HEADS}, D, {Angles(*angles).signature(x)} -> {HEADS}"

    def reference(self, x: jax.Array, scale: Maybe, *angles: Any) -> list[jax.Array]:
        return [rotation.rotate(self.options, x, scale, Angles(*angles))]

    def run(self, target: Target, x: jax.Array, scale: Maybe, *angles: Any) -> list[jax.Array]:
        norm = self.options.norm

        def formula(rows: Rows, rotate: Callable[..., jax.Array], x: jax.Array, scale: Maybe) -> Tiles:
            return [rotate(norm_formulas.forward(norm, rows, x, scale, None) if norm else x)], []

        name = "rms_norm_rope_forward" if norm else "rope"
        return _map_heads(formula, self.options, self.plan, target, name, [x], scale, Angles(*angles))


@dataclasses.dataclass(frozen=True)
class NormBackward(Kernel):
    """The cotangents of x and, in float32, of the scale, for a `Rotate` with a norm."""

    options: Options
    plan: Plan | None = None

    def signature(self, x: jax.Array, dy: jax.Array, scale: Maybe, *angles: Any) -> str:
        return f"{HEADS}, {HEADS}, D, {Angles(*angles).signature(x)} -> {HEADS}" + ("" if scale is None else ", D")

    def reference(self, x: jax.Array, dy: jax.Array, scale: Maybe, *angles: Any) -> list[jax.Array]:
        assert self.options.norm
        g = rotation.rotate(self.options.transposed(), dy.astype(jnp.float32), None, Angles(*angles))
        dx, *dscale = norm_reference.backward(self.options.norm, x, g, scale)
        return [dx.astype(x.dtype), *dscale]

    def run(self, target: Target, x: jax.Array, dy: jax.Array, scale: Maybe, *angles: Any) -> list[jax.Array]:
        def formula(rows: Rows, rotate: Callable[..., jax.Array], x: jax.Array, dy: jax.Array, scale: Maybe) -> Tiles:
            assert self.options.norm
            dx, dscale = norm_formulas.backward(self.options.norm, rows, x, rotate(dy), scale)
            return [dx], dscale

        options, sums = self.options.transposed(), int(scale is not None)
        name = "rms_norm_rope_backward"
        return _map_heads(formula, options, self.plan, target, name, [x, dy], scale, Angles(*angles), sums=sums)


def _map_heads(
    formula: Callable[..., Tiles],
    options: Options,
    plan: Plan | None,
    target: Target,
    name: str,
    arrays: list[jax.Array],
    scale: Maybe,
    angles: Angles,
    sums: int = 0,
) -> list[jax.Array]:
    """`map_rows`, with a function that rotates a tile handed to `formula` after its `Rows`."""
    x = arrays[0]
    heads, width = x.shape[-2:]
    in_place = options.reuse_input and x.size // width % plans.MIN_ROWS_IN_PLACE == 0
    moved = 2 * angles.pairs if in_place else width
    # Short halves are not loaded apart. The tile holds whole heads, and each element's partner is read again.
    rereads = (
        not (options.interleaved or options.norm or in_place or len(arrays) > 1)
        and plans.too_short_to_split(angles.pairs, x.dtype)
        and x.size < 2**31
    )
    edges = [] if rereads else plans.edges(moved, angles.pairs, options.interleaved)

    def with_rotation(rows: Rows, *values: Any) -> Tiles:
        *tiles, source, whole, rest, units, radians, cos, sin = values
        turner = _Turner(options, rows, heads, angles.pairs, Angles(whole, rest, units, radians, cos, sin))
        return formula(rows, functools.partial(turner.whole_heads, source) if rereads else turner.halves, *tiles)

    flat = {name: a.ravel() for name in ("whole", "rest", "cos", "sin") if (a := getattr(angles, name)) is not None}
    return map_rows(
        with_rotation,
        plan or plans.fit(moved, edges, angles.pairs if rereads else width, x.dtype, looping=bool(sums)),
        target,
        name=name,
        arrays=arrays,
        vectors=[scale],
        tables=[x.ravel() if rereads else None, *angles._replace(**flat)],
        out_dtypes=[x.dtype],
        sums=sums,
        edges=edges,
        approx_math=True,  # Within 4e-7 on [-pi, pi], which is where the angles lie.
        in_place=in_place,
        stop=moved if in_place else None,
    )


@dataclasses.dataclass(frozen=True)
class _Turner:
    """Rotates a tile of heads, by the angles whose refs are in `refs`."""

    options: Options
    rows: Rows
    heads: int
    pairs: int
    refs: Angles

    def halves(self, x: jax.Array) -> jax.Array:
        """For a tile that is split at `plans.edges`."""
        target, tile = self.rows.target, self.rows.tile
        parts = tile.split(x)
        half = dataclasses.replace(tile, windows=tile.windows[:1])  # One element of each pair.
        if self.options.interleaved:
            half = dataclasses.replace(half, vec=tile.vec // 2, windows=(half.windows[0].halved(),))
            parts[:1] = inline.unzip(target, parts[0], tile.layout, half.layout)
        a, b, *unrotated = parts
        a, b = rotation.turn(self.options, a, b, *self._cos_sin(half, half.column_index()))
        rotated = [inline.zip_(target, a, b, half.layout, tile.layout)] if self.options.interleaved else [a, b]
        return jnp.concatenate(rotated + unrotated, axis=1)

    def whole_heads(self, source: Ref, x: jax.Array) -> jax.Array:
        """For a tile that is not split. `source` is all of x, flat."""
        rows, pairs = self.rows, self.pairs
        column = rows.tile.column_index()
        pair = lax.rem(column, jnp.int32(pairs))
        index = rows.tile.wide(rows.index() * rows.width) + jnp.where(column < pairs, pair + pairs, pair)
        partner = inline.gather(rows.target, source, index, rows.tile.layout).astype(jnp.float32)
        y, _ = rotation.turn(
            self.options, x, jnp.where(column < pairs, partner, -partner), *self._cos_sin(rows.tile, pair)
        )
        return jnp.where(column < 2 * pairs, y, x)

    def _cos_sin(self, tile: Tile, pair: jax.Array) -> tuple[jax.Array, jax.Array]:
        """For each element of `tile`, which belongs to pair number `pair` of its head."""
        refs, rows = self.refs, self.rows
        token = lax.rem(lax.div(rows.index(), jnp.int32(self.heads)), jnp.int32(refs.whole.shape[0]))
        whole = tile.wide(rows.lookup(refs.whole, token))

        def gather(ref: Ref, index: jax.Array) -> jax.Array:
            return inline.gather(rows.target, ref, index, tile.layout)

        if refs.cos is not None:
            inside = (whole >= 0) & (whole < refs.cos.shape[0] // self.pairs)
            index = jnp.where(inside, whole, 0) * self.pairs + pair
            cos, sin = (gather(ref, index).astype(jnp.float32) for ref in (refs.cos, refs.sin))
            return jnp.where(inside, cos, jnp.nan), sin
        theta = angle(whole, gather(refs.units, pair), gather(refs.radians.at[0], pair))
        if refs.rest is not None:
            theta += tile.wide(rows.lookup(refs.rest, token)) * gather(refs.radians.at[1], pair)
            theta -= jnp.round(theta * (0.5 / jnp.pi)) * (2 * jnp.pi)
        return jnp.cos(theta), jnp.sin(theta)
