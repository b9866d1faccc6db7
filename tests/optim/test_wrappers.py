"""Our wrappers beside optax's: the same results and state, in one pass."""

import copy
import functools
import itertools

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType

import jaxkern as jk
import jaxkern.nnx
from jaxkern import optim
from tests import support
from tests.ops.adam.test_optax import SCHEDULE, floats, tree, two_passes
from tests.support import BF16, F32, assert_close, assert_same_bits, normal

LABELS = {"dense": {"kernel": "ours", "bias": "other"}, "gain": "frozen"}
MASK = {"dense": True, "gain": False}
BAD_STEPS = (1, 4, 5)  # One alone, and then more in a row than `apply_if_finite` may skip.


def adamw(lib, learning_rate=0.1, **options):
    return lib.adamw(learning_rate, b1=0.5, b2=0.75, eps=0.1, **options)


def groups(lib, inner):
    others = {"other": optax.sgd(0.1, momentum=0.5), "frozen": optax.set_to_zero()}
    return lib.partition({"ours": inner, **others}, lambda tree: jax.tree.map_with_path(label, tree))


def label(path, _):
    return functools.reduce(lambda labels, key: labels[key.key], path, LABELS)


# Each takes the library, and a function of the learning rate that makes the transformation inside.
WRAPPERS = {
    "clip": lambda lib, make: lambda rate: lib.chain(optax.clip_by_global_norm(1.0), make(rate)),
    "partition": lambda lib, make: lambda rate: groups(lib, make(rate)),
    "masked": lambda lib, make: lambda rate: lib.masked(make(rate), lambda tree: MASK),
    "inject": lambda lib, make: lambda _: lib.inject_hyperparams(lambda rate: make(rate))(SCHEDULE),
    "finite": lambda lib, make: lambda rate: lib.apply_if_finite(make(rate), 2),
    "MultiSteps": lambda lib, make: lambda rate: lib.MultiSteps(make(rate), 2),
}


def nested(lib, names):
    """The first name is the outermost."""
    return functools.reduce(lambda make, name: WRAPPERS[name](lib, make), names[::-1], functools.partial(adamw, lib))(
        0.1
    )


def gradients(i, bad):
    grads = tree(10 + i)
    if i in bad:
        grads["dense"]["kernel"][0, 0] = np.inf if i % 2 else np.nan
    return grads


def train(tx, step=optim.step, bad=(), steps=7, **extra):
    params = tree(0)
    state, step = tx.init(params), jax.jit(functools.partial(step, tx, **extra))
    for i in range(steps):
        params, state = step(gradients(i, bad), state, params)
    return params, state


def assert_same_run(got, want):
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert a.dtype == b.dtype
        np.testing.assert_allclose(a, b, rtol=1e-5, atol=1e-6)


def kernels(tx, params=None):
    params = jax.eval_shape(lambda: tree(0)) if params is None else params
    with jk.use_backend("mosaic"):
        report = jk.explain(functools.partial(optim.step, tx), params, jax.eval_shape(tx.init, params), params)
    assert all(entry.kernel for entry in report.entries), report
    return {op: sum(e.count for e in report.entries if e.op == op) for op in {e.op for e in report.entries}}


@pytest.mark.parametrize("names", list(itertools.permutations(WRAPPERS, 2)), ids="-".join)
def test_any_two_equal_optaxs_and_keep_the_pass(names):
    # Around a MultiSteps the check keeps bad gradients out. Inside one, optax's accumulator would keep them for good.
    bad = BAD_STEPS if "finite" in names and names[0] != "MultiSteps" else ()
    assert_same_run(train(nested(optim, names), bad=bad), train(nested(optax, names), two_passes, bad))
    assert kernels(nested(optim, names))["adam"] == 1


@pytest.mark.parametrize("step", [optim.step, two_passes])
def test_all_at_once(backend, step):
    names = ["finite", "clip", "MultiSteps", "inject", "masked", "partition"]
    assert_same_run(train(nested(optim, names), step, BAD_STEPS), train(nested(optax, names), two_passes, BAD_STEPS))


@pytest.mark.parametrize("names", [["finite", "clip", "inject"], ["clip", "inject", "finite"], ["clip", "partition"]])
def test_the_gradients_are_read_once_for_their_norm(names):
    assert kernels(nested(optim, names)) == {"adam": 1, "gradient norm": 1}


def test_the_check_shares_adams_own_norm_and_keeps_its_counters():
    tx = optim.apply_if_finite(adamw(optim, max_grad_norm=1.0, skip_nonfinite=True), 1)
    assert kernels(tx) == {"adam": 1, "gradient norm": 1}
    got = train(tx, bad=BAD_STEPS, loss_scale=4.0)
    inside_optaxs = optax.apply_if_finite(adamw(optim, max_grad_norm=1.0, skip_nonfinite=True), 1)
    assert_same_run(got, train(inside_optaxs, bad=BAD_STEPS, loss_scale=4.0))
    assert (got[1].total_notfinite, optax.tree.get(got[1], "skipped_steps")) == (3, 1)


