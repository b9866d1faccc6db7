"""Temperatures, entropies, probabilities as labels, and the KL divergence."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import jaxkern as jk
import jaxkern.reference
from tests.support import (
    BF16,
    F16,
    F32,
    assert_close,
    assert_matches_oracle,
    divergence_oracle,
    entropy_oracle,
    loss_oracle,
    make_mesh,
    normal,
    with_gradients,
)

everywhere = pytest.mark.parametrize("backend", ["xla", "interpret", pytest.param("mosaic", marks=pytest.mark.gpu)])
# A part of a warp, a ragged warpgroup, and rows that blocks split.
WIDTHS = [3, 1001, 9000, *(pytest.param(each, marks=pytest.mark.gpu) for each in (50257, 151936))]


def probabilities(seed, shape, dtype=F32):
    return np.asarray(jax.nn.softmax(2 * normal(seed, shape))).astype(dtype)


def labels(rows, classes):
    return np.random.default_rng(0).integers(0, classes, rows, np.int32)


def tolerance(dtype):
    return 1e-5 if dtype == F32 else None


@pytest.fixture
def backend_for(request, width):
    with jk.use_backend("mosaic" if request.node.get_closest_marker("gpu") else "interpret"):
        yield


@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize("width", [*WIDTHS, pytest.param(1000, marks=pytest.mark.gpu)])
@pytest.mark.usefixtures("backend_for")
class TestAgainstFloat64:
    def test_divergence(self, width, dtype):
        x, target = ((3 * normal(seed, (5, width))).astype(dtype) for seed in (0, 1))
        f = functools.partial(jk.kl_divergence, temperature=1.5)
        assert_matches_oracle(
            f, lambda x, y: divergence_oracle(x / 1.5, y / 1.5), x, target, tolerance=tolerance(dtype)
        )

    def test_entropy_under_a_cap(self, width, dtype):
        def oracle(x, labels):
            x = 5 * jnp.tanh(x / 5) / 0.7
            return loss_oracle(x, labels, label_smoothing=0.1), entropy_oracle(x)

        f = functools.partial(jk.cross_entropy, softcap=5, temperature=0.7, label_smoothing=0.1, return_entropy=True)
        x = (3 * normal(0, (5, width))).astype(dtype)
        assert_matches_oracle(f, oracle, x, labels(5, width), tolerance=tolerance(dtype))

    @pytest.mark.parametrize("reuse_logits", [False, True])
    def test_probabilities(self, width, dtype, reuse_logits):
        def oracle(x):
            return loss_oracle(x / 2, p.astype(x.dtype), z_loss=0.01), entropy_oracle(x / 2)

        def f(x):
            return jk.cross_entropy(x, p, temperature=2, z_loss=0.01, return_entropy=True, reuse_logits=reuse_logits)

        p = probabilities(1, (5, width))
        assert_matches_oracle(f, oracle, (3 * normal(0, (5, width))).astype(dtype), tolerance=tolerance(dtype))


@everywhere
@pytest.mark.parametrize("width", [3, 9000])
@pytest.mark.parametrize("low", [-200, -np.inf, np.finfo(F32).min])
def test_classes_without_weight(backend, width, low):
    x, target = (np.array([[first, 0, *[low] * (width - 2)]], F32) for first in (0, math.log(3)))

    def f(x, target):
        entropies = (jk.cross_entropy(each, np.array([0]), return_entropy=True)[1] for each in (x, target))
        return jk.kl_divergence(x, target), *entropies, jk.cross_entropy(x, jax.nn.softmax(target))

    with jk.use_backend(backend):
        results, gradients = jax.jit(with_gradients(f))((x, target), (np.ones(1, F32),) * 4)
    np.testing.assert_allclose(np.ravel(results), [0.130812, 0.693147, 0.562335, 0.693147], rtol=1e-5)
    assert np.isfinite(gradients).all() and not np.any(np.array(gradients)[..., 2:])


@everywhere
@pytest.mark.parametrize("width", [3, 9000])
def test_a_teacher_whose_row_is_all_padding(backend, width):
    x, target = normal(0, (2, width)), np.stack([normal(1, width), np.full(width, -np.inf, F32)])
    with jk.use_backend(backend):
        losses, gradients = jax.jit(with_gradients(jk.kl_divergence))((x, target), np.array([1, 0], F32))
    assert losses[1] == 0 and np.isfinite(gradients).all() and not np.any(np.array(gradients)[:, 1])


@everywhere
def test_what_is_not_finite_shows(backend):
    x, target = normal(0, (4, 9000)), normal(1, (4, 9000))
    x[0, 5] = target[1, 8000] = np.nan
    x[2, 8000] = -np.inf
    with jk.use_backend(backend):
        losses = jk.kl_divergence(x, target)
    assert np.isnan(losses[:2]).all() and losses[2] == np.inf and np.isfinite(losses[3])


@everywhere
@pytest.mark.parametrize("dtype", [BF16, F16])
def test_equal_logits_do_not_diverge(backend, dtype):
    x = normal(0, (3, 9000), dtype)
    np.testing.assert_allclose(jk.kl_divergence(x, x, temperature=0.7, backend=backend), 0, atol=1e-6)


@everywhere
def test_an_ignored_row_has_no_entropy(backend):
    x = np.array([[0, 0], [np.nan, 1]], F32)
    f = functools.partial(jk.cross_entropy, labels=np.array([0, -100]), return_entropy=True, backend=backend)
    (_, entropy), (gradient,) = with_gradients(f)((x,), (np.ones(2, F32),) * 2)
    np.testing.assert_allclose(entropy, [math.log(2), 0], rtol=1e-6)
    np.testing.assert_allclose(gradient, [[-0.5, 0.5], [0, 0]], atol=1e-6)


@everywhere
@pytest.mark.parametrize(("chunk_size", "reduction"), [(None, "none"), (4, "none"), (4, "sum")])
@pytest.mark.parametrize("return_entropy", [False, True])
def test_the_linear_loss(backend, chunk_size, reduction, return_entropy):
    given, weights = labels(10, 43), np.arange(10) % 3 > 0

    def oracle(x, kernel):
        logits = (x @ kernel).astype(jnp.promote_types(x.dtype, F32)) / 0.7
        losses = loss_oracle(logits, given) * weights
        losses = losses.sum() if reduction == "sum" else losses
        return (losses, entropy_oracle(logits)) if return_entropy else losses

    options = {"chunk_size": chunk_size, "reduction": reduction, "return_entropy": return_entropy, "backend": backend}
    f = functools.partial(jk.linear_cross_entropy, labels=given, weights=weights, temperature=0.7, **options)
    assert_matches_oracle(
        f, oracle, normal(0, (10, 16), BF16), (normal(1, (16, 43)) / 4).astype(BF16), tolerance=6e-3, products=True
    )


def test_the_entropy_comes_after_the_argmax():
    results = jk.linear_cross_entropy(np.eye(2), np.eye(2), np.arange(2), return_argmax=True, return_entropy=True)
    assert [each.dtype.kind for each in results] == ["f", "i", "f"]


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_vocabulary_that_devices_split(kind):
    def f(x, target):
        return (
            jk.kl_divergence(x, target),
            *jk.cross_entropy(x, given, return_entropy=True),
            jk.cross_entropy(x, target**2),
        )

    mesh, given = make_mesh(kind, kind), labels(4, 64)
    args, cotangents = (3 * normal(0, (4, 64)), normal(1, (4, 64))), tuple(normal(2, (4, 4)))
    args[0][0, :32] += 50
    want = with_gradients(f)(args, cotangents)
    with jax.set_mesh(mesh), jk.use_backend("interpret"):
        placed = jax.device_put(args, jax.P("a", "b")), jax.device_put(cotangents, jax.P("a"))
        assert_close(jax.jit(with_gradients(f))(*placed), want, 1e-5)


X = np.zeros((2, 3), F32)


@pytest.mark.parametrize("module", [jk, jk.reference])
@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda m: m.cross_entropy(X, np.arange(2), temperature=0), ValueError, "temperature must be greater than 0"),
        (lambda m: m.kl_divergence(X, X, temperature=-1), ValueError, "temperature must be greater than 0"),
        (lambda m: m.linear_cross_entropy(X, X.T, np.arange(2), temperature=np.nan), ValueError, "temperature"),
        (lambda m: jax.jit(lambda t: m.kl_divergence(X, X, temperature=t))(1.0), TypeError, "must be a constant"),
        (lambda m: m.kl_divergence(X, X[:1]), ValueError, r"target_logits must have the logits' shape \(2, 3\)"),
        (lambda m: m.kl_divergence(X, X.astype(int)), TypeError, "target_logits must have a real floating"),
        (lambda m: m.cross_entropy(X, X.T), ValueError, r"probabilities of the logits' shape \(2, 3\)"),
        (lambda m: m.cross_entropy(X, X[:, 0]), TypeError, "labels must be integers"),
        (lambda m: m.cross_entropy(X, X, return_entropy="yes"), TypeError, "return_entropy"),
    ],
)
def test_bad_arguments(module, call, error, message):
    with pytest.raises(error, match=message):
        call(module)
