"""The linen and nnx classes beside flax's own."""

import copy
import functools

import cloudpickle
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx, serialization
from flax.training import train_state

import jaxkern as jk
import jaxkern.linen
import jaxkern.nnx
from jaxkern import optim
from tests import support
from tests.support import BF16, F32, assert_close, assert_same_bits, normal, on_both, table_oracle

X = normal(0, (2, 3, 4, 16))
KEY = jax.random.key(0)
beside_flaxs_rope = pytest.mark.skipif(not hasattr(nnx, "RoPE"), reason="flax has a RoPE from 0.12.9 on")
NORMS = pytest.mark.parametrize("name", ["LayerNorm", "RMSNorm"])
RANDOM = {"scale_init": nn.initializers.normal(1.0)}
# Options, and whether the kernel takes them.
OPTIONS = [
    ({}, True),
    ({"use_scale": False, "epsilon": 0.1}, True),
    ({"reduction_axes": (-2, -1)}, True),
    ({"reduction_axes": 1}, False),
    ({"feature_axes": 0, "reduction_axes": -1}, False),
]


@NORMS
@pytest.mark.parametrize(
    ("options", "on_kernel"), [*OPTIONS, ({"reduction_axes": (2, 3), "feature_axes": (2, 3)}, True)], ids=str
)
def test_linen_norms_equal_flax(name, options, on_kernel):
    ours, stock = (getattr(library, name)(**RANDOM, **options) for library in (jaxkern.linen, nn))
    variables = ours.init(KEY, X)
    assert_same_bits(variables, stock.init(KEY, X))

    def run(layer):
        return jax.jit(jax.value_and_grad(lambda v, x: jnp.sin(layer.apply(v, x)).sum(), (0, 1)))(variables, X)

    assert_close(run(ours), run(stock), summed=True)
    assert len(support.cuda_kernels(ours.apply, variables, X)) == on_kernel


@NORMS
@pytest.mark.parametrize(("options", "on_kernel"), OPTIONS[:4], ids=str)
def test_nnx_norms_equal_flax(name, options, on_kernel):
    ours, stock = (getattr(library, name)(16, **RANDOM, **options, rngs=nnx.Rngs(0)) for library in (jaxkern.nnx, nnx))
    assert_same_bits(nnx.state(ours), nnx.state(stock))
    assert_close(ours(X), stock(X))
    assert len(support.cuda_kernels(lambda x: ours(x), X)) == on_kernel


@NORMS
@pytest.mark.parametrize(
    ("dtype", "param_dtype", "expected"),
    [(None, F32, F32), (BF16, F32, BF16), (None, BF16, BF16)],
    ids=["f32", "cast", "bf16"],
)
def test_result_dtype_and_residual(kernel, name, dtype, param_dtype, expected):
    x, options = X.astype(BF16), {"dtype": dtype, "param_dtype": param_dtype}
    linen = getattr(jaxkern.linen, name)(**options)
    variables = jax.jit(getattr(nn, name)(**options).init)(KEY, x)
    want = getattr(nn, name)(**options).apply(variables, x + x)
    for layer in (
        functools.partial(linen.apply, variables),
        getattr(jaxkern.nnx, name)(16, **options, rngs=nnx.Rngs(0)),
    ):
        y, total = layer(x, residual=x)
        assert y.dtype == want.dtype == expected
        assert_close(y, want)
        assert_same_bits(total, x + x)


def test_masks_and_axis_names_use_flax_with_the_stable_variance():
    x, mask = jnp.array([[9999.0, 10001, 0]]), jnp.array([[True, True, False]])
    linen = jaxkern.linen.LayerNorm(use_fast_variance=True)
    for y in (linen.init_with_output(KEY, x, mask=mask)[0], jaxkern.nnx.LayerNorm(3, rngs=nnx.Rngs(0))(x, mask=mask)):
        np.testing.assert_allclose(y[0, :2], [-1, 1], rtol=1e-6)
    across = jaxkern.linen.LayerNorm(axis_name="i", use_scale=False, use_bias=False)
    np.testing.assert_allclose(jax.vmap(lambda x: across.apply({}, x), axis_name="i")(x.T[:2]), [[-1], [1]], rtol=1e-6)
    with jk.use_backend("mosaic"), pytest.raises(ValueError, match="only flax's own code handles a mask"):
        linen.init(KEY, x, mask=mask)


