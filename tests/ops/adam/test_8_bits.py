"""Moments in 8 bits. The oracle reads them as docs/8-bit-adam.md says, and steps in float64."""

import functools
import pickle

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx, serialization
from jax.sharding import AxisType

import jaxkern.nnx
from benchmarks.ops.adam import TREES
from jaxkern import optim
from jaxkern._ops.adam import host
from tests import support
from tests.ops.adam.test_cases import long_run, run
from tests.ops.adam.test_optax import two_passes
from tests.support import BF16, F16, F32, assert_close, assert_same_bits, f64, normal

# Blocks within rows; across rows; with a short last one; and a leaf that stays in float32.
SHAPES = [(33, 128), (48, 100), (4099,), (7, 9)]


def adamw(*args, **options):
    return optim.adamw(*args, moment_bits=8, **options)


def tree(seed, dtype=F32, shapes=SHAPES):
    return [jnp.asarray(normal(seed + i, shape, dtype)) for i, shape in enumerate(shapes)]


def stepped(tx, params, steps, state=None, step=optim.step, dtype=F32):
    state, step = tx.init(params) if state is None else state, jax.jit(functools.partial(step, tx))
    for i in steps:
        params, state = step(tree(10 * i + 10, dtype, [x.shape for x in params]), state, params)
    return params, state


def decoded(moment):
    if not hasattr(moment, "codes"):
        return f64(moment)
    codes = np.asarray(moment.codes, np.int64).ravel()
    octave, eighths = np.divmod(abs(codes) - np.iinfo(moment.codes.dtype).max, 8)
    scales = f64(moment.scales).repeat(64)[: codes.size]
    return (np.sign(codes) * 2.0**octave * (1 + eighths / 8) * scales).reshape(moment.codes.shape)


@pytest.mark.parametrize("step", [optim.step, two_passes])
@pytest.mark.slow
def test_a_step_is_exact_but_for_the_rounding_of_its_moments(backend, step):
    tx = adamw(0.1, weight_decay=0.1)
    params, state = stepped(adamw(0.1, backend="xla"), tree(0), range(3))
    new, (moments, *_) = stepped(tx, params, [3], state, step)
    for i, gradient in enumerate(tree(40)):
        old = decoded(state[0].mu[i]), decoded(state[0].nu[i])
        param, *exact = support.adam_oracle(f64(params[i]), f64(gradient), *old, 4, 0.1, 0.1)
        assert_close(new[i], param)
        for got, want in zip((decoded(moments.mu[i]), decoded(moments.nu[i])), exact, strict=True):
            np.testing.assert_allclose(got, want, rtol=1 / 8, atol=2e-5 * abs(want).max())
            assert abs(np.mean(got / want) - 1) < 2e-3  # Rounding down would give 4e-2.


@pytest.mark.parametrize(
    ("dtype", "options"),
    [(F32, {"max_grad_norm": 1.0}), (BF16, {"stochastic_rounding": True}), (F16, {"master_weights": True})],
    ids=str,
)
@pytest.mark.slow
def test_the_kernel_rounds_as_the_reference_does(kernel, dtype, options):
    def make(backend):
        return adamw(2**-7, seed=3, backend=backend, **options)

    params, state = stepped(make("xla"), tree(0, dtype), [0], dtype=dtype)
    got, want = (stepped(make(backend), params, [1], state, dtype=dtype) for backend in (kernel, "xla"))
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        if a.dtype.itemsize == 1:  # The same noise: only ties may round apart.
            assert np.mean(a != b) < 1e-3 and abs(a.astype(int) - b).max() <= 1
        else:
            assert_close(a, b) if support.is_float(a) else assert_same_bits(a, b)


@pytest.mark.slow
def test_large_leaves_take_the_kernel_on_either_path():
    tx, params = adamw(0.1), [jax.ShapeDtypeStruct((1024, 1024), F32)] * 150
    for step in (optim.step, two_passes):
        args = params, jax.eval_shape(tx.init, params), params
        # A tree this large takes several launches, and the last has fewer leaves.
        assert support.cuda_kernels(functools.partial(step, tx), *args) == ["adam_8_bits"] * 2


