"""`accelerate` with each library's modules, and under and around JAX's transformations."""

import dataclasses
import functools
import pickle

import cloudpickle
import equinox as eqx
import flax.errors
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import P, lax
from jax.sharding import AxisType

import jaxkern as jk
from jaxkern._gpu import card
from tests.rewrite.checks import assert_accelerates, assert_agree, both, kernels, reasons
from tests.support import assert_same_bits, checking_leaks, cuda_kernels, cuda_text, kernel_hashes, make_mesh, normal

X, SCALE, MATRIX = normal(0, (4, 4, 32)), normal(1, 32), normal(2, (32, 32)) / 6
LABELS = np.arange(16, dtype=np.int32).reshape(4, 4)
NORM, ALL = {"rms_norm": 1}, {"rms_norm_rope": 1, "add_rms_norm": 1, "cross_entropy": 1}


def norm(x, scale, epsilon=1e-3):
    return x * lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + epsilon) * scale


def model(x, scale, matrix, labels):
    """Has one of each pattern."""
    heads, angles = norm((x @ matrix).reshape(*x.shape[:-1], 2, 16), scale[:16]), normal(3, (4, 1, 8))
    (a, b), cos, sin = jnp.split(heads, 2, axis=-1), np.cos(angles), np.sin(angles)
    heads = jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)
    x = norm(x + heads.reshape(x.shape), scale)
    logits = (jax.nn.silu(x @ matrix) * (x @ matrix.T)) @ matrix[:, :19]
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels)


def on_mesh(f, **options):
    mesh = make_mesh(AxisType.Auto, AxisType.Auto)
    return jax.shard_map(f, mesh=mesh, in_specs=(P("a"), P(), P(), P("a")), out_specs=P("a"), **options)


def scanned(f):
    return lambda x, scale, *rest: lax.scan(lambda s, _: (s * 0.5, f(x, s, *rest)), scale, length=1)[1][0]


def under_cond(f):
    return lambda x, *rest: lax.cond(x.sum() != 0, f, lambda x, *_: x.sum(-1), x, *rest)


TRANSFORMATIONS = {
    "jit": jax.jit,
    "checkpoint": jax.checkpoint,
    "checkpoint with a policy": functools.partial(jax.checkpoint, policy=jax.checkpoint_policies.dots_saveable),
    "scan": scanned,
    "scan of a checkpoint": lambda f: scanned(jax.checkpoint(f)),
    "cond": under_cond,
    "vmap": lambda f: jax.vmap(f, (0, None, None, 0)),
    "shard_map": on_mesh,
    "shard_map, unchecked": functools.partial(on_mesh, check_vma=False),
    "scan in shard_map": lambda f: on_mesh(scanned(f)),
}
ARGS = X, SCALE, MATRIX, LABELS


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_around_a_transformation(name):
    assert_accelerates(TRANSFORMATIONS[name](model), *ARGS, finds=ALL)


@pytest.mark.parametrize("name", TRANSFORMATIONS)
@pytest.mark.slow
def test_under_a_transformation(name):
    fast, plain = (TRANSFORMATIONS[name](f) for f in (jk.accelerate(model), model))
    assert kernels(fast, *ARGS) == ALL
    values_and_gradients = (jax.jit(jax.value_and_grad(lambda *a, f=f: f(*a).sum(), (0, 1, 2))) for f in (fast, plain))
    assert_agree(*(each(*ARGS) for each in values_and_gradients), 1e-5)


@pytest.mark.parametrize("name", ["checkpoint with a policy", "scan of a checkpoint"])
@pytest.mark.slow
@pytest.mark.skipif(jax.__version__ == "0.11.0", reason="its jax_remat3 fails on a jit inside a checkpoint")
def test_jaxs_next_checkpoint(name):
    jax.config.update("jax_remat3", True)
    try:
        assert_accelerates(TRANSFORMATIONS[name](model), *ARGS, finds=ALL)
    finally:
        jax.config.update("jax_remat3", False)


@jk.accelerate
def decorated(x, *, scale=SCALE):
    return norm(x, scale)


@pytest.mark.parametrize("library", [pickle, cloudpickle])
@pytest.mark.parametrize("fast", [jk.accelerate(functools.partial(norm, scale=SCALE)), decorated], ids=["call", "@"])
def test_it_can_be_pickled(library, fast):
    copy = library.loads(library.dumps(fast))
    assert kernels(copy, X) == NORM
    assert_agree(copy(X), norm(X, SCALE), 1e-6)


