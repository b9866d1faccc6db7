"""Our Adam beside optax's, which runs in float64 to serve as the oracle."""

import copy
import functools

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from jax.sharding import AxisType, NamedSharding

from jaxkern import optim
from tests import support
from tests.support import BF16, F16, F32, assert_close, assert_same_bits, f64, normal

SCHEDULE = optax.linear_schedule(0.125, 0.0, 8)  # Exact in float32.


def tree(seed, dtype=F32):
    return {
        "dense": {"kernel": normal(seed, (40, 30), dtype), "bias": normal(seed + 1, 30, dtype)},
        "gain": normal(seed, (), dtype),
    }


def train(tx, params, state=None, steps=range(3), step=optim.step, cast=lambda x: x, **extra):
    state = tx.init(params) if state is None else state
    step = jax.jit(functools.partial(step, tx, **extra))
    for i in steps:
        params, state = step(cast(tree(10 + i)), state, params)
    return params, state


def two_passes(tx, grads, state, params, **extra):
    updates, state = tx.update(grads, state, params, **extra)
    return optax.apply_updates(params, updates), state


def oracle(tx):
    with jax.enable_x64():
        return f64(train(tx, f64(tree(0)), step=two_passes, cast=f64))


def floats(tree):
    return [x for x in jax.tree.leaves(tree) if support.is_float(x)]


DECAY = 0.125 if optax.__version__ == "0.2.6" else SCHEDULE  # That optax keeps a decay's schedule at step 0.
SETTINGS = {
    "scale_by_adam": lambda lib: lib.scale_by_adam(0.8, 0.9, 1e-3, 1e-4),
    "nesterov": lambda lib: lib.adam(0.1, nesterov=True),
    "no-memory": lambda lib: lib.adam(0.1, b1=0.0, b2=0.0),
    "schedules": lambda lib: lib.adamw(SCHEDULE, weight_decay=DECAY, mask={"dense": True, "gain": False}),
    "mask-function": lambda lib: lib.adamw(
        0.1, 0.9, 0.99, 1e-8, 0, None, 0.5, lambda p: jax.tree.map(lambda x: x.ndim > 1, p)
    ),
    "l2": lambda lib: lib.chain(optax.add_decayed_weights(0.5), lib.chain(lib.adam(0.1))),
    "clipped": lambda lib: lib.chain(optax.scale(2.0), optax.clip_by_global_norm(1.0), lib.adamw(0.1, eps=0.1)),
    "below-the-limit": lambda lib: lib.chain(optax.clip_by_global_norm(1e3), lib.adamw(0.1, eps=0.1)),
    "clipped-earlier": lambda lib: lib.chain(
        optax.clip_by_global_norm(1.0), lib.chain(optax.add_decayed_weights(0.5), lib.adam(0.1, eps=0.1))
    ),
}
WRAPPERS = {
    "chain": lambda lib: optax.chain(optax.clip(0.5), lib.scale_by_adam(), optax.scale(-0.1)),
    "masked": lambda lib: optax.masked(lib.adamw(0.1), {"dense": True, "gain": False}),
    "partition": lambda lib: optax.partition({"a": lib.adamw(0.1), "b": optax.sgd(0.1)}, {"dense": "a", "gain": "b"}),
    "MultiSteps": lambda lib: optax.MultiSteps(lib.adamw(0.1), 2).gradient_transformation(),
    "apply_if_finite": lambda lib: optax.apply_if_finite(lib.adamw(0.1), 2),
    "inject_hyperparams": lambda lib: optax.inject_hyperparams(lib.adamw)(SCHEDULE, b1=0.5, b2=0.75),
}


def assert_as_optax(make, step):
    got, want = train(make(optim), tree(0), step=step), oracle(make(optax))
    assert jax.tree.structure(got) == jax.tree.structure(want)
    assert_close(floats(got), floats(want))
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert support.is_float(a) or a == b


@pytest.mark.parametrize("name", SETTINGS)
def test_step_equals_optax(backend, name):
    assert_as_optax(SETTINGS[name], optim.step)


@pytest.mark.parametrize("name", WRAPPERS)
@pytest.mark.slow
def test_update_equals_optax_inside_its_wrappers(kernel, name):
    assert_as_optax(WRAPPERS[name], two_passes)


def test_injected_hyperparameters_change_without_recompiling():
    tx, params = optax.inject_hyperparams(optim.adam)(0.1), jnp.zeros(2)
    update = jax.jit(tx.update)
    for rate in (0.1, 0.2):
        state = tx.init(params)
        state.hyperparams["learning_rate"] = jnp.float32(rate)
        np.testing.assert_allclose(update(jnp.ones(2), state)[0], -rate, rtol=1e-6)
    assert update._cache_size() == 1


