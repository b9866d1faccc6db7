"""Low-rank adapters."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.ad_checkpoint import print_saved_residuals
from jax.sharding import AxisType

import jaxkern as jk
from jaxkern._gpu import card
from tests.rewrite.checks import assert_accelerates, assert_agree, assert_left_alone, both, changes, kernels, reasons
from tests.support import (
    BF16,
    F16,
    F32,
    assert_matches_oracle,
    assert_same_bits,
    cuda_kernels,
    has_fused_product,
    make_mesh,
    normal,
    on_both,
)

on_kernels = pytest.mark.parametrize("backend", ["interpret", pytest.param("mosaic", marks=pytest.mark.gpu)])


def matrix(seed, *shape, dtype=BF16):
    return (normal(seed, shape) / shape[0] ** 0.5).astype(dtype)


def layer(seed, width, columns, rank=4, dtype=BF16):
    return (
        matrix(seed, width, columns, dtype=dtype),
        matrix(seed + 1, width, rank, dtype=F32),
        matrix(seed + 2, rank, columns, dtype=F32),
    )


X = normal(0, (2, 12, 16), BF16)
W, A, B = (each.astype(BF16) for each in layer(1, 16, 16, rank=16))  # Square, so that a mutant still runs.
KEEP = normal(4, X.shape) > -0.5


def adapted(x, w, a, b, keep=None):
    dropped = x if keep is None else jnp.where(keep, x / 0.75, 0)
    return x @ w + 0.5 * (dropped @ a.astype(x.dtype)) @ b.astype(x.dtype)


def heads(w):
    return w.reshape(len(w), 2, 8)


@pytest.mark.parametrize(
    "f",
    [
        lambda x, w, a, b: x @ w + 3 * (x @ a) @ b,
        lambda x, w, a, b: x @ a @ b / 8 + x @ w,
        lambda x, w, a, b: x @ w.T + (x @ a.T @ b.T) * 2,
        lambda x, w, a, b: x @ w + (x * 2) @ a @ b * w[0, 0],
        lambda x, w, a, b: x + x @ w + x @ a @ b,
        lambda x, w, a, b: x @ w + x @ a @ b + w[0],
        lambda x, w, a, b: (x @ w + x @ a @ b).reshape(24, 2, 8) + heads(w)[0],
        lambda x, w, a, b: (x @ w + x @ a @ b).reshape(24, 2, 8) + w[0, :8],
        lambda x, w, a, b: (x @ w + F32(x) @ F32(a) @ F32(b)).astype(BF16) + w[0],
        lambda x, w, a, b: x @ w + w[0] + 2 * ((x @ a * 3 + a[0]) @ b + b[0]),
        lambda x, w, a, b: (x @ w + F32(x) @ F32(a) @ F32(b)).astype(BF16),
        lambda x, w, a, b: x @ w + F32(x) @ F32(a) @ F32(b),
        lambda x, w, a, b: x @ w + (x.reshape(24, 16) @ a @ b).reshape(x.shape),
        lambda x, w, a, b: x @ w + jnp.where(KEEP, x / 0.7, 0) @ a @ b,
        lambda x, w, a, b: x @ w + (x * KEEP[:, :1] / 0.7) @ a @ b,
        lambda x, w, a, b: w @ x[0].T + b @ (a @ x[0].T),
        lambda x, w, a, b: x[0, 0] @ w + x[0, 0] @ a[:, :1] @ b[:1],
        lambda x, w, a, b: (
            jnp.einsum("btd,dnh->btnh", x, heads(w)) + jnp.einsum("btd,dr,rnh->btnh", x, a[:, :2], heads(b[:2]))
        ),
        lambda x, w, a, b: (
            jnp.einsum("btd,dnh->bnth", x, heads(w)) + jnp.einsum("btd,dr,rnh->bnth", x, a[:, :2], heads(b[:2]))
        ),
        lambda x, w, a, b: (
            jnp.einsum("btnh,dnh->btd", x := x.reshape(2, 12, 2, 8), heads(w))
            + jnp.einsum("btnh,hnr,rd->btd", x, a[:, :2].reshape(8, 2, 2), b[:2])
        ),
    ],
)
def test_spellings(f):
    assert_accelerates(f, X, W, A, B, finds={"lora": 1})


@pytest.mark.parametrize(
    "f",
    [
        lambda x, w, a, b: x @ w + x[::-1] @ a @ b,
        lambda x, w, a, b: x @ w + jnp.tanh(x @ a) @ b,
        lambda x, w, a, b: x @ w + (x @ a @ b) * b[0],
        lambda x, w, a, b: x @ w + (x @ a @ b + x) * 2,
        lambda x, w, a, b: x @ w + jnp.where(KEEP, 0, x) @ a @ b,
        lambda x, w, a, b: x @ w + jnp.where(KEEP, x, 1) @ a @ b,
        lambda x, w, a, b: x @ w + jax.lax.stop_gradient(x) @ a @ b,
        lambda x, w, a, b: x @ w + (x @ a @ b).swapaxes(0, 1).reshape(x.shape),
        lambda x, w, a, b: x @ w + x.swapaxes(0, 1).reshape(x.shape) @ a @ b,
        lambda x, w, a, b: w @ w + (w @ a @ b).T,
        lambda x, w, a, b: w @ w + w.T @ a @ b,
        lambda x, w, a, b: x @ (w + a @ b),
    ],
)
def test_mutants_keep_their_meaning(f):
    assert_agree(*both(f, X, W, A, B), 0.016)


@pytest.mark.parametrize(
    ("f", "because"),
    [
        (lambda x, w, a, b: (x @ w + (t := x @ a) @ b, t), "also returned"),
        (lambda x, w, a, b: adapted(*map(F32, (x, w, a, b))), "float32"),
        (lambda x, w, a, b: x @ w + jnp.dot(F32(x), F32(a), precision="highest") @ F32(b), "high precision"),
        (jax.checkpoint(adapted, policy=jax.checkpoint_policies.dots_saveable), "saves matmuls"),
    ],
)
def test_what_is_left_has_its_reason(f, because):
    assert_left_alone(f, X, W, A, B, because=because)


def test_decoding_is_left():
    x, (w, a, b) = normal(0, (8, 1024), BF16), layer(1, 1024, 1024)
    assert "reading the matrix" in reasons(jk.accelerate(adapted), x, w, a, b)


@on_both
def test_ones_with_a_bias(platform):
    def f(x, w, a, b):
        return x @ w + 2 * (x @ a @ b + jnp.ones(1, BF16))

    args = [jnp.ones(shape, BF16) for shape in [(1, 1), (1, 1), (1, 2), (2, 1)]]
    assert kernels(jk.accelerate(f), *args) == {"lora": 1}
    assert jax.jit(jk.accelerate(f))(*args).tolist() == [[7]]


@on_both
def test_a_float32_sum_keeps_an_adapter_that_16_bits_would_lose(platform):
    def f(x, w, a, b):
        return x @ w + F32(x) @ a @ b

    args = jnp.eye(8, dtype=BF16), jnp.ones((8, 8), BF16), jnp.ones((8, 1)), jnp.full((1, 8), 2.0**-14)
    assert kernels(jk.accelerate(f), *args) == {"lora": 1}
    np.testing.assert_array_equal(jax.jit(jk.accelerate(f))(*args), 1 + 2.0**-14)


def projections(x, *flat):
    return [adapted(x, *flat[i : i + 3]) for i in range(0, len(flat), 3)]


@on_kernels
@pytest.mark.parametrize(("dtype", "rank"), [(BF16, 1), (BF16, 16), (F16, 12), (BF16, 256)])
def test_the_kernel_takes_projections_of_one_array(backend, dtype, rank):
    args = normal(0, (3, 50, 72), dtype), *layer(1, 72, 136, rank, dtype), *layer(4, 72, 24, 3, dtype)
    f = jk.accelerate(projections)
    with jk.use_backend(backend):
        assert kernels(f, *args) == {"lora": 2}
        assert_matches_oracle(f, projections, *args, products=True)


@pytest.mark.skipif(not has_fused_product(), reason="needs the fused matmul")
def test_a_gpu_gets_one_kernel_for_each_result_and_one_for_the_cotangent():
    args = X, *layer(1, 16, 16), *layer(4, 16, 16, rank=2)
    step = jax.value_and_grad(lambda *args: sum(map(jnp.sum, jk.accelerate(projections)(*args))))
    assert cuda_kernels(step, *args) == ["lora"] * 3


@on_kernels
def test_other_cards_take_cublas(backend, monkeypatch):
    monkeypatch.setenv(card.ARCH_VARIABLE, "8.0")
    args = normal(0, (2, 131, 16), BF16), *layer(1, 16, 512)
    f = jk.accelerate(adapted)
    with jk.use_backend(backend):
        assert kernels(f, *args) == {"lora": 1}
        assert_matches_oracle(f, adapted, *args, products=True)


def gated(which, dropout=False):
    """An MLP with adapters on some of its matrices. Each has three arguments, used or not."""

    def mlp(x, *flat):
        def linear(name, x):
            w, a, b = flat[3 * "gud".index(name) :][:3]
            keep = normal(ord(name), x.shape) > -0.7 if dropout else None
            return adapted(x, w, a, b, keep) if name in which else x @ w

        return linear("d", jax.nn.silu(linear("g", x)) * linear("u", x))

    return mlp


MLP = X, *layer(1, 16, 40), *layer(4, 16, 40, rank=7), *layer(7, 40, 16, rank=1)


@pytest.mark.parametrize("dropout", [False, True])
@pytest.mark.parametrize("which", ["g", "u", "d", "gu", "gd", "ud", "gud"])
def test_any_of_an_mlps_matrices(which, dropout):
    assert_accelerates(gated(which, dropout), *MLP, finds={"gated_mlp": 1})
    assert not reasons(jk.accelerate(gated(which, dropout)), *MLP)


@on_kernels
@pytest.mark.skipif(not has_fused_product(), reason="needs the fused matmul")
@pytest.mark.parametrize(("which", "dropout", "rank"), [("gud", False, 16), ("ud", True, 3), ("gud", False, 72)])
def test_the_mlps_kernels_take_adapters(backend, which, dropout, rank):
    args = normal(0, (150, 72), BF16), *layer(1, 72, 136, rank), *layer(4, 72, 136, 5), *layer(7, 136, 72, rank)
    with jk.use_backend(backend):
        assert kernels(jk.accelerate(gated(which, dropout)), *args) == {"gated_mlp": 1}
        assert_matches_oracle(jk.accelerate(gated(which, dropout)), gated(which, dropout), *args, products=True)


def test_gate_and_up_in_one_adapted_matmul():
    def f(x, *flat):
        gate, up = jnp.split(adapted(x, *flat[:3]), 2, axis=-1)
        return x + adapted(jax.nn.gelu(gate) * up, *flat[3:])

    assert_accelerates(f, X, *layer(1, 16, 80), *layer(4, 40, 16), finds={"gated_mlp": 1})


def test_an_mlp_that_is_not_fused_keeps_its_reason_and_its_adapters(monkeypatch):
    monkeypatch.setenv(card.ARCH_VARIABLE, "8.0")
    assert_accelerates(gated("gud"), *MLP, finds={"lora": 3})
    assert "compute capability 9.0" in reasons(jk.accelerate(gated("gud")), *MLP)
    assert "activation recomputed" in changes(jk.accelerate(gated("gud")), *MLP)


@pytest.mark.parametrize("lora_dtype", [BF16, None])
def test_nnx(lora_dtype):
    linear = functools.partial(
        nnx.LoRALinear,
        lora_rank=4,
        dtype=BF16,
        lora_dtype=lora_dtype,
        rngs=nnx.Rngs(0),
        b_initializer=nnx.initializers.normal(0.3),
    )
    graphdef, state = nnx.split(nnx.Sequential(linear(16, 40), jax.nn.gelu, linear(40, 16), linear(16, 8)))
    leaves, tree = jax.tree.flatten(state)

    def f(x, *leaves):
        return nnx.merge(graphdef, tree.unflatten(leaves))(x)

    assert_accelerates(f, X, *leaves, finds={"mlp": 1, "lora": 1})


def test_linen_with_biases_and_dropout():
    class Linear(nn.Module):
        features: int

        @nn.compact
        def __call__(self, x):
            dense = functools.partial(nn.Dense, dtype=BF16, bias_init=nn.initializers.normal(1))
            return dense(self.features)(x) + 2 * dense(self.features)(
                dense(12)(nn.Dropout(0.2, deterministic=False)(x))
            )

    model, key = nn.Sequential([Linear(40), nn.gelu, Linear(16)]), jax.random.key(0)
    leaves, tree = jax.tree.flatten(model.init({"params": key, "dropout": key}, X))

    def f(x, *leaves):
        return model.apply(tree.unflatten(leaves), x, rngs={"dropout": key})

    assert_accelerates(f, X, *leaves, finds={"mlp": 1})


def log_probabilities(x, layers, labels, adapters=True):
    linear = adapted if adapters else lambda x, w, *_: x @ w
    h = linear(x, *layers[0])
    h += linear(jax.nn.silu(linear(h, *layers[1])) * linear(h, *layers[2]), *layers[3])
    return -optax.softmax_cross_entropy_with_integer_labels(F32(linear(h, *layers[4]))[:, -labels.shape[1] :], labels)


def model(length, width):
    shapes = [(width, width), (width, 4 * width), (width, 4 * width), (4 * width, width), (width, 4 * width)]
    labels = np.random.default_rng(0).integers(0, 4 * width, (2, length // 2))
    return normal(0, (2, length, width), BF16), [layer(3 * i, *shape) for i, shape in enumerate(shapes, 1)], labels


def test_an_adapter_on_the_head_gets_its_gradient_and_only_the_kept_rows():
    x, layers, labels = model(12, 16)

    def f(x, *head):
        return log_probabilities(x, [*layers[:4], head], labels)

    assert_accelerates(f, x, *layers[4], finds={"lora": 2, "gated_mlp": 1, "cross_entropy": 1})
    assert "rows that the loss drops are not multiplied" in changes(jk.accelerate(f), x, *layers[4])


def test_a_frozen_matrix_gets_no_gradient_and_saves_no_input(capsys):
    x, flat = MLP[0], list(MLP[1:])

    def loss(b):
        return F32(jk.accelerate(gated("u"))(x, *flat[:5], b, *flat[6:])).sum()

    print_saved_residuals(loss, flat[5])
    saved = capsys.readouterr().out
    assert saved.count("[2,12,40]") == 1 and "[2,12,16]" not in saved  # The slope by up.
    text = jax.jit(jax.grad(loss)).lower(flat[5]).as_text()
    results = [line.rpartition("->")[2] for line in text.splitlines() if "dot_general" in line]
    assert results and not [each for each in results if "<16x40x" in each or "<40x16x" in each]


@pytest.mark.parametrize("under", [jax.checkpoint, lambda f: lambda x, *rest: jax.vmap(lambda x: f(x, *rest))(x)])
def test_under_a_transformation(under):
    def f(x, *flat):
        return gated("gud")(adapted(x, W, A, B), *flat)

    assert_accelerates(under(f), *MLP, finds={"lora": 1, "gated_mlp": 1})
    got, want = (jax.jit(jax.vmap(each, (0, *[None] * 9)))(*MLP) for each in (jk.accelerate(f), f))
    assert_agree(got, want, 0.016)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_on_a_mesh(kind):
    mesh = make_mesh(kind, kind)
    hidden = [jax.P(None, "b"), jax.P(), jax.P(None, "b")] * 2 + [jax.P("b"), jax.P("b"), jax.P()]
    specs = [jax.P("a"), *(hidden if kind == AxisType.Auto else [jax.P()] * 9)]
    args = [jax.device_put(x, jax.NamedSharding(mesh, spec)) for x, spec in zip(MLP, specs, strict=True)]

    def gradients(f):
        return jax.jit(jax.grad(lambda *args: jnp.square(F32(f(*args))).sum(), range(10)))

    with jax.set_mesh(mesh):
        assert kernels(jk.accelerate(gated("gud")), *args) == {"gated_mlp": 1}
        assert_agree(gradients(jk.accelerate(gated("gud")))(*args), gradients(gated("gud"))(*args), 0.02)


def test_skip_leaves_it():
    assert_same_bits(*(jax.jit(f)(X, W, A, B) for f in (jk.accelerate(adapted, skip=["lora"]), adapted)))
