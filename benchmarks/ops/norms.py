"""LayerNorm and RMSNorm, forward plus backward."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.sharding import AxisType

import jaxkern as jk
from benchmarks.ops.case import (
    OURS,
    Case,
    Contender,
    both_passes,
    eager_and_compiled,
    in_float32,
    in_jax,
    in_torch,
    installed,
    random,
)
from jaxkern import reference

WIDTHS = (64, 128, 576, 768, 1024, 2048, 2880, 4096, 7168, 8192, 16384)
HARD_WIDTHS = (1000, 32768, 65536)
WIDTHS_BETWEEN = (200, 1536, 2304, 3584, 5120, 10240, 12288, 20480, 40960)
ODD_WIDTHS = (201, 1023, 4097, 50257)
WIDEST = (131072, 262144)
ARRAY_BYTES = 1 << 27


@dataclasses.dataclass(frozen=True)
class Norm(Case):
    op: str
    rows: int
    width: int
    dtype: str = "bfloat16"
    forward_only: bool = False
    mean: int = 0
    with_torch: bool = True

    @property
    def label(self) -> str:
        notes = ", forward" * self.forward_only + f", mean {self.mean}" * bool(self.mean)
        return f"{self.rows} x {self.width} {self.dtype}{notes}"

    @property
    def adds(self) -> bool:
        return self.op.startswith("add_")

    @property
    def centre(self) -> bool:
        return self.op.endswith("layer_norm")

    @property
    def bytes(self) -> int:
        arrays = (2 + 2 * self.adds) + (0 if self.forward_only else 3 + self.adds)
        return arrays * self.rows * self.width * jnp.dtype(self.dtype).itemsize

    def inputs(self) -> Any:
        arrays = [random(i, (self.rows, self.width), self.dtype) for i in range(2 + 2 * self.adds)]
        if self.mean:
            arrays[0] += self.mean
        params = [random(9 + i, (self.width,), jnp.float32) for i in range(1 + self.centre)]
        return arrays[: 1 + self.adds] + params, arrays[1 + self.adds :]

    def expected(self, inputs: Any) -> Sequence[jax.Array]:
        return in_float32(getattr(reference, self.op), inputs)[: 1 + self.adds if self.forward_only else None]

    def contenders(self) -> dict[str, Contender]:
        def flax_norm(x: jax.Array, *params: jax.Array) -> Any:
            layer = (nn.LayerNorm if self.centre else nn.RMSNorm)(dtype=x.dtype)
            return layer.apply({"params": dict(zip(("scale", "bias"), params, strict=False))}, x)

        def timed(f: Callable[..., Any]) -> Contender:
            return in_jax((lambda args, _: jax.tree.leaves(f(*args))) if self.forward_only else both_passes(f))

        found = {OURS: timed(getattr(jk, self.op)), "flax": timed(self._with_add(flax_norm))}
        return found | (self._torch() if self.with_torch and installed("torch") else {})

    def _with_add(self, norm: Callable[..., Any]) -> Callable[..., Any]:
        def add_norm(x: Any, residual: Any, *params: Any) -> Any:
            total = x + residual
            return norm(total, *params), total

        return add_norm if self.adds else norm

    def _torch(self) -> dict[str, Contender]:
        from torch.nn import functional

        op = functional.layer_norm if self.centre else functional.rms_norm
        stock = self._with_add(lambda x, *params: op(x, x.shape[-1:], *params, eps=1e-6))
        found = eager_and_compiled(stock, backward=not self.forward_only)
        if installed("liger_kernel"):
            from liger_kernel.ops import fused_add_rms_norm, layer_norm, rms_norm

            function = {
                "layer_norm": layer_norm.LigerLayerNormFunction,
                "rms_norm": rms_norm.LigerRMSNormFunction,
                "add_rms_norm": fused_add_rms_norm.LigerFusedAddRMSNormFunction,
            }.get(self.op)
            if function:
                found["Liger"] = in_torch(lambda *args: function.apply(*args, 1e-6), backward=not self.forward_only)
        return found


@dataclasses.dataclass(frozen=True)
class Wrapped(Norm):
    """The same kernels on one GPU, reached through each of the ways in which they are partitioned or batched."""

    def contenders(self) -> dict[str, Contender]:
        def on_mesh(kind: AxisType, f: Callable[..., Any]) -> Contender:
            mesh = jax.make_mesh((1,), ("rows",), axis_types=(kind,))
            plain = in_jax(both_passes(f))

            def bind(inputs: Any) -> Callable[[], Sequence[Any]]:
                specs = jax.tree.map(lambda x: jax.NamedSharding(mesh, jax.P("rows" if x.ndim > 1 else None)), inputs)
                placed = jax.device_put(inputs, specs)
                return lambda: [x.addressable_data(0) for x in plain.bind(placed)()]

            return Contender(bind)

        def manual(x: jax.Array, scale: jax.Array) -> jax.Array:
            mesh = jax.typeof(x).sharding.mesh
            return jax.shard_map(jk.rms_norm, mesh=mesh, in_specs=(jax.P("rows"), jax.P()), out_specs=jax.P("rows"))(
                x, scale
            )

        def batched(x: jax.Array, scale: jax.Array) -> jax.Array:
            return jax.vmap(jk.rms_norm, (0, None))(x.reshape(4, -1, self.width), scale).reshape(x.shape)

        return {
            OURS: in_jax(both_passes(jk.rms_norm)),
            "Auto mesh": on_mesh(AxisType.Auto, jk.rms_norm),
            "Explicit mesh": on_mesh(AxisType.Explicit, jk.rms_norm),
            "shard_map": on_mesh(AxisType.Auto, manual),
            "vmap": in_jax(both_passes(batched)),
        }

    def expected(self, inputs: Any) -> Sequence[jax.Array]:
        return in_float32(reference.rms_norm, inputs)


def filling(op: str, width: int, dtype: str = "bfloat16", **options: Any) -> Norm:
    """The case whose arrays are about 128 MiB. Widths that are not powers of two get odd row counts."""
    rows = ARRAY_BYTES // jnp.dtype(dtype).itemsize // width
    return Norm(op, rows | (width.bit_count() > 1), width, dtype, **options)


def cases(op: str) -> list[Case]:
    if op == "wrappers":
        return [Wrapped(op, 16384, 4096)]
    found: list[Case] = [filling(op, width, dtype) for dtype in ("bfloat16", "float32") for width in WIDTHS]
    if op.startswith("add_"):
        return found
    found += [Norm(op, 65536, 768), Norm(op, 16411, 4096)]
    found += [filling(op, width) for width in (*HARD_WIDTHS, *WIDTHS_BETWEEN, *WIDEST)]
    if op == "layer_norm":
        found += [filling(op, 65536, mean=5)]
    small = [(1, 768), (1, 4096), (37, 128), (64, 4096), (2048, 768), (2048, 4096)]
    found += [Norm(op, *shape, forward_only=True) for shape in small]
    return found + [Norm(op, *shape) for shape in small[1::3]]
