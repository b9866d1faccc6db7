"""Turns an elementwise formula into one kernel over many arrays of different sizes.

Each block takes one chunk of one array. Pallas can choose between refs only by repeating the code
that uses them, which makes a tree of arrays slow to compile, and it has no masked load for an
array's last chunk. So on a GPU a jump table picks pointers instead, and one copy of the code
serves every array.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, scf

from jaxkern._runtime import inline, mosaic
from jaxkern._runtime.mosaic import READ_REF, WARP, WARPGROUP, WRITE_REF, Ref, Target

MAX_LEAVES = 100  # With five pointers a leaf, this fills the 4 KB that a launch may always pass.
_VEC = 4


@dataclasses.dataclass(frozen=True)
class Chunk:
    """One block's piece of work: `size` elements of array number `leaf`, from chunk number `number` on."""

    target: Target
    sizes: tuple[int, ...]
    size: int
    leaf: jax.Array
    number: jax.Array
    valid: jax.Array  # How many elements lie inside the array.

    @property
    def layout(self) -> mosaic.Layout:
        return plgpu.Layout.WG_STRIDED((self.size,), vec_size=_VEC)

    def index(self) -> jax.Array:
        """Each element's place in its flattened array, modulo 2**32."""
        start = lax.bitcast_convert_type(self.number * self.size, jnp.uint32)
        return start + plgpu.broadcasted_iota(jnp.uint32, (self.size,), 0, layout=self.layout)

    def load(self, trees: Sequence[Sequence[Ref]]) -> list[jax.Array]:
        """This chunk of each list of flat refs, with zeros past the array's end."""
        if self.target.interpret:

            def read(i: int, size: int) -> list[jax.Array]:
                parts = (refs[i][pl.ds(self.number * self.size, size)] for refs in trees)
                return [jnp.pad(part, (0, self.size - size)) for part in parts]

            return self._switch(read)

        def load(of: ir.Type, address: ir.Value, mask: ir.Value | None, _: None) -> ir.Value:
            if mask is None:
                return llvm.load(of, address)
            return llvm.intr_masked_load(of, address, mask, alignment=_bytes(of), pass_thru=llvm.mlir_zero(of))

        return self._transfer(load, trees, [])

    def store(self, trees: Sequence[Sequence[Ref]], values: Sequence[jax.Array]) -> None:
        """Writes this chunk of each list of flat refs, up to the array's end."""
        values = [value.astype(refs[0].dtype) for refs, value in zip(trees, values, strict=True)]
        if self.target.interpret:

            def write(i: int, size: int) -> None:
                for refs, value in zip(trees, values, strict=True):
                    refs[i][pl.ds(self.number * self.size, size)] = value[:size]

            return self._switch(write)

        def store(of: ir.Type, address: ir.Value, mask: ir.Value | None, value: ir.Value) -> None:
            if mask is None:
                llvm.store(value, address)
            else:
                llvm.intr_masked_store(value, address, mask, alignment=_bytes(of))

        self._transfer(store, trees, values)

    def _switch(self, branch: Callable[[int, int], Any]) -> Any:
        """The interpreter's way to `branch(leaf, valid)`, with both as Python integers."""
        cases = [(i, n) for i, size in enumerate(self.sizes) for n in {min(size, self.size), size % self.size} - {0}]
        which = sum(jnp.where((self.leaf == i) & (self.valid == n), k, 0) for k, (i, n) in enumerate(cases))
        return lax.switch(which, [functools.partial(branch, *case) for case in cases])

    def _transfer(self, move: Callable[..., Any], trees: Sequence[Sequence[Ref]], values: Sequence[Any]) -> Any:
        """Calls `move(type, address, mask, register)` for each register of each tree: a store if given values."""
        count, registers = len(self.sizes), self.size // (WARPGROUP * _VEC)

        def emit(leaf: ir.Value, number: ir.Value, valid: ir.Value, *rest: Any) -> list[list[ir.Value]]:
            i32, i64 = ir.IntegerType.get_signless(32), ir.IntegerType.get_signless(64)
            pointers, given = rest[: len(trees) * count], rest[len(trees) * count :]
            bases = _pick(leaf, pointers, count)
            start = arith.muli(arith.extui(i64, number), mgpu.c(self.size, i64))
            first = arith.muli(mgpu.thread_idx(), mgpu.c(_VEC, i32))
            elements = [mgpu.utils.dtype_to_ir_type(refs[0].dtype) for refs in trees]
            types = [ir.VectorType.get((_VEC,), element) for element in elements for _ in range(registers)]

            def moves(masked: bool) -> list[ir.Value]:
                loaded = []
                for (t, base), r in itertools.product(enumerate(bases), range(registers)):
                    at = [arith.addi(first, mgpu.c(r * WARPGROUP * _VEC + k, i32)) for k in range(_VEC)]
                    address = mgpu.utils.getelementptr(base, [arith.addi(start, arith.extui(i64, at[0]))], elements[t])
                    mask = inline.register([_less(each, valid) for each in at]) if masked else None
                    loaded.append(move(types[t * registers], address, mask, given[t][r] if given else None))
                return [] if given else loaded

            if any(size % self.size for size in self.sizes):
                ragged = _less(valid, mgpu.c(self.size, i32))
                branch = scf.IfOp(ragged, [] if given else types, has_else=True)  # type: ignore[call-arg, arg-type]
                for arm, masked in ((branch.then_block, True), (branch.else_block, False)):
                    with ir.InsertionPoint(arm):
                        scf.yield_(moves(masked))
                flat = list(branch.results)
            else:
                flat = moves(False)
            return [list(each) for each in itertools.batched(flat, registers)]

        args: list[tuple[Any, Any]] = [(scalar, inline.SCALAR) for scalar in (self.leaf, self.number, self.valid)]
        args += [(ref, WRITE_REF if values else READ_REF) for refs in trees for ref in refs]
        args += [(value, self.layout) for value in values]
        return inline.call(emit, args, [] if values else [((self.size,), refs[0].dtype, self.layout) for refs in trees])


