"""Register-level steps that Pallas cannot express, written with `inline_mgpu`.

The interpreter cannot run inline code, so each step comes with its meaning in plain Pallas.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, vector

from jaxkern._gpu.card import WARP, WARPGROUP, Target
from jaxkern._gpu.launch import READ_REF, WRITE_REF, Ref
from jaxkern._gpu.layouts import Layout

SCALAR = plgpu.Layout.WG_SPLAT(())
WARPS = WARPGROUP // WARP


def call(
    emit: Callable[..., Any], args: Sequence[tuple[Any, Any]], results: Sequence[tuple[Any, Any, Layout]] = ()
) -> list[jax.Array]:
    """Runs `emit` while the kernel is lowered.

    Args:
        emit: Takes each ref as a pointer, each scalar as an MLIR value and each array as a list of
            one thread's registers (MLIR vectors). Returns such a list for each result.
        args: Pairs of an argument and its layout, `SCALAR`, `READ_REF` or `WRITE_REF`.
        results: The shape, dtype and layout of each result.
    """
    types = [plgpu.ShapeDtypeStruct(*result) for result in results]

    def unpack(arg: Any, kind: Any) -> Any:
        if isinstance(kind, plgpu.RefType):
            return mgpu.utils.memref_ptr(arg)
        return arg.registers.item() if kind is SCALAR else list(arg.registers.flat)

    def pack(registers: list[ir.Value], of: Any) -> mgpu.FragmentedArray:
        layout = of.layout.to_mgpu()
        array = np.empty(len(registers), dtype=object)
        array[:] = registers
        return mgpu.FragmentedArray(
            _registers=array.reshape(layout.registers_shape(of.shape)),
            _layout=layout,
            _is_signed=mgpu.utils.is_signed(of.dtype),
        )

    @plgpu.inline_mgpu(arg_types=[kind for _, kind in args], return_type=types)
    def step(_: Any, *values: Any) -> list[mgpu.FragmentedArray]:
        out = emit(*(unpack(value, kind) for value, (_, kind) in zip(values, args, strict=True)))
        return [pack(registers, of) for registers, of in zip(out or (), types, strict=True)]

    return step(*(arg for arg, _ in args))


def ptx(code: str, constraints: str, args: Sequence[ir.Value], results: Sequence[ir.Type] = ()) -> list[ir.Value]:
    """Emits a block of PTX. `$0`, `$1`, ... are the results and then the arguments."""
    result_type: ir.Type
    if len(results) > 1:
        result_type = llvm.StructType.get_literal(list(results))
    else:
        result_type = results[0] if results else ir.Type.parse("!llvm.void")
    out = llvm.inline_asm(result_type, list(args), "{\n" + code + "\n}", constraints, has_side_effects=True)
    if len(results) > 1:
        return [llvm.extractvalue(of, out, [i]) for i, of in enumerate(results)]
    return [out] if results else []


def run(code: str, constraints: str, args: Sequence[tuple[Any, Any]]) -> None:
    """Runs a block of PTX that has no results. `args` are scalars and refs, as in `call`."""
    call(lambda *values: ptx(code, constraints, values), args)


def elementwise(instruction: str, x: jax.Array, layout: Layout) -> jax.Array:
    """A PTX instruction with no side effect, on each element of a float32 array: `$0` from `$1`."""

    def of_scalar(scalar: ir.Value) -> Any:
        return llvm.inline_asm(scalar.type, [scalar], instruction, "=f,f")

    def emit(registers: list[ir.Value]) -> list[list[ir.Value]]:
        return [[register(list(map(of_scalar, elements(each)))) for each in registers]]

    return call(emit, [(x, layout)], [(x.shape, x.dtype, layout)])[0]


def reciprocal(target: Target, x: jax.Array, layout: Layout) -> jax.Array:
    """Right to one unit in the last place. A division would be a subroutine."""
    return 1 / x if target.interpret else elementwise("rcp.approx.ftz.f32 $0, $1;", x, layout)


def butterfly(combine: str, registers: Sequence[str], lanes: int) -> str:
    """PTX that reduces each float register over every `lanes` adjacent lanes. It needs a spare register, `other`."""
    return "\n".join(
        f"shfl.sync.bfly.b32 other, {each}, {1 << bit}, 31, -1; {combine} {each}, {each}, other;"
        for bit in range(lanes.bit_length() - 1)
        for each in registers
    )


def int32() -> ir.Type:
    return ir.IntegerType.get_signless(32)


def constant(value: int) -> ir.Value:
    """An int32 with these bits."""
    return mgpu.c(int(np.int64(value).astype(np.int32)), int32())


def uniform(target: Target, scalar: jax.Array) -> jax.Array:
    """An int32 that all lanes share, in a form that shows ptxas that they do. It can then branch around a wgmma."""
    if target.interpret:
        return scalar

    @plgpu.inline_mgpu(arg_types=[SCALAR], return_type=plgpu.ShapeDtypeStruct((), scalar.dtype, SCALAR))
    def step(_: Any, value: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        (shared,) = ptx("shfl.sync.idx.b32 $0, $1, 0, 31, -1;", "=r,r", [value.registers.item()], [int32()])
        return mgpu.FragmentedArray.splat(shared, (), is_signed=True)

    return step(scalar)


def elements(register: ir.Value) -> list[ir.Value]:
    """The scalars in a register."""
    return [vector.extract(register, [], [i]) for i in range(ir.VectorType(register.type).shape[0])]


def register(scalars: Sequence[ir.Value]) -> ir.Value:
    """The register that holds `scalars`."""
    return vector.from_elements(ir.VectorType.get((len(scalars),), scalars[0].type), list(scalars))


def gather(target: Target, ref: Ref, index: jax.Array, layout: Layout) -> jax.Array:
    """`ref[index]` for a flat `ref`. Within a register, indices must count up from a multiple of its length."""
    if target.interpret:
        return ref[...][index]

    def emit(base: ir.Value, indices: list[ir.Value]) -> list[list[ir.Value]]:
        element = mgpu.utils.dtype_to_ir_type(ref.dtype)
        of = layout.to_mgpu().registers_element_type(element)
        return [[llvm.load(of, mgpu.utils.getelementptr(base, elements(each)[:1], element)) for each in indices]]

    return call(emit, [(ref, READ_REF), (index, layout)], [(index.shape, ref.dtype, layout)])[0]


def repeat(target: Target, value: jax.Array, layout: Layout, long_layout: Layout) -> jax.Array:
    """Repeats each element of a tile with one-element registers, to fill the registers of `long_layout`."""
    times = long_layout.to_mgpu().vector_length
    if target.interpret:
        return interpreted_repeat(value, times)
    return _rearrange(lambda xs: [x for x in xs for _ in range(times)], [value], layout, long_layout, times)


def interpreted_repeat(value: jax.Array, times: int) -> jax.Array:
    """`jnp.repeat` along the last axis. That changes the mesh's axis types, which the interpreter cannot follow."""
    return jnp.broadcast_to(value[..., None], (*value.shape, times)).reshape(*value.shape[:-1], -1)


