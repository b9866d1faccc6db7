"""`cpu_adamw`, with pieces small enough for a test."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest

from jaxkern import optim
from jaxkern._ops.adam import host
from tests.support import BF16, assert_close, assert_same_bits, normal, on_both

OPTIONS = {"weight_decay": 0.1, "mask": [True, False, True, True], "master_weights": True, "max_grad_norm": 1.0}


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(host, "PIECE", 1024)


def tree(seed):
    return jax.device_put([normal(seed, (70, 33)), normal(seed, 5), normal(seed, 2048, BF16), normal(seed, ())])


def stepper(tx):
    return jax.jit(lambda params, state, grads: optim.step(tx, grads, state, params), donate_argnums=(0, 1))


def train(tx, steps, carry=None):
    carry, step = carry or (tree(0), tx.init(tree(0))), stepper(tx)
    for i in steps:
        carry = step(*carry, tree(1 + i))
    return carry


@on_both
@pytest.mark.parametrize("wrap", [lambda tx: tx, optax.chain], ids=["step", "update"])
def test_equals_adamw_with_the_state_on_the_host(platform, wrap):
    params, state = train(wrap(optim.cpu_adamw(0.1, **OPTIONS)), range(3))
    assert_close(params, train(optim.adamw(0.1, **OPTIONS), range(3))[0])
    held = [optax.tree.get(state, name) for name in ("mu", "nu", "master")]
    assert {x.sharding.memory_kind for x in jax.tree.leaves(held)} == {"pinned_host"}
    assert [x.shape for x in jax.tree.leaves(held[0])] == [(31, 33), (31, 33), (8, 33), (5,), (1024,), (1024,), ()]
    assert {x.sharding.memory_kind for x in params} == {"device"}


@on_both
def test_parameters_are_ready_straight_after_each_step(platform):
    tx, params = optim.cpu_adamw(1e-3, weight_decay=0.0), jnp.ones(4000)
    state, step = tx.init(params), stepper(tx)
    for i in range(1, 21):
        params, state = step(params, state, jnp.ones(4000))
        np.testing.assert_allclose(params, 1 - 0.001 * i, rtol=2e-6)


def test_runs_eagerly():
    tx = optim.cpu_adamw(0.1, **OPTIONS)
    assert_close(optim.step(tx, tree(1), tx.init(tree(0)), tree(0))[0], train(tx, [0])[0])


@on_both
def test_a_resumed_run_equals_an_unbroken_one(platform, tmp_path):
    tx = optim.cpu_adamw(0.1, **OPTIONS)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "run", train(tx, [0]))
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "run", (tree(0), tx.init(tree(0))))
    assert_same_bits(train(tx, [1], restored), train(tx, [0, 1]))


def test_sharded_parameters_keep_sharded_state():
    mesh = jax.make_mesh((4,), ("a",), axis_types=(jax.sharding.AxisType.Auto,), devices=jax.devices("cpu"))
    tx, params = optim.cpu_adamw(1e-3), jax.device_put(jnp.ones((64, 32)), jax.NamedSharding(mesh, jax.P(None, "a")))
    params, state = stepper(tx)(params, tx.init(params), params + 0)
    np.testing.assert_allclose(params, 0.999, rtol=1e-6)
    assert [x.addressable_data(0).shape for x in jax.tree.leaves(state[0].mu)] == [(32, 8)] * 2
