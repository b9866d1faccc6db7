"""The MLPs with `group_sizes`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkern as jk
from jaxkern._gpu import card
from tests import support
from tests.support import BF16, F16, assert_matches_oracle, normal


def arguments(gated, rows, width, hidden, experts, dtype=BF16):
    x, up, gate = normal(0, (rows, width), dtype), *(normal(i, (experts, width, hidden)) / width**0.5 for i in (1, 2))
    down = normal(3, (experts, hidden, width)) / hidden**0.5
    return (x, gate, up, down) if gated else (x, up, down, normal(4, (experts, hidden)), normal(5, (experts, width)))


def check(gated, sizes, *shape, activation="silu", dtype=BF16, keeps=slice(None)):
    op, dense = (jk.gated_mlp, support.gated_mlp_oracle) if gated else (jk.mlp, support.mlp_oracle)

    def oracle(x, *parameters):
        *groups, rest = jnp.split(x, np.cumsum(sizes))
        results = [
            dense(rows, *(each[i] for each in parameters), activation=activation) for i, rows in enumerate(groups)
        ]
        return jnp.concatenate([*results, jnp.zeros_like(rest)])

    op = functools.partial(op, activation=activation, group_sizes=np.array(sizes))
    tolerance = 1.5 * support.TOLERANCES[jnp.dtype(dtype).name]
    assert_matches_oracle(
        op, oracle, *arguments(gated, *shape, len(sizes), dtype)[keeps], tolerance=tolerance, products=True
    )


@pytest.mark.parametrize(
    ("gated", "activation", "dtype"), [(True, "silu", BF16), (False, "gelu", BF16), (False, "relu", F16)]
)
def test_against_the_oracle(backend, gated, activation, dtype):
    check(gated, [3, 0, 131, 64], 205, 72, 136, activation=activation, dtype=dtype)


@pytest.mark.slow
def test_no_biases_and_widths_that_need_padding(kernel):
    check(False, [9, 0, 1], 11, 13, 67, keeps=slice(3))


@pytest.mark.gpu
@pytest.mark.parametrize("gated", [True, False])
@pytest.mark.parametrize("shape", [(5003, 584, 776), (2049, 1032, 520), (1100, 2056, 4104)])
def test_many_tiles_on_each_plan(gated, shape):
    with jk.use_backend("mosaic"):
        check(gated, [shape[0] // 2, 0, 129, 1, 300], *shape)


@pytest.mark.parametrize("gated", [True, False])
def test_rows_past_the_last_group_may_hold_nan(backend, gated):
    x, *parameters = arguments(gated, 9, 8, 16, 2)
    x[7:] = np.nan
    y, pullback = jax.vjp(
        functools.partial(jk.gated_mlp if gated else jk.mlp, group_sizes=np.array([3, 4])), x, *parameters
    )
    dx, *others = pullback(x)
    assert not np.any(y[7:]) and not np.any(dx[7:]) and all(np.isfinite(each).all() for each in others)


def kernels(*args):
    def f(*args):
        return jk.gated_mlp(*args[:-1], group_sizes=args[-1])

    args = (*args, np.ones(len(args[1]), np.int32))
    found = {each.op: each.count for each in jk.explain(f, *args).entries if each.kernel}
    return found, support.cuda_kernels(support.with_gradients(f), args, args[0])


def test_no_pass_lies_between_the_matmuls():
    launches = ["mlp_backward", "mlp_forward", "ragged_dot", "ragged_dot", "ragged_dot_dmatrix", "ragged_dot_dmatrix"]
    assert kernels(*arguments(True, 64, 64, 128, 4)) == ({"gated_mlp": 1}, launches)


def test_other_cards_take_each_matmul_in_blocks(monkeypatch):
    monkeypatch.setenv(card.ARCH_VARIABLE, "8.0")
    assert kernels(*arguments(True, 4096, 256, 256, 8)) == ({"ragged_dot": 3}, [])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": np.ones((2, 3, 8))}, r"x must have shape \(rows, width\)"),
        ({"up": np.ones((8, 4))}, r"up must have shape \(2, 8, hidden\) for x of shape \(6, 8\) and group_sizes"),
        ({"down": np.ones((3, 4, 8))}, r"down must have shape \(2, 4, out\)"),
        ({"up_bias": np.ones(4)}, r"up_bias must have shape \(2, 4\)"),
        ({"group_sizes": None}, "up must be a matrix"),
    ],
)
def test_errors(change, message):
    given = {
        "x": np.ones((6, 8)),
        "up": np.ones((2, 8, 4)),
        "down": np.ones((2, 4, 8)),
        "group_sizes": np.array([3, 3]),
    }
    with pytest.raises(ValueError, match=message):
        jk.mlp(**given | change)