@long_run
def test_a_block_holds_zero_and_a_small_neighbour(name):
    grads = jnp.tile(jnp.array([1, 0, -0.3, 1e-4]), 1024)
    params, _ = run(optim.adam(1e-3, moment_bits=8, backend=name), jnp.zeros(4096), grads, 500)
    np.testing.assert_allclose(params.reshape(-1, 4), np.tile([-0.5, 0, 0.5, -0.5], (1024, 1)), rtol=0.1)


@long_run
@pytest.mark.slow
def test_the_second_moment_follows_slow_changes(name):
    """Its neighbours keep the scale where it is, and each step moves it by a hundredth of a code."""
    tx, params = optim.adam(1e-3, moment_bits=8, backend=name), jnp.zeros(4096)
    params, state = run(tx, params, jnp.ones(4096), 5000)
    grads = jnp.tile(jnp.array([1, 0.1]), 2048)
    _, state = jax.lax.fori_loop(0, 1000, lambda _, old: optim.step(tx, grads, old[1], old[0]), (params, state))
    assert decoded(state[0].nu)[1::2].mean() == pytest.approx(0.01 + (0.993 - 0.01) * 0.999**1000, rel=0.02)


@long_run
def test_a_tiny_gradient_beside_a_huge_one_takes_no_huge_step(name):
    tx, params = optim.adam(1e-3, eps=1e-30, moment_bits=8, backend=name), jnp.zeros(4096)
    first = jnp.tile(jnp.array([1e3, 3e-2, 1e-2, 1e-6]), 1024)
    params, state = optim.step(tx, first, tx.init(params), params)
    updates, _ = tx.update(jnp.zeros(4096), state)
    assert abs(updates).max() < 1e-3


@pytest.mark.parametrize(("spike", "slowed_steps"), [(1e5, 0), (1e6, 50), (1e7, 4600), (1e8, 9300)])
def test_how_long_a_spike_slows_its_block(spike, slowed_steps):
    """The figures of docs/8-bit-adam.md: the steps in which its neighbours move a tenth less than in float32."""

    def neighbours_updates(**options):
        tx, params = optim.adam(1.0, **options), jnp.zeros(4096)

        def step(state, i):
            updates, state = tx.update(jnp.full(4096, 1e-3).at[::64].mul(jnp.where(i == 3000, spike, 1)), state)
            return state, updates.reshape(-1, 64)[:, 1:].mean()

        return jax.lax.scan(step, tx.init(params), jnp.arange(14000))[1]

    slowed = (neighbours_updates(moment_bits=8) / neighbours_updates() < 0.9).sum()
    np.testing.assert_allclose(slowed, slowed_steps, rtol=0.1)


@long_run
def test_moments_decay_to_nothing_without_a_nan(name):
    tx, params = optim.adam(1e-3, b2=0.9, moment_bits=8, backend=name), jnp.zeros(4096)
    old = optim.step(tx, jnp.asarray(normal(0, 4096)), tx.init(params), params)
    params, state = jax.lax.fori_loop(0, 1500, lambda _, old: optim.step(tx, jnp.zeros(4096), old[1], old[0]), old)
    assert abs(params).max() < 0.1 and abs(decoded(state[0].mu)).max() < 1e-36


def test_a_square_that_overflows_spoils_no_neighbour(backend):
    tx, params = optim.adam(1e-3, moment_bits=8), jnp.zeros(4096)
    params, state = run(tx, params, jnp.ones(4096).at[0].set(1e30), 2)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves((params, state)))
    np.testing.assert_allclose(params[64:], -2e-3, rtol=1e-5)


