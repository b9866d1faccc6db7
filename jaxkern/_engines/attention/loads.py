"""Reads a mask's bits and a bias as a tile of scores has them, with the queries as its rows or as its columns."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm

from jaxkern._engines.attention.plan import TILE, WORD
from jaxkern._gpu import inline
from jaxkern._gpu.boxes import BOX, LAYOUT
from jaxkern._gpu.card import Target
from jaxkern._gpu.launch import READ_REF, Ref


def bits(target: Target, words: Ref, rows: jax.Array, columns: jax.Array, *, by_query: bool) -> jax.Array:
    """Bit `query % 32` of `words[query // 32, key]`. `rows` and `columns` count from the corner of `words`."""
    if target.interpret:
        query, key = (rows, columns) if by_query else (columns, rows)
        return words[...][query // WORD, key] >> query % WORD & 1 != 0
    step, constant = rows.shape[1], inline.constant

    def emit(words: ir.Value, rows: list[ir.Value], columns: list[ir.Value]) -> list[list[ir.Value]]:
        row, column = (inline.elements(each[0])[0] for each in (rows, columns))
        # All of a thread's elements lie at fixed distances from its first, in the words and in their bits.
        word = arith.muli(arith.shrui(row, constant(WORD.bit_length() - 1)), constant(step))
        first = _advance(words, arith.addi(word, column) if by_query else row)
        shift = arith.andi(row, constant(WORD - 1)) if by_query else column

        def test(m: int, n: int) -> ir.Value:
            offset, bit = (n, m) if by_query else (n // WORD * TILE + m, n % WORD)
            if by_query:
                pair = llvm.load(ir.VectorType.get((2,), inline.int32()), _advance(first, constant(offset & ~1)))
                return arith.andi(inline.elements(pair)[offset & 1], arith.shli(constant(1 << bit), shift))
            loaded = llvm.load(inline.int32(), _advance(first, constant(offset)))
            return arith.andi(arith.shrui(loaded, shift), constant(1 << bit))

        return [[inline.register([test(m, n + i) for i in range(2)]) for m, n in _offsets(step)]]

    arguments = [(words, READ_REF), (rows, LAYOUT), (columns, LAYOUT)]
    return inline.call(emit, arguments, [(rows.shape, jnp.int32, LAYOUT)])[0] != 0


def bias(target: Target, matrix: Ref, queries: jax.Array, keys: jax.Array, *, by_query: bool) -> jax.Array:
    """`matrix[queries, keys]`. An index past the end takes an element near it, so one row can serve all."""
    height, length = matrix.shape
    in_pairs = by_query and length % 2 == 0
    queries = lax.min(queries, jnp.int32(height - 1)) if height % TILE else queries
    keys = lax.min(keys, length - 2 + (keys & 1) if in_pairs else jnp.int32(length - 1)) if length % TILE else keys
    if target.interpret:
        return matrix[...][queries, keys]
    index = keys if height == 1 else queries * length + keys
    if in_pairs:
        return inline.gather(target, matrix, index, LAYOUT)

    def emit(base: ir.Value, index: list[ir.Value]) -> list[list[ir.Value]]:
        element = mgpu.utils.dtype_to_ir_type(matrix.dtype)

        def load(i: ir.Value) -> ir.Value:
            return llvm.load(element, mgpu.utils.getelementptr(base, [i], element))

        return [[inline.register(list(map(load, inline.elements(pair)))) for pair in index]]

    (tile,) = inline.call(emit, [(matrix, READ_REF), (index, LAYOUT)], [(index.shape, matrix.dtype, LAYOUT)])
    return tile


def _offsets(columns: int) -> Iterator[tuple[int, int]]:
    """How many rows and columns each of a thread's pairs is from its first, in wgmma's layout of 64 rows."""
    return ((m, n) for n in range(0, columns, 8) for m in (0, BOX // 8))


def _advance(words: ir.Value, count: ir.Value) -> ir.Value:
    return mgpu.utils.getelementptr(words, [count], inline.int32())
