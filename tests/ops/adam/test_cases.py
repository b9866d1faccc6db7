"""Inputs on which Adam is known to go wrong."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxkern import optim
from tests import support
from tests.support import BF16, F16, F32, assert_close, assert_same_bits, normal

# Thousands of steps are too many for the interpreter.
long_run = pytest.mark.parametrize("name", ["xla", pytest.param("mosaic", marks=pytest.mark.gpu)])


def run(tx, params, grads, steps):
    def one(_, carry):
        return optim.step(tx, grads, carry[1], carry[0])

    return jax.jit(lambda params: jax.lax.fori_loop(0, steps, one, (params, tx.init(params))))(params)


def test_eps_is_outside_the_bias_correction(backend):
    tx = optim.adam(1.0)
    np.testing.assert_allclose(tx.update(jnp.full(3, 1e-8), tx.init(jnp.zeros(3)))[0], -0.5, rtol=2e-6)


def test_eps_and_squares_survive_16_bits(backend):
    tx = optim.adam(1e-3, eps=1e-4)
    updates, _ = tx.update(jnp.array([0, 1e-3, 300], F16), tx.init(jnp.zeros(3, F16)))
    assert updates.dtype == F16
    np.testing.assert_allclose(updates, [0, -9.1e-4, -1e-3], rtol=2e-3)


def test_state_keeps_the_dtypes_that_init_gave(backend):
    tx, params = optim.adamw(1e-3), jnp.ones(5, BF16)
    state = tx.init(params)
    types = jax.tree.map(jax.typeof, (params, state))
    assert jax.tree.map(jax.typeof, optim.step(tx, jnp.ones(5), state, params)) == types
    assert jax.tree.map(jax.typeof, tx.update(jnp.ones(5), state, params)[1]) == types[1]


@pytest.mark.parametrize("bad", [[1, np.nan, np.inf], [1, 1, -np.inf]])
def test_a_non_finite_step_is_skipped(backend, bad):
    tx = optim.adamw(optax.linear_schedule(1e-3, 0, 10), skip_nonfinite=True, master_weights=True)
    params = {"a": jnp.ones(3), "b": jnp.ones(3, BF16)}
    step = jax.jit(functools.partial(optim.step, tx))
    params, state = step(params, tx.init(params), params)
    grads = params | {"a": jnp.array(bad, F32)}
    new_params, new_state = step(grads, state, params)
    assert_same_bits((new_params, new_state[:-1], new_state[-1].master), (params, state[:-1], state[-1].master))
    assert (state[-1].skipped_steps, optax.tree.get(new_state, "skipped_steps")) == (0, 1)
    tx = optim.adamw(1e-3, skip_nonfinite=True)
    assert not any(np.any(update) for update in tx.update(grads, tx.init(params), params)[0].values())


def test_trees_with_holes(backend):
    params = {"none": None, "empty": jnp.ones((0, 3)), "scalar": jnp.float32(2), "frozen": jnp.ones(2), "nest": {}}
    tx = optim.adam(1e-3)
    new, state = optim.step(tx, params | {"frozen": None}, tx.init(params), params)
    assert_close(new, params | {"scalar": 1.999})
    assert jax.tree.structure(state) == jax.tree.structure(tx.init(params))

    nothing = optax.masked(optim.adamw(1e-3), jax.tree.map(lambda _: False, params))
    updates, state = nothing.update(params, nothing.init(params), params)
    assert_same_bits(updates, params)
    assert optax.tree.get(state, "count") == 1


def test_fresh_state_can_be_donated(backend):
    tx, params = optim.adamw(1e-3, master_weights=True), [jnp.ones(8), jnp.ones(8, BF16)]
    step = jax.jit(functools.partial(optim.step, tx), donate_argnums=(1, 2))
    params, _ = step([jnp.ones(8)] * 2, tx.init(params), params)
    np.testing.assert_allclose(params[0], 0.999, rtol=1e-6)


def test_leaves_in_different_launches_see_the_same_step(backend):
    tx = optim.adamw(
        1e-3, weight_decay=1e-30, mask=[True, False]
    )  # The mask splits them; the decay is too small to show.
    (a, b), _ = run(tx, [normal(0, 100)] * 2, [normal(1, 100)] * 2, 3)
    assert_same_bits(a, b)


@pytest.mark.parametrize("count", [200, 1000])
def test_equal_leaves_compile_one_kernel(count):
    tx, params = optim.adamw(1e-3), [jax.ShapeDtypeStruct((16384,), F32)] * count
    text = support.cuda_text(functools.partial(optim.step, tx), params, jax.eval_shape(tx.init, params), params)
    assert len(support.kernel_hashes(text)) == 1


@pytest.mark.parametrize(("rows", "launches"), [(64, 1), (4096, 4)])
def test_no_launch_has_most_of_a_large_tree(rows, launches):
    tx, params = optim.adam(0.1), [jax.ShapeDtypeStruct((rows, 4096), F32)] * 8
    text = support.cuda_text(functools.partial(optim.step, tx), params, jax.eval_shape(tx.init, params), params)
    assert text.count("call @bind") == launches


@pytest.mark.gpu
def test_many_leaves_of_many_sizes_update_in_place():
    sizes = [*range(1, 190), 511, 1023, 1024, 1025, 4096, 10**6 + 1]
    tx = optim.adamw(1e-3, weight_decay=0.1, max_grad_norm=1e9, backend="mosaic")
    params, grads = ([normal(seed + n, n) for n in sizes] for seed in (0, 1))
    state = jax.jit(tx.init)(params)
    compiled = jax.jit(functools.partial(optim.step, tx), donate_argnums=(1, 2)).lower(grads, state, params).compile()
    new, state = compiled(grads, state, jax.device_put(params))
    want = [support.adam_oracle(*support.f64((p, g)), 0, 0, 1, decay=0.1) for p, g in zip(params, grads, strict=True)]
    assert_close(list(zip(new, state[0].mu, state[0].nu, strict=True)), want)
    assert_close(state[-1].grad_norm, np.linalg.norm(support.f64(np.concatenate(grads))))
    assert compiled.as_text().count('"mosaic_gpu_v2"') == 4
    assert compiled.memory_analysis().alias_size_in_bytes >= 3 * 4 * sum(sizes)


@pytest.mark.gpu
def test_stepping_a_slice_of_an_array():
    tx = optim.adam(1e-3, backend="mosaic")

    @jax.jit
    def step_second_half(params):
        half = params[1024:]
        return params.at[1024:].set(optim.step(tx, jnp.ones(1024), tx.init(half), half)[0])

    np.testing.assert_allclose(step_second_half(jnp.ones(2048)), np.repeat([1, 0.999], 1024), rtol=1e-6)