def unzip(target: Target, value: jax.Array, layout: Layout, half_layout: Layout) -> list[jax.Array]:
    """A tile's even and odd columns, in a layout with registers of half the length."""
    if target.interpret:
        return [value[:, 0::2], value[:, 1::2]]
    return [_rearrange(lambda xs, odd=odd: xs[odd::2], [value], layout, half_layout, 0.5) for odd in (0, 1)]


def zip_(target: Target, even: jax.Array, odd: jax.Array, half_layout: Layout, layout: Layout) -> jax.Array:
    """Undoes `unzip`."""
    if target.interpret:
        return jnp.stack([even, odd], axis=-1).reshape(len(even), -1)
    return _rearrange(lambda *both: itertools.chain(*zip(*both, strict=True)), [even, odd], half_layout, layout, 2)


def regroup(target: Target, value: jax.Array, layout: Layout, new_layout: Layout) -> jax.Array:
    """Takes a layout that differs only in vector length. Columns change places; regrouping back restores them."""
    if target.interpret or new_layout.to_mgpu().vector_length == layout.to_mgpu().vector_length:
        return value
    return _rearrange(lambda xs: xs, [value], layout, new_layout, 1)


def transpose(target: Target, value: jax.Array, layout: Layout, new_layout: Layout) -> jax.Array:
    """Between two `block_layout`s, which moves nothing."""
    if target.interpret:
        return value.T

    def emit(rows: list[ir.Value]) -> list[list[ir.Value]]:
        return [[register(column) for column in zip(*map(elements, rows), strict=True)]]

    return call(emit, [(value, layout)], [(value.shape[::-1], value.dtype, new_layout)])[0]