@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.slow
def test_a_skipped_step_changes_no_bit(backend, wrapped):
    tx = optim.apply_if_finite(adamw(0.1), 1) if wrapped else adamw(0.1, skip_nonfinite=True)
    params, state = stepped(tx, tree(0, shapes=SHAPES[:1]), [0])
    new, new_state = optim.step(tx, [params[0].at[0, 0].set(jnp.nan)], state, params)
    for field in ("mu", "nu", "count"):
        assert_same_bits(*(optax.tree.get(each, field) for each in (new_state, state)))
    assert_same_bits(new, params)


def test_the_saved_layout():
    """If this fails, write a migration. Do not edit what it expects."""
    shapes = {"rows": (3, 32, 128), "heads": (16, 4, 80), "odd": (48, 100), "short": (4099,), "small": (63, 64)}
    scales = {"rows": (3, 32, 2), "heads": (16, 5, 1), "odd": (75, 1), "short": (65,)}
    params = {name: jnp.zeros(shape, BF16) for name, shape in shapes.items()}
    moments = adamw(0.1).init(params)[0]
    for moment, codes in ((moments.mu, "int8"), (moments.nu, "uint8")):
        got = jax.tree.map(lambda x: (x.dtype.name, x.shape), serialization.to_state_dict(moment))
        want = {name: {"codes": (codes, shapes[name]), "scales": ("float32", scales[name])} for name in scales}
        assert got == want | {"small": ("float32", (63, 64))}
    assert pickle.loads(b"cjaxkern._ops.adam.state\nQuantized\n.") is type(moments.mu["rows"])


def test_the_saved_codes(backend):
    """If this fails, write a migration. These values need no rounding."""
    tx, grads = optim.adam(0.1, b1=0.0, b2=0.0, moment_bits=8), np.zeros(4096, F32)
    grads[:6], grads[64] = [-4, 2, 3, -0.25, 0, 2.0**-20], 0.5
    _, ((_, mu, nu), _) = optim.step(tx, grads, tx.init(grads), grads)
    assert mu.codes[:6].tolist() == [-127, 119, 123, -95, 0, 0] and mu.scales[:2].tolist() == [4, 0.5]
    assert nu.codes[:6].tolist() == [255, 239, 248, 191, 0, 1] and nu.scales[:2].tolist() == [16, 0.25]


def test_init_leaves_xla_no_reduction_to_fold():
    assert "reduce" not in jax.jit(adamw(0.1).init).lower(jnp.ones((64, 128))).as_text()


def test_the_state_takes_at_most_2_15_bytes_a_parameter():
    for name in ("GPT-2 124M", "Llama-shaped 362M"):
        params = [jax.ShapeDtypeStruct(shape, F32) for shape in TREES[name]]
        state = jax.tree.leaves(jax.eval_shape(adamw(0.1).init, params))
        assert sum(x.size * x.dtype.itemsize for x in state) <= 2.15 * sum(x.size for x in params)


@pytest.mark.slow
def test_a_resumed_run_equals_an_unbroken_one(tmp_path):
    tx, params = adamw(0.1, master_weights=True, max_grad_norm=1.0), tree(0, BF16)
    half, fresh = stepped(tx, params, [0, 1]), (params, tx.init(params))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "run", half)
        checkpointer.wait_until_finished()
        from_orbax = checkpointer.restore(tmp_path / "run", fresh)
    want = stepped(tx, params, range(4))
    for params, state in (from_orbax, serialization.from_bytes(fresh, serialization.to_bytes(half))):
        assert_same_bits(stepped(tx, params, [2, 3], state), want)


