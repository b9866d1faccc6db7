"""The equation of a `jax.checkpoint`, in either of JAX's implementations.

Under `jax_remat3` it is a call of a primitive object, whose class and fields JAX does not promise.
"""

from typing import Any

from jax.extend.core import JaxprEqn


def params(eqn: JaxprEqn) -> dict[str, Any] | None:
    """Those of a checkpoint, with its "jaxpr" and "policy". None for any other equation."""
    if eqn.primitive.name == "remat2":
        return eqn.params
    called: Any = eqn.params.get("_prim")
    return called.params if type(called).__name__ == "RematTraced" else None


def equation_params(eqn: JaxprEqn, changed: dict[str, Any]) -> dict[str, Any]:
    """The equation's own parameters, for a checkpoint whose `params` are `changed`."""
    return changed if eqn.primitive.name == "remat2" else eqn.params | {"_prim": type(eqn.params["_prim"])(**changed)}
