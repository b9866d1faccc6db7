"""A step with a loss scale equals the step on unscaled gradients, whatever the transformation."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxkern.nnx
from jaxkern import optim
from tests.ops.adam.test_optax import tree
from tests.optim.test_wrappers import MASK, WRAPPERS, adamw, assert_same_run, groups
from tests.support import BF16, F16, F32, f64

SCALES = (1024.0, 8.0, 2.0**15, 64.0)  # They change within a batch of `MultiSteps`.
CLIP, SGD = optax.clip_by_global_norm(1.0), optax.sgd(0.1, momentum=0.5)
TRANSFORMATIONS = {
    "a clipping link": lambda: optim.chain(CLIP, adamw(optim, max_grad_norm=0.5)),
    "other links": lambda: optim.chain(optax.add_decayed_weights(0.5), optax.clip(0.5), adamw(optim), optax.ema(0.5)),
    "optax's chain": lambda: optax.chain(CLIP, adamw(optim)),
    "optax's groups": lambda: groups(optax, adamw(optim)),
    "optax's MultiSteps": lambda: optim.masked(optax.MultiSteps(adamw(optim), 2), MASK),
    "optax's MultiSteps as a pair": lambda: optax.MultiSteps(adamw(optim), 2).gradient_transformation(),
    "no Adam of ours": lambda: SGD,
    "a link that takes no extra arguments": lambda: optax.scale(-0.1),
    "our MultiSteps alone": lambda: optim.MultiSteps(SGD, 2, should_skip_update_fn=optax.skip_not_finite),
    **{f"our {name}": wrap(optim, functools.partial(adamw, optim)) for name, wrap in WRAPPERS.items()},
}


def trained(tx, dtype, scales):
    params, step = tree(0, dtype), jax.jit(functools.partial(optim.step, tx))
    state = tx.init(params)
    for i, scale in enumerate(scales):
        params, state = step(optax.tree.scale(scale or 1, tree(10 + i, dtype)), state, params, loss_scale=scale)
    return params, state


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_it_is_as_with_unscaled_gradients(name):
    make = TRANSFORMATIONS[name]
    tx = make(0.1) if name[4:] in WRAPPERS else make()
    assert_same_run(trained(tx, F32, SCALES), trained(tx, F32, [None] * len(SCALES)))


@pytest.mark.parametrize(
    "wrap", [lambda tx: tx, lambda tx: optax.apply_if_finite(tx, 1), lambda tx: optim.MultiSteps(tx, 1)]
)
def test_float16_gradients_do_not_underflow_and_the_state_keeps_its_dtypes(wrap):
    tx, params = wrap(optax.chain(optax.scale(2.0**20), optax.sgd(1.0, momentum=0.5))), jnp.zeros(2, F16)
    new, state = optim.step(tx, jnp.full(2, 2**-15, F16), tx.init(params), params, loss_scale=2**15)
    assert (new == -(2**-10)).all()
    assert jax.tree.map(jax.typeof, (new, state)) == jax.tree.map(jax.typeof, (params, tx.init(params)))


@pytest.mark.parametrize("dtype", [F32, BF16, F16])
@pytest.mark.parametrize("name", ["clip", "inject", "finite"])
def test_the_kernels_read_the_gradients_as_they_come(name, dtype):
    tx, params = WRAPPERS[name](optim, functools.partial(adamw, optim))(0.1), jnp.ones(777, dtype)
    state = tx.init(params)

    def passes(**extra_args):
        jaxpr = jax.make_jaxpr(functools.partial(optim.step, tx, **extra_args))(params, state, params)
        return [eqn.primitive.name for eqn in jaxpr.eqns if any(var.aval.shape == (777,) for var in eqn.outvars)]

    assert passes(loss_scale=1024) == passes() and len(passes()) == 1


def test_holes_and_a_link_that_runs_only_eagerly():
    seen = []
    link = optax.stateless(lambda updates, _: seen.append(np.asarray(updates[0]).tolist()) or updates)
    tx, params = optim.chain(link, optim.adam(0.5)), [jnp.ones(1), jnp.ones(1)]
    new, _ = optim.step(tx, [jnp.ones(1), None], tx.init(params), params, loss_scale=8)
    np.testing.assert_allclose(new, [[0.5], [1]], rtol=1e-6)
    assert seen == [[1 / 8]]


def test_nnxs_optimizer_unscales_for_any_transformation():
    model = nnx.Linear(2, 2, use_bias=False, kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
    optimizer = jaxkern.nnx.Optimizer(model, optax.sgd(2.0**-30), wrt=nnx.Param)
    updates = optimizer.update(model, nnx.state(model), loss_scale=1024)
    assert (f64(updates["kernel"]) == -(2.0**-40)).all()  # As in flax, the updates themselves, not the change.


def test_a_batch_that_0_3_0_saved_halfway_goes_on_after_the_changelogs_step():
    tx, params, scale = optim.MultiSteps(optax.sgd(1.0), 2), jnp.zeros(2), 1024
    state = tx.init(params)._replace(mini_step=jnp.int32(1), acc_grads=jnp.full(2, 3.0 * scale))
    state = state._replace(acc_grads=optax.tree.scale(1 / scale, state.acc_grads))
    assert (optim.step(tx, jnp.full(2, 1.0 * scale), state, params, loss_scale=scale)[0] == -2).all()
