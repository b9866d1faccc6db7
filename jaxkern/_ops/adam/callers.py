"""Which of optax's and flax's functions are calling Adam, as the stack's frames show. It imports neither library."""

import inspect
from collections.abc import Iterator
from types import FrameType

_WRAPPERS = ("partition", "masked", "inject_hyperparams", "apply_if_finite", "MultiSteps")
_CONDITIONAL = ("apply_if_finite", "conditionally_mask", "conditionally_transform", "MultiSteps")


def conditional_drawback() -> str | None:
    """XLA turns a `lax.cond` of plain jnp into selects and fuses them. A kernel in a branch would prevent that."""
    for frame in frames():
        if (name := _function(frame)) in _CONDITIONAL and _library(frame) == "optax":
            return f"XLA can fuse only plain jnp through optax.{name}"
    return None


def earlier_link_drawback() -> str | None:
    """For a kernel, a link such as clipping must write out each gradient, which costs a launch a leaf."""
    for frame in frames():
        in_chain = _library(frame) == "optax" and _function(frame) in ("chain", "named_chain")
        if in_chain and frame.f_locals.get("new_state"):  # The states of the links that have run.
            return f"XLA can fuse the earlier links of optax.{_function(frame)} only with plain jnp"
    return None


def why_not_one_pass() -> str:
    """Names what is calling Adam's `update`, where `optim.step` would have updated the parameters in the same pass."""
    lost = "it is off the one-pass path, because "
    optax_calls: list[str] = []  # From the inside out.
    borrowed, flax_class = False, None
    for frame in frames():
        library, name = _library(frame), _function(frame)
        if (library, name) == ("jaxkern", "_through_optax"):  # Our wrappers call optax's, which then call back.
            borrowed = frame.f_code.co_name != name
        elif (library, name) == ("jaxkern", "run_link") and not optax_calls:
            return f"{lost}it is not in its chain's last link; for groups of parameters, use jaxkern.optim.partition"
        elif library == "optax" and name != "with_extra_args_support" and not borrowed:
            optax_calls.append(name)
        elif library == "flax" and name in ("TrainState", "Optimizer"):
            flax_class = name
    # optax's partition is made of its masked.
    wrapper = "partition" if optax_calls[:2] == ["masked", "partition"] else next(iter(optax_calls), None)
    if wrapper == "chain":
        return f"{lost}of optax.chain; use jaxkern.optim.chain, with Adam as the last link"
    if wrapper in _WRAPPERS:
        return f"{lost}of optax.{wrapper}; use jaxkern.optim.{wrapper}"
    if wrapper:
        return f"{lost}of optax.{wrapper}; jaxkern.optim has no such wrapper, only chain, {', '.join(_WRAPPERS)}"
    if flax_class:
        return f"{lost}of flax's {flax_class}; use that of jaxkern.linen or jaxkern.nnx"
    return f"{lost}tx.update is called; use jaxkern.optim.step"


def frames() -> Iterator[FrameType]:
    """The stack, from the caller outwards."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        yield frame


def _library(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "").partition(".")[0]


def _function(frame: FrameType) -> str:
    """The top-level function or class that holds the frame's code."""
    return frame.f_code.co_qualname.partition(".")[0]