def test_a_run_can_switch_either_way():
    ours, theirs = (lib.adamw(SCHEDULE, mu_dtype=BF16, mask={"dense": True, "gain": False}) for lib in (optim, optax))
    assert_same_bits(ours.init(tree(0)), theirs.init(tree(0)))
    ours, theirs = SETTINGS["schedules"](optim), SETTINGS["schedules"](optax)
    state = train(ours, tree(0), steps=[0])
    state = train(theirs, *state, steps=[1], step=two_passes)
    assert_close(floats(train(ours, *state, steps=[2])), floats(oracle(theirs)), tolerance=1e-5)


def test_only_a_chain_that_ends_in_adam_takes_one_pass():
    def in_place_results(tx):
        params = jax.ShapeDtypeStruct((1 << 20,), F32)
        return support.cuda_kernels(functools.partial(optim.step, tx), params, jax.eval_shape(tx.init, params), params)

    assert in_place_results(optim.chain(optax.clip(1.0), optim.adamw(0.1))) == ["adam"]
    assert in_place_results(optim.chain(optim.adamw(0.1), optax.clip(1.0))) == []
    assert in_place_results(optim.chain(optax.clip_by_global_norm(1.0), optim.adamw(0.1))) == ["adam", "sum_of_squares"]


@pytest.mark.parametrize("limit", [1.0, 1e3])
def test_clipping_and_unscaling(backend, limit):
    tx = optim.adamw(0.1, eps=0.1, max_grad_norm=limit)
    params, state = train(tx, tree(0), cast=lambda g: jax.tree.map(lambda x: x * 1024, g), loss_scale=jnp.float32(1024))
    want = oracle(optax.chain(optax.clip_by_global_norm(limit), optax.adamw(0.1, eps=0.1)))
    assert_close(floats((params, state[0])), floats(want))
    norm = np.sqrt(sum(np.sum(x**2) for x in jax.tree.leaves(f64(tree(12)))))
    assert_close(optax.tree.get(state, "grad_norm"), norm)


@pytest.mark.parametrize("limit", [np.inf, np.float32(np.inf)], ids=["float", "numpy"])
def test_an_infinite_limit_gives_the_norm_and_does_not_clip(limit):
    params, state = train(optim.adam(0.1, eps=0.1, max_grad_norm=limit), tree(0))
    assert_close(params, train(optim.adam(0.1, eps=0.1), tree(0))[0])
    assert 1 < optax.tree.get(state, "grad_norm") < np.inf


def test_without_bias_correction(backend):
    tx = optim.scale_by_adam(bias_correction=False)
    assert_close(tx.update(jnp.ones(3), tx.init(jnp.ones(3)))[0], np.full(3, 0.1 / (np.sqrt(1e-3) + 1e-8)))


@pytest.mark.parametrize("options", [{}, {"master_weights": True}, {"stochastic_rounding": True, "seed": 3}], ids=str)
@pytest.mark.parametrize("dtype", [BF16, F16])
@pytest.mark.slow
def test_16_bit_steps_agree_on_every_path(kernel, options, dtype):
    def result(name, *later):
        params, state = train(
            optim.chain(optim.adamw(2**-7, backend=name, **options), *later), tree(0, dtype), steps=[0]
        )
        return params, state[0]

    one_pass = result(kernel)
    if options:
        assert_same_bits(result(kernel, optax.identity()), one_pass)
    for got, want in zip(floats(one_pass), floats(result("xla")), strict=True):
        assert got.dtype == F32 or np.mean(got != want) < 0.01  # The same noise: only ties may round apart.
        assert_close(got, want)


@pytest.mark.parametrize("wrap", [lambda tx: tx, optax.chain], ids=["one pass", "inside optax"])
def test_stochastic_rounding_depends_on_seed_step_and_leaf(wrap):
    def steps(seed):
        tx, params = wrap(optim.adam(2**-9, seed=seed)), [jnp.ones(512, BF16)] * 2
        first, state = optim.step(tx, params, tx.init(params), params)
        return np.array([*first, optim.step(tx, params, state, params)[0][0]], F32)

    draws = np.concatenate([steps(0), steps(1)])
    assert set(np.unique(draws)) == {1 - 2**-8, 1}
    assert np.abs(np.corrcoef(draws) - np.eye(6)).max() < 0.2
    np.testing.assert_array_equal(steps(0), draws[:3])