@pytest.mark.slow
def test_every_kernel_runs(kernel):
    with jax.default_matmul_precision("highest"):
        assert_accelerates(scanned(model), *ARGS, finds=ALL)
        assert_accelerates(jax.checkpoint(model), *ARGS, finds={} if kernel == "interpret" else ALL)


def test_an_ensemble_of_parameters():
    assert_accelerates(jax.vmap(jk.accelerate(norm), (None, 0)), X, normal(1, (3, 32)), finds=NORM)


def test_a_while_loop():
    def loop(x):
        return lax.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, norm(c[1], SCALE)), (0, x))[1]

    assert kernels(jk.accelerate(loop), X) == NORM
    assert_agree(jax.jit(jk.accelerate(loop))(X), loop(X), 1e-5)


def test_second_derivatives():
    def curvature(f):
        return jax.jit(lambda s: jax.jvp(jax.grad(lambda s: f(X, s, MATRIX, LABELS).sum()), (s,), (s,)))(SCALE)

    assert_agree(curvature(jk.accelerate(model)), curvature(model), 1e-4)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("spec", [P("a"), P(("a", "b")), P("a", "b")], ids=str)
@pytest.mark.slow
def test_rows_split_over_a_mesh(kind, spec):
    with jax.set_mesh(make_mesh(kind, kind)):
        x, labels = jax.device_put((X, LABELS), spec)
        assert kernels(jk.accelerate(model), x, SCALE, MATRIX, labels) == ALL
        steps = [
            jax.jit(jax.value_and_grad(lambda *a, f=f: f(*a).sum(), (0, 1, 2))) for f in (jk.accelerate(model), model)
        ]
        assert_agree(*(step(x, SCALE, MATRIX, labels) for step in steps), 1e-5)
        gathers = ["all-gather" in step.lower(x, SCALE, MATRIX, labels).compile().as_text() for step in steps]
        assert gathers[0] <= gathers[1]


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_norm_on_a_split_feature_axis(kind):
    def loss(x, scale):
        x = lax.with_sharding_constraint(x, P("a", None, "b")) if kind == AxisType.Auto else x
        return jnp.sin(norm(norm(x, scale) + x, scale)).sum()

    with jax.set_mesh(make_mesh(kind, kind)):
        args = jax.device_put((X, SCALE), (P("a", None, "b"), P("b")))
        assert kernels(jk.accelerate(loss), *args) == {"rms_norm": 1, "add_rms_norm": 1}
        assert_agree(*(jax.jit(jax.value_and_grad(f, (0, 1)))(*args) for f in (jk.accelerate(loss), loss)), 1e-5)


@pytest.mark.parametrize("kind", [jax.custom_vjp, jax.custom_jvp])
def test_a_users_own_derivative_is_left_alone(kind):
    own = kind(lambda x: norm(x, SCALE))
    if kind is jax.custom_vjp:
        own.defvjp(lambda x: (own(x), None), lambda _, g: (7 * g,))
    else:
        own.defjvp(lambda primals, tangents: (own(*primals), 7 * tangents[0]))
    assert_accelerates(lambda x: own(x) * norm(x, SCALE), X, finds=NORM)
    assert "a derivative rule of its own" in reasons(jk.accelerate(own), X)
    np.testing.assert_array_equal(jax.jit(jax.grad(lambda x: jk.accelerate(own)(x).sum()))(X), 7)


def test_static_and_keyword_arguments_and_results():
    @dataclasses.dataclass
    class Config:  # Neither a tree nor hashable.
        epsilon: float

    @jk.accelerate
    def f(x, config, mode, *, scale, repeats=1):
        """Its docstring."""
        for _ in range(repeats):
            x = norm(x, scale, config.epsilon) if mode == "norm" else x
        return {"y": x, "mode": mode, "nothing": None, "count": repeats, "given": scale}

    assert (f.__name__, f.__doc__) == ("f", "Its docstring.")
    assert kernels(f, X, Config(0.1), "norm", scale=SCALE, repeats=2) == {"rms_norm": 2}
    result = f(X, Config(0.1), "norm", scale=SCALE)
    assert_agree(result.pop("y"), norm(X, SCALE, 0.1), 1e-6)
    assert result.pop("given") is SCALE and result == {"mode": "norm", "nothing": None, "count": 1}


def test_jit_sees_static_argument_names_through_it():
    fast = jax.jit(jk.accelerate(norm), static_argnames="epsilon")
    assert kernels(fast, X, SCALE, 0.5) == NORM
    assert_agree(fast(X, SCALE, 0.5), norm(X, SCALE, 0.5), 1e-6)


