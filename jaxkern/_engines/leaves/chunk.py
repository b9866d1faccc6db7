"""Loads and stores one block's chunk of one array among many.

Pallas can choose between refs only by repeating the code that uses them, which is slow to compile, and it has
no masked load for an array's last chunk. So on a GPU a jump table picks pointers, and one copy of the code serves all.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, scf

from jaxkern._gpu import inline
from jaxkern._gpu.card import WARPGROUP, Target
from jaxkern._gpu.launch import READ_REF, WRITE_REF, Ref
from jaxkern._gpu.layouts import Layout

_VECTOR_LENGTH = 4


@dataclasses.dataclass(frozen=True)
class Chunk:
    """One block's work: chunk number `number`, of `size` elements, of array number `leaf`. The arrays have `sizes`."""

    target: Target
    sizes: tuple[int, ...]
    size: int
    leaf: jax.Array
    number: jax.Array
    valid: jax.Array  # How many elements lie inside the array.

    @property
    def layout(self) -> Layout:
        return plgpu.Layout.WG_STRIDED((self.size,), vec_size=_VECTOR_LENGTH)

    def index(self) -> jax.Array:
        """Each element's place in its flattened array, modulo 2**32."""
        start = lax.bitcast_convert_type(self.number * self.size, jnp.uint32)
        return start + plgpu.broadcasted_iota(jnp.uint32, (self.size,), 0, layout=self.layout)

    def load(self, tree: Any) -> Any:
        """This chunk of each list in `tree`, with zeros past the array's end. A list has each array's flat ref.

        Refs that are n times shorter than the arrays hold one number for each run of n elements, and load as repeats.
        """
        lists, structure = jax.tree.flatten(tree, is_leaf=lambda x: isinstance(x, list))

        def interpreted(i: int, size: int) -> list[jax.Array]:
            parts = (refs[i][self._span(refs, size)] for refs in lists)
            return [
                jnp.pad(inline.interpreted_repeat(part, size // len(part)), (0, self.size - size)) for part in parts
            ]

        def load(of: ir.Type, address: ir.Value, mask: ir.Value | None, _: None) -> ir.Value:
            if mask is None:
                return llvm.load(of, address)
            return llvm.intr_masked_load(of, address, mask, alignment=_bytes(of), pass_thru=llvm.mlir_zero(of))

        values = self._switch(interpreted) if self.target.interpret else self._transfer(load, lists, [])
        return jax.tree.unflatten(structure, values)

    def store(self, tree: Any, values: Any) -> None:
        """Writes this chunk of each list in `tree`, up to the array's end. A run's elements must be equal."""
        lists = jax.tree.leaves(tree, is_leaf=lambda x: isinstance(x, list))
        values = [x.astype(refs[0].dtype) for refs, x in zip(lists, jax.tree.leaves(values), strict=True)]

        def interpreted(i: int, size: int) -> None:
            for refs, value in zip(lists, values, strict=True):
                refs[i][self._span(refs, size)] = value[: size : self._run(refs)]

        def store(of: ir.Type, address: ir.Value, mask: ir.Value | None, value: ir.Value) -> Any:
            if mask is None:
                return llvm.store(value, address)
            return llvm.intr_masked_store(value, address, mask, alignment=_bytes(of))

        return self._switch(interpreted) if self.target.interpret else self._transfer(store, lists, values)

    def sqrt(self, value: jax.Array) -> jax.Array:
        """Of float32, right to one unit in the last place. Not every supported JAX lowers `jnp.sqrt` in a kernel."""
        if self.target.interpret:
            return jnp.sqrt(value)
        return inline.elementwise("sqrt.approx.f32 $0, $1;", value, self.layout)

    def max_of_runs(self, value: jax.Array, length: int) -> jax.Array:
        """Each float32 element's maximum over its run. `length` is a power of two from 4 to 128, a warp's share."""
        if self.target.interpret:
            return inline.interpreted_repeat(value.reshape(-1, length).max(axis=1), length)
        shuffles = inline.butterfly("max.NaN.f32", ["v"], length // _VECTOR_LENGTH)
        code = f".reg .f32 v, other; mov.f32 v, $1; {shuffles} mov.f32 $0, v;"

        def emit(registers: list[ir.Value]) -> list[list[ir.Value]]:
            own = (functools.reduce(arith.maximumf, inline.elements(each)) for each in registers)
            return [[inline.register(inline.ptx(code, "=f,f", [x], [x.type]) * _VECTOR_LENGTH) for x in own]]

        return inline.call(emit, [(value, self.layout)], [(value.shape, value.dtype, self.layout)])[0]

    def _run(self, refs: Sequence[Ref]) -> int:
        """How many elements one entry of these refs stands for."""
        return self.sizes[0] // refs[0].size

    def _span(self, refs: Sequence[Ref], size: int) -> Any:
        """The entries of these refs that go with the chunk's first `size` elements."""
        return pl.ds(self.number * (self.size // self._run(refs)), size // self._run(refs))

    def _switch(self, branch: Callable[[int, int], Any]) -> Any:
        """Calls `branch(leaf, valid)` with both as Python integers, which the interpreter needs."""
        cases = [(i, n) for i, size in enumerate(self.sizes) for n in {min(size, self.size), size % self.size} - {0}]
        which = sum(jnp.where((self.leaf == i) & (self.valid == n), k, 0) for k, (i, n) in enumerate(cases))
        return lax.switch(which, [functools.partial(branch, *case) for case in cases])

    def _transfer(self, move: Callable[..., Any], lists: Sequence[Sequence[Ref]], values: Sequence[Any]) -> Any:
        """Calls `move(type, address, mask, register)` for each register of each list: a store if given values."""
        count, registers = len(self.sizes), self.size // (WARPGROUP * _VECTOR_LENGTH)

        def emit(leaf: ir.Value, number: ir.Value, valid: ir.Value, *rest: Any) -> list[list[ir.Value]]:
            i32, i64 = ir.IntegerType.get_signless(32), ir.IntegerType.get_signless(64)
            pointers, given = rest[: len(lists) * count], rest[len(lists) * count :]
            bases = _pick(leaf, pointers, count)
            start = arith.muli(arith.extui(i64, number), mgpu.c(self.size, i64))
            first = arith.muli(mgpu.thread_idx(), mgpu.c(_VECTOR_LENGTH, i32))
            elements = [mgpu.utils.dtype_to_ir_type(refs[0].dtype) for refs in lists]
            types = [ir.VectorType.get((_VECTOR_LENGTH,), element) for element in elements for _ in range(registers)]

            def moves(masked: bool) -> list[ir.Value]:
                loaded = []
                for (t, base), r in itertools.product(enumerate(bases), range(registers)):
                    offset = r * WARPGROUP * _VECTOR_LENGTH
                    at = [arith.addi(first, mgpu.c(offset + k, i32)) for k in range(_VECTOR_LENGTH)]
                    index, value = arith.addi(start, arith.extui(i64, at[0])), given[t][r] if given else None
                    if (run := self._run(lists[t])) > 1:  # Every thread of a run moves the run's one number.
                        index, at = arith.divui(index, mgpu.c(run, i64)), at[:1]
                        value = inline.register(inline.elements(value)[:1]) if value is not None else None
                    address = mgpu.utils.getelementptr(base, [index], elements[t])
                    mask = inline.register([_less(each, valid) for each in at]) if masked else None
                    moved = move(ir.VectorType.get((len(at),), elements[t]), address, mask, value)
                    loaded.append(
                        moved if given or run == 1 else inline.register(inline.elements(moved) * _VECTOR_LENGTH)
                    )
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
        args += [(ref, WRITE_REF if values else READ_REF) for refs in lists for ref in refs]
        args += [(value, self.layout) for value in values]
        return inline.call(emit, args, [] if values else [((self.size,), refs[0].dtype, self.layout) for refs in lists])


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
