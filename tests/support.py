"""Inputs, float64 oracles and comparisons. The oracles are the textbook formulas, and share no code with jaxkern."""

import contextlib
import gc
import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkern as jk
from jaxkern._gpu import card
from jaxkern._ops.float8 import plans as float8_plans
from jaxkern._rewrite import precision

F32, BF16, F16 = jnp.float32, jnp.bfloat16, jnp.float16
TOLERANCES = {"float32": 2e-6, "float16": 5e-4, "bfloat16": 4e-3}
on_both = pytest.mark.parametrize("platform", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])


def normal(seed, shape, dtype=F32):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def has_fused_product():
    return all(each.compute_capability == "9.0" for each in card.target_cards())


def make_mesh(*types):
    return jax.make_mesh((2, 2), ("a", "b"), axis_types=types, devices=jax.devices("cpu"))


def f64(tree):
    return jax.tree.map(lambda x: np.asarray(x).astype(np.float64) if is_float(x) else np.asarray(x), tree)


def is_float(x):
    return jnp.issubdtype(x.dtype, jnp.floating)


def relative_error(got, want):
    got, want = (np.asarray(x).astype(np.complex128) for x in (got, want))
    return np.linalg.norm(got - want) / (np.linalg.norm(want) or 1)


def assert_close(got, want, tolerance=None, summed=False):
    """Each leaf's relative L2 error is within its dtype's tolerance."""
    for i, (a, b) in enumerate(zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True)):
        assert a.shape == np.shape(b)
        limit, error = (
            tolerance or (1e-5 if summed and a.dtype == F32 else TOLERANCES[a.dtype.name]),
            relative_error(a, b),
        )
        assert error <= limit, f"leaf {i}: relative error {error:.2g} > {limit:g}"


def assert_same_bits(got, want):
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert (a.dtype, a.shape) == (b.dtype, b.shape)
        assert np.asarray(a).tobytes() == np.asarray(b).tobytes()


def with_gradients(f):
    """`f`'s results, and its gradients for every float argument under the given cotangents."""

    def run(args, cotangents):
        results, pullback = jax.vjp(f, *args)
        return results, [g for g, x in zip(pullback(cotangents), args, strict=True) if is_float(x)]

    return run


def cotangents_for(f, args):
    with jk.use_backend("xla"):
        shapes, structure = jax.tree.flatten(jax.eval_shape(f, *args))
    return structure.unflatten(normal(100 + i, y.shape, y.dtype) for i, y in enumerate(shapes))


def assert_matches_oracle(f, oracle, *args, tolerance=None, products=False):
    """Values and gradients, against `oracle` in float64.

    Products round their 16-bit operands, so with them `f` may err 1.25 times as much as `oracle` in the same dtypes,
    where that is more than `tolerance`.
    """
    cotangents = cotangents_for(f, args)
    results, gradients = jax.jit(with_gradients(f))(args, cotangents)
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        expected, expected_gradients = jax.jit(with_gradients(oracle))(f64(args), f64(cotangents))
    if products and args[0].dtype != F32:
        plain = jax.jit(with_gradients(oracle))(args, cotangents)
        for got, rival, want in zip(
            *map(jax.tree.leaves, [(results, gradients), plain, (expected, expected_gradients)]), strict=True
        ):
            assert got.dtype == rival.dtype
            assert_close(got, want, max(tolerance or 0, 1.25 * relative_error(rival, want)))
        return
    assert_close(results, expected, tolerance)
    for got, want, x in zip(gradients, expected_gradients, filter(is_float, args), strict=True):
        assert got.dtype == x.dtype
        assert_close(got, want, tolerance, summed=got.shape != args[0].shape)


@contextlib.contextmanager
def checking_leaks():
    """JAX's, which collects garbage after every trace. Objects of earlier tests are kept out of that, to save time."""
    gc.freeze()
    try:
        with jax.checking_leaks():
            yield
    finally:
        gc.unfreeze()


def cuda_text(f, *args):
    return jax.jit(f).trace(*args).lower(lowering_platforms=("cuda",)).as_text()


