import jax.numpy as jnp
import numpy as np
import pytest

import jaxkern as jk
from tests.support import BF16, F16, F32, assert_close, assert_same_bits, normal, on_both


@pytest.mark.parametrize("width", [3, 20001])
def test_argmax_on_ties_nan_and_the_last_bit(backend, width):
    def spread(row):  # The three numbers go to the start, the middle and the end.
        wide = np.full(width, -np.inf, F32)
        wide[[0, width // 2, -1]] = row
        return wide

    above = np.nextafter(F32(1), F32(2))
    rows = [[2, 7, 7], [1, np.nan, 9], [1, 1, above], [-0.0, 0, 0], [-np.inf] * 3, [np.inf, np.nan, np.nan]]
    x = np.stack([*map(spread, rows), np.full(width, np.nan, F32)])
    np.testing.assert_array_equal(jk.argmax(x), np.array([0, width // 2, width - 1])[[1, 1, 2, 0, 0, 1, 0]])


@on_both
@pytest.mark.parametrize("dtype", [F32, BF16, F16])
def test_the_reference_takes_the_first_nan_in_any_order_of_reduction(platform, dtype):
    x = normal(0, (5, 4001), dtype)
    x[1] = -abs(x[1])
    x[2, [150, 390, 3000]], x[3, [7, 900, 901]] = np.nan, [np.inf, -np.nan, np.nan]
    x[4], x[4, [5, 77]] = -1, [-0.0, 0.0]
    got = jk.argmax(x, backend="xla")
    assert got.device.platform == platform and got.tolist() == [*x[:2].astype(F32).argmax(-1), 150, 900, 5]


@pytest.mark.parametrize("width", [1, 1000, 20001])
def test_widths(kernel, width):
    x = normal(0, (5 if kernel == "interpret" else 1031, width), BF16)
    exact = x.astype(np.float64)
    np.testing.assert_array_equal(jk.argmax(x), exact.argmax(-1))
    assert_close((jk.row_sum(x, dtype=F32), jk.col_sum(x, dtype=F32)), (exact.sum(1), exact.sum(0)))
    assert_same_bits(jk.row_sum(x[-1], dtype=F32), jk.row_sum(x, dtype=F32)[-1])


def test_sums_do_not_stall_in_16_bits(backend):
    assert jk.row_sum(jnp.ones(4096, BF16)) == 4096
    assert jk.col_sum(jnp.ones((4096, 8), BF16)).tolist() == [4096] * 8


def test_no_columns(backend):
    assert jk.row_sum(jnp.ones((2, 0))).tolist() == [0, 0]
    with pytest.raises(ValueError, match=r"at least one column.*\(2, 0\)"):
        jk.argmax(jnp.ones((2, 0)))
