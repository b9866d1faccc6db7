"""Rows that a card with no clusters cannot hold. They take two passes there."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkern as jk
from tests import support
from tests.contract.ops import OPS
from tests.support import BF16, F32, normal

WIDE = 16392
FIRST_PASSES = {
    "layer_norm": "layer_norm_moments",
    "add_rms_norm": "rms_norm_moments",
    "gated": "layer_norm_moments",
    "softmax": "softmax_sums",
    "log_softmax": "log_softmax_sums",
}
each_op = pytest.mark.parametrize("op", [op for op in OPS if op.name in FIRST_PASSES], ids=lambda op: op.name)


@pytest.fixture(autouse=True)
def as_ampere(device, monkeypatch):
    monkeypatch.setenv("JAXKERN_ARCH", "8.0")


@each_op
@pytest.mark.slow
def test_only_wide_rows_take_a_first_pass(op):
    for width, count in [(4096 if op.name == "gated" else 8192, 0), (WIDE, 2)]:
        args = op.abstract_inputs(BF16, (2, 512, width))
        kernels = support.cuda_kernels(support.with_gradients(op.call), args, jax.eval_shape(op.call, *args))
        assert kernels == sorted([*op.kernels, *[FIRST_PASSES[op.name]] * count])


@each_op
@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.slow
def test_two_passes_match_the_oracle(kernel, op, dtype):
    op.assert_matches_oracle(dtype, (2, 2 if kernel == "interpret" else 515, WIDE))


@pytest.mark.parametrize("op", [jk.layer_norm, jk.softmax])
@pytest.mark.slow
def test_a_row_has_the_same_bits_in_any_batch(kernel, op):
    x = normal(0, (3 if kernel == "interpret" else 1031, WIDE + 1)) + 3
    run = jax.jit(lambda x: support.with_gradients(op)((x,), x))
    support.assert_same_bits(run(x[:1]), jax.tree.map(lambda y: y[:1], run(x)))


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_softmax_of_rows_that_are_not_finite(kernel, name):
    x = np.full((5, WIDE), -np.inf, np.float32)
    x[1:, -2:] = [1e4, 1e4 + 1]
    x[2, 0], x[3, 0], x[4, 0] = np.nan, np.inf, 3e38
    got = jax.jit(lambda x: getattr(jk, name)(x))(x)
    np.testing.assert_allclose(got, getattr(jax.nn, name)(jnp.asarray(x)), rtol=1e-5)
