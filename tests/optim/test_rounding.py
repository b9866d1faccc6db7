"""Who rounds the 16-bit parameters, and what is refused because the rounding would be lost."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training import train_state

import jaxkern.nnx
from jaxkern import optim
from tests.ops.adam.test_cases import run
from tests.ops.adam.test_optax import two_passes
from tests.support import BF16, F16, F32, assert_same_bits, f64, normal

RECIPES = pytest.mark.parametrize(
    "recipe", [{"master_weights": True, "nu_dtype": F32}, {"stochastic_rounding": True}], ids=["master", "stochastic"]
)
# Each takes a function that makes Adam, and steps as that Adam would alone.
SETUPS = {
    "a later link": lambda adam: optim.chain(adam(2e-4), optax.scale(0.5)),
    "optax's chain": lambda adam: optax.chain(optax.clip(2.0), adam(2e-4), optax.scale(0.5)),
    "optax's masked in ours": lambda adam: optim.partition({0: optax.masked(adam(1e-4), True)}, {"w": 0}),
    "optax's apply_if_finite": lambda adam: optax.apply_if_finite(adam(1e-4), 1),
    "optax's MultiSteps": lambda adam: optax.MultiSteps(adam(1e-4), 1).gradient_transformation(),
    "optax's flatten": lambda adam: optax.flatten(adam(1e-4)),
    "optax's inject": lambda adam: optax.inject_hyperparams(lambda rate: adam(rate))(1e-4),
    "a chain of masks": lambda adam: optim.chain(optim.masked(adam(1e-4), True), optim.masked(adam(1.0), False)),
    "jitted": lambda adam: optax.GradientTransformation(*map(jax.jit, adam(1e-4))),
}


@pytest.mark.parametrize("dtype", [BF16, F16])
@pytest.mark.parametrize("name", SETUPS)
def test_by_default_the_step_rounds_stochastically_whatever_is_around_adam(name, dtype):
    params = {"w": jnp.ones(4096, dtype)}
    moved, _ = run(SETUPS[name](optim.adam), params, params, 100)
    assert f64(moved["w"]).mean() == pytest.approx(0.99, abs=4e-4)
    stuck, _ = run(SETUPS[name](functools.partial(optim.adam, stochastic_rounding=False)), params, params, 100)
    assert_same_bits(stuck, params)


def test_a_learning_rate_after_scale_by_adam_in_nnx():
    model = nnx.Linear(64, 64, kernel_init=nnx.initializers.ones, param_dtype=BF16, rngs=nnx.Rngs(0))
    tx = optax.chain(optim.scale_by_adam(), optax.scale_by_learning_rate(1e-3))
    jaxkern.nnx.Optimizer(model, tx, wrt=nnx.Param).update(model, nnx.state(model))
    assert f64(model.kernel[...]).mean() == pytest.approx(0.999, abs=1e-4)


@pytest.mark.parametrize("library", [optim, optax])
def test_another_optimizers_parameters_are_rounded_as_in_optax(library):
    params, grads = ([jnp.asarray(normal(seed, 512, BF16))] * 2 for seed in (0, 1))
    tx, sgd = library.partition({0: optim.adam(1e-2), 1: optax.sgd(1e-2)}, [0, 1]), optax.sgd(1e-2)
    want = two_passes(sgd, grads, sgd.init(params), params)[0][1]
    for each in (tx, sgd):
        assert_same_bits(optim.step(each, grads, each.init(params), params)[0][1], want)


def test_an_init_that_cannot_be_traced():
    tx = optax.GradientTransformation(
        lambda params: np.asarray(params).size, lambda updates, state, _: (updates, state)
    )
    params = jnp.ones(2, BF16)
    assert (optim.step(tx, params, tx.init(params), params)[0] == 2).all()


def by_hand(tx, params):
    return optax.apply_updates(params, 0.3 * tx.update(params, tx.init(params), params)[0])


def in_step(wrap):
    return lambda tx, params: optim.step(wrap(tx), params, wrap(tx).init(params), params)


def after_a_jitted_call(tx, params):
    jitted = tx._replace(update=jax.jit(tx.update))
    optim.step(tx, params, tx.init(params), params)
    return in_step(lambda tx: optax.chain(tx, optax.scale(0.3)))(jitted, params)


def in_flax(tx, params):
    return train_state.TrainState.create(apply_fn=None, params={"w": params}, tx=tx).apply_gradients(
        grads={"w": params}
    )


@RECIPES
@pytest.mark.parametrize(
    "call",
    [
        by_hand,
        after_a_jitted_call,
        in_flax,
        lambda tx, params: by_hand(optim.MultiSteps(optim.chain(tx, optax.identity()), 2), params),
        in_step(optax.chain),
        in_step(lambda tx: optim.chain(optax.masked(tx, True))),
        in_step(lambda tx: optax.apply_if_finite(tx, 1)),
    ],
)
def test_update_refuses_options_that_need_the_step(recipe, call):
    with pytest.raises(ValueError, match=f"{next(iter(recipe))}.*jaxkern.optim.step.*from jaxkern.optim, not optax"):
        call(optim.adamw(1e-3, **recipe), jnp.ones(2, BF16))


@pytest.mark.parametrize("wrap", [lambda tx: tx, optax.chain, lambda tx: optim.MultiSteps(tx, 2)])
def test_update_refuses_a_loss_scale(wrap):
    tx, params = wrap(optim.adam(0.1)), jnp.ones(2)
    with pytest.raises(ValueError, match=r"update takes no loss_scale.*jaxkern\.optim\.step"):
        tx.update(params, tx.init(params), params, loss_scale=1024)


@RECIPES
@pytest.mark.parametrize(
    "wrap",
    [
        optim.chain,
        lambda adam, link: optim.chain(optim.chain(optax.clip(1.0), adam), optax.identity(), link),
        lambda adam, link: optim.chain(optim.chain(adam, optax.identity()), link),
        lambda adam, link: optim.chain(optim.apply_if_finite(optim.masked(adam, True), 1), link),
        lambda adam, link: optim.chain(adam, link._replace(update=jax.jit(link.update))),
        lambda adam, _: optim.chain(adam, optax.stateless(lambda updates, _: np.asarray(updates) / 2)),
        lambda adam, _: optim.chain(adam, optax.stateless(lambda _, params: params)),
        lambda adam, _: optim.chain(adam, adam),
        lambda adam, _: optim.chain(adam, optax.clip_by_global_norm(1.0), optim.masked(adam, False)),
    ],
    ids=["plain", "nested", "inner", "wrapped", "jitted", "eager", "replaced", "twice", "clipped"],
)
def test_a_later_link_that_changes_rounded_updates_is_refused(recipe, wrap):
    with pytest.raises(ValueError, match="a later link of this chain changes the updates"):
        in_step(lambda adam: wrap(adam, optax.scale(0.5)))(optim.adam(1e-3, **recipe), jnp.ones(4, BF16))


@RECIPES
def test_later_links_may_observe_freeze_or_serve_other_parameters(recipe):
    params = dict.fromkeys(("ours", "frozen", "other"), jnp.ones(4096, BF16))  # One array as all three.

    def only(*names):
        return {name: name in names for name in params}

    observer = optax.GradientTransformation(lambda _: 0.0, lambda updates, *_: (updates, optax.tree.norm(updates)))
    tx = optim.chain(
        optim.masked(optim.adam(2**-6, **recipe), only("ours", "frozen")),
        optax.masked(optax.set_to_zero(), only("frozen")),
        optax.masked(optax.sgd(0.5), only("other")),
        observer._replace(update=jax.jit(observer.update)),
    )
    new, _ = optim.step(tx, params, tx.init(params), params)
    means = {name: f64(x).mean() for name, x in new.items()}
    assert means == pytest.approx({"ours": 1 - 2**-6, "frozen": 1, "other": 0.5}, abs=1e-4)


@RECIPES
@pytest.mark.parametrize("wrap", [lambda tx: tx, lambda tx: optim.apply_if_finite(tx, 1)], ids=["alone", "skipping"])
def test_each_group_of_a_chain_may_have_an_adam_of_its_own(recipe, wrap):
    rates = {"a": 2**-6, "b": 2**-5, "c": 2**-4}
    params = dict.fromkeys(rates, jnp.ones(4096, BF16))
    links = (optim.masked(optim.adam(rates[own], **recipe), {name: name == own for name in rates}) for own in rates)
    tx = wrap(optim.chain(*links))
    new, _ = optim.step(tx, params, tx.init(params), params, loss_scale=8.0)
    assert {name: 1 - f64(x).mean() for name, x in new.items()} == pytest.approx(rates, abs=1e-4)
