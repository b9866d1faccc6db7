"""The forward and backward kernels of LayerNorm and RMSNorm, with or without a residual."""

import dataclasses

import jax
import jax.numpy as jnp

from jaxkern._core import partition
from jaxkern._core.backend import Backend
from jaxkern._core.op import Kernel, OpWithBackward, dtype_obstacle
from jaxkern._core.signature import Signature
from jaxkern._engines.rows.plan import MAX_ON_CHIP, shape_obstacle
from jaxkern._gpu.card import Target
from jaxkern._ops.norm import launches, reference, split
from jaxkern._ops.norm.reference import BackwardOperands, Operands, Options, Results

FEATURES = "features"


def _axes(options: Options) -> Operands:
    rows, parameters = f"*rows {FEATURES}", FEATURES
    if options.token_axes is not None:
        tokens = " ".join(f"token{i}" for i in range(options.token_axes))
        rows, parameters = f"*examples {tokens} {FEATURES}", f"*examples {FEATURES}"
    return Operands(x=rows, residual=rows, scale=parameters, bias=parameters, gate=parameters)


@dataclasses.dataclass(frozen=True)
class Norm(OpWithBackward):
    options: Options
    exchanged_axis = FEATURES

    def signature_for(self, operands: Operands) -> Signature:
        axes = _axes(self.options)
        return Signature(axes, Results(y=axes.x, total=axes.x, amax=""))

    def obstacle(self, operands: Operands) -> str | None:
        return dtype_obstacle(self.options.dtype) or shape_obstacle(operands.x.shape, MAX_ON_CHIP)

    def reference(self, operands: Operands) -> Results:
        return reference.norm(self.options, operands)

    def launch(self, target: Target, operands: Operands) -> Results:
        return launches.forward(self.options, target, operands, plan=self.plan)

    def merge(self, results: Results, over: Results) -> Results:
        return results._replace(amax=jax.tree.map(partition.max_over, results.amax, over.amax))

    def steps(self) -> tuple[Kernel, Kernel]:
        return split.Measure(self.options), split.Forward(self.options)

    def save(self, operands: Operands, results: Results, differentiated: Operands) -> BackwardOperands:
        x, gated = operands.x if results.total is None else results.total, operands.x if differentiated.gate else None
        return BackwardOperands(x=x, scale=operands.scale, gate=operands.gate, gated=gated)

    def backward(self, backend: Backend, saved: BackwardOperands, cotangents: Results, dtypes: Operands) -> Operands:
        if cotangents.y is None:  # Zeros in its place could meet a NaN in y, and spread it.
            return reference.sum_backward(self.options, saved, cotangents.total)
        # Without a gate, x and the residual get the same cotangent. It is written twice only if their dtypes differ.
        twice = saved.gate is not None or (dtypes.residual is not None and dtypes.residual != dtypes.x)
        written = dtypes._replace(
            residual=dtypes.residual if twice else None, gate=None if saved.gated is None else dtypes.gate
        )
        options = dataclasses.replace(self.options, amax=False)
        kernel, operands = NormBackward(options, written), saved._replace(dy=cotangents.y, dtotal=cotangents.total)
        # `jax.vjp` takes a cotangent of any sharding, and the bias's gradient would get that one's.
        gradients = kernel(backend, partition.shard_alike(kernel.signature_for(operands), operands))
        return gradients if twice else gradients._replace(residual=gradients.x)


@dataclasses.dataclass(frozen=True)
class NormWithSkip(Norm):
    """A norm without a residual that hands x on as its `total`. The backward kernel then adds x's other cotangent."""

    def __call__(self, backend: Backend, operands: Operands) -> Results:
        return Norm(self.options)(backend, operands)._replace(total=operands.x)

    def save(self, operands: Operands, results: Results, differentiated: Operands) -> BackwardOperands:
        return BackwardOperands(x=operands.x, scale=operands.scale)


@dataclasses.dataclass(frozen=True)
class NormBackward(Kernel):
    """Returns the cotangent of each operand that `dtypes` has a dtype for. Sums over rows are float32."""

    options: Options
    dtypes: Operands
    exchanged_axis = FEATURES

    def signature_for(self, operands: BackwardOperands) -> Signature:
        axes = _axes(self.options)
        given = BackwardOperands(x=axes.x, dy=axes.x, dtotal=axes.x, scale=axes.scale, gate=axes.gate, gated=axes.x)
        return Signature(given, results=axes)

    def reference(self, operands: BackwardOperands) -> Operands:
        gradients = reference.backward(self.options, operands.x, operands.dy.astype(jnp.float32), operands.scale)
        return reference.all_cotangents(self.options, self.dtypes, operands, gradients)

    def launch(self, target: Target, operands: BackwardOperands) -> Operands:
        return launches.backward(self.options, target, operands, dtypes=self.dtypes, plan=self.plan)

    def steps(self) -> tuple[Kernel, Kernel]:
        return split.Measure(self.options), split.Backward(self.options, self.dtypes)
