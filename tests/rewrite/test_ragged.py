"""`ragged_dot` in blocks of rows."""

import jax
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import AxisType

import jaxkern as jk
from tests.rewrite.checks import assert_agree, both, changes
from tests.support import BF16, F32, make_mesh, normal

ROWS = 4100
X, MATRICES = normal(0, (ROWS, 8)), normal(1, (5, 8, 24))
SIZES = {
    "even": [820] * 5,
    "one takes all": [0, 0, ROWS, 0, 0],
    "a row past each block": [833, 833, 833, 833, 768],
    "empty groups and spare rows": [0, 1, 2000, 0, 700],
    "none": [0] * 5,
    "too many": [3000, 1000, 500, 0, 9],
}


def in_blocks(f, *args):
    return "in blocks of rows" in changes(jk.accelerate(f), *args)


@pytest.mark.parametrize("name", SIZES)
@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize("on", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_values_and_gradients(name, dtype, on):
    def f(x, matrices):
        return lax.ragged_dot(x, matrices, np.int32(SIZES[name]), precision="highest")

    args = X.astype(dtype), MATRICES.astype(dtype)
    assert in_blocks(f, *args)
    assert_agree(*both(f, *args), 1e-5 if dtype is F32 else 8e-3)


def test_matrices_of_out_by_in_with_a_wider_result():
    def f(x, matrices):
        numbers = lax.RaggedDotDimensionNumbers((((1,), (2,)), ((), ())), [0], [0])
        return lax.ragged_dot_general(x, matrices, np.int32(SIZES["even"]), numbers, preferred_element_type=F32)

    args = X.astype(BF16), MATRICES.swapaxes(1, 2).astype(BF16)
    assert in_blocks(f, *args)
    assert_agree(*both(f, *args), 8e-3)


def test_the_backward_pass_saves_no_copy():
    f = jk.accelerate(lambda x, matrices: lax.ragged_dot(x, matrices, np.int32(SIZES["even"])))
    assert sum(x.size for x in jax.tree.leaves(jax.vjp(f, X, MATRICES)[1])) <= X.size + MATRICES.size + 5


def test_on_a_mesh_only_inside_shard_map():
    sizes, x = np.int32(SIZES["even"]), np.concatenate([X, -X])
    mapped = jax.shard_map(lambda x, w: lax.ragged_dot(x, w, sizes), in_specs=(P("a"), P("b")), out_specs=P(("a", "b")))
    with jax.set_mesh(make_mesh(AxisType.Auto, AxisType.Auto)):
        assert not in_blocks(lax.ragged_dot, jax.device_put(x, P("a")), MATRICES, sizes)
        args = x, np.concatenate([MATRICES, -MATRICES])
        assert in_blocks(mapped, *args)
        assert_agree(jax.jit(jk.accelerate(mapped))(*args), jax.jit(mapped)(*args), 1e-5)


def test_few_rows_or_skip_leave_it():
    assert not in_blocks(lax.ragged_dot, X[:100], MATRICES, np.int32([20] * 5))
    assert not changes(jk.accelerate(lax.ragged_dot, skip="ragged_dot"), X, MATRICES, np.int32(SIZES["even"]))
