"""`jax.checkpoint` and `checkpoint_name`, in either of JAX's implementations, and what a policy saves.

JAX promises neither the classes and fields of the primitive objects under `jax_remat3`, nor how traces are linked.
"""

from collections.abc import Callable, Iterable
from typing import Any

import jax
from jax import ad_checkpoint
from jax.extend.core import JaxprEqn, Primitive, primitives

type Policy = Callable[..., object] | None


def params(eqn: JaxprEqn) -> dict[str, Any] | None:
    """Those of a checkpoint, with its "jaxpr" and "policy". None for any other equation."""
    return eqn.params if eqn.primitive.name == "remat2" else _object_params(eqn, "RematTraced")


def equation_params(eqn: JaxprEqn, changed: dict[str, Any]) -> dict[str, Any]:
    """The equation's own parameters, for a checkpoint whose `params` are `changed`."""
    return changed if eqn.primitive.name == "remat2" else eqn.params | {"_prim": type(eqn.params["_prim"])(**changed)}


def name(eqn: JaxprEqn) -> str | None:
    """The name that a `checkpoint_name` gives. None for any other equation."""
    found = eqn.params if eqn.primitive is primitives.name_p else _object_params(eqn, "CheckpointName")
    return found["name"] if found else None


def saves(policies: Iterable[Policy], eqn: JaxprEqn) -> bool:
    """Whether one of the policies saves or offloads the equation's result."""
    primitive, given = (eqn.primitive, eqn.params) if name(eqn) is None else (primitives.name_p, {"name": name(eqn)})
    answers = (policy(primitive, *(x.aval for x in eqn.invars), **given) for policy in policies if policy)
    return any(answer and answer is not ad_checkpoint.Recompute for answer in answers)


def around(array: jax.Array) -> tuple[Policy, ...]:
    """The policies of the checkpoints that are being traced around an array, as far as they can be known."""
    trace = getattr(array, "_trace", None)
    while trace is not None:
        if "checkpoint" in getattr(getattr(getattr(trace, "frame", None), "debug_info", None), "traced_for", ""):
            return (unknown_policy,)
        trace = getattr(trace, "parent_trace", None)
    return ()


def unknown_policy(primitive: Primitive, *_: object, **__: object) -> bool:
    """It may save any name."""
    return primitive is primitives.name_p


def _object_params(eqn: JaxprEqn, kind: str) -> dict[str, Any] | None:
    called: Any = eqn.params.get("_prim")
    return called.params if type(called).__name__ == kind else None