def launches(tx):
    return support.cuda_kernels(functools.partial(optim.step, tx), tree(0), tx.init(tree(0)), tree(0))


@pytest.mark.parametrize(
    "wrap", [optax.chain, lambda tx: optax.apply_if_finite(tx, 2), lambda tx: optax.MultiSteps(tx, 2)]
)
def test_no_kernel_keeps_xla_from_fusing_an_update(wrap):
    assert launches(adamw(optim, max_grad_norm=1.0)) == ["adam", "sum_of_squares"]
    assert launches(wrap(adamw(optim, max_grad_norm=1.0))) == []


def test_the_check_gives_up_after_so_many_steps():
    params, state = train(optim.apply_if_finite(adamw(optim), 1), bad=(0, 1), steps=2)
    assert np.isnan(params["dense"]["kernel"]).sum() == 1 and state.notfinite_count == 2


@pytest.mark.slow
def test_a_skipped_step_keeps_the_state_of_earlier_links():
    def make(lib):
        return lib.apply_if_finite(lib.chain(optax.add_noise(0.1, 0.5, key=0), optax.trace(0.5), adamw(lib)), 2)

    assert_close(train(make(optim), bad=BAD_STEPS)[0], train(make(optax), two_passes, BAD_STEPS)[0], 1e-5)


def test_huge_finite_gradients_are_not_skipped():
    tx, params = optim.apply_if_finite(optim.adam(0.5, max_grad_norm=1.0), 1), jnp.ones(4)
    assert optim.step(tx, jnp.full(4, 3e38), tx.init(params), params)[1].last_finite


@pytest.mark.parametrize("name", WRAPPERS)
@pytest.mark.parametrize("option", ["master_weights", "stochastic_rounding"])
def test_16_bit_recipes_step_as_without_the_wrapper(name, option):
    def make(_):
        return optim.adamw(2**-10, nu_dtype=F32, **{option: True})

    def kernel_after(tx, steps):
        params, grads = ({"dense": {"kernel": normal(seed, 512, BF16) / 64}, "gain": None} for seed in (0, 1))
        state, step = tx.init(params), jax.jit(functools.partial(optim.step, tx))
        for _ in range(steps):
            params, state = step(grads, state, params)
        return params["dense"]["kernel"]

    assert_same_bits(kernel_after(WRAPPERS[name](optim, make)(0), 1 + (name == "MultiSteps")), kernel_after(make(0), 1))


@pytest.mark.slow
def test_muon_runs_beside_ours():
    def make(lib):
        labels = {"dense": {"kernel": "muon", "bias": "adam"}, "gain": "adam"}
        inner = lib.partition({"muon": optax.contrib.muon(0.1), "adam": adamw(lib)}, labels)
        return lib.chain(optax.clip_by_global_norm(1.0), inner)

    assert_close(floats(train(make(optim), steps=2)), floats(train(make(optax), two_passes, steps=2)), 1e-5)
    assert kernels(make(optim)) == {"adam": 1, "gradient norm": 1}


def test_extra_arguments_are_masked_as_in_optax():
    link = optax.GradientTransformationExtraArgs(lambda _: (), lambda u, s, p, more, **_: (optax.tree.add(u, more), s))

    def make(lib):
        return lib.masked(lib.chain(link, adamw(lib)), MASK, mask_compatible_extra_args=True)

    assert_same_run(train(make(optim), more=tree(3)), train(make(optax), two_passes, more=tree(3)))


@pytest.mark.parametrize("name", [name for name in WRAPPERS if name != "partition"])  # Its SGD takes no holes.
def test_holes_and_integers(name):
    params = {"dense": {"kernel": jnp.ones(2), "bias": jnp.ones(2)}, "gain": None}
    tx = WRAPPERS[name](optim, lambda rate: optim.chain(optim.adam(rate)))(0.5)
    for hole in (None, np.zeros(2, jax.dtypes.float0)):
        grads = {"dense": {"kernel": jnp.ones(2), "bias": hole}, "gain": None}
        new, state = optim.step(tx, grads, tx.init(params), params)
        new, _ = optim.step(tx, grads, state, new)
        assert new["gain"] is None and (new["dense"]["bias"] == 1).all() and (new["dense"]["kernel"] < 1).all()


def test_a_16_bit_first_leaf_does_not_round_the_hyperparameters():
    params, tx = [jnp.ones(2, jnp.bfloat16), jnp.ones(2)], optim.inject_hyperparams(optim.adam)(0.5)
    new, state = optim.step(tx, params, tx.init(params), params)
    assert state.hyperparams["b2"] == np.float32(0.999)
    np.testing.assert_allclose(new[1], 0.5, rtol=1e-6)


