"""Stand-ins for `flax.nnx`'s norms, `RoPE` and `Optimizer`. Each holds the same variables as flax's."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from flax.nnx.nn import dtypes

from jaxkern import _compat
from jaxkern._ops.norm import layers
from jaxkern._ops.rope.api import apply_rope, rope
from jaxkern._ops.rope.config import RopeConfig
from jaxkern._optim import protocol

__all__ = ["LayerNorm", "Optimizer", "RMSNorm", "RoPE"]


def _taking_scale_offset(init: Callable[..., None]) -> Any:
    """One of flax's constructors, with `scale_offset` as one more keyword."""

    @functools.wraps(init)
    def with_keyword(self: Any, *args: Any, scale_offset: float = 0.0, **kwargs: Any) -> None:
        offset = layers.checked_offset(scale_offset, use_scale=kwargs.get("use_scale", True))
        kwargs["scale_init"] = layers.scale_init(kwargs.get("scale_init", nnx.initializers.ones), offset)
        init(self, *args, **kwargs)
        self.scale_offset = offset

    signature = inspect.signature(init)
    keyword = inspect.Parameter("scale_offset", inspect.Parameter.KEYWORD_ONLY, default=0.0, annotation=float)
    with_keyword.__signature__ = signature.replace(parameters=[*signature.parameters.values(), keyword])  # type: ignore[attr-defined]
    return with_keyword


class LayerNorm(nnx.LayerNorm):
    """`flax.nnx.LayerNorm` on the kernel. Given `residual`, it returns `(norm(x + residual), x + residual)`.

    `scale_offset` is added to the scale in float32; 1 gives Gemma's zero-centred scale. Under the default
    `scale_init`, their sum starts at 1.

    >>> import jax.numpy as jnp, jaxkern.nnx
    >>> from flax import nnx
    >>> jaxkern.nnx.LayerNorm(2, rngs=nnx.Rngs(0))(jnp.array([9999.0, 10001.0])).round(3).tolist()
    [-1.0, 1.0]
    """

    scale_offset = 0.0  # For a layer that was pickled without one.

    @_taking_scale_offset
    @functools.wraps(nnx.LayerNorm.__init__)
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.use_fast_variance = False  # So that flax's own code, where it runs, is stable too.

    def __call__(self, x: Any, *, mask: jax.Array | None = None, residual: jax.Array | None = None) -> Any:
        return _norm(self, super().__call__, x, mask=mask, residual=residual, centre=True)


class RMSNorm(nnx.RMSNorm):
    """`flax.nnx.RMSNorm` on the kernel. `residual` and `scale_offset` are as in `LayerNorm`."""

    scale_offset = 0.0
    __init__ = _taking_scale_offset(nnx.RMSNorm.__init__)

    def __call__(self, x: Any, mask: jax.Array | None = None, *, residual: jax.Array | None = None) -> Any:
        return _norm(self, super().__call__, x, mask=mask, residual=residual, centre=False)


class RoPE(_compat.nnx_rope()):  # type: ignore[misc]
    """`flax.nnx.RoPE` on the kernel, on `(..., seq, dim)`. `config` selects any other variant, in place of `theta`.

    `embedding_size` and `max_seq_len` make flax's tables. As in flax, a call without positions reads those, whatever
    was loaded into them. They hold the plain rotation by the first `theta`, so any other `config` does not read them.
    """

    tables_theta: float | None = None  # A layer that was pickled without one does not read its tables.

    def __init__(
        self,
        theta: float = 10000.0,
        embedding_size: int | None = None,
        max_seq_len: int | None = None,
        *,
        config: RopeConfig | None = None,
    ) -> None:
        if not isinstance(config, RopeConfig | None):
            raise TypeError(f"config must be a RopeConfig or None; got {type(config).__name__}")
        if config is not None and theta not in (RopeConfig.theta, config.theta):
            raise ValueError(f"theta={theta} contradicts config.theta={config.theta}; give only one")
        self.config = RopeConfig(theta) if config is None else config
        super().__init__(self.config.theta, embedding_size, max_seq_len)
        self.tables_theta = self.config.theta

    @property
    def theta(self) -> float:
        """The config's, so that setting either changes the rotation."""
        return self.config.theta

    @theta.setter
    def theta(self, theta: float) -> None:
        self.config = dataclasses.replace(self.config, theta=theta)

    def __call__(self, x: jax.Array, input_positions: jax.Array | None = None) -> jax.Array:
        if not jnp.issubdtype(x.dtype, jnp.inexact):
            x = x.astype(float)
        if jnp.iscomplexobj(x):
            return jax.lax.complex(self(x.real, input_positions), self(x.imag, input_positions))
        if x.ndim < 2:
            raise ValueError(f"x must have shape (..., seq, dim); got shape {x.shape}")
        if input_positions is None and (tables := self._tables(*x.shape[-2:])):
            return apply_rope(x[..., None, :], *tables)[..., 0, :]
        if input_positions is not None:  # As in flax, the positions' leading axes broadcast against x's.
            input_positions = jnp.expand_dims(input_positions, range(x.ndim - 1 - jnp.ndim(input_positions)))
        return rope(x[..., None, :], input_positions, self.config)[..., 0, :]

    def _tables(self, seq: int, dim: int) -> tuple[jax.Array, jax.Array] | None:
        """The cosines and sines, if they are to be read."""
        if self.cached_cos is None or self.cached_sin is None or self.tables_theta is None:
            return None
        if self.config != RopeConfig(self.tables_theta):
            return None
        cos, sin = self.cached_cos[...], self.cached_sin[...]
        if dim != 2 * cos.shape[-1] or (isinstance(seq, int) and seq > len(cos)):
            raise ValueError(
                f"x must have shape (..., at most {len(cos)}, {2 * cos.shape[-1]}) for this layer's max_seq_len and "
                f"embedding_size; got (..., {seq}, {dim})"
            )
        return cos, sin


