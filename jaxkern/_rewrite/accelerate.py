"""`accelerate`."""

import functools
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import jaxpr_as_fun

from jaxkern._core import backend, notes
from jaxkern._gpu import card
from jaxkern._rewrite import driver, state, tracing
from jaxkern._rewrite.graph import checkpoints
from jaxkern._rewrite.graph.graph import Context
from jaxkern._rewrite.graph.nodes import Facts
from jaxkern._rewrite.precision import Precision, checked_precision
from jaxkern._rewrite.rules.order import RULES

# Has any platform run the rewritten program, with references for the kernels that it cannot run.
on_any_platform = jax.make_user_context(False)
_OTHER_OPS = ("log_softmax", "col_sum", "dequantize_awq")  # `explain` lists calls of these, and no rule places them.


def accelerate[**P, R](
    fun: Callable[P, R], *, precision: Precision | None = None, skip: str | Iterable[str] = ()
) -> Callable[P, R]:
    """`fun`, with jaxkern's kernels for the attention, norms, RoPE, MLPs and loss that it computes in plain jnp.

    Apply it to the loss, before `jax.grad`, and call the result under `jax.jit`. It has the same arguments and
    results, up to rounding. `explain` shows what it replaced, and why it left the rest.

    `precision="bfloat16"` gives large float32 matmuls bfloat16 operands, and `"float8"` also runs those of wide layers
    in fp8. Parameters, their gradients and the state keep their dtypes.

    `skip` names ops and other changes to leave as written, by the names that `explain` prints.

    >>> import jax, jax.numpy as jnp, jaxkern as jk
    >>> @jk.accelerate
    ... def norm(x, scale):
    ...     return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6) * scale
    >>> x, scale = jnp.array([[3.0, -3.0]]), jnp.ones(2)
    >>> jax.jit(norm)(x, scale).round(3).tolist()
    [[1.0, -1.0]]
    >>> [(entry.op, entry.kernel) for entry in jk.explain(norm, x, scale).entries]
    [('rms_norm', True)]
    """
    if not callable(fun):
        raise TypeError(f"fun must be a function, such as the loss; got {type(fun).__name__}")
    return Accelerated(fun, checked_precision(precision), _checked_names(skip))


def _checked_names(skip: str | Iterable[str]) -> frozenset[str]:
    if not isinstance(skip, Iterable):
        raise TypeError(f'skip must hold names, such as ("rms_norm", "mlp"); got {type(skip).__name__}')
    names = [skip] if isinstance(skip, str) else list(skip)
    known = sorted({*_OTHER_OPS, *(name for rule in RULES for name in rule.ops or [rule.name])})
    if unknown := [name for name in names if name not in known]:
        raise ValueError(f"skip must name some of {', '.join(known)}; got {unknown[0]!r}")
    return frozenset([*names, *["apply_rope"] * ("rope" in names)])


class Accelerated:
    """What `accelerate` returns. Like a function, it can be a method, and can be pickled."""

    __wrapped__: Callable[..., Any]

    def __init__(self, fun: Callable[..., Any], precision: Precision | None, skip: frozenset[str]) -> None:
        functools.update_wrapper(self, fun, updated=())
        self.precision, self.skip = precision, skip
        if getattr(fun, "compact", False):  # The mark that `flax.linen.compact` leaves.
            self.compact = True

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        # Under jit the program may yet be compiled for any platform. Otherwise it runs here and now.
        staged = isinstance(probe := lax.iota(np.int32, 1), jax.core.Tracer)
        must_rewrite = notes.explaining.value or on_any_platform.value
        only_for_cuda = backend.requested(None) == "auto" and not card.attached_cards() and not must_rewrite
        if (backend.why_not(None) and not notes.explaining.value) or (only_for_cuda and not staged):
            return self.__wrapped__(*args, **kwargs)
        context = Context(
            eager=not staged, policies=checkpoints.around(probe), skip=self.skip, precision=self.precision
        )
        transform = functools.partial(_rewritten, context=context, only_for_cuda=only_for_cuda)
        return state.call(transform, self.__wrapped__, args, kwargs)

    def around(self, fun: Callable[..., Any]) -> "Accelerated":
        """Another function with these settings."""
        return Accelerated(fun, self.precision, self.skip)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __repr__(self) -> str:
        return f"jaxkern.accelerate({self.__wrapped__!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return Accelerated, (self._picklable, self.precision, self.skip)

    @functools.cached_property
    def _picklable(self) -> Callable[..., Any]:
        """pickle finds a function by its name, which a decorator takes over. A copy is then found through us."""
        fun = self.__wrapped__
        if not isinstance(fun, types.FunctionType) or _found_by_name(fun) is not self:
            return fun
        copy = types.FunctionType(fun.__code__, fun.__globals__, fun.__name__, fun.__defaults__, fun.__closure__)
        functools.update_wrapper(copy, fun)
        del copy.__wrapped__  # type: ignore[attr-defined]
        copy.__kwdefaults__, copy.__qualname__ = fun.__kwdefaults__, f"{fun.__qualname__}._picklable"
        return copy


def _found_by_name(fun: types.FunctionType) -> Any:
    module = sys.modules.get(fun.__module__)
    return functools.reduce(lambda owner, name: getattr(owner, name, None), fun.__qualname__.split("."), module)


def _rewritten(thunk: Callable[[], Any], *, context: Context, only_for_cuda: bool) -> Any:
    jaxpr, arrays, results = tracing.trace(thunk, eager=context.eager)
    as_written = jaxpr_as_fun(jaxpr)
    # What is skipped goes into the scope too, which keeps an outer `accelerate` from it.
    if not (fast := driver.rewritten(jaxpr, [Facts()] * len(arrays), context) or (context.skip and as_written)):
        return results(as_written(*arrays))
    with notes.scope("accelerate"):
        if only_for_cuda:  # Any other platform gets the program as it was written, to the bit.
            return results(lax.platform_dependent(*arrays, cuda=fast, default=as_written))
        return results(fast(*arrays))
