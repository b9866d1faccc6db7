"""16-bit parameters and moments: what would underflow, stall or round away."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import serialization

import jaxkern.linen
from jaxkern import optim
from jaxkern._core import rounding
from tests.ops.adam.test_cases import long_run, run
from tests.ops.adam.test_optax import two_passes
from tests.support import BF16, F16, F32, assert_same_bits, cuda_kernels, f64, normal


def steps(tx, params, gradients, state=None, step=optim.step):
    """Takes a step for each number in `gradients`."""

    def one(carry, g):
        return step(tx, jnp.full_like(params, g), carry[1], carry[0]), None

    return jax.lax.scan(one, (params, tx.init(params) if state is None else state), jnp.array(gradients))[0]


@pytest.mark.parametrize(
    ("dtype", "x"), [(BF16, 1.001), (BF16, -3e-30), (F16, -1.0001), (F16, 2e-7), (F16, -1e-8), (F16, 6.102e-5)]
)
def test_rounding_picks_a_neighbour_without_bias(dtype, x):
    bits = jnp.arange(2**16, dtype=jnp.uint32) << 16
    rounded = f64(rounding.round_stochastically(dtype, jnp.full(bits.shape, x, F32), bits))
    low, high = np.unique(rounded)
    assert low < x < high and np.nextafter(np.array(low, dtype), np.array(np.inf, dtype)) == high
    assert rounded.mean() == pytest.approx(x, abs=(high - low) * 2**-12)


@pytest.mark.parametrize("dtype", [BF16, F16])
def test_rounding_leaves_every_number_of_the_dtype_as_it_is(dtype):
    every = np.arange(2**16, dtype=np.uint16).view(dtype).astype(F32)
    every = every[~(abs(every) < np.finfo(F32).tiny)]  # A CPU flushes float32's subnormals to zero.
    rounded = rounding.round_stochastically(dtype, jnp.asarray(every, F32), jnp.uint32(2**32 - 1))
    np.testing.assert_array_equal(f64(rounded), every)


@long_run
@pytest.mark.parametrize("step", [optim.step, two_passes])
@pytest.mark.parametrize("make", [functools.partial(optim.adamw, 1e-3), optim.scale_by_adam], ids=["adamw", "scale"])
def test_the_second_moment_rises_and_decays_by_default(name, step, make):
    tx = make(backend=name)
    params, state = steps(tx, jnp.zeros(4096, BF16), [1.0] * 5000, step=step)
    assert f64(optax.tree.get(state, "nu")).mean() == pytest.approx(0.993, abs=2e-3)
    _, state = steps(tx, params, [100.0] + [0.0] * 2000, state, step)
    assert f64(optax.tree.get(state, "nu")).mean() == pytest.approx(10.992 * 0.999**2000, rel=1e-2)


@long_run
@pytest.mark.parametrize("dtype", [BF16, F16])
@pytest.mark.parametrize("options", [{}, {"master_weights": True}, {"stochastic_rounding": True}], ids=str)
def test_weight_decay_is_not_rounded_away(name, dtype, options):
    tx = optim.adamw(1e-3, weight_decay=0.01, backend=name, **options)
    params, state = run(tx, jnp.ones(4096, dtype), jnp.zeros(4096, dtype), 1000)
    if "master_weights" in options:
        assert_same_bits(params, state[-1].master.astype(dtype))
        params = state[-1].master
    assert f64(params).mean() == pytest.approx(0.990, abs=3e-4)


@pytest.mark.parametrize("options", [{}, {"master_weights": True}, {"nu_dtype": F16}, {"moment_bits": 8}], ids=str)
def test_the_kernel_lowers_for_cuda(options):
    tx, params = optim.adamw(0.1, **options), [jax.ShapeDtypeStruct((4096,), dtype) for dtype in (BF16, F16)]
    kernels = cuda_kernels(functools.partial(optim.step, tx), params, jax.eval_shape(tx.init, params), params)
    assert set(kernels) == {"adam_8_bits" if "moment_bits" in options else "adam"}


def test_false_rounds_to_nearest(backend):
    params, state = steps(optim.adamw(1e-4, stochastic_rounding=False), jnp.ones(512, BF16), [0.3] * 3)
    assert (params == 1).all() and len(np.unique(f64(state[0].nu))) == len(np.unique(f64(state[0].mu))) == 1


@long_run
@pytest.mark.parametrize("mu_dtype", [None, F16])
@pytest.mark.parametrize("wrap", [lambda tx: tx, optax.chain], ids=["one pass", "inside optax"])
def test_the_first_moment_of_float16_parameters_does_not_underflow(name, wrap, mu_dtype):
    tx = wrap(optim.adam(1e-2, mu_dtype=mu_dtype, backend=name))
    params, _ = steps(
        tx, jnp.zeros(4096, F16), [2e-7 * 2**15] * 50, step=functools.partial(optim.step, loss_scale=2**15)
    )
    assert f64(params).mean() == pytest.approx(-0.476, rel=1e-2)


@pytest.mark.parametrize(("dtype", "size"), [(BF16, 4), (F16, 6)])
def test_the_default_state_has_optaxs_structure_and_no_more_bytes_than_it_had(dtype, size):
    params, tx = jnp.ones(1000, dtype), optim.adamw(0.1)
    updates, state = tx.update(params, tx.init(params), params)
    assert jax.tree.structure(state) == jax.tree.structure(optax.adamw(0.1).init(params)) and updates.dtype == dtype
    assert state[0].mu.nbytes + state[0].nu.nbytes == 1000 * size


@pytest.mark.parametrize("options", [{}, {"master_weights": True}], ids=str)
def test_the_second_moment_of_float16_parameters_does_not_underflow(backend, options):
    params, state = steps(optim.adam(1e-3, **options), jnp.zeros(512, F16), [1e-3, 0])
    assert f64(params).mean() == pytest.approx(-0.00167, rel=2e-3)
    assert state[0].nu.dtype == F32


@pytest.mark.parametrize("step", [optim.step, two_passes])
@pytest.mark.parametrize("library", ["flax", "orbax"])
def test_saved_float16_moments_load_and_do_not_explode(backend, library, step, tmp_path):
    tx, params = optim.adam(1e-3), jnp.full(4, -1e-3, F16)
    saved = (optax.ScaleByAdamState(jnp.int32(1), jnp.full(4, 1e-4, F16), jnp.zeros(4, F16)), optax.EmptyState())
    if library == "flax":  # Keeps the saved dtypes, where orbax casts to the template's.
        state = serialization.from_bytes(tx.init(params), serialization.to_bytes(saved))
    else:
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(tmp_path / "run", saved)
            checkpointer.wait_until_finished()
            state = checkpointer.restore(tmp_path / "run", tx.init(params))
    np.testing.assert_allclose(steps(tx, params, [0.0], state, step)[0], -0.00167, rtol=2e-3)


@pytest.mark.parametrize("stochastic_rounding", [None, False])
@pytest.mark.parametrize("gradient", [1e-3, 3e4])
def test_a_float16_second_moment_keeps_steps_at_their_size(gradient, stochastic_rounding):
    tx = optim.adam(1e-3, nu_dtype=F16, stochastic_rounding=stochastic_rounding)
    params, _ = steps(tx, jnp.zeros(512), [gradient] * 200)
    assert params.mean() == pytest.approx(-0.2, rel=0.05)  # nu itself is subnormal, or overflows.


def test_a_float16_first_moment_that_is_rounded_to_nearest_decays_to_zero(backend):
    _, state = steps(optim.adam(1e-3, mu_dtype=F16, stochastic_rounding=False), jnp.zeros(4, F16), [2e-6] + [0] * 5)
    assert not state[0].mu.any()


@pytest.mark.parametrize("wrap", [lambda tx: tx, optax.chain], ids=["one pass", "inside optax"])
def test_derivatives_pass_through_the_rounding(backend, wrap):
    tx = wrap(optim.adam(0.5, eps=1.0))

    def total(gradients, params):
        params, state = optim.step(tx, gradients, tx.init(params), params)
        return optim.step(tx, jnp.zeros_like(params), state, params)[0].astype(F32).sum()

    args = jnp.abs(normal(0, 64)), jnp.ones(64)
    got, want = (jax.jit(jax.grad(total, (0, 1)))(*optax.tree.cast(args, dtype)) for dtype in (BF16, F32))
    np.testing.assert_allclose(f64(got), want, rtol=0.1)


@pytest.mark.parametrize("dtype", [BF16, F16])
@pytest.mark.parametrize("wrap", [lambda tx: tx, lambda tx: optim.chain(tx, optax.identity())], ids=["last", "earlier"])
def test_master_weights_follow_replaced_parameters(backend, wrap, dtype):
    tx = wrap(optim.adam(1e-5, master_weights=True, mu_dtype=F32, nu_dtype=F32))
    state = jaxkern.linen.TrainState.create(apply_fn=None, params={"w": jnp.ones(2, dtype)}, tx=tx)
    step = jax.jit(lambda state: state.apply_gradients(grads={"w": jnp.ones(2, dtype)}))
    other = {"w": jnp.array([1, 3], dtype)}
    state = step(step(state).replace(params=other))
    assert_same_bits(state.params, other)
    np.testing.assert_allclose(optax.tree.get(state.opt_state, "master")["w"], [1 - 2e-5, 3 - 1e-5], rtol=2e-7)


@pytest.mark.parametrize("dtype", [BF16, F16])
@pytest.mark.parametrize("library", [optim, optax])
def test_injected_hyperparameters_survive_16_bits(library, dtype):
    """optax's wrapper casts them: b2 becomes 1 in bfloat16, and eps 0 in float16."""
    tx, params = library.inject_hyperparams(optim.adam)(2**-6), jnp.zeros((512, 2), dtype)
    state = jax.jit(tx.init)(params)
    for _ in range(3):
        params, state = jax.jit(functools.partial(optim.step, tx))(
            jnp.zeros_like(params).at[:, 0].set(1), state, params
        )
    np.testing.assert_allclose(f64(params).mean(0), [-3 / 64, 0], rtol=1e-2)
    assert state.hyperparams["b2"].dtype == (F32 if library is optim else dtype)


def test_a_constant_beta_that_rounds_to_one_names_the_way_out():
    with pytest.raises(ValueError, match=r"b2 must be in \[0, 1\).*hyperparam_dtype"):
        optax.inject_hyperparams(optim.adamw)(1e-3).init(jnp.ones(2, BF16))


def test_saved_16_bit_hyperparameters_keep_their_dtype():
    params = jnp.ones(2, BF16)
    saved, tx = (lib.inject_hyperparams(optim.adam)(lambda _: 0.5, b2=0.75) for lib in (optax, optim))
    assert (steps(tx, params, [1.0], saved.init(params))[0] == 0.5).all()
