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
@pytest.mark.parametrize("wrap", [lambda tx: tx, lambda tx: optim.chain(tx, optax.identity())], ids=["last", "earlier"])
@pytest.mark.slow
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


@pytest.mark.slow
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


@on_both
@pytest.mark.parametrize("step", [lambda tx, *args: tx.update(*args), optim.step], ids=["update", "step"])
def test_the_state_can_be_donated_alone(platform, step):
    tx, params = optim.cpu_adamw(0.5, weight_decay=0.0), jnp.zeros(8)
    new, state = jax.jit(lambda p, s, g: step(tx, g, s, p), donate_argnums=1)(params, tx.init(params), params + 1)
    assert_close((new, state[0].mu), (np.full(8, -0.5), np.full(8, 0.1)))
    assert (new.sharding.memory_kind, state[0].mu.sharding.memory_kind) == ("device", "pinned_host")


@pytest.mark.slow
def test_jitted_in_the_interpreter():
    got, want = (train(optim.cpu_adamw(0.1, **OPTIONS, backend=name), [0]) for name in ("interpret", "xla"))
    assert_close(got[0], want[0])


def test_an_array_as_learning_rate_is_cut_with_the_pieces():
    rate, params = np.linspace(0, 1, 2048, dtype=np.float32), jnp.zeros(2048)
    tx = optim.cpu_adamw(rate)
    assert_close(optim.step(tx, params + 1, tx.init(params), params)[0], -rate)


@on_both
@pytest.mark.parametrize("wrapper", [optax.MultiSteps, optax.apply_if_finite])
def test_inside_wrappers_that_select_between_states(platform, wrapper):
    def run(make):
        tx, params = wrapper(make(0.1), 2), jnp.asarray(normal(0, 3000))
        state, step = tx.init(params), stepper(tx)
        for i in range(4):
            params, state = step(params, state, normal(1 + i, 3000))
        return params, optax.tree.get(state, "mu")

    params, mu = run(optim.cpu_adamw)
    assert_close(params, run(optim.adamw)[0])
    assert {x.sharding.memory_kind for x in mu.parts} == {"pinned_host"}
