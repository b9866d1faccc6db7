"""Checks an op, on any backend, against its reference in float64, and an accelerated function against itself."""

import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern import reference
from jaxkern._rewrite import compare, tracing
from jaxkern._rewrite.accelerate import Accelerated

__all__ = ["assert_matches_reference"]

# Relative L2 error. Sums over rows and softmax get 1e-5 in float32.
_TOLERANCES = {"float64": 1e-12, "float32": 2e-6, "float16": 5e-4, "bfloat16": 4e-3, "float8_e4m3fn": 4e-2}
_WITH_PRODUCTS = ("gated_mlp", "mlp", "ragged_dot", "linear_cross_entropy", "dot_product_attention")
_ROUNDINGS = 4  # Each of two programs errs at each of a few roundings.


def assert_matches_reference(op: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
    """Raises AssertionError unless `op(*args, **kwargs)` and its gradients match the reference.

    `op` is one of jaxkern's functions. Gradients are taken for every floating-point array argument,
    with a seeded random cotangent. The relative L2 error may be 2e-6 in float32 (1e-5 for sums over
    rows and for softmax), 5e-4 in float16 and 4e-3 in bfloat16. An op with matrix products gets the tolerance of
    their operands, or 1.25 times the error of its reference in the same dtypes if that is more.
    Pass `backend="mosaic"` to be sure that the kernel ran.

    >>> import jax, jaxkern as jk, jaxkern.testing
    >>> jaxkern.testing.assert_matches_reference(jk.rms_norm, jax.random.normal(jax.random.key(0), (4, 64)))

    `op` may also be a function that `jaxkern.accelerate` returned. Its results, the state that it changes and its
    gradients are then compared with those of the function as written. Without a GPU the rewritten program still runs,
    with references for its kernels. Each array may be off by four times the tolerance of the narrowest dtype in the
    program, or four times what changing the inputs' last bits does to it, if that is more. With `precision`, the
    rewritten program rounds as it would on a GPU, and the narrowest dtype is its own: fp8 has a tolerance of 4e-2.

    >>> norm = jk.accelerate(lambda x: x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6))
    >>> jaxkern.testing.assert_matches_reference(norm, jax.random.normal(jax.random.key(0), (4, 64)))
    """
    fun, *bound = tracing.unbound(op, args, kwargs)
    if isinstance(fun, Accelerated):
        return _assert_same_program(compare.run(*tracing.unbound(fun.__wrapped__, *bound), like=fun))
    name = getattr(op, "__name__", None)
    if name not in reference.__all__:
        raise TypeError(
            f"op must be one of jaxkern's functions ({', '.join(reference.__all__)}), or what jaxkern.accelerate "
            f"returned; got {op!r}"
        )
    arguments = inspect.signature(op).bind(*args, **kwargs).arguments
    inputs = {key: jnp.asarray(value) for key, value in arguments.items() if _is_float_array(value)}

    if name == "argmax":
        np.testing.assert_array_equal(op(**arguments), np.argmax(_float64(inputs["x"]), axis=-1), err_msg=name)
        return
    if arguments.pop("return_argmax", False):
        raise ValueError("return_argmax must be False, because rounding may pick another of two close logits")
    rng, shapes = np.random.default_rng(0), jax.eval_shape(lambda inputs: op(**arguments | inputs), inputs)
    cotangents = jax.tree.map(lambda y: rng.standard_normal(y.shape).astype(y.dtype), shapes)
    results, gradients = _with_gradients(op, arguments, inputs, cotangents)

    with jax.enable_x64(), jax.default_device(jax.local_devices(backend="cpu")[0]):
        exact = jax.tree.map(_float64, inputs)
        if "residual" in inputs:  # The op normalises the sum as it returns it: rounded.
            gated = exact["x"] * exact.get("gate", 1)
            total = (gated + exact["residual"]).astype(np.float64 if results[1].itemsize == 8 else np.float32)
            exact["residual"] = _float64(total.astype(results[1].dtype)) - gated
        others = jax.device_get({key: value for key, value in arguments.items() if key not in ("backend", "dtype")})
        expected = _with_gradients(getattr(reference, name), others, exact, jax.tree.map(_float64, cotangents))

    # A gradient is a sum over rows if its argument, such as a scale or a table, serves many of them.
    shape_of_rows = max([*inputs.values(), *jax.tree.leaves(results)], key=lambda x: (x.ndim, x.size)).shape
    is_softmax = name.endswith(("softmax", "cross_entropy", "attention"))
    found, wanted = _named(results, gradients), _named(*expected)
    limits = {}
    for key, got in found.items():
        summed = is_softmax or (name == "col_sum" if key.startswith("result") else got.shape != shape_of_rows)
        limits[key] = 1e-5 if summed and got.dtype == jnp.float32 else _TOLERANCES[got.dtype.name]
    if name in _WITH_PRODUCTS:
        of_operands = _TOLERANCES[next(iter(inputs.values())).dtype.name]
        for key, rival in _named(*_with_gradients(getattr(reference, name), others, inputs, cotangents)).items():
            limits[key] = max(limits[key], of_operands, 1.25 * _error(rival, wanted[key]))
    for key, got in found.items():
        _assert_close(f"{name}: {key}", got, wanted[key], limits[key])


def _with_gradients(f: Callable[..., Any], arguments: Any, floats: dict[str, Any], cotangents: Any) -> tuple[Any, Any]:
    """f's results, and the gradients of `floats`, from one program in which XLA skips no rounding."""

    def run(arrays: dict[str, Any], floats: dict[str, Any], cotangents: Any) -> tuple[Any, Any]:
        results, pullback = jax.vjp(lambda floats: f(**arguments | arrays | floats), floats)
        return results, *pullback(jax.tree.map(lambda y, dy: jnp.zeros_like(y) + dy, results, cotangents))

    arrays = {key: x for key, x in arguments.items() if _is_array(x) and key not in floats}
    return jax.jit(run, compiler_options={"xla_allow_excess_precision": False})(arrays, floats, cotangents)


def _assert_same_program(runs: compare.Runs) -> None:
    least = max(_ROUNDINGS * _TOLERANCES[runs.dtype.name], 1e-5 if runs.dtype == jnp.float32 else 0)
    for name, want in runs.written.items():
        if name not in runs.rewritten:
            raise AssertionError(f"accelerate: {name} is missing")
        noise = (_error(np.where(np.isfinite(each[name]), each[name], want), want) for each in runs.nudged)
        _assert_close(f"accelerate: {name}", runs.rewritten[name], want, max(least, _ROUNDINGS * max(noise)))


def _named(results: Any, gradients: dict[str, Any]) -> dict[str, Any]:
    named = {f"result {i}": each for i, each in enumerate(jax.tree.leaves(results))}
    return named | {f"the gradient of {key}": each for key, each in gradients.items()}


def _is_array(value: Any) -> bool:
    return isinstance(value, jax.Array | np.ndarray) and value.ndim > 0


def _is_float_array(value: Any) -> bool:
    return _is_array(value) and jnp.issubdtype(value.dtype, jnp.floating)


def _float64(x: Any) -> np.ndarray:
    return np.asarray(x).astype(np.complex128 if np.iscomplexobj(x) else np.float64)


def _error(got: Any, want: Any) -> float:
    """The relative L2 error, where `want` is finite."""
    got, want = _float64(got), _float64(want)
    finite = np.isfinite(want)
    return float(np.linalg.norm(got[finite] - want[finite]) / (np.linalg.norm(want[finite]) or 1))


def _assert_close(what: str, got: jax.Array, want: Any, tolerance: float) -> None:
    actual, want = _float64(got), _float64(want)
    finite = np.isfinite(want)
    if actual.shape != want.shape or not np.array_equal(actual[~finite], want[~finite], equal_nan=True):
        raise AssertionError(f"{what} differs from the reference in its shape, or in where it is NaN or infinite")
    if not (error := _error(actual, want)) <= tolerance:
        raise AssertionError(f"{what} has relative error {error:.2g}; {got.dtype} allows {tolerance:g}")
