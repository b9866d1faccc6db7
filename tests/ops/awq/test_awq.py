import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkern as jk
import jaxkern.reference
from tests import support
from tests.support import BF16, F16, F32, assert_same_bits, normal


def arguments(rows, columns, size, dtype):
    rng = np.random.default_rng(0)
    qweight, qzeros = (rng.integers(-(2**31), 2**31, (n, columns // 8), np.int32) for n in (rows, rows // size))
    return qweight, normal(1, (rows // size, columns), dtype), qzeros


@pytest.mark.parametrize(
    ("rows", "columns", "size", "dtype"),
    [(64, 1024, 32, F16), (256, 192, 128, BF16), (1024, 64, 1024, F32), (21, 24, 21, F16)],
)
def test_equals_the_reference_bit_for_bit(kernel, rows, columns, size, dtype):
    args = arguments(rows, columns, size, dtype)
    got = jk.dequantize_awq(*args)
    assert_same_bits(got, jaxkern.reference.dequantize_awq(*args))
    np.testing.assert_array_equal(got, support.awq_oracle(args[0], args[1].astype(F32), args[2]).astype(dtype))


def test_each_group_has_its_own_scale(backend):
    nines, eights = np.uint32(0x99999999).view(np.int32), np.uint32(0x88888888).view(np.int32)
    weights = jk.dequantize_awq(np.full((64, 1), nines), np.repeat(F32([[1], [2]]), 8, axis=1), np.full((2, 1), eights))
    np.testing.assert_array_equal(weights, np.repeat([1, 2], 32 * 8).reshape(64, 8))


def test_sharded_rows_and_columns_stay_local():
    mesh = support.make_mesh(*[jax.sharding.AxisType.Explicit] * 2)
    sharding = jax.NamedSharding(mesh, jax.P("a", "b"))
    args = arguments(128, 256, 32, F16)
    got = jax.jit(lambda *args: jk.dequantize_awq(*args, backend="interpret"))(*jax.device_put(args, sharding))
    assert_same_bits(got, jaxkern.reference.dequantize_awq(*args))
    assert got.sharding == sharding
    assert "-> tensor<64x128xf16>" in support.cuda_text(jk.dequantize_awq, *jax.device_put(args, sharding))


@pytest.mark.parametrize(
    ("position", "value", "error", "message"),
    [
        (0, jnp.zeros((64, 2)), TypeError, "qweight must be int32"),
        (0, jnp.zeros(64, jnp.int32), ValueError, r"qweight must have shape \(K, N / 8\)"),
        (1, jnp.zeros((2, 8)), ValueError, r"scales must have shape \(K / G, 16\)"),
        (1, jnp.zeros((3, 16)), ValueError, "where G divides K = 64"),
        (2, jnp.zeros((2, 16), jnp.int32), ValueError, r"qzeros must have shape \(2, 2\)"),
    ],
)
def test_bad_arguments(position, value, error, message):
    args = list(arguments(64, 16, 32, F16))
    args[position] = value
    with pytest.raises(error, match=message):
        jk.dequantize_awq(*args)