class Optimizer(nnx.Optimizer):
    """`flax.nnx.Optimizer`, stepping with `jaxkern.optim.step`. Donate it and the model to `nnx.jit`."""

    def update(self, model: Any, grads: Any, /, **kwargs: Any) -> Any:
        """As flax's. The one pass makes no updates, so it returns each parameter's change; unused, jit drops that."""
        updates = None

        def update(*args: Any, **extra_args: Any) -> tuple[Any, Any]:
            nonlocal updates
            updates, state = self.tx.update(*args, **extra_args)
            return updates, state

        tx = self.tx if protocol.stepper_of(self.tx) else optax.GradientTransformationExtraArgs(self.tx.init, update)
        old, grads = (nnx.as_pure(nnx.state(tree, self.wrt, graph=self.graph)) for tree in (model, grads))
        new, opt_state = protocol.step(tx, grads, nnx.as_pure(self.opt_state), old, nnx.as_pure(kwargs))
        nnx.update(model, new)
        # One variable at a time. Through `nnx.state`, one that holds a named tuple would come to hold a mapping.
        jax.tree.map(nnx.update, self.opt_state, opt_state, is_leaf=lambda x: isinstance(x, nnx.Variable))
        self.step[...] += 1
        return jax.tree.map(jnp.subtract, new, old) if updates is None else updates


def _norm(layer: Any, stock: Callable[..., Any], x: Any, *, mask: Any, residual: Any, centre: bool) -> Any:
    x = jnp.asarray(x)
    if obstacle := layers.obstacle(layer, x, mask=mask, centre=centre):
        stock = functools.partial(_stock_with_offset, layer, centre=centre) if layer.scale_offset else stock
        return layers.with_flax(stock, x, residual=residual, mask=mask, centre=centre, obstacle=obstacle)
    variables = {"scale": layer.scale} | ({"bias": layer.bias} if centre else {})
    params = {name: None if variable is None else variable[...] for name, variable in variables.items()}
    if layer.promote_dtype is not dtypes.promote_dtype:  # The default only casts, which the kernel does on the fly.
        x, *promoted = layer.promote_dtype((x, *params.values()), dtype=layer.dtype)
        params = dict(zip(params, promoted, strict=True))
    return layers.normalise(layer, x, residual=residual, centre=centre, **params)


def _stock_with_offset(layer: Any, x: jax.Array, *, mask: Any, centre: bool) -> Any:
    """Flax's own code, on a copy of the layer that adds the offset once it has promoted the scale."""

    def promote(arrays: Any, dtype: Any) -> Any:
        x, scale, *bias = layer.promote_dtype(arrays, dtype=layer.dtype)
        return x, layers.with_offset(layer, scale), *bias

    copy = nnx.clone(layer)
    params = jax.tree.leaves(nnx.state(copy, nnx.Param))
    copy.promote_dtype, copy.dtype = promote, dtypes.canonicalize_dtype(x, *params, dtype=layer.dtype)
    return (nnx.LayerNorm if centre else nnx.RMSNorm).__call__(copy, x, mask=mask)
