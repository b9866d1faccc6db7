"""`precision="float8"`: its arithmetic, and what it does under each transformation."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxkern as jk
from jaxkern._ops.float8 import plans
from jaxkern.testing import assert_matches_reference
from tests import support
from tests.rewrite.checks import changes, kernels
from tests.support import BF16, E5M2, F16, F32, assert_close, f64, float8_oracle, normal, relative_error

fp8 = functools.partial(jk.accelerate, precision="float8")
gated = support.gated_mlp_oracle
X, W, DY = normal(0, (48, 64)), normal(1, (64, 32)) / 8, normal(2, (48, 32))
MLP = normal(0, (2, 24, 64), BF16), *(normal(i, (64, 96)) / 8 for i in (1, 2)), normal(3, (96, 64)) / 10


@pytest.fixture(autouse=True)
def any_size():
    if reason := plans.obstacle():
        pytest.skip(reason)
    with support.lowering_any_size():
        yield


def passes(f, args, cotangents, matmuls=1):
    assert kernels(fp8(f), *args)["float8_matmul"] == matmuls
    return jax.jit(support.with_gradients(fp8(f)))(args, cotangents)


def oracle(x, w, dy):
    x, w, dy = float8_oracle(x), float8_oracle(w), float8_oracle(dy, E5M2)
    return x @ w, [dy @ w.T, x.T @ dy]


def assert_near(f, *args, matmuls, tolerance=0.13):
    """Near the program's own results, and far enough to show that they were rounded."""
    cotangents = support.cotangents_for(f, args)
    got, want = passes(f, args, cotangents, matmuls), jax.jit(support.with_gradients(f))(args, cotangents)
    assert jax.tree.map(jax.typeof, got) == jax.tree.map(jax.typeof, want)
    errors = jax.tree.leaves(jax.tree.map(relative_error, got, want))
    assert 0.01 < max(errors) < tolerance, errors


@pytest.mark.parametrize("dtype", [F32, BF16, F16])
def test_all_three_passes_round_their_operands(kernel, dtype):
    x, w, dy = (each.astype(dtype) for each in (X, W, DY))
    assert_close(passes(jnp.matmul, (x, w), dy), oracle(x, w, dy), 2e-4 if dtype == F32 else 4e-3)


def test_zeros_and_ones_are_exact(kernel):
    ones = np.ones((32, 32), F32)
    for x in (0 * ones, ones * (np.arange(32) % 2)[:, None].astype(F32)):
        y, (dx, dw) = passes(jnp.matmul, (x, ones), x)
        np.testing.assert_array_equal([y, dx, dw], [x @ ones, x @ ones, x.T @ x])


def test_ones_in_shapes_that_need_padding(kernel):
    y, (dx, dw) = passes(jnp.matmul, (np.ones((3, 130), BF16), np.ones((130, 5), BF16)), np.ones((3, 5), BF16))
    assert [np.unique(F32(each)).tolist() for each in (y, dx, dw)] == [[130], [5], [3]]


@pytest.mark.gpu
def test_long_sums_are_in_float32():
    """The tensor cores' own accumulator has 14 bits, and would stop at a quarter of this."""
    x = np.ones((65536, 64), F32)
    _, (_, dw) = passes(jnp.matmul, (x, x[:64]), x)
    np.testing.assert_array_equal(dw, 65536)
    np.testing.assert_array_equal(jax.jit(fp8(jnp.matmul))(x.T, x), 65536)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_bad_row_is_not_finite_and_spares_the_others(kernel, bad):
    x = MLP[0].copy()
    x[1, 3, 5] = bad
    y, gradients = passes(gated, (x, *MLP[1:]), np.ones_like(x), 3)
    is_bad = ~np.isfinite(F32(y)).all(-1)
    assert np.argwhere(is_bad).tolist() == [[1, 3]] and not np.isfinite(gradients[1]).all()
    assert relative_error(y[~is_bad], gated(*MLP)[~is_bad]) < 0.1


def test_any_magnitude_is_as_accurate_as_one(kernel):
    """One compiled step takes them in turn, so a jump between steps costs nothing either."""
    assert kernels(fp8(jnp.matmul), X, W) == {"float8_matmul": 1}
    step = jax.jit(support.with_gradients(fp8(jnp.matmul)))
    for size in np.float32([1, 500, 1e-12, 1e9]):
        x, dy = X * size, DY * size
        want = f64(x) @ W, [f64(dy) @ W.T, f64(x).T @ dy]
        assert_close(step((x, W), dy), want, 0.07)


