"""Reads the Python stack for `explain`, to name the wrapper that calls an `update`. No result depends on it."""

import traceback

_WRAPPERS = ("partition", "masked", "inject_hyperparams", "apply_if_finite", "MultiSteps")


def why_not_one_pass(*, in_step: bool) -> str:
    """`in_step` says that the request came from `optim.step` through our own wrappers alone."""
    lost = "it is off the one-pass path, because "
    if in_step:
        return f"{lost}it is not in its chain's last link; for groups of parameters, use jaxkern.optim.partition"
    optax_calls: list[str] = []  # From the inside out.
    borrowed, flax_class = False, None
    for frame, _ in traceback.walk_stack(None):
        library, name = (
            each.partition(".")[0] for each in (frame.f_globals.get("__name__", ""), frame.f_code.co_qualname)
        )
        if (library, name) == ("jaxkern", "_through_optax"):  # Our wrappers call optax's, which then call back.
            borrowed = frame.f_code.co_name != name
        elif library == "optax" and name != "with_extra_args_support" and not borrowed:
            optax_calls.append(name)
        elif library == "flax" and name in ("TrainState", "Optimizer"):
            flax_class = name
    # optax's partition is made of its masked.
    wrapper = "partition" if optax_calls[:2] == ["masked", "partition"] else next(iter(optax_calls), None)
    if wrapper == "chain":
        return f"{lost}of optax.chain; use jaxkern.optim.chain, with the optimizer as the last link"
    if wrapper in _WRAPPERS:
        return f"{lost}of optax.{wrapper}; use jaxkern.optim.{wrapper}"
    if wrapper:
        return f"{lost}of optax.{wrapper}; jaxkern.optim has no such wrapper, only chain, {', '.join(_WRAPPERS)}"
    if flax_class:
        return f"{lost}of flax's {flax_class}; use that of jaxkern.linen or jaxkern.nnx"
    return f"{lost}tx.update is called; use jaxkern.optim.step"
