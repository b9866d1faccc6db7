"""The AWQ kernel. A thread turns each word that it loads into eight adjacent weights."""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._ops.awq import reference
from jaxkern._runtime import inline, mosaic
from jaxkern._runtime.kernel import Kernel
from jaxkern._runtime.mosaic import WARPGROUP, Ref, Target
from jaxkern._runtime.tiles import Tile, Window


@dataclasses.dataclass(frozen=True)
class Dequantize(Kernel):
    """Takes what `reference.checked` returns. A thread has up to `depth` rows, and a tile lies in one group."""

    depth: int = 8

    def signature(self, qweight: jax.Array, scales: jax.Array, qzeros: jax.Array) -> str:
        return "groups rows words, groups words Eight, groups words -> groups rows words Eight"

    def reference(self, qweight: jax.Array, scales: jax.Array, qzeros: jax.Array) -> list[jax.Array]:
        return [reference.dequantize(qweight, scales, qzeros)]

    def run(self, target: Target, qweight: jax.Array, scales: jax.Array, qzeros: jax.Array) -> list[jax.Array]:
        groups, size, words = qweight.shape
        lanes = math.gcd(words, WARPGROUP)
        spread = math.gcd(size, WARPGROUP // lanes)
        height, across = math.gcd(size, spread * self.depth), words // lanes

        def body(qweight: Ref, scales: Ref, qzeros: Ref, out: Ref) -> None:
            down, right = (f(lax.axis_index("block"), jnp.int32(across)) for f in (lax.div, lax.rem))
            row = down * height
            group = lax.div(row, jnp.int32(size))
            packed, tile = (
                Tile(height, spread, lanes, vec, (Window(right * lanes * vec, (right + 1) * lanes * vec, 1, False),))
                for vec in (1, 8)
            )

            def nibbles(word: jax.Array) -> jax.Array:
                return reference.nibble(inline.repeat(target, word, packed.layout, tile.layout), tile.column_index())

            steps = nibbles(packed.load(qweight, row)) - nibbles(packed.load_columns(qzeros.at[group]))
            tile.store(out, row, steps.astype(jnp.float32) * tile.load_columns(scales.at[group]).astype(jnp.float32))

        out_type = jax.ShapeDtypeStruct((groups * size, 8 * words), scales.dtype)
        launch = mosaic.launch(
            body, target, name="dequantize_awq", blocks=groups * size // height * across, out_type=out_type
        )
        return [launch(qweight.reshape(-1, words), scales.reshape(groups, -1), qzeros).reshape(groups, size, words, 8)]
