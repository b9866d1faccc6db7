"""Fits flax's sharding annotations to state that has not the parameter's shape.

flax applies a parameter's annotation to every array of its state. 8-bit scales, and `cpu_adamw`'s pieces, may have an
axis that the mesh does not divide.
"""

import collections
import functools
from collections.abc import Iterable
from typing import Any

import jax

from jaxkern._core.signature import shard_count
from jaxkern._ops.adam.state import Pieces, Quantized


def fit(state: Any) -> Any:
    """Drops such axes from each annotation. Under nnx, an array that they do divide still starts out split by them."""

    def is_annotated(x: Any) -> bool:
        value = x.get_raw_value() if hasattr(x, "get_raw_value") else x.value if hasattr(x, "unbox") else None
        return isinstance(value, Pieces | Quantized)

    def one(x: Any) -> Any:
        if not is_annotated(x):
            return x
        if hasattr(x, "names"):  # linen's `Partitioned`.
            return x.replace(names=_dividing(x.names, x.get_partition_spec(), x.mesh, x.value))
        return _fit_variable(x) if hasattr(x, "get_metadata") else x

    return jax.tree.map(one, state, is_leaf=is_annotated)


def _fit_variable(variable: Any) -> Any:
    from flax import nnx  # Only here, so that `jaxkern.optim` does not import flax.

    value, metadata = variable.get_raw_value(), dict(variable.get_metadata())
    if not isinstance(names := metadata.pop("optimizer_sharding", metadata.get("out_sharding")), tuple | jax.P):
        return variable

    def annotated(arrays: Any, names: Any, **options: bool) -> Any:
        return type(variable)(arrays, **metadata | {"out_sharding": names} | options)

    spec = nnx.get_partition_spec(annotated(value, names, eager_sharding=False)).get_raw_value()
    fitted = functools.partial(_dividing, names, spec, metadata.get("mesh"))
    if fitted(value) == tuple(names):
        return variable
    value = jax.tree.map(lambda x: annotated(x, fitted(x)).get_raw_value(), value)
    return annotated(value, fitted(value), eager_sharding=False)


def _dividing(names: Iterable[Any], spec: jax.P, mesh: Any, arrays: Any) -> tuple[Any, ...]:
    """`names`, which stand for `spec`, with None for each axis that the mesh does not divide in all arrays."""
    sizes = collections.defaultdict(lambda: 1, (mesh or jax.sharding.get_abstract_mesh()).shape)
    shapes = [x.shape for x in jax.tree.leaves(arrays)]
    divides = (all(shape[i] % shard_count(jax.P(axis), sizes) == 0 for shape in shapes) for i, axis in enumerate(spec))
    return tuple(name if fits else None for name, fits in zip(names, divides, strict=True))