@NORMS
@pytest.mark.parametrize("masked", [False, True], ids=["kernel", "flax's code"])
@pytest.mark.parametrize("dtype", [F32, BF16])
def test_scale_offset(name, masked, dtype):
    x, mask, options = X.astype(dtype), np.ones(X.shape, bool) if masked else None, {"param_dtype": dtype}
    linen = getattr(jaxkern.linen, name)(scale_offset=1.0, **options)
    layer = getattr(jaxkern.nnx, name)(16, scale_offset=1.0, **options, rngs=nnx.Rngs(0))
    params = linen.init(KEY, x, mask=mask)["params"]
    assert not params["scale"].any() and not layer.scale[...].any()

    def in_linen(x, scale):
        return linen.apply({"params": params | {"scale": scale}}, x, mask=mask)

    def in_nnx(x, scale):
        changed = nnx.clone(layer)
        changed.scale = nnx.Param(scale)
        return changed(x, mask=mask)

    scale = normal(1, 16, dtype)
    for call in (in_linen, in_nnx):
        y = call(x, scale)
        assert y.dtype == dtype
        assert_close(y, support.norm_oracle(name == "LayerNorm", support.f64(x), 1 + support.f64(scale)))
        assert jax.grad(lambda scale, call=call: jnp.sin(call(x, scale)).sum())(scale).all()
        assert len(support.cuda_kernels(call, x, scale)) == (not masked)


def test_scale_offset_keeps_a_given_initializer():
    assert (
        jaxkern.nnx.RMSNorm(4, scale_offset=1, scale_init=nn.initializers.constant(3), rngs=nnx.Rngs(0)).scale == 3
    ).all()
    variables = jaxkern.linen.RMSNorm(scale_offset=1, scale_init=nn.initializers.constant(3)).init(KEY, X)
    assert (variables["params"]["scale"] == 3).all()


def test_bad_inputs_name_the_cause():
    with pytest.raises(ValueError, match=r"scale_offset is added to the scale.*use_scale=False"):
        jaxkern.nnx.LayerNorm(8, scale_offset=1.0, use_scale=False, rngs=nnx.Rngs(0))
    with pytest.raises(TypeError, match="scale_offset must be a real number"):
        jaxkern.linen.RMSNorm(scale_offset="1").init(KEY, X)
    with pytest.raises(ValueError, match=r"scale has 8 features, but x of shape \(2, 3, 4, 16\) has \(16,\)"):
        jaxkern.nnx.RMSNorm(8, rngs=nnx.Rngs(0))(X)
    with pytest.raises(ValueError, match="epsilon must be at least 0"):
        jaxkern.linen.RMSNorm(epsilon=-1.0).init(KEY, X)
    with pytest.raises(ValueError, match=r"out of range for x of shape \(\)"):
        jaxkern.linen.RMSNorm().init(KEY, 1.0)


def test_partitioning_metadata_is_kept():
    init = nn.with_partitioning(nn.initializers.ones, ("model",))
    variables = jaxkern.linen.RMSNorm(scale_init=init).init(KEY, X)
    assert nn.get_partition_spec(variables) == {"params": {"scale": jax.P("model")}}
    assert jaxkern.nnx.RMSNorm(16, scale_metadata={"tag": "gain"}, rngs=nnx.Rngs(0)).scale.tag == "gain"


class Block(nn.Module):
    layers: object

    @nn.compact
    def __call__(self, x, _=None):
        return x + nn.Dense(16)(self.layers.RMSNorm()(self.layers.LayerNorm()(x))), None


@on_both
@pytest.mark.slow
def test_lifted_scan_and_remat(platform):
    def gradient(library):
        model = nn.scan(nn.remat(Block), variable_axes={"params": 0}, split_rngs={"params": True}, length=3)(library)
        return jax.grad(lambda v: jnp.sin(model.apply(v, X, None)[0]).sum()), jax.jit(model.init)(KEY, X, None)

    (ours, variables), (stock, _) = gradient(jaxkern.linen), gradient(nn)
    with jax.default_matmul_precision("highest"):
        assert_close(jax.jit(ours)(variables), jax.jit(stock)(variables), summed=True)
    assert len(set(support.cuda_kernels(ours, variables))) == 4