def test_effects_keep_their_order():
    seen = []

    def f(x):
        jax.debug.callback(lambda: seen.append("before"), ordered=True)
        y = norm(x, SCALE)
        jax.debug.callback(lambda y: seen.append(y.shape), y, ordered=True)
        return x

    jax.block_until_ready(jax.jit(jk.accelerate(f))(X))
    jax.effects_barrier()
    assert seen == ["before", X.shape]


def test_a_mutable_array_is_read_when_the_program_says():
    def f(x):
        ref = jax.new_ref(jnp.asarray(SCALE))
        normalised = norm(x, 1.0)
        ref[...] *= 2
        y = normalised * ref[...]
        ref[...] += y.sum((0, 1))
        return y, ref[...]

    assert_agree(jax.jit(jk.accelerate(f))(X), jax.jit(f)(X), 1e-6)


@pytest.mark.slow
def test_linen_with_dropout_and_batch_statistics():
    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.LayerNorm()(nn.Dropout(0.5, deterministic=False)(nn.BatchNorm(use_running_average=False)(x)))

    variables, options = Net().init(jax.random.key(0), X), {"rngs": jax.random.key(1), "mutable": ["batch_stats"]}
    assert kernels(jk.accelerate(Net().apply), variables, X, **options) == {"layer_norm": 1}
    assert_agree(*(f(variables, X, **options) for f in (jk.accelerate(Net().apply), Net().apply)), 1e-5)