@pytest.mark.parametrize(
    ("kind", "name"), [(AxisType.Explicit, "interpret"), (AxisType.Explicit, "auto"), (AxisType.Auto, "auto")]
)
@pytest.mark.slow
def test_a_mesh_changes_neither_the_layout_nor_the_step(kind, name):
    # The second leaf's rows have three blocks, and the third's shards end inside one.
    shapes, specs = [(32, 256), (32, 192), (4098,)], [jax.P("a", "b"), jax.P("a", "b"), jax.P("a")]
    params, state = stepped(adamw(0.1), tree(0, shapes=shapes), [0])
    want = stepped(adamw(0.1), params, [1], state)
    with jax.set_mesh(support.make_mesh(kind, kind)):
        tx, (params, grads) = adamw(0.1, backend=name), jax.device_put((params, tree(20, shapes=shapes)), (specs,) * 2)
        fresh = tx.init(params)
        assert fresh[0].mu[0].scales.sharding.spec == specs[0]
        state = jax.tree.map(lambda x, like: jax.device_put(np.asarray(x), like.sharding), state, fresh)
        got = jax.jit(functools.partial(optim.step, tx))(grads, state, params)
    assert jax.tree.map(jax.typeof, got) == jax.tree.map(jax.typeof, (params, fresh))
    assert_close(got[0], want[0])
    for a, b in zip(got[1][0].nu, want[1][0].nu, strict=True):
        assert_close(a.scales, b.scales)
        assert abs(np.asarray(a.codes, int) - b.codes).max() <= 1  # Each shard has noise of its own.


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_whole_blocks_are_not_gathered(kind):
    with jax.set_mesh(support.make_mesh(kind, kind)):
        tx, params = adamw(0.1), jax.device_put(normal(0, (32, 256)), jax.P("a", "b"))
        text = jax.jit(functools.partial(optim.step, tx)).lower(params, tx.init(params), params).compile().as_text()
    assert not any(name in text for name in ("all-gather", "all-reduce", "all-to-all", "collective-permute"))


@pytest.mark.parametrize("step", [optim.step, two_passes])
@pytest.mark.slow
def test_in_host_memory(backend, step, monkeypatch):
    monkeypatch.setattr(host, "PIECE", 8192)
    params, tx = tree(0, shapes=[(130, 128), (48, 100)]), optim.cpu_adamw(0.1, eps=1.0, moment_bits=8)
    got, state = stepped(tx, params, [0, 1], step=step)
    assert [hasattr(part, "codes") for part in state[0].mu[0].parts] == [True, True, False]
    assert {x.sharding.memory_kind for x in jax.tree.leaves(state[0].mu)} == {"pinned_host"}
    want, _ = stepped(optax.adamw(0.1, eps=1.0), params, [0, 1])
    assert_close(optax.tree.sub(got, params), optax.tree.sub(want, params), tolerance=1 / 32)


@pytest.mark.parametrize("kind", [jaxkern.nnx.Optimizer, nnx.Optimizer])
@pytest.mark.parametrize("make", [optim.inject_hyperparams(optim.adamw), optim.cpu_adamw], ids=["injected", "pieces"])
@pytest.mark.slow
def test_in_nnx(kind, make, monkeypatch):
    monkeypatch.setattr(host, "PIECE", 4096)
    model = nnx.Linear(128, 64, rngs=nnx.Rngs(0))
    optimizer, before = kind(model, make(0.1, weight_decay=0.0, moment_bits=8), wrt=nnx.Param), model.kernel[...]
    structure = jax.tree.structure(optimizer.opt_state)
    step = nnx.jit(lambda m, optimizer: optimizer.update(m, nnx.grad(lambda m: m(jnp.ones(128)).sum())(m)))
    for _ in range(2):
        step(model, optimizer)
    np.testing.assert_allclose(model.kernel[...] - before, -0.2, rtol=1e-5)
    assert {"int8", "uint8"} <= {x.dtype.name for x in jax.tree.leaves(nnx.state(optimizer))}
    assert kind is nnx.Optimizer or jax.tree.structure(optimizer.opt_state) == structure


