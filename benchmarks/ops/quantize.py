"""The kernels that quantise to fp8, beside XLA's own code for the same formula."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.ops.case import OURS, Case, Contender, RowsCase, in_jax, random
from jaxkern._core.backend import Backend
from jaxkern._ops.float8 import reference
from jaxkern._ops.float8.kernels import Amax, Quantize, ToQuantize
from jaxkern._ops.float8.reference import FORWARD, GRADIENT
from jaxkern._ops.float8.tiles import Layouts

_BOTH, _ONE, _SILU = Layouts(True, True), Layouts(True, False), reference.Activation("silu", slopes=True)
# Each kernel, and the dtypes that it reads.
KINDS: dict[str, tuple[Amax | Quantize, list[Any]]] = {
    "bfloat16": (Quantize(reference.Identity(), 1, FORWARD, (_BOTH,)), [jnp.bfloat16]),
    "float32": (Quantize(reference.Identity(), 1, FORWARD, (_BOTH,)), [jnp.float32]),
    "gated SiLU's maxima": (Amax(_SILU, 1), [jnp.bfloat16] * 2),
    "gated SiLU": (Quantize(_SILU, 1, FORWARD, (_BOTH, _ONE, _ONE)), [jnp.bfloat16] * 2),
    "its gradients": (Quantize(reference.TimesSlopes(), 1, GRADIENT, (_BOTH,) * 2), [jnp.bfloat16, FORWARD, FORWARD]),
}


@dataclasses.dataclass(frozen=True)
class Quantizing(RowsCase):
    kind: str
    tolerance = 1e-2  # An activation's last bits decide how a few of its results round.

    @property
    def label(self) -> str:
        return f"{self.rows} x {self.width}, {self.kind}"

    @property
    def bytes(self) -> int:
        kernel, dtypes = KINDS[self.kind]
        written = sum(map(sum, kernel.wanted)) if isinstance(kernel, Quantize) else 0
        return self.rows * self.width * (written + sum(jnp.dtype(each).itemsize for each in dtypes))

    def inputs(self) -> Any:
        return tuple(random(seed, (self.rows, self.width), dtype) for seed, dtype in enumerate(KINDS[self.kind][1]))

    def expected(self, inputs: Any) -> Sequence[jax.Array]:
        return jax.jit(functools.partial(self._run, "xla"))(*inputs, self._maximum)

    def contenders(self) -> dict[str, Contender]:
        def contender(backend: Backend) -> Contender:
            own = in_jax(functools.partial(self._run, backend))
            return Contender(lambda inputs: own.bind((*inputs, self._maximum)), own.facts)

        return {OURS: contender("mosaic"), "stock JAX": contender("xla")}

    @property
    def _maximum(self) -> jax.Array:
        return jnp.float32(64)

    def _run(self, backend: Backend, *given: jax.Array) -> list[jax.Array]:
        (*arrays, maximum), kernel = given, KINDS[self.kind][0]
        if isinstance(kernel, Amax):
            return list(kernel(backend, tuple(arrays)))
        return jax.tree.leaves(kernel(backend, ToQuantize(tuple(arrays), (maximum,) * len(kernel.wanted))))


def cases(op: str) -> list[Case]:
    return [Quantizing(op, 8192, width, kind) for kind in KINDS for width in (8192, 14336)]