def cuda_kernels(f, *args):
    """The name of each kernel in `f` lowered for CUDA."""
    calls = [line for line in cuda_text(f, *args).splitlines() if "@mosaic_gpu_v2" in line]
    return sorted(re.search(r"jaxkern_([a-z0-9_]+?)_mosaic_gpu", line)[1] for line in calls)


def norm_oracle(centre, x, scale=1.0, bias=0.0, epsilon=1e-6):
    x = x - x.mean(-1, keepdims=True) if centre else x
    return x / jnp.sqrt((x * x).mean(-1, keepdims=True) + epsilon) * scale + bias


def add_norm_oracle(centre, sum_dtype, x, residual, *params):
    total = x + residual
    info = jnp.finfo(sum_dtype)
    rounded = total if info.bits == 64 else jax.lax.reduce_precision(total.astype(F32), 8, info.nmant)
    total += jax.lax.stop_gradient(rounded - total)
    return norm_oracle(centre, total, *params), total


def table_oracle(x, cos, sin, interleaved=False):
    """`cos` and `sin` have one row a token."""
    n = cos.shape[-1]
    first = np.arange(n) * 2 if interleaved else np.arange(n)
    second = first + (1 if interleaved else n)
    z = (x[..., first] + 1j * x[..., second]) * (cos + 1j * sin)[..., None, :]
    return jnp.asarray(x).at[..., first].set(z.real).at[..., second].set(z.imag)


def rope_oracle(x, positions=None, theta=10000.0, rotary_dim=None, interleaved=False, **mrope):
    rotary_dim = rotary_dim or x.shape[-1]
    positions = np.arange(x.shape[-3]) if positions is None else positions
    of_pairs = positions[..., section_of_each_pair(**mrope)] if mrope else positions[..., None]
    angles = of_pairs / theta ** (np.arange(0, rotary_dim, 2) / rotary_dim)
    return table_oracle(x, jnp.cos(angles), jnp.sin(angles), interleaved)


def section_of_each_pair(sections, interleaved_sections=False):
    if not interleaved_sections:
        return np.repeat(np.arange(len(sections)), sections)
    found = np.zeros(sum(sections), int)
    for i, size in enumerate(sections):
        found[i :: len(sections)][:size] = i
    return found


def adam_oracle(param, g, mu, nu, step, rate=1e-3, decay=0.0, b1=0.9, b2=0.999, eps=1e-8):
    mu, nu = b1 * mu + (1 - b1) * g, b2 * nu + (1 - b2) * g * g
    direction = mu / (1 - b1**step) / ((nu / (1 - b2**step)) ** 0.5 + eps)
    return param - rate * (direction + decay * param), mu, nu


def kernel_hashes(text):
    """The distinct kernels in a lowered program. Mosaic compiles each hash once."""
    return set(re.findall(r'kernel_hash = "((?:[^"\\]|\\.)*)"', text))


def log_softmax_oracle(x):
    x = x - jax.lax.stop_gradient(x.max(-1, keepdims=True))
    return x - jnp.log(jnp.exp(x).sum(-1, keepdims=True))


def loss_oracle(x, labels, label_smoothing=0.0, z_loss=0.0, softcap=None):
    x = x if softcap is None else softcap * jnp.tanh(x / softcap)
    target = labels if is_float(labels) else labels[..., None] == np.arange(x.shape[-1])
    target = (1 - label_smoothing) * target + label_smoothing / x.shape[-1]
    log_p = log_softmax_oracle(x)
    return -(target * log_p).sum(-1) + z_loss * (x - log_p)[..., 0] ** 2


def entropy_oracle(x):
    log_p = log_softmax_oracle(x)
    return -(jnp.exp(log_p) * log_p).sum(-1)


def divergence_oracle(x, target):
    log_q = log_softmax_oracle(target)
    return (jnp.exp(log_q) * (log_q - log_softmax_oracle(x))).sum(-1)


