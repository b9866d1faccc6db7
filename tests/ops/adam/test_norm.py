"""The gradients' norm, for clipping and for skipping bad steps."""

import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxkern import optim
from tests.support import BF16, F32, assert_close

CLIPPED = {
    "option": optim.adam(1e-3, max_grad_norm=1.0),
    "chain": optim.chain(optax.clip_by_global_norm(1.0), optim.adam(1e-3)),
    "update": optax.chain(optim.chain(optax.clip_by_global_norm(1.0), optim.adam(1e-3))),
}
every_way_to_clip = pytest.mark.parametrize("tx", CLIPPED.values(), ids=CLIPPED)


def first_step(tx, grads, **extra_args):
    params = jnp.zeros_like(grads, F32)
    return optim.step(tx, grads, tx.init(params), params, **extra_args)


@every_way_to_clip
@pytest.mark.parametrize("dtype", [F32, BF16])
def test_squares_that_overflow_still_clip(backend, tx, dtype):
    unit = 2.0**63
    _, state = first_step(tx, jnp.array([3 * unit, 4 * unit], dtype))
    assert_close(optax.tree.get(state, "mu"), np.array([0.06, 0.08]))
    assert optax.tree.get(state, "grad_norm", 5 * unit) == pytest.approx(5 * unit, rel=1e-6)


@pytest.mark.parametrize("large", [1e20, 3e38])
def test_a_huge_gradient_under_an_infinite_limit_gives_no_nan(backend, large):
    tx, grads = optim.adam(1e-3, max_grad_norm=np.inf), jnp.array([large, large, 1])
    params, state = first_step(tx, grads)
    assert optax.tree.get(state, "grad_norm") == pytest.approx(min(large * 2**0.5, float(np.finfo(F32).max)), rel=1e-6)
    params, _ = optim.step(tx, jnp.ones(3), state, params)
    assert np.isfinite(params).all() and params[2] == pytest.approx(-2e-3, rel=1e-5)


@every_way_to_clip
def test_a_step_at_zero_gradient_has_finite_derivatives(backend, tx):
    assert np.isfinite(jax.jit(jax.grad(lambda g: first_step(tx, g)[0].sum()))(jnp.zeros(2))).all()


@pytest.mark.parametrize("chain", [optim.chain, optax.chain])
def test_clipping_scaled_gradients_warns(chain):
    tx, grads = chain(optax.clip_by_global_norm(1.0), optim.adamw(1e-3)), jnp.array([0.3, 0.4]) * 1024
    with pytest.warns(UserWarning, match="still multiplied by loss_scale.*max_grad_norm"):
        _, state = first_step(tx, grads, loss_scale=1024)
    assert_close(optax.tree.get(state, "mu"), np.array([0.06, 0.08]) / 1024)
    with warnings.catch_warnings(action="error"):
        first_step(tx, grads)
        first_step(chain(optax.identity(), optim.adamw(1e-3, max_grad_norm=1.0)), grads, loss_scale=1024)


def test_a_loss_scale_with_frozen_parameters_and_an_eager_link():
    seen = []
    link = optax.stateless(lambda updates, _: seen.append(np.asarray(updates[0]).tolist()) or updates)
    tx, params = optim.chain(link, optim.adam(0.5)), [jnp.ones(1), jnp.ones(1)]
    assert_close(
        optim.step(tx, [jnp.ones(1), None], tx.init(params), params, loss_scale=8)[0], [np.full(1, 0.5), np.ones(1)]
    )
    assert seen == [[1]]


def in_shard_map(tx, grads, **options):
    """One step on parameters "split", in four shards, and "whole", which is replicated."""
    mesh = jax.make_mesh((4,), ("a",), devices=jax.devices("cpu"), axis_types=(jax.sharding.AxisType.Auto,))
    params = jax.tree.map(jnp.zeros_like, grads)
    args = grads, tx.init(params), params
    specs = jax.tree.map(lambda x: jax.P("a") if x.shape == (4,) else jax.P(), args)
    step = functools.partial(optim.step, tx)
    return jax.jit(jax.shard_map(step, mesh=mesh, in_specs=specs, out_specs=specs[:0:-1], **options))(*args)


@every_way_to_clip
def test_inside_shard_map_the_norm_is_that_of_all_shards(tx):
    _, state = in_shard_map(tx, {"split": jnp.array([1.0, 2, 2, 0]), "whole": jnp.array([4.0])})
    assert_close(optax.tree.get(state, "mu"), {"split": np.array([1, 2, 2, 0]) / 50, "whole": np.array([0.08])})


def test_inside_shard_map_every_shard_skips():
    tx, grads = optim.adam(1e-3, skip_nonfinite=True), {"split": jnp.array([np.nan, 1, 1, 1]), "whole": jnp.ones(1)}
    params, state = in_shard_map(tx, grads)
    assert not any(x.any() for x in params.values()) and state[-1].skipped_steps == 1
    with pytest.warns(UserWarning, match="each device takes the norm of its own gradients.*check_vma=True"):
        in_shard_map(tx, grads, check_vma=False)
