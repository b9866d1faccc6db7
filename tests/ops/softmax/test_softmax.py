import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkern as jk
from tests import support
from tests.support import BF16, F32, assert_close, normal

WIDTHS = [2, 1000, 8197, *(pytest.param(width, marks=pytest.mark.gpu) for width in (32000, 50257, 131072, 262144))]


def loss_and_gradient(logits, labels, **options):
    losses, pullback = jax.vjp(lambda x: jk.cross_entropy(x, labels, **options), logits)
    return losses, pullback(jnp.ones_like(losses))[0]


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.slow
def test_widths(width, request):
    on_gpu = request.node.get_closest_marker("gpu")
    rows = 2**22 // width + 3 if on_gpu else 3
    x, labels = normal(0, (rows, width)) * 3, np.random.default_rng(1).integers(0, width, rows, np.int32)
    with jk.use_backend("mosaic" if on_gpu else "interpret"):
        support.assert_matches_oracle(
            lambda x, labels: (jk.softmax(x), jk.log_softmax(x), jk.cross_entropy(x, labels)),
            lambda x, labels: (jnp.exp(log_p := support.log_softmax_oracle(x)), log_p, support.loss_oracle(x, labels)),
            *(x, labels),
            tolerance=1e-5,
        )


@pytest.mark.parametrize("width", [50257, 151936, 262144])
def test_lowers_for_cuda(width):
    x, labels = jax.ShapeDtypeStruct((16384, width), BF16), jax.ShapeDtypeStruct((16384,), jnp.int32)
    assert support.cuda_kernels(support.with_gradients(jk.softmax), (x,), x) == ["softmax_backward", "softmax_forward"]
    text = support.cuda_text(loss_and_gradient, x, labels)
    assert text.count("@mosaic_gpu_v2") == 2
    assert f"16384x{width}xf32" not in text  # No float32 copy of the logits.


@pytest.mark.parametrize(
    ("rows", "width", "dtype"), [(7, 100, F32), (3, 1000, BF16), (3, 2056, BF16), (5, 2049, F32), (2, 8197, BF16)]
)
@pytest.mark.slow
def test_reusing_the_logits_changes_no_bit(kernel, rows, width, dtype):
    rows = rows * 1001 if kernel == "mosaic" else rows  # Enough blocks at once for a race to show.
    values, labels = normal(0, (rows, width), dtype), np.random.default_rng(1).integers(0, width, rows, np.int32)
    x, reusing = jnp.asarray(values), functools.partial(loss_and_gradient, reuse_logits=True)
    want = jax.jit(loss_and_gradient)(x, labels)
    support.assert_same_bits(reusing(x, labels), want)
    support.assert_same_bits(jax.jit(lambda x: (reusing(x, labels), x))(x), (want, values))
    support.assert_same_bits(jax.jit(reusing, donate_argnums=0)(x, labels), want)


@pytest.mark.parametrize("reuse", [False, True])
def test_only_reused_logits_share_a_buffer_with_their_gradient(reuse):
    x, labels = jax.ShapeDtypeStruct((512, 50304), BF16), jax.ShapeDtypeStruct((512,), jnp.int32)
    text = support.cuda_text(functools.partial(loss_and_gradient, reuse_logits=reuse), x, labels)
    (launch,) = [line for line in text.splitlines() if "@mosaic_gpu_v2" in line and "entropy_backward" in line]
    assert ("output_operand_alias<" in launch) == reuse


@pytest.mark.slow
def test_a_split_row_has_the_same_loss_in_any_batch(kernel):
    rows = 515 if kernel == "mosaic" else 3
    x, labels = normal(0, (rows, 20000)), np.arange(rows)
    run = jax.jit(loss_and_gradient)
    whole = run(x, labels)
    for some in (slice(1), slice(1, None)):
        support.assert_same_bits(run(x[some], labels[some]), jax.tree.map(lambda y, some=some: y[some], whole))


def test_huge_logits(backend):
    x = jnp.array([[3e38, 3e38, -3e38, 0.0], [1e4, 1e4 + 1, -jnp.inf, -jnp.inf]])
    assert_close(jk.softmax(x), np.array([[0.5, 0.5, 0, 0], [1 / (1 + np.e), np.e / (1 + np.e), 0, 0]]))
    assert_close(jk.cross_entropy(x, jnp.array([0, 1])), np.log([2, 1 + 1 / np.e]))


@pytest.mark.parametrize("width", [64, 8197])
def test_smoothing_on_rows_of_huge_logits(backend, width):
    x = np.float32([[-1e9], [np.finfo(np.float32).min], [0]]).repeat(width, axis=1)
    x[2, -4:] = x[1, 0]
    losses, gradient = jax.jit(functools.partial(loss_and_gradient, label_smoothing=0.1))(x, np.zeros(3, int))
    np.testing.assert_allclose(losses, [np.log(width), np.log(width), -x[1, 0] / width * 0.4], rtol=1e-6)
    assert np.isfinite(gradient).all()


@pytest.mark.slow
def test_a_part_of_a_row_that_is_all_minus_infinity(backend):
    x = jnp.full((1, 32768), -jnp.inf).at[0, -1].set(0)
    loss, gradient = loss_and_gradient(x, jnp.array([32767]))
    assert loss == 0 and not np.any(gradient)
    np.testing.assert_array_equal(jk.softmax(x), np.eye(1, 32768, 32767))


def test_a_row_of_minus_infinity_is_nan(backend):
    x = jnp.full((2, 64), -jnp.inf).at[1].set(0)
    for y in (jk.softmax(x), jk.log_softmax(x), jk.cross_entropy(x, jnp.array([0, 0]))):
        assert np.isnan(y[0]).all() and np.isfinite(y[1]).all()