def linear_loss_oracle(x, kernel, labels, bias=0.0, **options):
    logits = x @ kernel.astype(x.dtype) + jnp.asarray(bias, x.dtype)
    return loss_oracle(logits.astype(jnp.promote_types(x.dtype, F32)), labels, **options)


ACTIVATION_ORACLES = {
    "silu": lambda x: x * jax.lax.logistic(x),
    "gelu": lambda x: x / 2 * (1 + jnp.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))),
    "gelu_exact": lambda x: x / 2 * (1 + jax.lax.erf(x / 2**0.5)),
    "relu": lambda x: jnp.where(x > 0, x, 0),
    "relu2": lambda x: jnp.where(x > 0, x * x, 0),
}


def ragged_oracle(x, matrices, group_sizes):
    """The sizes are known. Each group's rows are sliced out."""
    ends = np.minimum(np.cumsum(np.maximum(np.asarray(group_sizes, np.int64), 0)), len(x))
    *groups, rest = jnp.split(x, ends)
    results = [rows @ matrix.astype(x.dtype) for rows, matrix in zip(groups, matrices, strict=True)]
    return jnp.concatenate([*results, jnp.zeros((len(rest), matrices.shape[-1]), x.dtype)])


def gated_mlp_oracle(x, *matrices, activation="silu"):
    gate, up, down = (each.astype(x.dtype) for each in matrices)
    return (ACTIVATION_ORACLES[activation](x @ gate) * (x @ up)) @ down


def mlp_oracle(x, up, down, up_bias=0.0, down_bias=0.0, activation="gelu"):
    up, down, up_bias, down_bias = (jnp.asarray(each, x.dtype) for each in (up, down, up_bias, down_bias))
    return ACTIVATION_ORACLES[activation](x @ up + up_bias) @ down + down_bias


def attention_oracle(query, key, value, bias=0.0, visible=True, softcap=None, scale=None):
    key, value = (jnp.repeat(x, query.shape[-2] // x.shape[-2], axis=-2) for x in (key, value))
    wide = jnp.promote_types(query.dtype, F32)
    scores = jnp.einsum("...thd,...shd->...hts", query, key, preferred_element_type=wide)
    scores *= query.shape[-1] ** -0.5 if scale is None else scale
    scores = softcap * jnp.tanh(scores / softcap) if softcap else scores
    weights = jax.nn.softmax(jnp.where(visible, scores + bias, -1e30))
    return jnp.einsum("...hts,...shd->...thd", weights.astype(value.dtype), value)


def awq_oracle(qweight, scales, qzeros):
    def unpack(words):
        nibbles = [(words >> 4 * [0, 2, 4, 6, 1, 3, 5, 7].index(column)) & 15 for column in range(8)]
        return jnp.stack(nibbles, axis=-1).reshape(len(words), -1)

    size = len(qweight) // len(scales)
    return (unpack(qweight) - unpack(qzeros).repeat(size, axis=0)) * scales.repeat(size, axis=0)


E4M3, E5M2 = np.dtype(jnp.float8_e4m3fn), np.dtype(jnp.float8_e5m2)


@contextlib.contextmanager
def lowering_any_size():
    """`precision=` takes every matmul for large, unless it has an axis of 1 or 2."""
    least = {"_MIN_FREE": 3, "_MIN_WIDTH": 3, "_MIN_WORK": 1, "_MIN_SCORES": 1}
    with mock.patch.multiple(precision, **least), mock.patch.object(float8_plans, "drawback", lambda *_: None):
        yield


def float8_oracle(x, dtype=E4M3):
    """x in float64, rounded to fp8 under the least power of two that takes its finite magnitudes below `top`."""
    x, top = np.asarray(x, np.float64), {E4M3: 384, E5M2: 49152}[dtype]
    amax = np.max(np.abs(x[np.isfinite(x)]), initial=0)
    scale = 2.0 ** (np.floor(np.log2(amax / top)) + 1) if amax else 1.0
    return (np.where(np.isfinite(x), x, np.nan) / scale).astype(dtype).astype(np.float64) * scale