def test_complex_leaves_take_the_reference():
    params = [jnp.array([1 + 2j, -1j]), jnp.ones(2)]
    tx, stock = optim.adamw(0.1, max_grad_norm=1.0), optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(0.1))
    want = two_passes(stock, params, stock.init(params), params)[0]
    assert_close(optim.step(tx, params, tx.init(params), params)[0], want, tolerance=1e-5)
    kernels = support.cuda_kernels(functools.partial(optim.step, tx), params, tx.init(params), params)
    assert kernels == ["adam", "sum_of_squares"]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"master_weights": True, "max_grad_norm": 1.0, "skip_nonfinite": True},
        {"stochastic_rounding": True, "nu_dtype": F32},
    ],
    ids=["plain", "master", "stochastic"],
)
@pytest.mark.slow
def test_a_resumed_run_equals_an_unbroken_one(tmp_path, options):
    tx, params = optim.adamw(SCHEDULE, **options), jax.tree.map(jnp.asarray, tree(0, BF16))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "run", train(tx, params, steps=[0, 1]))
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "run", (params, tx.init(params)))
    assert_same_bits(train(tx, *restored, steps=[2, 3]), train(tx, params, steps=range(4)))


@pytest.mark.parametrize(
    ("kind", "name"), [(AxisType.Explicit, "interpret"), (AxisType.Explicit, "auto"), (AxisType.Auto, "auto")]
)
@pytest.mark.slow
def test_a_tree_of_mixed_shardings(kind, name):
    mesh = support.make_mesh(kind, kind)
    specs = {"dense": {"kernel": jax.P("a", "b"), "bias": jax.P("b")}, "gain": jax.P()}
    shardings = jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs)
    place = functools.partial(jax.device_put, device=shardings)
    params, state = train(optim.adamw(0.1, eps=0.1, max_grad_norm=1.0, backend=name), place(tree(0)), cast=place)
    want = oracle(optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(0.1, eps=0.1)))
    assert_close(floats((params, state[0])), floats(want))
    for each in (params, state[0].mu, state[0].nu):
        assert jax.tree.all(jax.tree.map(lambda x, s: x.sharding.is_equivalent_to(s, x.ndim), each, shardings))


@pytest.mark.parametrize("wrap", [lambda tx: tx, optax.chain], ids=["step", "update"])
@pytest.mark.parametrize("name", ["auto", "interpret", "xla"])
def test_moments_split_finer_than_their_parameters_stay_so(name, wrap):
    mesh = support.make_mesh(AxisType.Explicit, AxisType.Explicit)
    tx = wrap(optim.adamw(0.1, max_grad_norm=1.0, backend=name))
    params, grads = (jax.device_put(normal(i, (8, 4)), NamedSharding(mesh, jax.P())) for i in (0, 1))
    state = jax.tree.map(lambda x: jax.device_put(x, NamedSharding(mesh, jax.P(*"a"[: x.ndim]))), tx.init(params))

    @jax.jit
    def two_steps(grads, params, state):  # scan refuses a carry whose sharding changes.
        return jax.lax.scan(lambda old, _: (optim.step(tx, grads, old[1], old[0]), None), (params, state), length=2)[0]

    with jax.set_mesh(mesh):
        got = two_steps(grads, params, state)
    assert optax.tree.get(got[1], "mu").sharding.spec[0] == "a" and got[0].sharding.is_fully_replicated
    assert_close(floats(got), floats(two_steps(*jax.device_get((grads, params, state)))))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: cloudpickle.loads(cloudpickle.dumps(x))])
@pytest.mark.parametrize("name", ["scale_by_adam", "nesterov", "schedules", "clipped"])
def test_a_copy_steps_alike(clone, name):
    tx = SETTINGS[name](optim)
    assert_same_bits(train(clone(tx), tree(0), steps=[0]), train(tx, tree(0), steps=[0]))


@pytest.mark.parametrize("name", ["learning_rate", "weight_decay", "b1", "eps"])
def test_a_hyperparameter_may_be_an_array(name):
    options, params = {"learning_rate": 0.1, name: np.float32([0.25, 0.5, 0.75])}, [normal(0, (2, 3)), normal(1, 3)]
    ours, stock = optim.adamw(**options), optax.adamw(**options)
    want = two_passes(stock, params, stock.init(params), params)
    for step in (optim.step, two_passes):
        assert_close(floats(step(ours, params, ours.init(params), params)), floats(want), tolerance=2e-5)


@pytest.mark.parametrize("name", ["apply", "grads", "extra_args", "self"])
def test_an_extra_argument_may_have_any_name(name):
    seen = []
    link = optax.GradientTransformationExtraArgs(lambda _: (), lambda u, s, p, /, **kw: (seen.append(kw) or u, s))
    tx, params = optim.chain(link, optim.adam(0.5)), jnp.ones(2)
    np.testing.assert_allclose(tx.update(params, tx.init(params), params, **{name: 1})[0], -0.5, rtol=1e-6)
    assert seen == [{name: 1}]