def test_small_float16_gradients_do_not_underflow():
    x, w, dy = F16(X), F16(W), F16(DY * 2e-4)
    assert_close(passes(jnp.matmul, (x, w), dy), oracle(x, w, dy), 4e-3)


@pytest.mark.parametrize(
    ("spec", "x", "w"),
    [
        ("btd,fd->btf", (3, 7, 32), (48, 32)),
        ("btd,ndh->btnh", (2, 8, 32), (3, 32, 16)),
        ("btnh,nhd->btd", (2, 8, 2, 16), (2, 16, 48)),
        ("bnth,hnd->btd", (2, 2, 8, 16), (16, 2, 48)),
        ("dbt,df->fbt", (32, 2, 8), (32, 48)),
    ],
)
@pytest.mark.parametrize("matrix_first", [False, True])
def test_any_layout(spec, x, w, matrix_first):
    x, w, (of_x, of_w, out) = normal(0, x, BF16), normal(1, w, BF16), re.split(",|->", spec)

    def f(x, w):
        return jnp.einsum(f"{of_w},{of_x}->{out}", w, x) if matrix_first else jnp.einsum(spec, x, w)

    dy = support.cotangents_for(f, (x, w))
    rounded = F32(float8_oracle(x)), F32(float8_oracle(w))
    assert_close(passes(f, (x, w), dy), support.with_gradients(f)(rounded, F32(float8_oracle(dy, E5M2))), 4e-3)


def packed(x, gate, up, down):
    first, second = jnp.split(x @ BF16(jnp.concatenate([gate, up], 1)), 2, -1)
    return (jax.nn.gelu(first) * second) @ BF16(down)


def biased(x, gate, up, down):
    return support.mlp_oracle(x, up, down, gate[0], gate[:, 1])


def adapted(x, gate, up, down, factor=1):
    def layer(x, w):
        w = w.astype(x.dtype)
        return x @ w + (x @ w[:, :2]) @ (factor * w[:2])

    return layer(jax.nn.silu(layer(x, gate)) * layer(x, up), down)


@pytest.mark.parametrize(("f", "matmuls"), [(gated, 3), (packed, 3), (biased, 2), (adapted, 3)])
def test_mlps(kernel, f, matmuls):
    x, *matrices = MLP
    assert_near(f, x[:, :23], *matrices, matmuls=matmuls)
    with jk.use_backend("mosaic"):
        assert "amax" in support.cuda_kernels(fp8(f), *MLP)


def test_an_mlp_in_float32_gets_float32_gradients():
    args = F32(MLP[0]), *MLP[1:]
    assert_near(gated, *args, matmuls=3)
    _, gradients = passes(gated, args, args[0], 3)
    assert all(np.mean(each != F32(BF16(each))) > 0.5 for each in gradients[1:])


def test_an_activation_without_a_kernel():
    assert_near(lambda x, _, up, down: jnp.sin(x @ BF16(up)) @ BF16(down), *MLP, matmuls=2)


@support.on_both
def test_adapters_at_zero_change_no_bit(platform):
    with_zeros, plain = (jax.jit(fp8(f))(*MLP) for f in (functools.partial(adapted, factor=0), gated))
    support.assert_same_bits(with_zeros, plain)


def test_all_that_is_saved_has_8_bits():
    _, pullback = jax.eval_shape(lambda *args: jax.vjp(fp8(gated), *args), *MLP)
    saved = [x for x in jax.tree.leaves(pullback) if x.size > 1]
    assert len(saved) >= 7 and {x.dtype.itemsize for x in saved} == {1}


def block(x, scale, *matrices):
    h = BF16(support.norm_oracle(False, F32(x), scale))
    return x + sum(jnp.tanh(h @ BF16(each)) for each in matrices)


def test_an_array_is_quantised_once_and_a_norm_gives_its_maximum():
    args = MLP[0], normal(1, 64), *(normal(i, (64, 64)) / 8 for i in range(3))
    assert_near(block, *args, matmuls=3)
    assert "quantised once" in (made := changes(fp8(block), *args)) and "gives the maximum" in made

    def policy_and_reference(x, w):
        return jnp.tanh(x @ BF16(w)) - (2 * x) @ BF16(lax.stop_gradient(w))

    for f, given, quantised, maxima in [(block, args, 4, 3), (policy_and_reference, (args[0], args[2]), 3, 3)]:
        text = str(jax.make_jaxpr(fp8(f))(*given))
        assert (text.count("name=quantize"), text.count("name=amax")) == (quantised, maxima)


def layers(policy):
    def f(x, *matrices):
        layer = jax.checkpoint(lambda x, own: (x + gated(x, *own), None), policy=policy)
        return lax.scan(layer, x, [jnp.stack([each, -each]) for each in matrices])[0]

    return f


