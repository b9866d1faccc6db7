"""16-bit parameters and moments: what would underflow, stall or round away."""

import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import serialization

import jaxkern.linen
from jaxkern import optim
from tests.support import BF16, F16, F32, assert_same_bits

RECIPES = pytest.mark.parametrize(
    "recipe", [{"master_weights": True, "nu_dtype": F32}, {"stochastic_rounding": True}], ids=["master", "stochastic"]
)


def steps(tx, params, gradients, state=None):
    """Takes a step for each number in `gradients`."""

    def one(carry, g):
        return optim.step(tx, jnp.full_like(params, g), carry[1], carry[0]), None

    return jax.lax.scan(one, (params, tx.init(params) if state is None else state), jnp.array(gradients))[0]


@pytest.mark.parametrize("options", [{}, {"master_weights": True}], ids=str)
def test_the_second_moment_of_float16_parameters_does_not_underflow(backend, options):
    params, state = steps(optim.adam(1e-3, **options), jnp.zeros(4, F16), [1e-3, 0])
    np.testing.assert_allclose(params, -0.00167, rtol=2e-3)
    assert state[0].nu.dtype == F32


@pytest.mark.parametrize("library", ["flax", "orbax"])
def test_saved_float16_moments_load_and_do_not_explode(backend, library, tmp_path):
    tx, params = optim.adam(1e-3), jnp.full(4, -1e-3, F16)
    saved = (optax.ScaleByAdamState(jnp.int32(1), jnp.full(4, 1e-4, F16), jnp.zeros(4, F16)), optax.EmptyState())
    if library == "flax":  # Keeps the saved dtypes, where orbax casts to the template's.
        state = serialization.from_bytes(tx.init(params), serialization.to_bytes(saved))
    else:
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(tmp_path / "run", saved)
            checkpointer.wait_until_finished()
            state = checkpointer.restore(tmp_path / "run", tx.init(params))
    np.testing.assert_allclose(steps(tx, params, [0.0], state)[0], -0.00167, rtol=2e-3)


@pytest.mark.parametrize("gradient", [1e-3, 3e4])
def test_a_float16_second_moment_keeps_steps_at_their_size(gradient):
    with pytest.warns(UserWarning, match="stalls in float16"):
        params, _ = steps(optim.adam(1e-3, nu_dtype=F16), jnp.zeros(4), [gradient] * 200)
    np.testing.assert_allclose(params, -0.2, rtol=0.05)  # nu itself is subnormal, or overflows.


def test_a_float16_first_moment_decays_to_zero(backend):
    tx, params = optim.adam(1e-3), jnp.zeros(4, F16)
    _, state = steps(tx, params, [2e-6] + [0] * 5)
    assert not state[0].mu.any()


def test_a_loss_scale_with_a_float16_first_moment_warns():
    params = jnp.ones(4, F16)
    with pytest.warns(UserWarning, match="mu is float16.*mu_dtype"):
        optim.step(optim.adam(0.1), params, optim.adam(0.1).init(params), params, loss_scale=1024)


def test_init_warns_unless_a_recipe_keeps_bfloat16_from_stalling():
    params = [jnp.ones(2), jnp.ones(2, BF16)]
    for options in ({}, {"master_weights": True}):
        with pytest.warns(UserWarning, match="stalls in bfloat16.*master_weights.*stochastic_rounding"):
            optim.adam(1e-3, **options).init(params)
    with warnings.catch_warnings(action="error"):
        optim.adam(1e-3, master_weights=True, nu_dtype=F32).init(params)
        optim.adam(1e-3, stochastic_rounding=True).init(params)
        optim.adam(1e-3).init([jnp.ones(2), jnp.ones(2, F16)])


@RECIPES
@pytest.mark.parametrize(
    "wrap",
    [
        optim.chain,
        optax.chain,
        lambda adam, link: optax.named_chain(("adam", adam), ("link", link)),
        lambda adam, link: optax.chain(optim.chain(optax.clip(1.0), adam), optax.identity(), link),
        lambda adam, link: optax.chain(optax.apply_if_finite(adam, 1), link),
        lambda adam, _: optax.chain(adam, adam),
        lambda adam, _: optim.chain(adam, optim.scale_by_adam(nu_dtype=F32)),
    ],
    ids=["ours", "optax", "named", "nested", "wrapped", "twice", "one pass"],
)
def test_a_later_link_that_changes_the_updates_is_refused(recipe, wrap):
    tx = wrap(optim.adamw(1e-3, weight_decay=0, **recipe), optax.scale(0.5))
    with pytest.raises(ValueError, match="a later link of this chain changes the updates"):
        steps(tx, jnp.ones(4, BF16), [1.0] * 100)