@pytest.mark.parametrize("step", [optim.step, two_passes])
@pytest.mark.parametrize("way", ["Auto", "Explicit"])
def test_on_a_mesh(way, step):
    tx = nested(optim, ["finite", "clip", "MultiSteps", "inject", "masked"])
    mesh = support.make_mesh(*[AxisType.Auto if way == "Auto" else AxisType.Explicit] * 2)
    params, grads = ({"dense": normal(seed, (8, 4)), "gain": normal(seed, 4)} for seed in (0, 1))
    specs = {"dense": jax.P("a", "b"), "gain": jax.P()}

    def two_steps(grads, params):
        return jax.lax.fori_loop(0, 2, lambda _, old: step(tx, grads, old[1], old[0]), (params, tx.init(params)))[0]

    want = jax.jit(two_steps)(grads, params)
    with jax.set_mesh(mesh):
        assert_close(jax.jit(two_steps)(*jax.device_put((grads, params), (specs, specs))), want)


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("names", [["clip"], ["finite"], ["finite", "clip", "MultiSteps", "inject"]], ids="-".join)
def test_inside_shard_map_each_device_is_on_its_own_as_in_optax(names, check_vma):
    """Four independent models, of which one has a NaN."""
    grads = jnp.asarray(normal(0, (4, 8)) * np.float32([[1], [0.1], [10], [1]])).at[3, 0].set(jnp.nan)

    def trained(lib, step, gradient):
        tx, params = nested(lib, names), jnp.ones_like(gradient)
        params, state = step(tx, gradient, tx.init(params), params)
        return step(tx, gradient, state, params)[0]

    mesh = jax.make_mesh((4,), ("a",), (AxisType.Auto,), devices=jax.devices("cpu"))
    each = jax.shard_map(mesh=mesh, in_specs=jax.P("a"), out_specs=jax.P("a"), check_vma=check_vma)
    got = jax.jit(each(functools.partial(trained, optim, optim.step)))(grads)
    np.testing.assert_allclose(got, jax.jit(jax.vmap(functools.partial(trained, optax, two_passes)))(grads), rtol=1e-5)
    assert np.isfinite(got[:3]).all()


@pytest.mark.slow
def test_state_in_host_memory():
    def make(adam):
        return optim.apply_if_finite(optim.MultiSteps(groups(optim, adam(0.1, max_grad_norm=1.0)), 2), 2)

    got = train(make(optim.cpu_adamw), bad=BAD_STEPS)
    assert_same_run(got, train(make(optim.adamw), bad=BAD_STEPS))
    assert optax.tree.get(got[1], "mu")["dense"]["kernel"].sharding.memory_kind == "pinned_host"


def test_in_nnx():
    def trained(kind, lib):
        model = nnx.Linear(3, 2, rngs=nnx.Rngs(0))
        tx = lib.masked(adamw(lib), lambda params: jax.tree.map(lambda x: x.ndim > 1, params))
        optimizer = kind(model, lib.apply_if_finite(lib.MultiSteps(tx, 2), 1), wrt=nnx.Param)
        step = nnx.jit(lambda m, optimizer: optimizer.update(m, nnx.grad(lambda m: m(jnp.ones(3)).sum())(m)))
        for _ in range(2):
            step(model, optimizer)
        return jax.tree.leaves(nnx.state((model, optimizer)))

    assert_same_run(trained(jaxkern.nnx.Optimizer, optim), trained(nnx.Optimizer, optax))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: cloudpickle.loads(cloudpickle.dumps(x))])
def test_a_copy_steps_alike(clone):
    tx = nested(optim, ["MultiSteps", "finite", "clip", "inject", "masked", "partition"])
    assert_same_bits(train(clone(tx), steps=2), train(tx, steps=2))


@pytest.mark.parametrize("name", ["partition", "masked", "inject", "finite", "MultiSteps"])
def test_state_of_another_kind_is_refused(name):
    with pytest.raises(ValueError, match=r"must come from this optimizer's init, but .*State where this has a tuple"):
        optim.step(nested(optim, [name]), tree(1), adamw(optim).init(tree(0)), tree(0))


def test_groups_in_a_chain_of_masks_step_as_under_partition_and_are_told_of_it():
    adam, params = optim.adam(2**-7, master_weights=True, nu_dtype=F32), [jnp.ones(n, BF16) for n in (2, 3)]
    chained = optim.chain(optim.masked(adam, [True, False]), optim.masked(adam, [False, True]))
    step = functools.partial(optim.step, chained)
    assert_same_bits(
        step(params, chained.init(params), params)[0], optim.step(adam, params, adam.init(params), params)[0]
    )
    assert "use jaxkern.optim.partition" in str(jk.explain(step, params, chained.init(params), params))
