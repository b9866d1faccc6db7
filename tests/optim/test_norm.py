"""The gradients' norm, for clipping and for skipping bad steps."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxkern import optim
from tests.support import BF16, F32, assert_close, make_mesh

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


def test_scalars_of_several_dtypes_do_not_overflow(backend):
    tx, grads = CLIPPED["option"], [jnp.asarray(3 * 2.0**70, F32), jnp.asarray(4 * 2.0**70, BF16)]
    _, state = jax.jit(functools.partial(optim.step, tx))(grads, tx.init(grads), grads)
    assert state[-1].grad_norm == 5 * 2.0**70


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


def in_shard_map(tx, grads, check_vma):
    """One step on a 2 x 2 mesh. Each parameter is named after the axes that split it."""
    params = jax.tree.map(jnp.zeros_like, grads)
    args = grads, tx.init(params), params
    specs = jax.tree.map_with_path(lambda path, x: jax.P(*[tuple(path[-1].key) or None]) if x.ndim else jax.P(), args)
    mesh = make_mesh(*[jax.sharding.AxisType.Auto] * 2)
    each = jax.shard_map(mesh=mesh, in_specs=specs, out_specs=specs[:0:-1], check_vma=check_vma)
    return jax.jit(each(functools.partial(optim.step, tx)))(*args)


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("unit", [1, 2.0**70])
def test_max_grad_norm_counts_every_shard_and_no_copy(check_vma, unit):
    grads = {
        "ab": np.float32([1, -1, 1, 1]),
        "a": np.float32([1, 2, 2, 1]),
        "b": np.float32([0, 2]),
        "": np.float32([4]),
    }
    norm = 34**0.5
    _, state = in_shard_map(CLIPPED["option"], optax.tree.scale(unit, grads), check_vma)
    assert_close((state[0].mu, state[-1].grad_norm), (optax.tree.scale(0.1 / norm, grads), np.array(norm * unit)))


def test_max_grad_norm_does_not_take_one_devices_norm_from_a_link():
    tx = optim.chain(optax.clip_by_global_norm(100.0), CLIPPED["option"])
    _, state = in_shard_map(tx, {"ab": jnp.array([1.0, 2, 2, 4])}, check_vma=False)
    assert optax.tree.get(state, "grad_norm") == 5


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_inside_shard_map_every_shard_skips(check_vma, bad):
    grads = {"ab": jnp.array([1, 1, bad, 1]), "": jnp.ones(1)}
    params, state = in_shard_map(optim.adam(1e-3, skip_nonfinite=True), grads, check_vma)
    assert not any(x.any() for x in params.values())
    assert [shard.data for shard in state[-1].skipped_steps.addressable_shards] == [1] * 4


def test_under_pmap_copies_count_once_and_all_skip():
    tx = optim.adam(1e-3, skip_nonfinite=True, max_grad_norm=1.0)
    step, grads = jax.pmap(functools.partial(first_step, tx), backend="cpu"), np.tile(np.float32([3, 4]), (4, 1))
    grads[1] *= 1 + 2**-22  # As a sum in another order would leave it.
    np.testing.assert_allclose(step(grads)[1][-1].grad_norm, 5, rtol=1e-6)
    grads[2, 0] = np.nan
    params, state = step(grads)
    assert not params.any() and (state[-1].skipped_steps == 1).all()
