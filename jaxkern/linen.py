"""Stand-ins for `flax.linen`'s norms and `TrainState`, and a RoPE module.

The classes keep flax's names, because linen derives checkpoint keys from them.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.linen.dtypes import canonicalize_dtype
from flax.linen.fp8_ops import OVERWRITE_WITH_GRADIENT
from flax.training import train_state

from jaxkern._ops.norm import layers
from jaxkern._ops.rope.api import rope
from jaxkern._ops.rope.config import RopeConfig
from jaxkern._optim import protocol

__all__ = ["LayerNorm", "RMSNorm", "RoPE", "TrainState"]


class LayerNorm(nn.LayerNorm):
    """`flax.linen.LayerNorm` on the kernel. Given `residual`, it returns `(norm(x + residual), x + residual)`.

    `scale_offset` is added to the scale in float32; 1 gives Gemma's zero-centred scale. Under the default
    `scale_init`, their sum starts at 1.

    >>> import jax, jax.numpy as jnp, jaxkern.linen
    >>> y, variables = jaxkern.linen.LayerNorm().init_with_output(jax.random.key(0), jnp.array([9999.0, 10001.0]))
    >>> y.round(3).tolist(), sorted(variables["params"])
    ([-1.0, 1.0], ['bias', 'scale'])
    """

    scale_offset: float = 0.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "use_fast_variance", False)  # So that flax's own code, where it runs, is stable too.
        super().__post_init__()

    @nn.compact
    def __call__(self, x: Any, *, mask: jax.Array | None = None, residual: jax.Array | None = None) -> Any:
        return _norm(self, super().__call__, x, mask=mask, residual=residual, centre=True)


class RMSNorm(nn.RMSNorm):
    """`flax.linen.RMSNorm` on the kernel. `residual` and `scale_offset` are as in `LayerNorm`."""

    scale_offset: float = 0.0

    @nn.compact
    def __call__(self, x: Any, *, mask: jax.Array | None = None, residual: jax.Array | None = None) -> Any:
        return _norm(self, super().__call__, x, mask=mask, residual=residual, centre=False)


class RoPE(nn.Module):
    """`jaxkern.rope` as a module, on `(..., seq, heads, head_dim)`. It has no variables."""

    config: RopeConfig = dataclasses.field(default=RopeConfig())

    def __call__(self, x: jax.Array, positions: jax.Array | None = None) -> jax.Array:
        return rope(x, positions, self.config)


class TrainState(train_state.TrainState):
    """`flax.training.train_state.TrainState`, stepping with `jaxkern.optim.step`. Donate it to `jax.jit`."""

    def apply_gradients(self, *, grads: Any, extra_args: Mapping[str, Any] | None = None, **kwargs: Any) -> Self:
        """As flax's. `extra_args`, such as `{"loss_scale": scale}`, are those of `optim.step`."""

        def step(grads: Any, params: Any) -> tuple[Any, Any]:
            return protocol.step(self.tx, grads, self.opt_state, params, extra_args or {})

        if isinstance(grads, Mapping) and OVERWRITE_WITH_GRADIENT in grads:  # Flax's fp8 statistics.
            inner, opt_state = step(grads["params"], self.params["params"])
            params = {"params": inner, OVERWRITE_WITH_GRADIENT: grads[OVERWRITE_WITH_GRADIENT]}
        else:
            params, opt_state = step(grads, self.params)
        return self.replace(step=self.step + 1, params=params, opt_state=opt_state, **kwargs)


def _norm(layer: Any, stock: Callable[..., Any], x: Any, *, mask: Any, residual: Any, centre: bool) -> Any:
    x = jnp.asarray(x)
    obstacle = layers.obstacle(layer, x, mask=mask, centre=centre)
    if obstacle and not layer.scale_offset:
        return layers.with_flax(stock, x, residual=residual, mask=mask, centre=centre, obstacle=obstacle)

    inits = {"scale": layers.scale_init(layer.scale_init, layer.scale_offset)} if layer.use_scale else {}
    inits |= {"bias": layer.bias_init} if centre and layer.use_bias else {}
    shape = layers.feature_shape(layer, x) if inits else ()
    params = {name: layer.param(name, init, shape, layer.param_dtype) for name, init in inits.items()}
    if not obstacle:
        scale, bias = params.get("scale"), params.get("bias")
        return layers.normalise(layer, x, residual=residual, scale=scale, bias=bias, centre=centre)

    def stock_with_offset(x: jax.Array, mask: Any) -> Any:
        unbound = layer.clone(parent=None, dtype=canonicalize_dtype(x, *params.values(), dtype=layer.dtype))
        variables = {"params": params | {"scale": layers.with_offset(layer, params["scale"])}}
        return unbound.apply(variables, x, mask=mask, method=(nn.LayerNorm if centre else nn.RMSNorm).__call__)

    return layers.with_flax(stock_with_offset, x, residual=residual, mask=mask, centre=centre, obstacle=obstacle)
