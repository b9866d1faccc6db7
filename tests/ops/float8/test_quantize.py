"""The kernels that quantise, and the norm's maximum."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxkern._core import precision
from jaxkern._ops.float8 import plans, reference
from jaxkern._ops.float8.kernels import Amax, Quantize, ToQuantize
from jaxkern._ops.float8.plans import Plan
from jaxkern._ops.float8.tiles import Layouts
from jaxkern._ops.norm import reference as norm
from jaxkern._ops.norm.kernels import Norm
from tests import support
from tests.support import BF16, E4M3, E5M2, F16, F32, f64, float8_oracle, normal

BOTH = (Layouts(True, True),)


@pytest.fixture(autouse=True)
def has_float8():
    if reason := plans.obstacle():
        pytest.skip(reason)


def quantized(backend, x, dtype=E4M3, row_axes=1, wanted=BOTH, plan=None):
    kernel = Quantize(reference.Identity(), row_axes, dtype, wanted, plan=plan)
    return jax.jit(lambda x: kernel(backend, ToQuantize((x,), (precision.amax(x),))))(x)[0]


def assert_is(got, want, row_axes=1):
    np.testing.assert_array_equal(f64(got.values) * float(got.scale), want)
    np.testing.assert_array_equal(f64(got.transposed), reference.transposed(f64(got.values), row_axes))


@pytest.mark.parametrize(
    ("shape", "row_axes", "given", "dtype"),
    [((3, 130), 1, F32, E4M3), ((2, 136, 3, 40), 2, BF16, E5M2), ((257, 67), 1, F16, E4M3), ((256, 128), 1, F32, E5M2)],
)
def test_both_layouts_are_exact(kernel, shape, row_axes, given, dtype):
    x = (normal(0, shape) * np.exp(normal(1, shape))).astype(given)
    assert_is(quantized(kernel, x, dtype, row_axes), float8_oracle(x, dtype), row_axes)


@pytest.mark.parametrize("size", [0, 1e-30, 1e-12, 1, 1e9, 6e37])
def test_any_magnitude_and_a_nan_or_an_infinity(kernel, size):
    x = normal(0, (16, 32)) * np.float32(size)
    x[1, 2], x[3, 4], x[5, 6] = np.nan, np.inf, -np.inf
    assert_is(quantized(kernel, x), float8_oracle(x))


@pytest.mark.parametrize("dtype", [E4M3, E5M2])
def test_no_maximum_overflows(dtype):
    maxima = np.float32(2.0 ** np.linspace(-20, 20, 4001))
    scaled = maxima / reference.scale_for(maxima, dtype)
    assert 0.42 * float(jnp.finfo(dtype).max) < scaled.min() and 1.1 * scaled.max() < float(jnp.finfo(dtype).max)


@pytest.mark.gpu
@pytest.mark.parametrize("plan", [None, Plan(16, 4, 16, 2), Plan(4, 8, 4, 4)])
def test_many_tiles_that_overlap_at_the_edges(plan):
    x = normal(0, (4112, 1072), BF16)
    assert_is(quantized("mosaic", x, plan=plan), float8_oracle(x))


@pytest.mark.parametrize(
    ("name", "gated"), [("silu", True), ("gelu", False), ("gelu_exact", True), ("relu", False), ("relu2", True)]
)
def test_an_activation_and_its_slopes(kernel, name, gated):
    arrays = tuple(normal(i, (144, 80), BF16) * 2 for i in range(1 + gated))
    formula, wanted = reference.Activation(name, slopes=True), (*BOTH, *[Layouts(True, False)] * len(arrays))

    @jax.jit
    def run(arrays):
        maxima = Amax(formula, 1)(kernel, arrays)
        return maxima, Quantize(formula, 1, E4M3, wanted)(kernel, ToQuantize(arrays, maxima))

    def oracle(first, factor=1.0):
        return support.ACTIVATION_ORACLES[name](first) * factor

    hidden, pullback = jax.vjp(oracle, *map(F32, arrays))
    for amax, got, want in zip(*run(arrays), (hidden, *pullback(jnp.ones_like(hidden))), strict=True):
        np.testing.assert_allclose(amax, np.abs(want).max(), rtol=1e-5)
        assert np.mean(f64(got.values) * float(got.scale) != float8_oracle(want)) < 0.01  # Those close to a tie.
        assert support.relative_error(f64(got.values) * float(got.scale), want) < 0.03


def test_a_layout_that_nothing_reads_is_not_written():
    kernel = Quantize(reference.Identity(), 1, E4M3, BOTH)
    text = support.cuda_text(lambda x: kernel("mosaic", ToQuantize((x,), (x[0, 0],)))[0].values, normal(0, (256, 128)))
    assert "256x128xf8E4M3FN" in text and "128x256xf8E4M3FN" not in text


@pytest.mark.parametrize(
    ("shape", "centre", "per_example"),
    [((37, 136), False, False), ((3, 8, 520), True, True), ((5, 16384), True, False), ((2, 150_000), False, False)],
)
def test_a_norm_gives_its_maximum(kernel, shape, centre, per_example):
    x, scale = normal(0, shape, BF16), normal(1, (shape[0], 1, shape[-1]) if per_example else shape[-1])
    x[0, ..., 0] = np.nan
    settings = {"centre": centre, "epsilon": 1e-6, "scale_offset": 0.0, "dtype": F32}
    options, operands = norm.checked(x, scale, **settings)
    op = Norm(dataclasses.replace(options, amax=True))
    y, _, amax = jax.jit(lambda operands: op(kernel, operands))(operands.with_residual(x))
    assert amax.shape == () and amax == np.nanmax(np.abs(y))