@support.on_both
def test_under_scan_and_checkpoint(platform):
    assert_near(layers(None), *MLP, matmuls=6, tolerance=0.16)


def test_a_policy_that_saves_matmuls_saves_these():
    def flops(policy):
        loss = fp8(lambda *args: F32(jax.checkpoint(gated, policy=policy)(*args) ** 2).sum())
        return jax.jit(jax.value_and_grad(loss, range(4))).lower(*MLP).cost_analysis()["flops"]

    one_matmul = 2 * 48 * 64 * 96
    assert flops(None) - flops(jax.checkpoint_policies.dots_with_no_batch_dims_saveable) >= 2 * one_matmul


@support.on_both
def test_under_vmap_each_example_has_its_own_scale(platform):
    gradient = jax.grad(fp8(lambda *args: F32(gated(*args)).sum()), 2)
    xs = np.stack([MLP[0], MLP[0] * 2.0**-20])
    got = jax.jit(jax.vmap(gradient, (0, None, None, None)))(xs, *MLP[1:])
    assert_close(list(got), [jax.jit(gradient)(x, *MLP[1:]) for x in xs], 4e-3)


@pytest.mark.parametrize("precision", ["bfloat16", "float8"])
@pytest.mark.parametrize(
    "mode",
    [
        jax.enable_x64,
        jax.disable_jit,
        functools.partial(jax.numpy_dtype_promotion, "strict"),
        functools.partial(jax.numpy_rank_promotion, "raise"),
        functools.partial(jax.enable_checks, True),
        functools.partial(jax.debug_nans, True),
    ],
)
def test_jaxs_modes(precision, mode):
    def loss(x, gate, up, down):
        return jnp.square(jnp.tanh(gated(x, gate, up, down)) @ gate).sum()

    args, gradient = (F32(MLP[0]), *MLP[1:]), jax.grad(jk.accelerate(loss, precision=precision), range(4))
    want = jax.jit(gradient)(*args)
    with mode():
        assert_close(gradient(*args), want, 0.03)
        support.cuda_text(gradient, *args)


@pytest.mark.parametrize("trained", range(4))
def test_what_is_frozen_costs_no_matmul(trained):
    def loss(*args):
        return F32(gated(*args) ** 2).sum()

    gradient = jax.jit(jax.grad(fp8(loss), trained)).lower(*MLP).compile()
    assert relative_error(gradient(*MLP), jax.grad(loss, trained)(*MLP)) < 0.13
    assert gradient.as_text().count(" dot(") == [6, 5, 5, 4][trained]


@pytest.mark.parametrize("f", [gated, layers(None), lambda x, gate, *_: x @ BF16(gate)])
def test_a_second_derivative_is_refused(f):
    gradient = jax.grad(fp8(lambda gate: F32(f(MLP[0], gate, *MLP[2:]) ** 2).sum()))
    with pytest.raises(NotImplementedError, match="no second derivative"):
        jax.eval_shape(lambda gate: jax.jvp(gradient, [gate], [gate]), MLP[1])


def test_assert_matches_reference_runs_the_rounding_and_notices_a_wrong_scale(monkeypatch):
    monkeypatch.setattr("jaxkern._gpu.card.attached_cards", lambda: ())
    assert_matches_reference(fp8(gated), *MLP)
    jax.clear_caches()
    monkeypatch.setattr("jaxkern._ops.float8.reference.scaled", lambda x, scale: x / scale / 1.5)
    with pytest.raises(AssertionError, match="relative error"):
        assert_matches_reference(fp8(jnp.matmul), X, W)
    jax.clear_caches()


@pytest.mark.gpu
@pytest.mark.parametrize("triton", [False, True])
def test_cublas_gets_fp8_operands_and_the_scales(triton):
    shapes = [(4, 1024, 2048), (2048, 512), (2048, 512), (512, 2048)]
    args = [normal(i, shape, F32 if i else BF16) / (40 if i else 1) for i, shape in enumerate(shapes)]
    options = {"xla_gpu_enable_triton_gemm": triton, "xla_gpu_autotune_level": 4 * triton}
    step = jax.jit(support.with_gradients(fp8(gated))).lower(args, args[0]).compile(options)
    assert_close(step(args, args[0]), jax.jit(support.with_gradients(gated))(args, args[0]), 0.13)
    assert re.findall(r'custom_call_target="(__cublas[^"]*)', step.as_text()) == ["__cublas$lt$matmul$f8"] * 9
    assert not re.search(r" dot\(", step.as_text())  # One that Triton had taken would still be there.
