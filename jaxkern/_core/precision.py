"""Dtype arithmetic that also works under strict dtype promotion."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def promote(*dtypes: Any) -> np.dtype:
    with jax.numpy_dtype_promotion("standard"):
        return functools.reduce(jnp.promote_types, dtypes)


def working(*dtypes: Any) -> np.dtype:
    """The dtype to compute in: float32, unless one of `dtypes` is wider."""
    return promote(jnp.float32, *(dtype for dtype in dtypes if jnp.dtype(dtype).itemsize > 2))
