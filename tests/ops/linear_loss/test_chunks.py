"""The linear loss, a chunk of rows at a time."""

import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkern as jk
from tests import support
from tests.support import BF16, F16, F32, assert_close, normal

loss = jk.linear_cross_entropy


def gradient(labels, **options):
    return jax.jit(jax.value_and_grad(lambda x, kernel: loss(x, kernel, labels, **options).sum(), (0, 1)))


@pytest.mark.parametrize("reduction", ["sum", "none"])
@pytest.mark.parametrize("name", ["xla", "auto", pytest.param("mosaic", marks=pytest.mark.gpu)])
def test_chunks_add_up_in_float32(name, reduction):
    f = gradient(np.zeros(1024, int), reduction=reduction, chunk_size=1, backend=name)
    assert f(np.ones((1024, 1), BF16), np.zeros((1, 2), BF16))[1][1].tolist() == [[-512, 512]]


@pytest.mark.slow
def test_chunks_on_the_kernels(kernel):
    """One number's rounding error is small by chance, so the mean is checked together with the rows' losses."""
    labels = np.arange(150).reshape(3, 50) * 7 % 201

    def ours(x, table, bias):
        f = functools.partial(loss, x, table, labels, bias=bias, transposed=True, chunk_size=80)
        return f(reduction="none") - f(reduction="mean")

    def oracle(x, table, bias):
        losses = support.linear_loss_oracle(x, table.T, labels, bias)
        return losses - losses.mean()

    args = normal(0, (3, 50, 72), BF16), normal(1, (201, 72)) / 4, normal(2, 201)
    support.assert_matches_oracle(ours, oracle, *args, products=True)


@pytest.mark.parametrize(("rows", "size"), [((13,), 4), ((4, 6), 8), ((4, 6), 5), ((2, 3, 5), 1), ((7, 1), 3), ((), 1)])
@pytest.mark.parametrize("name", ["xla", "auto"])
def test_any_rows_give_what_one_chunk_gives(name, rows, size):
    labels, args = np.arange(math.prod(rows)).reshape(rows) % 11, (normal(0, (*rows, 8)), normal(1, (8, 11)))
    for reduction in ("none", "mean"):
        f = functools.partial(gradient, labels, reduction=reduction, backend=name)
        assert_close(f(chunk_size=size)(*args), f()(*args), 1e-5)


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("name", ["xla", "auto"])
@pytest.mark.parametrize("platform", ["cpu", "cuda"])
def test_no_array_has_more_than_a_chunk_of_logits(name, reduction, platform):
    f = gradient(np.zeros((4, 2048), np.int32), reduction=reduction, chunk_size=1024, backend=name)
    traced = f.trace(jax.ShapeDtypeStruct((4, 2048, 64), BF16), jax.ShapeDtypeStruct((64, 4096), F32))
    shapes = re.findall(r"tensor<([\dx]+)x[a-z]", traced.lower(lowering_platforms=(platform,)).as_text())
    assert max(math.prod(map(int, shape.split("x"))) for shape in shapes) == 1024 * 4096


@pytest.mark.parametrize(("reduction", "products"), [("sum", 3), ("mean", 3), ("none", 4)])
@pytest.mark.parametrize("name", ["xla", "auto"])
def test_a_reduced_loss_takes_three_products(name, reduction, products):
    f = gradient(np.zeros(64, np.int32), reduction=reduction, chunk_size=16, backend=name)
    text = f.lower(normal(0, (64, 8)), normal(1, (8, 24))).compile().as_text()
    assert len(re.findall(r" dot\(", text)) == products


@pytest.mark.slow
def test_a_loss_scale_reaches_float16_gradients_before_they_underflow():
    x, kernel, labels = normal(0, (64, 16), F16), (normal(1, (16, 40)) / 4).astype(F16), np.arange(64) % 40

    def scaled(x, kernel, chunk_size=16):
        return 2.0**24 * loss(x, kernel, labels, weights=np.full(64, 2.0**-24), reduction="sum", chunk_size=chunk_size)

    assert_close(jax.grad(scaled, (0, 1))(x, kernel), jax.grad(scaled, (0, 1))(F32(x), F32(kernel), None), 2e-3)


@pytest.mark.parametrize("name", ["xla", "auto", pytest.param("mosaic", marks=pytest.mark.gpu)])
def test_a_loss_scale_saves_a_tiny_float16_probability(name):
    def scaled(kernel):
        return 2.0**15 * loss(np.ones((2, 1), F16), kernel, np.zeros(2, int), reduction="mean", chunk_size=1)

    with jk.use_backend(name):
        assert jax.jit(jax.grad(scaled))(np.float32([[0, -20]]))[0, 1] == pytest.approx(6.754e-5, rel=2e-3)


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize(
    "transform",
    [
        lambda f: lambda x: jax.vmap(jax.grad(f))(jnp.stack([x, -x])),
        lambda f: jax.grad(jax.checkpoint(f)),
        lambda f: lambda x: jax.jvp(jax.grad(f), (x,), (x,)),
        lambda f: jax.grad(lambda x: jax.lax.scan(lambda x, _: (x * f(x) / 9, None), x, length=2)[0].sum()),
        lambda f: lambda x: jax.jvp(jk.use_backend("xla")(f), (x,), (x,)),
    ],
    ids=["vmap", "checkpoint", "second derivative", "scan", "jvp"],
)
@pytest.mark.slow
def test_transformations(transform, reduction):
    def of(chunk_size):
        return lambda x: loss(x, x.T / 3, np.arange(10), reduction=reduction, chunk_size=chunk_size).sum()

    x = jnp.asarray(normal(0, (10, 8))) / 2
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        assert_close(jax.jit(transform(of(4)))(x), jax.jit(transform(of(None)))(x), 1e-5)


def test_symbolic_rows_are_refused_by_name():
    (rows,) = jax.export.symbolic_shape("rows")
    args = (
        jax.ShapeDtypeStruct((rows, 8), F32),
        jax.ShapeDtypeStruct((8, 8), F32),
        jax.ShapeDtypeStruct((rows,), jnp.int32),
    )
    with pytest.raises(ValueError, match="chunk_size needs a known number of rows"):
        jax.eval_shape(functools.partial(loss, chunk_size=4), *args)
