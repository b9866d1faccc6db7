import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax

import jaxkern as jk
from tests.rewrite.checks import assert_accelerates, assert_left_alone, kernels, reasons
from tests.support import BF16, F16, F32, assert_matches_oracle, cuda_kernels, norm_oracle, normal

X, SCALE, BIAS = normal(0, (2, 3, 64)) + 0.5, normal(1, 64), normal(2, 64)
EPS = 1e-2  # Large enough that a wrong one shows.


def mean(x):
    return x.mean(-1, keepdims=True)


def rms(x):
    return x * lax.rsqrt(mean(x * x) + EPS)


def standard(x):
    return (x - mean(x)) * lax.rsqrt(x.var(-1, keepdims=True) + EPS)


def with_equinox(layer, x, *params):
    layer = eqx.tree_at(lambda m: (m.weight, m.bias), layer, params)
    return jax.vmap(jax.vmap(layer))(x)


def with_nnx(x, scale, bias):
    layer = nnx.LayerNorm(64, rngs=nnx.Rngs(0))
    layer.scale[...], layer.bias[...] = scale, bias
    return layer(x)


RMS = {
    "product": lambda x, s, b: rms(x) * s,
    "no scale": lambda x, s, b: rms(x),
    "bias": lambda x, s, b: rms(x) * s + b,
    "one plus scale": lambda x, s, b: rms(x) * (1 + s),
    "scale spread out": lambda x, s, b: rms(x) + rms(x) * s,
    "scalar scale": lambda x, s, b: rms(x) * s[0],
    "scale first": lambda x, s, b: s * x / jnp.sqrt(EPS + mean(x**2)),
    "scale times root": lambda x, s, b: x * (s * lax.rsqrt(mean(jnp.square(x)) + EPS)),
    "powers": lambda x, s, b: x * (mean(jnp.power(x, 2.0)) + EPS) ** -0.5,
    "half power": lambda x, s, b: x / (mean(abs(x) ** 2) + EPS) ** 0.5,
    "reciprocal": lambda x, s, b: x * jnp.reciprocal(jnp.sqrt(mean(x * x) + EPS)),
    "root of reciprocal": lambda x, s, b: x * jnp.sqrt(1 / (mean(x * x) + EPS)),
    "sum over width": lambda x, s, b: x * lax.rsqrt((x * x).sum(-1)[..., None] / 64 + EPS),
    "divided first": lambda x, s, b: x * lax.rsqrt((x * x / 64).sum(-1) + EPS)[..., None],
    "einsum": lambda x, s, b: x * lax.rsqrt(jnp.einsum("...i,...i", x, x) * (1 / 64) + EPS)[..., None],
    "length times root of width": lambda x, s, b: x / jnp.linalg.norm(x, axis=-1, keepdims=True) * 8 * s,
    "epsilon in an array": lambda x, s, b: x * lax.rsqrt(mean(x * x) + jnp.array([0.1]) ** 2),
    "jitted": lambda x, s, b: jax.jit(rms)(x) * s,
    "vmapped": lambda x, s, b: jax.vmap(jax.vmap(lambda row: row * lax.rsqrt(jnp.mean(row**2) + EPS) * s))(x),
    "linen": lambda x, s, b: nn.RMSNorm(EPS).apply({"params": {"scale": s}}, x),
    "equinox": lambda x, s, b: with_equinox(eqx.nn.RMSNorm(64, EPS), x, s, b),
}
LAYER = {
    "var": lambda x, s, b: standard(x) * s + b,
    "no parameters": lambda x, s, b: standard(x),
    "one plus scale": lambda x, s, b: b + (s + 1) * standard(x),
    "two passes": lambda x, s, b: (x - mean(x)) / jnp.sqrt(mean((x - mean(x)) ** 2) + EPS) * s + b,
    "one pass": lambda x, s, b: (x - mean(x)) * lax.rsqrt(mean(x * x) - mean(x) ** 2 + EPS),
    "std": lambda x, s, b: (x - mean(x)) / x.std(-1, keepdims=True),
    "folded": lambda x, s, b: x * (r := s * lax.rsqrt(x.var(-1, keepdims=True) + EPS)) + (b - mean(x) * r),
    "standardize": lambda x, s, b: jax.nn.standardize(x, epsilon=EPS) * s,
    "linen": lambda x, s, b: nn.LayerNorm(EPS).apply({"params": {"scale": s, "bias": b}}, x),
    "linen, exact": lambda x, s, b: nn.LayerNorm(use_fast_variance=False).apply({"params": dict(scale=s, bias=b)}, x),
    "nnx": with_nnx,
    "equinox": lambda x, s, b: with_equinox(eqx.nn.LayerNorm(64, EPS), x, s, b),
}


