import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxkern as jk
from jaxkern import _compat, optim
from tests.ops.adam.test_optax import two_passes
from tests.optim.test_wrappers import BAD_STEPS, adamw, assert_same_run, kernels, train
from tests.support import BF16, F32

OPTIONS = {
    "a sum": {"every_k_schedule": 3, "use_grad_mean": False},
    "a schedule": {"every_k_schedule": lambda step: 1 + step},
    "every step": {"every_k_schedule": 1},
    "skipped microbatches": {"every_k_schedule": 2, "should_skip_update_fn": optax.skip_not_finite},
}


@pytest.mark.parametrize("step", [optim.step, two_passes])
@pytest.mark.parametrize("name", OPTIONS)
def test_it_equals_optaxs(name, step):
    ours, stock = (lib.MultiSteps(adamw(lib), **OPTIONS[name]) for lib in (optim, optax))
    bad = BAD_STEPS if "skipped" in name else ()
    assert_same_run(train(ours.gradient_transformation(), step, bad), train(stock, two_passes, bad))


@pytest.mark.parametrize("step", [optim.step, two_passes])
def test_the_optimizer_runs_only_when_it_emits(step):
    runs = []
    link = optax.stateless(lambda updates, _: jax.debug.callback(lambda: runs.append(1)) or updates)
    tx = optim.MultiSteps(optim.chain(link, adamw(optim)), 3)
    _, state = train(tx, step, steps=6)
    jax.effects_barrier()
    assert len(runs) == 2 and tx.has_updated(state)


def test_injected_hyperparameters_without_jit():
    """They are then constants inside a traced branch."""
    tx, params = optim.MultiSteps(optim.inject_hyperparams(optim.adam)(0.5, max_grad_norm=1.0), 1), jnp.ones(2)
    np.testing.assert_allclose(optim.step(tx, params, tx.init(params), params)[0], 0.5, rtol=1e-5)


@pytest.mark.slow
def test_one_bad_microbatch_costs_one_update(backend):
    tx, params = optim.MultiSteps(optim.adamw(1e-2, skip_nonfinite=True), 2), jnp.ones(2)
    grads = jnp.ones((40, 2)).at[6, 0].set(jnp.inf)

    def one(old, grads):
        return optim.step(tx, grads, old[1], old[0]), None

    (params, state), _ = jax.lax.scan(one, (params, tx.init(params)), grads)
    np.testing.assert_allclose(params, 0.81, atol=1e-4)
    assert optax.tree.get(state, "skipped_steps") == 1


def average_of_weights():
    def update(updates, average, params):
        return updates, optax.incremental_update(optax.apply_updates(params, updates), average, 0.5)

    return optax.GradientTransformation(lambda params: params, update)


@pytest.mark.parametrize(
    "make",
    [
        lambda lib: lib.MultiSteps(lib.chain(adamw(lib), average_of_weights()), 2),
        lambda lib: lib.chain(lib.MultiSteps(adamw(lib), 2), average_of_weights()),
    ],
    ids=["inside", "after"],
)
def test_an_observing_link_sees_what_it_would_in_optax(make):
    assert_same_run(train(make(optim)), train(make(optax), two_passes))


def test_a_link_after_it_may_not_change_rounded_updates():
    inner = optim.adamw(0.1, stochastic_rounding=True)
    tx, params = optim.chain(optim.MultiSteps(inner, 2), optax.scale(0.5)), jnp.ones(2, BF16)
    with pytest.raises(ValueError, match="a later link of this chain"):
        optim.step(tx, params, tx.init(params), params)


@pytest.mark.parametrize("wrap", [lambda tx: tx, optim.chain, lambda tx: optim.masked(tx, True)])
def test_a_subclass_runs_its_own_update(wrap):
    class Mine(optim.MultiSteps):
        def update(self, updates, state, params=None, *, gain):
            updates, state = super().update(updates, state, params)
            return updates * gain, state

    tx, params = wrap(Mine(optim.adam(0.5), 1)), jnp.ones(2)
    np.testing.assert_allclose(optim.step(tx, params, tx.init(params), params, gain=0.5, loss_scale=4)[0], 0.75)


def test_a_subclass_with_no_update_of_its_own_keeps_the_pass():
    class Mine(optim.MultiSteps):
        pass

    assert kernels(Mine(adamw(optim), 2)) == {"adam": 1}


def test_16_bit_gradients_add_up_in_float32():
    tx, params = optim.MultiSteps(optim.adam(0.1, nu_dtype=F32), 3, use_grad_mean=False), jnp.ones(2, BF16)
    step, state = jax.jit(functools.partial(optim.step, tx)), tx.init(params)
    for gradient in (1, 2**-10):
        with jax.numpy_dtype_promotion("strict"):
            params, state = step(jnp.full(2, gradient, BF16), state, params)
    np.testing.assert_array_equal(state.acc_grads, 1 + 2**-10)


@pytest.mark.parametrize("k", [0, -1, 2.0, None])
def test_a_bad_number_of_microbatches(k):
    with pytest.raises(ValueError, match="every_k_schedule must be a positive int"):
        optim.MultiSteps(optim.adam(0.1), k)


def test_a_bad_skip_function():
    tx = optim.MultiSteps(optim.adam(0.1), 2, should_skip_update_fn=lambda *_: (jnp.zeros(2), ()))
    with pytest.raises(ValueError, match="must return a boolean scalar"):
        train(tx)


@pytest.mark.every_case
@pytest.mark.parametrize(("version", "is_on_kernel"), [((0, 11, 0), False), ((0, 11, 1), True)])
def test_adam_leaves_its_kernel_where_xla_would_copy_the_state(monkeypatch, version, is_on_kernel):
    monkeypatch.setattr(_compat, "_JAX", version)
    tx, params = optim.MultiSteps(optim.adam(0.1), 2), jnp.ones(1024)
    (entry,) = jk.explain(lambda *args: optim.step(tx, *args), params, tx.init(params), params).entries
    assert entry.kernel == is_on_kernel and ("upgrade JAX" in entry.reason) != is_on_kernel
