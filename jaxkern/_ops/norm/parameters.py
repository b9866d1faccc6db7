"""The shapes of a norm's scale, bias and gate: one vector for all rows, or one for each example."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxkern._core import checks, precision


def of_one_shape(x: jax.Array, **given: Any) -> tuple[int | None, dict[str, jax.Array]]:
    """`Options.token_axes`, and those that are not None: all `(width,)`, or all `(*examples, width)`."""
    arrays = {name: checks.floats(name, value) for name, value in given.items() if value is not None}
    example_axes = max((_example_axes(name, array.shape, x.shape) for name, array in arrays.items()), default=0)
    shape = (*x.shape[:example_axes], x.shape[-1])

    def for_examples(array: jax.Array) -> jax.Array:
        array = jnp.squeeze(array, tuple(range(example_axes, array.ndim - 1)))
        if array.shape == shape:
            return array
        return jnp.broadcast_to(array.astype(precision.working(array.dtype)), shape)  # Its gradient adds up in float32.

    return x.ndim - 1 - example_axes if example_axes else None, {
        name: for_examples(array) for name, array in arrays.items()
    }


def _example_axes(name: str, shape: tuple[int, ...], x: tuple[int, ...]) -> int:
    """How many leading axes of x a parameter of this shape has."""
    if shape == x[-1:] or shape == (*[1] * (len(x) - 1), x[-1]):
        return 0
    shapes = {(*x[:n], *[1] * (len(x) - 1 - n), x[-1]): n for n in range(1, len(x))}
    if shape not in shapes:
        others = " or ".join(map(str, shapes))
        advice = f". With one for each example of x, it would be {others}" if others else ""
        raise ValueError(f"{name} must have shape {x[-1:]}; got shape {shape}{advice}")
    return shapes[shape]