@pytest.mark.parametrize("name", RMS)
def test_rms_norm_however_spelled(name):
    assert_accelerates(RMS[name], X, SCALE, BIAS, finds={"rms_norm": 1})


@pytest.mark.parametrize("name", LAYER)
def test_layer_norm_however_spelled(name):
    assert_accelerates(LAYER[name], X, SCALE, BIAS, finds={"layer_norm": 1})


CASTS = {
    "none": lambda x, s: rms(x) * s.astype(x.dtype),
    "around all": lambda x, s: (rms(x.astype(F32)) * s).astype(x.dtype),
    "before the scale": lambda x, s: s.astype(x.dtype) * rms(x.astype(F32)).astype(x.dtype),
    "the root alone": lambda x, s: x * lax.rsqrt(mean(jnp.square(x.astype(F32))) + EPS).astype(x.dtype) * s,
    "after the square": lambda x, s: (x * lax.rsqrt(mean((x * x).astype(F32)) + EPS) * (1 + s)).astype(x.dtype),
    "twice": lambda x, s: x.astype(F32) * lax.rsqrt(mean(x.astype(F32) ** 2) + EPS) * s,
}


@pytest.mark.parametrize("dtype", [BF16, F16])
@pytest.mark.parametrize("name", CASTS)
def test_casts_anywhere(name, dtype):
    assert_accelerates(CASTS[name], X.astype(dtype), SCALE, finds={"rms_norm": 1})


@pytest.mark.parametrize("centre", [False, True])
def test_the_kernel_runs_and_rounds_once(kernel, centre):
    def norm(x, scale, bias):
        return ((standard if centre else rms)(x.astype(F32)).astype(BF16) * scale + bias).astype(BF16)

    args = X.astype(BF16), SCALE, BIAS
    assert kernels(jk.accelerate(norm), *args) == {"layer_norm" if centre else "rms_norm": 1}
    assert_matches_oracle(jk.accelerate(norm), lambda *args: norm_oracle(centre, *args, EPS), *args, tolerance=4e-3)


NEAR_MISSES = {
    "epsilon is added outside the root": lambda x: x / (jnp.sqrt(mean(x * x)) + EPS),
    "not divided by the row's length": lambda x: x * lax.rsqrt((x * x).sum(-1, keepdims=True) + EPS),
    "row's length, 64": lambda x: (x - mean(x)) * lax.rsqrt(x.var(-1, keepdims=True, ddof=1) + EPS),
    "over other axes": lambda x: x * lax.rsqrt((x * x).mean(1, keepdims=True) + EPS),
    "than the last one alone": lambda x: x * lax.rsqrt((x * x).mean((1, 2), keepdims=True) + EPS),
    "stop_gradient": lambda x: x * lax.rsqrt(lax.stop_gradient(mean(x * x)) + EPS),
    "stop_gradient is applied": lambda x: x * lax.stop_gradient(lax.rsqrt(mean(x * x) + EPS)),
    "cast to float8_e4m3fn": lambda x: x * lax.rsqrt(mean(x * x).astype(jnp.float8_e4m3fn).astype(F32) + EPS),
    "also returned": lambda x: (x * (r := lax.rsqrt(mean(x * x) + EPS)), r),
    "also used by log": lambda x: x * lax.rsqrt((square := mean(x * x)) + EPS) + jnp.log(square),
    "clamped": lambda x: x * lax.rsqrt(jnp.maximum(mean(x * x), 1.3)),
    "epsilon is not a constant": lambda x: x * lax.rsqrt(mean(x * x) + abs(x[0, 0, 0])),
    "does not divide the input": lambda x: x * lax.rsqrt(x.var(-1, keepdims=True) + EPS),
    "not simply its mean": lambda x: rms(x - lax.stop_gradient(mean(x))),
}