class Stateful(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.batch, self.drop = nnx.BatchNorm(32, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
        self.norm = nnx.RMSNorm(32, rngs=rngs)

    def __call__(self, x):
        y = self.norm(self.drop(self.batch(x)))
        self.last_mean = nnx.Intermediate(y.mean())  # A new attribute.
        return (y * SCALE).sum()


def arrays_of(module):
    leaves = jax.tree.leaves(nnx.state(module))
    return [jax.random.key_data(x) if jnp.issubdtype(x.dtype, jax.dtypes.prng_key) else x for x in leaves]


NNX_CALLS = {
    "argument": lambda wrap, net, x: wrap(lambda net, x: net(x))(net, x),
    "keyword": lambda wrap, net, x: wrap(lambda *, parts: parts["net"](x))(parts={"net": net}),
    "module": lambda wrap, net, x: wrap(net)(x),
    "method": lambda wrap, net, x: wrap(net.__call__)(x),
    "partial": lambda wrap, net, x: wrap(functools.partial(Stateful.__call__, net))(x),
    "gradient": lambda wrap, net, x: nnx.value_and_grad(wrap(lambda net, x: net(x)))(net, x),
    "around nnx.jit": lambda wrap, net, x: wrap(nnx.jit(lambda net, x: net(x)))(net, x),
    "around nnx.remat": lambda wrap, net, x: wrap(nnx.remat(lambda net, x: net(x)))(net, x),
}


@pytest.mark.parametrize("jit", [nnx.jit, lambda f: f], ids=["jit", "eager"])
@pytest.mark.parametrize("name", NNX_CALLS)
@pytest.mark.slow
def test_nnx_state_is_updated_as_before(name, jit):
    def two_steps(wrap):
        net, step = Stateful(), jit(functools.partial(NNX_CALLS[name], wrap))
        return [step(net, X), step(net, X)], arrays_of(net)

    assert kernels(functools.partial(NNX_CALLS[name], jk.accelerate), Stateful(), X) == NORM
    assert_agree(two_steps(jk.accelerate), two_steps(lambda f: f), 2e-5)


@pytest.mark.parametrize("copy", [False, True])
def test_nnx_state_that_is_merged_inside(copy):
    graphdef, state = nnx.split(Stateful())

    def step(state, counter, x):
        net = nnx.merge(graphdef, state, copy=copy)
        counter[...] += 1
        return net(x), nnx.state(net)

    def run(f):
        result, counter = jax.jit(lambda state, counter: (f(state, counter, X), counter))(state, nnx.Variable(0))
        return result[0], arrays_of(result[1]), counter

    assert kernels(jk.accelerate(step), state, nnx.Variable(jnp.zeros(())), X) == NORM
    assert_agree(run(jk.accelerate(step)), run(step), 2e-5)


def test_a_module_that_is_only_read_may_come_from_anywhere():
    net = nnx.RMSNorm(32, rngs=nnx.Rngs(0))
    want = jax.grad(lambda x: net(x).sum())(X)
    for f in (jk.accelerate(net), jk.accelerate(lambda x: net(x)), lambda x: jk.accelerate(type(net).__call__)(net, x)):
        assert kernels(f, X) == NORM
        assert_agree(jax.jit(jax.grad(lambda x, f=f: f(x).sum()))(X), want, 1e-5)


def test_a_module_that_changes_has_to_be_an_argument():
    net = Stateful()
    with pytest.raises(flax.errors.TraceContextError, match="pass a module that changes as an argument"):
        jk.accelerate(lambda x: net(x))(X)


@pytest.mark.slow
def test_equinox():
    key = jax.random.key(0)
    layers = [eqx.nn.Linear(32, 32, key=key), eqx.nn.Lambda(jnp.tanh), eqx.nn.Dropout(), eqx.nn.LayerNorm(32)]

    def loss(net, x, *, key):
        return (jax.vmap(lambda row: net(row, key=key))(x) * SCALE).sum()

    net = eqx.nn.Sequential(layers)
    assert kernels(jk.accelerate(loss), net, X[0], key=key) == {"layer_norm": 1}
    steps = (eqx.filter_jit(eqx.filter_value_and_grad(f)) for f in (jk.accelerate(loss), loss))
    assert_agree(*(step(net, X[0], key=key) for step in steps), 1e-5)


def test_equal_layers_share_their_kernels():
    def distinct_kernels(layers):
        def stack(x):
            for i in range(layers):
                with jax.named_scope(f"layer_{i}"):
                    x = norm(x + x @ MATRIX, SCALE)
            return x.sum()

        return len(kernel_hashes(cuda_text(jax.value_and_grad(jk.accelerate(stack)), X)))

    assert distinct_kernels(5) == distinct_kernels(2) > 0


def test_forward_mode_on_the_xla_backend():
    with jk.use_backend("xla"):
        assert_same_bits(*(jax.jvp(f, (X, SCALE), (X, SCALE)) for f in (jk.accelerate(norm), norm)))


def test_twice_is_as_once():
    assert_accelerates(jk.accelerate(model), *ARGS, finds=ALL)


def test_a_jitted_function_is_compiled_once(caplog):
    fast = jk.accelerate(jax.jit(lambda a, b: model(X * a * b, *ARGS[1:])))
    first, second = jnp.ones(()), jnp.zeros(())
    fast(first, 1.0)
    with jax.log_compiles():
        fast(second, 2.0)
    assert "Compiling" not in caplog.text


@pytest.mark.slow
def test_jaxs_checking_modes():
    with checking_leaks(), jax.enable_checks(), jax.debug_nans():
        assert_agree(*both(scanned(model), *ARGS), 1e-5)


def test_strict_promotion():
    def strict(x, scale):
        x = (x + x[::-1]).astype(jnp.float32)
        return norm(x, 1 + scale.astype(jnp.float32)[None, None]).astype(jnp.bfloat16)

    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        assert_accelerates(strict, X.astype(jnp.bfloat16), SCALE.astype(jnp.bfloat16), finds={"add_rms_norm": 1})


def test_symbolic_shapes_are_exported_as_written():
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 4, 32"), X.dtype)
    exported = jax.export.export(jax.jit(jk.accelerate(norm)))(shape, SCALE)
    assert_agree(exported.call(X, SCALE), norm(X, SCALE), 1e-6)


@pytest.mark.parametrize(
    ("cards", "backend"), [((), "auto"), ((card.Card(compute_capability="7.5"),), "auto"), ((card.Card(),), "xla")]
)
def test_where_no_kernel_can_run_the_bits_are_as_without_it(monkeypatch, cards, backend):
    monkeypatch.setattr(card, "attached_cards", lambda: cards)
    with jk.use_backend(backend):
        assert_same_bits(*both(model, *ARGS))
        assert_same_bits(jk.accelerate(model)(*ARGS), model(*ARGS))


def test_a_machine_without_a_gpu_still_builds_the_kernels_for_cuda(monkeypatch):
    monkeypatch.setattr(card, "attached_cards", tuple)
    assert len(cuda_kernels(jax.value_and_grad(lambda x: jk.accelerate(model)(x, *ARGS[1:]).sum()), X)) == 6


@pytest.mark.parametrize("function", [jk.accelerate, jk.explain])
def test_it_needs_a_function(function):
    with pytest.raises(TypeError, match=r"fun must be a function.*got ndarray"):
        function(X)
