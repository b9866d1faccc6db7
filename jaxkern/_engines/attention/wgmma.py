"""The two matmuls of attention, as PTX. Each starts without waiting, and `finish` waits for it.

Pallas's own would clear each accumulator first, contract whole boxes, and allow no branch while one is under way.
An operand in shared memory is an array of boxes, which lie side by side along a head's width.
"""

import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm

from jaxkern._gpu import inline
from jaxkern._gpu.boxes import BOX, LAYOUT, READ_BOX
from jaxkern._gpu.card import Target
from jaxkern._gpu.launch import Ref

_DEPTH = 16  # What one instruction contracts.
_ROW_BYTES = 2 * BOX
# The upper half of a descriptor: a swizzle of 128 bytes, and the distance between groups of eight rows.
_SWIZZLED = 1 << 30 | 8 * _ROW_BYTES >> 4
# ptxas moves a wait to the top of its basic block. So a loop that never runs ends the block before it.
_END_OF_BLOCK = """
    .reg .pred never; .reg .b32 depth; mov.b32 depth, %nctaid.z; setp.eq.b32 never, depth, 0;
    @!never bra.uni done; again: nanosleep.u32 1; @never bra.uni again; done:"""


def scores(target: Target, rows: Ref, columns: Ref, width: int) -> jax.Array:
    """Starts `rows @ columns.T`, in float32."""
    if target.interpret:
        return _interpreted(jnp.zeros((BOX, columns.shape[1]), jnp.float32), _read(rows), _read(columns).T)
    n = columns.shape[1]
    a, b = f"${n // 2}", f"${n // 2 + 1}"

    def step(k: int) -> str:
        box, within = divmod(k, BOX)
        return f"""
            {_describe("a", a, box * BOX * _ROW_BYTES + 2 * within)}
            {_describe("b", b, box * n * _ROW_BYTES + 2 * within)}
            setp.ne.b32 adds, {k}, 0;
            {_instruction(n, rows.dtype)}, a, b, adds, 1, 1, 0, 0;"""

    def emit(*pointers: ir.Value) -> list[list[ir.Value]]:
        code = _group([step(k) for k in range(0, width, _DEPTH)])
        out = inline.ptx(code, "=f," * (n // 2) + "r,r", list(map(_address, pointers)), [ir.F32Type.get()] * (n // 2))
        return [_pairs(out)]

    return inline.call(emit, [(rows, READ_BOX), (columns, READ_BOX)], [((BOX, n), jnp.float32, LAYOUT)])[0]


def accumulate(target: Target, total: jax.Array, weights: jax.Array, columns: Ref, width: int) -> jax.Array:
    """Starts `total + weights @ columns`. `total` has whole boxes, and what lies past `width` stays as it is."""
    if target.interpret:
        return _interpreted(total, weights, _read(columns))
    n, depth = width + -width % _DEPTH, weights.shape[1]

    def step(k: int) -> str:
        fragment = _registers(n + k // 4, 4)
        return f"""
            {_describe("b", f"${n + depth // 4}", k * _ROW_BYTES, box_bytes=depth * _ROW_BYTES)}
            {_instruction(n, weights.dtype)}, {fragment}, b, adds, 1, 1, 1;"""

    def emit(total: list[ir.Value], weights: list[ir.Value], columns: ir.Value) -> list[list[ir.Value]]:
        code = _group(["setp.eq.b32 adds, 0, 0;", *(step(k) for k in range(0, depth, _DEPTH))])
        others = [*(llvm.bitcast(inline.int32(), pair) for pair in weights), _address(columns)]
        return [[*_in_place(code, total[: n // 4], others), *total[n // 4 :]]]

    arguments = [(total, LAYOUT), (weights, LAYOUT), (columns, READ_BOX)]
    return inline.call(emit, arguments, [(total.shape, total.dtype, LAYOUT)])[0]


def finish(
    target: Target, *results: jax.Array, pending: int = 0, after: jax.Array | None = None
) -> Sequence[jax.Array]:
    """Waits for all but the last `pending` matmuls, and returns their `results`.

    `after` is a float32 tile to compute before the wait, so that the matmuls hide its time. It is returned last.
    """
    values = results if after is None else (*results, after)
    if target.interpret:
        return values
    code = f"{_END_OF_BLOCK * (after is not None)} wgmma.wait_group.sync.aligned {pending};"

    def emit(*tiles: list[ir.Value]) -> list[list[ir.Value]]:
        out = iter(_in_place(code, list(itertools.chain(*tiles)), []))
        return [list(itertools.islice(out, len(tile))) for tile in tiles]

    return inline.call(emit, [(x, LAYOUT) for x in values], [(x.shape, x.dtype, LAYOUT) for x in values])


def _read(boxes: Ref) -> jax.Array:
    return jnp.concatenate([boxes.at[i][...] for i in range(boxes.shape[0])], axis=1)


def _interpreted(total: jax.Array, a: jax.Array, b: jax.Array) -> jax.Array:
    """`total + a @ b`. XLA's own matmul would wait for a thread of a pool that the other warpgroups can block."""
    a, b = a.T.astype(jnp.float32), b.astype(jnp.float32)
    return lax.scan(lambda total, pair: (total + pair[0][:, None] * pair[1][None], None), total, (a, b))[0]


def _address(pointer: ir.Value) -> ir.Value:
    """As a descriptor has it: in units of 16 bytes."""
    address, constant = llvm.ptrtoint(inline.int32(), pointer), inline.constant
    return llvm.lshr(llvm.and_(address, constant(0x3FFFF)), constant(4))


def _describe(name: str, address: str, offset: int, box_bytes: int = 0) -> str:
    return f"add.s32 low, {address}, {offset >> 4 | box_bytes >> 4 << 16}; mov.b64 {name}, {{low, {_SWIZZLED}}};"


def _registers(first: int, count: int) -> str:
    return "{" + ", ".join(f"${i}" for i in range(first, first + count)) + "}"


def _instruction(n: int, dtype: jnp.dtype) -> str:
    kind = "bf16" if dtype == jnp.bfloat16 else "f16"
    return f"wgmma.mma_async.sync.aligned.m64n{n}k{_DEPTH}.f32.{kind}.{kind} {_registers(0, n // 2)}"


def _group(steps: list[str]) -> str:
    start = ".reg .pred adds; .reg .b32 low; .reg .b64 a, b; wgmma.fence.sync.aligned;"
    return "\n".join([start, *steps, "wgmma.commit_group.sync.aligned;"])


def _in_place(code: str, tile: list[ir.Value], integers: list[ir.Value]) -> list[ir.Value]:
    """Runs PTX whose operands are a tile's floats as results, the same as arguments, and then `integers`."""
    floats = [x for pair in tile for x in inline.elements(pair)]
    constraints = ",".join([*["=f"] * len(floats), *map(str, range(len(floats))), *["r"] * len(integers)])
    return _pairs(inline.ptx(code, constraints, [*floats, *integers], [x.type for x in floats]))


def _pairs(floats: list[ir.Value]) -> list[ir.Value]:
    return [inline.register(pair) for pair in itertools.batched(floats, 2)]
