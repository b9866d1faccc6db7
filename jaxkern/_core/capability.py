"""Tells Mosaic which compute capability to lower a launch for.

Mosaic asks the device of the current mesh, else the default device, and else assumes 9.0. A mesh cannot change its
device while arrays are typed with it. So the launch goes inside a primitive, which lowers it on a mesh of its own.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jaxkern._gpu import card

_launch_p = Primitive("jaxkern_launch")
_launch_p.multiple_results = True


@dataclasses.dataclass(frozen=True)
class _Gpu(jax.sharding.AbstractDevice):
    compute_capability: str


def launch_for(target: card.Target, launch: Callable[..., list[jax.Array]], *shards: jax.Array) -> list[jax.Array]:
    """`launch(*shards)` on one device."""
    capability = target.card.compute_capability
    if target.interpret or all(gpu.compute_capability == capability for gpu in (card.Card(), *card.attached_cards())):
        return launch(*shards)
    gpu = _Gpu("NVIDIA GPU", target.card.multiprocessors, "gpu", capability)
    return _launch_p.bind(*shards, launch=launch, mesh=jax.sharding.AbstractMesh((), (), abstract_device=gpu))


def _without_mesh(avals: Sequence[Any]) -> list[jax.core.ShapedArray]:
    return [jax.core.ShapedArray(aval.shape, aval.dtype) for aval in avals]


@_launch_p.def_abstract_eval
def _result_types(*avals: Any, launch: Any, mesh: Any) -> list[jax.core.ShapedArray]:
    with jax.sharding.use_abstract_mesh(mesh):
        return _without_mesh(jax.eval_shape(launch, *_without_mesh(avals)))


def _lower(ctx: Any, *values: Any, launch: Any, mesh: Any) -> Any:
    with jax.sharding.use_abstract_mesh(mesh):
        return mlir.lower_fun(launch)(ctx.replace(avals_in=_without_mesh(ctx.avals_in)), *values)


mlir.register_lowering(_launch_p, _lower)