def test_integers_beyond_32_bits():
    tx, params = optim.adam(0.5, max_grad_norm=2**40), jnp.ones(2)
    _, state = optim.step(tx, jnp.array([3.0, 4]) * 2.0**32, tx.init(params), params, loss_scale=2**32)
    assert state[-1].grad_norm == 5


@pytest.mark.slow
def test_a_step_with_every_option_exports_and_passes_jaxs_checks():
    options = {"max_grad_norm": 1.0, "skip_nonfinite": True, "stochastic_rounding": True, "b1": 0.0}
    tx, params = optim.adamw(SCHEDULE, **options), [jnp.ones((3, 2), BF16), jnp.ones(2)]

    def step(params):
        return optim.step(tx, params, tx.init(params), params)[0]

    specs = jax.export.symbolic_args_specs(params, ["n, 2", "2"])
    with support.checking_leaks():
        want = jax.jit(step)(params)
    assert_close(jax.export.export(jax.jit(step), platforms=["cpu", "cuda"])(specs).call(params), want)
    with jax.debug_nans(), jax.debug_infs(), jax.numpy_dtype_promotion("strict"):
        assert_close(step(params), want)


P = {"w": jnp.ones((2, 3))}
TX = optim.adamw(0.1)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: optim.adam(0.1, b1=1.0), ValueError, r"b1 must be in \[0, 1\); got 1.0"),
        (lambda: optim.adam(0.1, b2=-0.1), ValueError, r"b2 must be in \[0, 1\)"),
        (lambda: optim.adam(0.1, eps=-1), ValueError, "eps must be at least 0"),
        (lambda: optim.adam(0.1, max_grad_norm=0), ValueError, "max_grad_norm must be greater than 0"),
        (lambda: optim.adam(0.1, eps=np.nan), ValueError, "eps must be finite; got nan"),
        (lambda: optim.adam(np.nan), ValueError, "learning_rate must be finite"),
        (lambda: optim.adamw(0.1, weight_decay=np.inf), ValueError, "weight_decay must be finite"),
        (lambda: optim.adam(0.1, max_grad_norm=np.nan), ValueError, "max_grad_norm must be finite"),
        (lambda: optim.adam(0.1, bias_correction="no"), TypeError, "bias_correction must be True or False"),
        (lambda: optim.cpu_adamw(0.1, master_weights=F32), TypeError, "master_weights must be True or False"),
        (lambda: optim.adam(0.1, stochastic_rounding=True, seed=jax.random.key(0)), TypeError, "seed must be one"),
        (lambda: optim.adam(0.1, stochastic_rounding=True, seed=jax.random.PRNGKey(0)), TypeError, "seed must be one"),
        (lambda: optim.adam(0.1, mu_dtype="half float"), TypeError, "mu_dtype must be a real floating-point dtype"),
        (lambda: optim.step(TX, P, TX.init(P), P, loss_scale=0), ValueError, "loss_scale must be greater than 0"),
        (lambda: optim.adam(0.1, seed=1, stochastic_rounding=False), ValueError, "stochastic_rounding=False turns off"),
        (lambda: optim.adam(0.1, stochastic_rounding="yes"), TypeError, "stochastic_rounding must be True or False"),
        (lambda: optim.adam(0.1, nu_dtype=jnp.int8), TypeError, "nu_dtype must be a real floating-point dtype"),
        (
            lambda: optim.adamw(jnp.ones(2)).update(P, TX.init(P), P),
            ValueError,
            r"learning_rate must be a scalar, or broadcast to the shape \(2, 3\) of \['w'\]",
        ),
        (lambda: TX.update(P, TX.init(P)), ValueError, "needs the parameters.*got params=None"),
        (
            lambda: TX.update({"w": jnp.ones(3)}, TX.init(P), P),
            ValueError,
            r"\['w'\] has shape \(3,\) in the gradients",
        ),
        (lambda: TX.update(P | {"v": 1.0}, TX.init(P), P), ValueError, r"\['v'\] is only in the gradients"),
        (lambda: TX.update(P, TX.init(P), {}), ValueError, r"\['w'\] is missing from params"),
        (
            lambda: TX.update(P, optax.adam(0.1).init(P), P),
            ValueError,
            "opt_state must come from this optimizer's init",
        ),
        (
            lambda: optim.step(TX, P, TX.init(P), P, loss_scale=jnp.ones(2)),
            ValueError,
            "loss_scale must be a real scalar",
        ),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()