def store_amax(target: Target, ref: Ref, value: jax.Array, layout: Layout) -> None:
    """Each warp stores the largest finite magnitude that it has of a float32 tile, in a vector of `WARPS`."""
    magnitudes = jnp.where(jnp.abs(value) < jnp.inf, jnp.abs(value), 0.0)
    if target.interpret:
        ref[...] = jnp.full(WARPS, jnp.max(magnitudes))
        return

    def emit(base: ir.Value, registers: list[ir.Value]) -> None:
        own = functools.reduce(arith.maximumf, (scalar for each in registers for scalar in elements(each)))
        # Floats that are not negative have the order of their bits.
        code = """
            .reg .b32 bits, warp; .reg .u64 address;
            mov.b32 bits, $1; redux.sync.max.u32 bits, bits, -1;
            mov.u32 warp, %tid.x; bfe.u32 warp, warp, 5, 2;
            mad.wide.u32 address, warp, 4, $0; st.global.b32 [address], bits;"""
        ptx(code, "l,f", [base, own])

    call(emit, [(ref, WRITE_REF), (magnitudes, layout)])


def _rearrange(pick: Any, values: list[jax.Array], layout: Layout, new_layout: Layout, stretch: float) -> jax.Array:
    """Fills each thread's new registers with `pick` of its old elements, for a last axis `stretch` times as long."""

    def emit(*registers: list[ir.Value]) -> list[list[ir.Value]]:
        picked = pick(*([scalar for each in own for scalar in elements(each)] for own in registers))
        return [[register(group) for group in itertools.batched(picked, new_layout.to_mgpu().vector_length)]]

    *leading, columns = values[0].shape
    result = (*leading, int(columns * stretch)), values[0].dtype, new_layout
    return call(emit, [(value, layout) for value in values], [result])[0]


def pin_rounding(target: Target) -> None:
    """Fixes which of the products emitted so far in this scope are fused into sums.

    Left to itself, Mosaic's compiler picks by the surrounding code, so a row's last bit would change with
    the size of its batch. Here a sum takes its right operand if that is a product, else its left.
    """

    def factors(value: Any) -> list[ir.Value]:
        return list(value.owner.operands) if getattr(value.owner, "name", None) == "arith.mulf" else []

    def emit() -> None:
        for op in list(ir.InsertionPoint.current.block.operations):
            if op.name not in ("arith.addf", "arith.subf", "arith.mulf"):
                continue
            op.attributes["fastmath"] = ir.Attribute.parse("#arith.fastmath<none>")
            left, right = op.operands
            if op.name == "arith.mulf" or not (factors(right) or factors(left)):
                continue
            signed = arith.negf if op.name == "arith.subf" else lambda value: value
            with ir.InsertionPoint(op):
                if factors(right):
                    a, b = factors(right)
                    op.result.replace_all_uses_with(llvm.intr_fma(signed(a), b, left))
                else:
                    a, b = factors(left)
                    op.result.replace_all_uses_with(llvm.intr_fma(a, b, signed(right)))

    if not target.interpret:
        call(emit, [])