@pytest.mark.parametrize("reason", NEAR_MISSES)
def test_a_near_miss_is_left_and_explained(reason):
    assert_left_alone(NEAR_MISSES[reason], X, because=reason)


def test_a_statistic_spread_along_the_wrong_axis_of_a_square_array():
    assert_left_alone(lambda x: x * lax.rsqrt((x * x).mean(-1) + EPS), normal(0, (64, 64)), because="another axis")


def test_a_scale_for_each_row_of_a_square_array_stays_outside():
    assert_accelerates(lambda x, s: rms(x) * s[:, None], normal(0, (64, 64)), SCALE, finds={"rms_norm": 1})


def test_a_normalised_array_with_two_scales_is_normalised_once():
    assert_accelerates(lambda x, a, b: ((y := rms(x)) * a, y * b), X, SCALE, BIAS, finds={"rms_norm": 1})


def test_a_norm_of_a_norm():
    assert_accelerates(lambda x, s: standard(rms(x) * s), X, SCALE, finds={"rms_norm": 1, "layer_norm": 1})


def test_float64_stays():
    with jax.enable_x64():
        assert_left_alone(rms, X.astype(np.float64), because="float64")


@pytest.mark.parametrize(
    ("norm", "op"), [(rms, "add_rms_norm"), (standard, "add_layer_norm"), (jk.rms_norm, "add_rms_norm")]
)
@pytest.mark.parametrize("dtypes", [(F32, F32), (BF16, BF16), (BF16, F32)], ids=str)
def test_the_residual_add(backend, norm, op, dtypes):
    def block(x, residual):
        total = residual + x
        return norm(total.astype(F32)).astype(BF16), total

    finds = {} if backend == "xla" else {op: 1}
    assert_accelerates(block, X.astype(dtypes[0]), normal(3, X.shape, dtypes[1]), finds=finds)


def test_a_residual_add_before_the_rows_are_flattened():
    assert_accelerates(
        lambda x, y: (rms((total := x + y).reshape(6, 64)), total), X, X[::-1], finds={"add_rms_norm": 1}
    )


@pytest.mark.parametrize("norm", [rms, standard])
def test_the_backward_kernel_adds_the_cotangent_of_a_skip_connection(kernel, norm):
    def block(x, scale):
        return x + jnp.sin(norm(x) * scale)

    assert_accelerates(block, X, SCALE, finds={"rms_norm" if norm is rms else "layer_norm": 1})
    assert "add_any" not in str(jax.make_jaxpr(jax.grad(lambda x: jk.accelerate(block)(x, SCALE).sum()))(X))


def test_a_bias_is_no_residual():
    assert_accelerates(lambda x, b: rms(x + b), X, BIAS, finds={"rms_norm": 1})


def test_a_scale_that_is_made_from_the_sum_keeps_the_add_apart():
    assert_accelerates(lambda x, y: jk.rms_norm(total := x + y, total[0, 0]), X, X, finds={"rms_norm": 1})


def test_both_passes_are_kernels_on_cuda():
    fast = jk.accelerate(lambda x, s: (rms(x) * s).sum())
    assert cuda_kernels(jax.value_and_grad(fast), X, SCALE) == ["rms_norm_backward", "rms_norm_forward"]


def test_a_function_that_is_already_differentiated_says_what_to_do():
    assert "before grad" in reasons(jk.accelerate(jax.grad(lambda x: (rms(x) * SCALE).sum())), X)