@RECIPES
def test_later_links_may_observe_freeze_or_serve_other_parameters(recipe):
    params = {name: jnp.ones(4096, BF16) for name in ("ours", "frozen", "other")}

    def only(*names):
        return {name: name in names for name in params}

    observer = optax.GradientTransformation(lambda _: 0.0, lambda updates, *_: (updates, optax.tree.norm(updates)))
    tx = optim.chain(
        optax.masked(optim.adam(2**-6, **recipe), only("ours", "frozen")),
        optax.masked(optax.set_to_zero(), only("frozen")),
        optax.masked(optax.sgd(0.5), only("other")),
        observer,
    )
    new, _ = jax.jit(functools.partial(optim.step, tx))(params, tx.init(params), params)
    means = {name: x.astype(F32).mean() for name, x in new.items()}
    assert means == pytest.approx({"ours": 1 - 2**-6, "frozen": 1, "other": 0.5}, abs=1e-4)


@RECIPES
@pytest.mark.parametrize("loss_scale", [None, 8.0])
@pytest.mark.filterwarnings("error:links before Adam")
def test_each_group_of_a_chain_may_have_an_adam_of_its_own(recipe, loss_scale):
    rates = {"a": 2**-6, "b": 2**-5, "c": 2**-4}
    params = {name: jnp.ones(4096, BF16) for name in rates}
    tx = optim.chain(
        *(optax.masked(optim.adam(rates[own], **recipe), {name: name == own for name in rates}) for own in rates)
    )
    new, _ = jax.jit(functools.partial(optim.step, tx, loss_scale=loss_scale))(params, tx.init(params), params)
    assert {name: 1 - x.astype(F32).mean() for name, x in new.items()} == pytest.approx(rates, abs=1e-4)


@pytest.mark.parametrize("dtype", [BF16, F16])
@pytest.mark.parametrize("wrap", [lambda tx: tx, optax.chain], ids=["step", "update"])
def test_master_weights_follow_replaced_parameters(backend, wrap, dtype):
    tx = wrap(optim.adam(1e-5, master_weights=True, mu_dtype=F32, nu_dtype=F32))
    state = jaxkern.linen.TrainState.create(apply_fn=None, params={"w": jnp.ones(2, dtype)}, tx=tx)
    step = jax.jit(lambda state: state.apply_gradients(grads={"w": jnp.ones(2, dtype)}))
    other = {"w": jnp.array([1, 3], dtype)}
    state = step(step(state).replace(params=other))
    assert_same_bits(state.params, other)
    np.testing.assert_allclose(optax.tree.get(state.opt_state, "master")["w"], [1 - 2e-5, 3 - 1e-5], rtol=2e-7)


def test_injected_betas_that_round_to_one_name_the_way_out():
    params = jnp.ones(2, BF16)
    tx = optax.inject_hyperparams(optim.adamw)(1e-3, stochastic_rounding=True)
    with pytest.raises(ValueError, match=r"b2 must be in \[0, 1\).*hyperparam_dtype"):
        tx.init(params)
    with pytest.warns(UserWarning, match="b2 is bfloat16.*hyperparam_dtype"):  # Traced, its value is unknown.
        jax.jit(tx.init)(params)
    tx = optax.inject_hyperparams(optim.adamw, hyperparam_dtype=F32)(0.5, stochastic_rounding=True, weight_decay=0)
    np.testing.assert_allclose(steps(tx, params, [1.0])[0].astype(F32), 0.5, rtol=1e-2)


@RECIPES
@pytest.mark.parametrize(
    "wrap",
    [
        lambda tx: optax.apply_if_finite(tx, 1),
        lambda tx: optax.conditionally_mask(tx, lambda step: step == 0),
        lambda tx: optax.conditionally_transform(tx, lambda step: step == 0),
    ],
    ids=["apply_if_finite", "conditionally_mask", "conditionally_transform"],
)
def test_conditional_wrappers_take_float32_gradients(recipe, wrap):
    params, grads = jnp.ones(256, BF16), jnp.linspace(-1, 1, 256)
    adam = optim.adam(0.01, **recipe)
    wrapped, plain = (optim.step(tx, grads, tx.init(params), params)[0] for tx in (wrap(adam), adam))
    assert (wrapped != params).all()
    assert_same_bits(wrapped, plain)