@pytest.mark.slow
def test_train_states_swap_checkpoints_both_ways():
    def create(kind, layers, library):
        model = Block(layers)
        return kind.create(apply_fn=model.apply, params=model.init(KEY, X), tx=library.adamw(0.01, eps=0.1))

    @jax.jit
    def step(state):
        return state.apply_gradients(grads=jax.grad(lambda p: jnp.sin(state.apply_fn(p, X)[0]).sum())(state.params))

    ours, stock = create(jaxkern.linen.TrainState, jaxkern.linen, optim), create(train_state.TrainState, nn, optax)
    mixed = step(serialization.from_bytes(ours, serialization.to_bytes(step(stock))))
    assert "adam" in support.cuda_kernels(step, mixed)
    mixed = step(serialization.from_bytes(stock, serialization.to_bytes(mixed)))
    assert mixed.step == 3
    assert_close(mixed.params, step(step(step(stock))).params, summed=True)


def test_train_state_hands_on_a_loss_scale():
    state = jaxkern.linen.TrainState.create(
        apply_fn=None, params={"w": jnp.zeros(2)}, tx=optim.adam(1.0, skip_nonfinite=True)
    )
    state = state.apply_gradients(grads={"w": jnp.array([30.0, 40])}, extra_args={"loss_scale": 10.0})
    assert optax.tree.get(state.opt_state, "grad_norm") == pytest.approx(5)


@pytest.mark.parametrize("make", [lambda library: library.adamw(0.1), lambda _: optax.sgd(0.1)], ids=["adamw", "sgd"])
def test_nnx_optimizer_equals_flax(kernel, make):
    def train(optimizers, library):
        model = nnx.Linear(16, 3, rngs=nnx.Rngs(0))
        optimizer = optimizers.Optimizer(model, make(library), wrt=nnx.Param)
        step = nnx.jit(lambda model, optimizer: optimizer.update(model, nnx.grad(lambda m: m(X).sum())(model)))
        step(model, optimizer)
        return step(model, optimizer), nnx.state(model), nnx.state(optimizer)

    ours, stock = train(jaxkern.nnx, optim), train(nnx, optax)
    assert jax.tree.structure(ours) == jax.tree.structure(stock)
    assert_close(ours, stock, tolerance=2e-5)  # optax rounds b2 to float32 in one place and not in another.


@pytest.mark.parametrize("arguments", [(), (500.0, 16, 9)])
@beside_flaxs_rope
def test_nnx_rope_equals_flax(kernel, arguments):
    ours, stock = jaxkern.nnx.RoPE(*arguments), nnx.RoPE(*arguments)
    assert_same_bits(nnx.state(ours), nnx.state(stock))
    for positions in (None, F32([3, 0.5, 1, 7])):
        assert_close(ours(X, positions), stock(X, positions))
    attend = functools.partial(nnx.dot_product_attention_with_rope, X, X, X, precision="highest")
    assert_close(attend(rope=ours), attend(rope=stock), summed=True)


@beside_flaxs_rope
def test_nnx_rope_reads_tables_that_were_loaded(kernel):
    ours, stock = jaxkern.nnx.RoPE(1e4, 16, 9), nnx.RoPE(500.0, 16, 9)
    stock.cached_sin[...] *= 1.25
    nnx.update(ours, nnx.state(stock))
    assert_close(ours(X), stock(X))
    ours.theta = 7.0  # Its tables are then of another rotation.
    assert_close(ours(X), nnx.RoPE(7.0)(X))