@pytest.mark.parametrize("kind", [jaxkern.nnx.Optimizer, nnx.Optimizer])
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
@pytest.mark.parametrize(("columns", "annotation"), [(128, None), (1408, None), (256, "d")])
def test_under_nnxs_annotations(kind, axis_type, columns, annotation):
    mesh = jax.make_mesh((4,), ("d",), (axis_type,), devices=jax.devices("cpu"))
    init = nnx.with_partitioning(nnx.initializers.ones, (None, "d"))
    with jax.set_mesh(mesh):
        model = nnx.Linear(64, columns, use_bias=False, kernel_init=init, rngs=nnx.Rngs(0))
        optimizer = kind(model, adamw(0.1, weight_decay=0.0), wrt=nnx.Param)
        moment = optimizer.opt_state[0].mu["kernel"]
        assert moment.get_value().codes.addressable_data(0).shape == (64, columns // 4)
        assert nnx.get_partition_spec(moment).get_value() == jax.P(None, annotation)
        params = nnx.state(model)  # In a functional loop the annotations are part of the trees.
        assert_close(
            optim.step(optimizer.tx, params, optimizer.tx.init(params), params)[0], np.full((64, columns), 0.9)
        )
        step = nnx.jit(lambda m, optimizer: optimizer.update(m, nnx.grad(lambda m: m(jnp.ones(64)).sum())(m)))
        for _ in range(2):
            step(model, optimizer)
    np.testing.assert_allclose(model.kernel.get_value(), 0.8, rtol=1e-5)


@pytest.mark.parametrize("make", [adamw, optim.cpu_adamw], ids=["scales", "pieces"])
def test_under_linens_annotations(make, monkeypatch):
    monkeypatch.setattr(host, "PIECE", 63 * 128)
    names = (None, "d") if make is adamw else ("d", None)
    with jax.set_mesh(mesh := jax.make_mesh((4,), ("d",), (AxisType.Auto,), devices=jax.devices("cpu"))):
        params = {"odd": nn.Partitioned(jnp.ones((64, 128)), names), "even": nn.Partitioned(jnp.ones((16, 256)), names)}
        tx = make(0.5, weight_decay=0.0)
        shardings = nn.get_sharding(jax.eval_shape(tx.init, params), mesh)[0].mu
        assert_close(optim.step(tx, params, tx.init(params), params)[0], optax.tree.scale(0.5, params))
    assert (shardings["odd"].spec, shardings["even"].spec) == (jax.P(None, None), jax.P(*names))


@pytest.mark.slow
def test_vmap_and_strict_promotion(kernel):
    tx, params = adamw(0.1), jnp.stack(tree(0, shapes=[(4096,)] * 2))
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        got = jax.vmap(lambda p: optim.step(tx, p, tx.init(p), p)[0])(params)
    assert_close(got, optim.step(optim.adamw(0.1), params, optim.adamw(0.1).init(params), params)[0])


def test_complex_and_float64_leaves_keep_their_precision():
    with jax.enable_x64():
        params = [jnp.ones(4096, jnp.complex64), jnp.ones(4096, jnp.float64), jnp.ones(4096, F32)]
        _, state = optim.step(adamw(0.1), params, adamw(0.1).init(params), params)
    assert [x.dtype.name for x in jax.tree.leaves(state[0].mu)] == ["complex64", "float64", "int8", "float32"]


P = jnp.ones((64, 64))


def step_from(maker, user, change=lambda state: state):
    return lambda: optim.step(user, P, change(maker.init(P)), P)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: optim.adam(0.1, moment_bits=4), "moment_bits must be 8 or None; got 4"),
        (lambda: optim.cpu_adamw(0.1, moment_bits="8"), "moment_bits must be 8 or None; got '8'"),
        (lambda: adamw(0.1, mu_dtype=BF16), "leave out mu_dtype and nu_dtype"),
        (lambda: optax.inject_hyperparams(optim.adam)(0.1, moment_bits=8).init(P), 'static_args="moment_bits"'),
        (step_from(adamw(0.1), adamw(jnp.ones(64))), "every hyperparameter must be a scalar"),
        (step_from(optax.adamw(0.1), adamw(0.1)), "in float32, not in 8 bits; docs/8-bit-adam.md"),
        (step_from(adamw(0.1), optim.adamw(0.1)), "in 8 bits, which needs moment_bits=8"),
        (step_from(adamw(0.1), adamw(0.1), lambda state: optax.tree.cast(state, F32)), "needs codes in int8"),
    ],
)
def test_bad_arguments_and_state(call, message):
    with pytest.raises(ValueError, match=message):
        call()