def test_bad_labels(backend):
    x = jnp.zeros((4, 64)).at[0].set(jnp.nan)  # Even NaN logits do not matter in an ignored row.
    losses, gradient = loss_and_gradient(x, jnp.array([-100, -1, 64, 63]), label_smoothing=0.1, z_loss=0.0)
    np.testing.assert_allclose(losses, [0, np.nan, np.nan, np.log(64)], rtol=1e-6)
    assert not np.any(gradient[0]) and np.isnan(gradient[1:3]).all() and np.isfinite(gradient[3]).all()


def test_a_64_bit_label_does_not_wrap_into_a_class_or_the_ignore_index():
    losses = jk.cross_entropy(jnp.zeros((4, 2)), np.array([1, 2**32 + 1, 2**32 - 100, -(2**32)], np.int64))
    np.testing.assert_allclose(losses, [np.log(2), np.nan, np.nan, np.nan], rtol=1e-6)


def test_labels_of_any_integer_dtype_and_other_ignore_indices():
    x = jnp.zeros((2, 300))
    np.testing.assert_allclose(jk.cross_entropy(x, np.array([156, 255], np.uint8)), np.log(300), rtol=1e-6)
    assert np.isnan(jk.cross_entropy(x, np.array([2**32 - 100, 2**31], np.uint32))).all()
    np.testing.assert_allclose(jk.cross_entropy(x, jnp.array([0, 1]), ignore_index=0), [0, np.log(300)], rtol=1e-6)
    assert np.isnan(jk.cross_entropy(x, jnp.array([-100, 0]), ignore_index=None)[0])


def test_the_loss_is_not_rounded_to_16_bits(backend):
    loss = jk.cross_entropy(jnp.zeros((1, 50257), BF16), jnp.array([7]))
    assert loss.dtype == F32 and loss[0] == pytest.approx(10.8249, abs=1e-4)


@pytest.mark.slow
def test_sharded_classes_exchange_only_row_statistics():
    mesh = support.make_mesh(*[jax.sharding.AxisType.Explicit] * 2)
    x, labels = normal(0, (6, 256)) * 3, np.array([0, 127, 128, 255, -100, 5], np.int32)
    x[5, 128:] = -np.inf
    options = {"z_loss": 0.01}
    want = loss_and_gradient(x, labels, backend="xla", **options)
    args = jax.device_put((x, labels), (jax.NamedSharding(mesh, jax.P("a", "b")), jax.NamedSharding(mesh, jax.P("a"))))
    for name in ("interpret", "auto"):
        compiled = jax.jit(functools.partial(loss_and_gradient, backend=name, **options)).lower(*args).compile()
        assert_close(compiled(*args), want, tolerance=1e-5)
    assert "all-gather" not in compiled.as_text()
    launches = [line for line in support.cuda_text(loss_and_gradient, *args).splitlines() if "@mosaic_gpu_v2" in line]
    assert [bool(re.search(r" : \(tensor<3x128xf32>", line)) for line in launches] == [True, True]


X, LABELS = jnp.ones((2, 8)), jnp.zeros(2, int)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: jk.cross_entropy(X, jnp.zeros(2)), TypeError, "one class a row, or probabilities .* got float32"),
        (
            lambda: jk.cross_entropy(X, LABELS[:, None]),
            ValueError,
            r"labels must have shape \(2,\).*got shape \(2, 1\)",
        ),
        (lambda: jk.cross_entropy(X[:, :0], LABELS), ValueError, "at least one class"),
        (lambda: jk.cross_entropy(X, LABELS, label_smoothing=1.5), ValueError, "label_smoothing must be at most 1"),
        (lambda: jk.cross_entropy(X, LABELS, z_loss=-1), ValueError, "z_loss must be at least 0"),
        (lambda: jk.cross_entropy(X, LABELS, ignore_index=0.5), TypeError, "ignore_index must be an integer"),
        (lambda: jk.cross_entropy(X, LABELS, reuse_logits="no"), TypeError, "reuse_logits must be True or False"),
        (lambda: jk.softmax(jnp.float32(1)), ValueError, "x must have at least 1 axis"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_the_caps_derivative(backend):
    logits = np.float32([[60, 0]])
    losses, gradient = loss_and_gradient(logits, np.array([1]), softcap=30)
    np.testing.assert_allclose(losses, [28.92083], rtol=1e-6)
    np.testing.assert_allclose(gradient, [[0.070651, -1]], rtol=1e-5)


@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize(("softcap", "spread"), [(1.0, 30), (30.0, 1), (30.0, 10), (64.0, 0.01), (1e6, 3)])
@pytest.mark.slow
def test_a_cap_is_accurate_near_zero_and_when_it_saturates(kernel, softcap, spread, dtype):
    x, labels = (normal(0, (5, 8197)) * spread).astype(dtype), np.arange(5) * 999
    x[0, 1:3] = -np.inf, np.inf if softcap < 100 else 0
    ours, oracle = (functools.partial(f, softcap=softcap) for f in (jk.cross_entropy, support.loss_oracle))
    support.assert_matches_oracle(ours, oracle, x, labels, tolerance=1e-5 if dtype == F32 else 4e-3)
    with jax.enable_x64():
        losses = np.asarray(oracle(x.astype(np.float64), labels))
    assert_close(ours(x, labels), losses, 1e-5)  # They are float32 for any logits.


@pytest.mark.parametrize("softcap", [0, -1.0, np.inf, "30"])
def test_a_bad_cap_is_named(softcap):
    with pytest.raises((ValueError, TypeError), match="softcap must be"):
        jk.cross_entropy(np.zeros((1, 2), F32), np.array([0]), softcap=softcap)