def directory(sizes: Sequence[int], chunk: int) -> tuple[int, np.ndarray]:
    """How many blocks cover arrays of these sizes, and the table in which `locate` looks a block up."""
    bounds = np.cumsum([0, *(pl.cdiv(size, chunk) for size in sizes)])
    table = [bounds[:-1], bounds[1:], range(len(sizes)), [(size - 1) % chunk + 1 for size in sizes]]
    return int(bounds[-1]), np.pad(np.array(table, np.int32), ((0, 0), (0, WARP * _VEC - len(sizes))))


def locate(target: Target, sizes: Sequence[int], chunk: int, table: Ref) -> Chunk:
    """This block's chunk. Each warp searches the whole table at once. `chunk` is a multiple of 512."""
    block = lax.axis_index("block")
    layout = mosaic.row_layout(1, WARP, _VEC).reduce(0)
    rows = [plgpu.load(table.at[i], layout=layout, optimized=False) for i in range(4)]
    mine = (rows[0] <= block) & (block < rows[1])
    start, stop, leaf, tail = (jnp.sum(jnp.where(mine, row, 0), dtype=jnp.int32) for row in rows)
    return Chunk(target, tuple(sizes), chunk, leaf, block - start, jnp.where(block == stop - 1, tail, chunk))


def _pick(leaf: ir.Value, pointers: Sequence[ir.Value], count: int) -> list[ir.Value]:
    """`pointers[leaf::count]`, through a jump table."""
    if count == 1:
        return list(pointers)
    n = len(pointers) // count
    code = [f"table: .branchtargets {', '.join(f'LEAF{i}' for i in range(count))}; brx.idx.uni ${n}, table;"]
    for i in range(count):
        moves = "".join(f"mov.b64 ${t}, ${n + 1 + t * count + i}; " for t in range(n))
        code.append(f"LEAF{i}: {moves} bra.uni DONE;")
    constraints = ",".join(["=l"] * n + ["r"] + ["l"] * len(pointers))
    return inline.ptx("\n".join([*code, "DONE:"]), constraints, [leaf, *pointers], [pointers[0].type] * n)


def _less(a: ir.Value, b: ir.Value) -> ir.Value:
    return arith.cmpi(arith.CmpIPredicate.slt, a, b)


def _bytes(vector_type: ir.Type) -> int:
    return mgpu.bitwidth(ir.VectorType(vector_type).element_type) // 8