def test_nnx_rope_makes_and_reads_its_tables_on_any_flax(backend):
    layer, angles = jaxkern.nnx.RoPE(500.0, 16, 9), np.arange(9)[:, None] / 500 ** (np.arange(8) / 8)
    assert_close(nnx.to_pure_dict(nnx.state(layer)), {"cached_cos": np.cos(angles), "cached_sin": np.sin(angles)})
    layer.cached_sin[...] *= 1.25
    assert_close(layer(X), table_oracle(X[..., None, :], np.cos(angles[:4]), 1.25 * np.sin(angles[:4]))[..., 0, :])
    for arguments in [(16, None), (15, 9)]:
        with pytest.raises(ValueError, match="embedding_size"):
            jaxkern.nnx.RoPE(1e4, *arguments)


@pytest.mark.parametrize("arguments", [(1e4, 8, 9), (1e4, 16, 3)], ids=["narrow", "short"])
def test_nnx_rope_refuses_tables_that_do_not_fit(arguments):
    with pytest.raises(ValueError, match="for this layer's max_seq_len and embedding_size"):
        jaxkern.nnx.RoPE(*arguments)(X)


def test_nnx_rope_refuses_a_number_as_its_config():
    with pytest.raises(TypeError, match="config must be a RopeConfig or None; got float"):
        jaxkern.nnx.RoPE(config=1e4)


def test_linen_rope():
    config, positions = jk.RopeConfig(interleaved=True), np.array([5, 1, 2])
    assert_same_bits(jaxkern.linen.RoPE(config).apply({}, X, positions), jk.rope(X, positions, config))


@pytest.mark.parametrize("x", [(X * 9).astype(np.int32), X > 0, X + 1j * X[::-1]], ids=lambda x: x.dtype.name)
@beside_flaxs_rope
def test_nnx_rope_takes_what_flax_takes(x):
    got, want = jaxkern.nnx.RoPE()(x), nnx.RoPE()(x.astype(np.int32) if x.dtype == bool else x)
    assert got.dtype == want.dtype
    assert_close(got, want, tolerance=2e-6)


@beside_flaxs_rope
def test_nnx_settings_changed_later_are_used():
    rope, norm = jaxkern.nnx.RoPE(), jaxkern.nnx.RMSNorm(16, rngs=nnx.Rngs(0))
    run = nnx.jit(lambda layer: layer(X))
    run(rope)
    rope.theta, norm.epsilon = 5e5, 1.0
    assert_close((run(rope), run(norm)), (nnx.RoPE(5e5)(X), nnx.RMSNorm(16, epsilon=1.0, rngs=nnx.Rngs(0))(X)))
    rope.config = jk.RopeConfig(7)
    assert rope.theta == 7
    assert_close(run(rope), nnx.RoPE(7.0)(X))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: cloudpickle.loads(cloudpickle.dumps(x))])
def test_layers_survive_copying(clone):
    config = jk.RopeConfig(5e5, scaling={"rope_type": "linear", "factor": 2})
    for layer in (jaxkern.nnx.RoPE(config=config), jaxkern.nnx.LayerNorm(16, rngs=nnx.Rngs(0))):
        assert_same_bits(clone(layer)(X), layer(X))
    for layer in (jaxkern.linen.RoPE(config), jaxkern.linen.LayerNorm()):
        assert_same_bits(clone(layer).init_with_output(KEY, X), layer.init_with_output(KEY, X))


@NORMS
@pytest.mark.parametrize("backend_name", ["auto", "xla"])
def test_linen_norms_export_with_symbolic_shapes(name, backend_name):
    layer, x = getattr(jaxkern.linen, name)(), normal(0, (5, 128))
    variables = layer.init(KEY, x)
    with jk.use_backend(backend_name):
        spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 128"), F32)
        exported = jax.export.export(jax.jit(layer.apply), platforms=["cpu", "cuda"])(variables, spec)
    assert_close(exported.call(variables, x), layer.apply(variables, x))


@pytest.mark.parametrize("scaling", [None, {"rope_type": "dynamic", "factor": 2, "max_position_embeddings": 2}])
def test_rope_exports_with_a_symbolic_length(scaling):
    layer = jaxkern.nnx.RoPE(config=jk.RopeConfig(scaling=scaling))
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("2, 3, seq, 16"), F32)
    assert_close(jax.export.export(jax.jit(lambda x: layer(x)), platforms=["cpu"])(spec).call(X), layer(X))
