"""The linear loss: its cases, its options, extreme logits, and its errors. test_chunks.py has the chunks."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkern as jk
from jaxkern._gpu import card
from jaxkern._ops.linear_loss import ops, reference
from tests import support
from tests.support import BF16, F16, F32, assert_close, assert_matches_oracle, normal

loss = jk.linear_cross_entropy
GPU = pytest.param("mosaic", None, marks=pytest.mark.gpu)


def bf16(x):
    return np.asarray(x, np.float32).astype(BF16)


def arguments(rows, width, classes, dtype=BF16):
    labels = np.random.default_rng(0).integers(0, classes, rows)
    return normal(0, (rows, width), dtype), normal(1, (width, classes)) * 2 / width**0.5, labels, normal(2, classes)


def check(*args, transposed=False, **options):
    def ours(x, kernel, labels, bias=None):
        return loss(x, kernel.T if transposed else kernel, labels, bias=bias, transposed=transposed, **options)

    assert_matches_oracle(ours, functools.partial(support.linear_loss_oracle, **options), *args, products=True)


def with_logits(logits, labels, **options):
    """The losses, and the gradient of their sum by logits that a product only passes on."""
    eye = np.eye(len(logits), dtype=BF16)
    losses, pullback = jax.vjp(lambda logits: loss(eye, logits, np.array(labels), **options), np.float32(logits))
    return np.asarray(losses), np.asarray(pullback(jnp.ones_like(losses))[0])


@pytest.mark.slow
def test_each_row_has_its_own_cotangent(backend):
    _, pullback = jax.vjp(lambda kernel: loss(bf16([[1], [2], [3]]), kernel, np.array([0, 0, 1])), jnp.zeros((1, 2)))
    assert pullback(jnp.array([0.0, 2, 3]))[0].tolist() == [[2.5, -2.5]]


@pytest.mark.slow
def test_the_bias_counts_once(backend):
    got = loss(bf16([[0]]), np.ones((1, 2), np.float32), np.array([0]), bias=np.float32([2, 0]))
    assert got.item() == pytest.approx(0.126928, abs=1e-6)


@pytest.mark.slow
def test_a_tied_table_gets_both_gradients(backend):
    def tied(table, dtype):
        return loss(table[:1].astype(dtype), table, np.array([1]), transposed=True, reduction="sum")

    for dtype, tolerance in [(F32, 1e-6), (BF16, 4e-3)]:
        value, gradient = jax.value_and_grad(tied)(jnp.array([[1.0], [0.0]]), dtype)
        assert_close((value, gradient), (1.313262, np.array([[1.462117], [-0.731059]])), tolerance)


@pytest.mark.slow
def test_padding_is_no_class_under_a_cap(backend):
    assert with_logits([[-5, -5, -5]], [1], softcap=1.0)[0].item() == pytest.approx(1.098612, abs=4e-4)


@pytest.mark.slow
def test_the_caps_derivative(backend):
    assert_close(with_logits([[60, 0]], [1], softcap=30.0), (np.array([28.92083]), np.array([[0.070651, -1]])), 4e-3)


@pytest.mark.parametrize("softcap", [None, 1000.0])
@pytest.mark.slow
def test_exponentials_neither_overflow_nor_cancel(backend, softcap):
    logits = np.zeros((300, 1001))
    logits[[0, 1, 2, 3, 290], [7, 0, 0, 0, 1000]] = [200, 12, -3e4, 1e30, 64]
    logits[4], logits[5, 0] = -4096, 2**-7
    logits, labels = np.float64(bf16(logits)), np.zeros(300, int)
    losses, gradient = with_logits(logits, labels, softcap=softcap)
    with jax.enable_x64():
        want, pullback = jax.vjp(lambda x: support.loss_oracle(x, labels, softcap=softcap), logits)
        (want_gradient,) = pullback(np.ones(300))
    if softcap is None:
        assert (losses[0], losses[1]) == (200, pytest.approx(6.125e-3, rel=1e-3))
    np.testing.assert_allclose(losses, want, rtol=1e-4, atol=1e-6)
    for row in (0, 1, 4, 5, 290):
        assert_close(gradient[row], want_gradient[row], 4e-3)
    assert np.isfinite(gradient).all()


@pytest.mark.slow
def test_a_bias_of_minus_infinity_removes_a_class(backend):
    x, kernel, labels, bias = arguments(20, 16, 304)
    bias[100:], labels = -np.inf, labels % 100

    def run(classes):
        f = jax.value_and_grad(lambda *args: loss(*args[:2], labels, bias=args[2], reduction="sum"), (0, 1, 2))
        return f(x, kernel[:, :classes], bias[:classes])

    (value, (dx, dkernel, dbias)), want = run(304), run(100)
    assert_close((value, (dx, dkernel[:, :100], dbias[:100])), want, 4e-3)
    assert not dkernel[:, 100:].any() and not dbias[100:].any()
    assert loss(x, kernel, labels + 100, bias=bias).tolist() == [np.inf] * 20


@pytest.mark.parametrize("dtype", [BF16, F16], ids=["fused", "composed"])
def test_a_float32_bias_is_not_rounded(backend, dtype):
    x, kernel, bias = np.zeros((2, 8), dtype), np.zeros((8, 3), dtype), np.float32([-12.01, -12.02, -3e38])
    losses = jax.jit(functools.partial(loss, bias=bias))(x, kernel, np.array([0, 2]))
    np.testing.assert_allclose(losses, [np.log1p(np.exp(-0.01)), 3e38], rtol=1e-5)


@pytest.mark.parametrize("classes", [64, 61])
@pytest.mark.slow
def test_smoothing_on_huge_logits(backend, classes):
    x, kernel, bias = np.zeros((2, 8), BF16), np.zeros((8, classes), BF16), np.full(classes, -1e9, np.float32)
    losses = jax.jit(functools.partial(loss, bias=bias, label_smoothing=0.1))(x, kernel, np.array([0, 5]))
    np.testing.assert_allclose(losses, np.log(classes), rtol=1e-6)


@pytest.mark.parametrize("weights", [[True, False, False, False, True], [1.0, 0, 0, 0, 1]], ids=["bool", "float"])
@pytest.mark.parametrize(("name", "chunk_size"), [("xla", None), ("auto", 2), ("interpret", None), GPU])
def test_a_weight_of_zero_masks_its_row(name, chunk_size, weights):
    """The rows have a plain label, a removed class, a bad label, a NaN, and an ignored label with a NaN."""
    x, labels = bf16([[1], [1], [1], [np.nan], [np.nan]]), np.array([0, 2, -1, 0, -100])
    options = {"weights": np.array(weights), "reduction": "mean", "chunk_size": chunk_size, "backend": name}
    f = jax.jit(jax.value_and_grad(lambda x, kernel, bias: loss(x, kernel, labels, bias=bias, **options), (0, 1, 2)))
    value, (dx, dkernel, dbias) = f(x, np.zeros((1, 3), np.float32), np.float32([0, 0, -np.inf]))
    assert value == pytest.approx(0.693147, abs=1e-6)
    assert not dx.any() and dkernel[0].tolist() == dbias.tolist() == [-0.5, 0.5, 0]


@pytest.mark.parametrize("options", [{"label_smoothing": 0.1}, {"z_loss": 0.05}], ids=str)
def test_a_second_derivative_by_weights_that_are_zero(options):
    x, kernel, labels, _ = arguments(8, 16, 24)

    def by_weights(losses):
        def inner_product(weights):
            return jnp.vdot(jax.grad(lambda kernel: losses(kernel, weights).sum())(kernel), normal(3, kernel.shape))

        return jax.jit(jax.grad(inner_product))(jnp.zeros(8))

    assert [(e.op, e.kernel) for e in jk.explain(loss, x, kernel, labels).entries] == [("linear_cross_entropy", True)]
    ours = by_weights(lambda kernel, weights: loss(x, kernel, labels, weights=weights, **options))
    stock = by_weights(lambda kernel, weights: support.linear_loss_oracle(x, kernel, labels, **options) * weights)
    assert_close(ours, stock, 1.6e-2)


@pytest.mark.slow
def test_ignored_rows_count_for_nothing_and_bad_labels_give_nan(backend):
    losses, gradient = with_logits([[1e4, 0, 0], [0, 0, 0]], [-100, 1])
    assert losses[0] == 0 and not gradient[0].any() and np.isfinite(gradient).all()
    assert np.isnan(with_logits([[0, 0, 0]] * 3, [3, -1, 2], ignore_index=2)[0]).tolist() == [True, True, False]


@pytest.mark.parametrize(
    "options",
    [
        {"z_loss": 0.01, "transposed": True},
        {"softcap": 3.0},
        {"label_smoothing": 1.0},
        {"label_smoothing": 0.1, "softcap": 3.0, "transposed": True},
    ],
    ids=str,
)
@pytest.mark.parametrize("classes", [200, 393])
@pytest.mark.slow
def test_options_on_ragged_shapes(kernel, options, classes):
    check(*arguments(270, 72, classes), **options)


@pytest.mark.parametrize("dtype", [F32, F16])
def test_other_dtypes_take_the_plain_losss_kernels(kernel, dtype):
    args = arguments(33, 24, 101, dtype)
    with jax.default_matmul_precision("highest"):
        assert_matches_oracle(loss, support.linear_loss_oracle, *args[:3], tolerance=1e-5, products=True)
    assert [(e.op, e.kernel) for e in jk.explain(loss, *args[:3]).entries] == [
        ("linear_cross_entropy", False),
        ("cross_entropy", True),
    ]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "options"),
    [((1031, 136, 50257), {"transposed": True}), ((4099, 1032, 3080), {}), ((2051, 264, 9000), {"softcap": 5.0})],
)
def test_many_tiles_on_each_plan(shape, options):
    x, kernel, labels, bias = arguments(*shape)
    x[[700, 1030]] *= 64  # These are redone.
    # Their few huge logits decide the error. The oracle rounds those after its bias, so it must meet none there.
    bias[[*labels[[700, 1030]], *np.argsort(np.float32(x[[700, 1030]]) @ kernel)[:, -16:].ravel()]] = 0
    with jk.use_backend("mosaic"):
        check(x, kernel, labels, bias, **options)


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
@pytest.mark.parametrize("chunk_size", [None, 4])
def test_weights_and_reductions(reduction, chunk_size):
    x, kernel, labels, _ = arguments(11, 8, 13, F32)
    counted = np.arange(11) % 3 > 0

    def ours(x, kernel, weights):
        return loss(
            x, kernel, np.where(counted, labels, -100), weights=weights, reduction=reduction, chunk_size=chunk_size
        )

    def oracle(x, kernel, weights):
        losses = support.linear_loss_oracle(x, kernel, labels) * weights * counted
        return {"none": losses, "sum": losses.sum(), "mean": losses.sum() / (weights * counted).sum()}[reduction]

    assert_matches_oracle(ours, oracle, x, kernel, np.abs(normal(3, 11)), tolerance=1e-5)
    assert_close(ours(x, kernel, labels > 5), oracle(x, kernel, labels > 5), 1e-5)


@pytest.mark.parametrize("chunk_size", [None, 2])
@pytest.mark.slow
def test_a_mean_over_nothing_is_zero(backend, chunk_size):
    f = functools.partial(loss, labels=np.full(4, -100), reduction="mean", chunk_size=chunk_size)
    assert not any(np.any(each) for each in jax.tree.leaves(jax.value_and_grad(f, (0, 1))(*arguments(4, 8, 16)[:2])))


@pytest.mark.parametrize(
    "options", [{}, {"softcap": 0.5, "chunk_size": 4}, {"softcap": 1.0, "label_smoothing": 0.1}], ids=str
)
@pytest.mark.slow
def test_argmax_is_the_first_of_the_largest_logits(backend, options):
    logits = np.full((7, 403), -9.0, np.float32)
    logits[[1, 1, 2, 2, 3, 3, 4, 5, 5], [5, 300, 5, 300, 70, 6, 402, 200, 201]] = [8, 8, 8, 8, 8, 8, -1, 30, 31]
    labels = np.array([9, 5, 300, 0, -100, 200, 0])
    _, argmax = loss(np.eye(7, dtype=BF16), logits, labels, return_argmax=True, **options)
    assert argmax.tolist() == logits.argmax(-1).tolist() == [0, 5, 5, 6, 402, 201, 0]


@pytest.mark.slow
def test_argmax_is_the_first_nan(backend):
    bias = np.zeros(400, np.float32)
    bias[[150, 390]] = np.nan
    losses, argmax = loss(*arguments(3, 8, 400)[:2], np.array([0, 150, 390]), bias=bias, return_argmax=True)
    assert np.isnan(losses).all() and argmax.tolist() == [150] * 3


@pytest.mark.parametrize("options", [{"z_loss": 0.1, "label_smoothing": 0.2}, {"softcap": 2.0}], ids=str)
@pytest.mark.parametrize("read", ["loss", "picked"])
@pytest.mark.slow
def test_first_and_second_derivatives_of_the_fused_way(options, read):
    """On float32, which only the kernels' references take, so that rounding hides no fault."""
    x, kernel, labels, bias = arguments(9, 16, 24, F32)
    fixed = {"transposed": False, "ignore_index": labels[0], "reduction": "none", "return_argmax": False}
    fixed |= {"weights": None, "chunk_size": None, "z_loss": 0.0, "label_smoothing": 0.0}

    def derivatives(backend):
        def f(floats):
            settings, operands, _ = reference.checked(*floats[:2], labels, bias=floats[2], **fixed | options)
            results = ops.Fused(settings).differentiable(backend, operands)
            return jnp.sin(
                settings.rows(operands, results).losses if read == "loss" else results.statistics.picked
            ).sum()

        return jax.jvp(jax.grad(f), ([x, kernel, bias],), ([x, kernel, bias],))[: 2 if read == "loss" else 1]

    assert_close(derivatives("auto"), derivatives("xla"), 1e-5)


def test_nothing_but_the_kernel_and_two_products_touches_the_logits():
    x, table, labels, bias = (
        jax.ShapeDtypeStruct(*each)
        for each in [((2048, 768), BF16), ((50257, 768), F32), ((2048,), jnp.int32), ((50257,), F32)]
    )
    f = jax.grad(lambda x, table, bias, labels: loss(x, table, labels, bias=bias, transposed=True).sum(), (0, 1, 2))
    lines = [line for line in support.cuda_text(f, x, table, bias, labels).splitlines() if "2048x50304x" in line]
    names = [
        word.strip('"(') for line in lines for word in line.split()[:4] if word.lstrip('"').startswith("stablehlo.")
    ]
    assert set(names) <= {f"stablehlo.{name}" for name in ("custom_call", "optimization_barrier", "dot_general")}
    assert names.count("stablehlo.dot_general") == 2 and not any("2048x50257" in line for line in lines)


@pytest.mark.parametrize(
    ("width", "capability", "reason"), [(8192, "9.0", "above a width"), (1024, "10.0", "capability 9.0")]
)
def test_auto_composes_where_the_fused_product_loses_or_cannot_run(monkeypatch, width, capability, reason):
    monkeypatch.setattr(card, "attached_cards", lambda: (card.Card(compute_capability=capability),))
    args = (
        jax.ShapeDtypeStruct(*each) for each in [((4096, width), BF16), ((width, 32000), BF16), ((4096,), jnp.int32)]
    )
    fused, plain = jk.explain(lambda *args: loss(*args), *args).entries
    assert (plain.op, plain.kernel, fused.kernel) == ("cross_entropy", True, False) and reason in fused.reason


X, KERNEL, LABELS = np.ones((3, 8), BF16), np.ones((8, 16), BF16), np.zeros(3, int)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"kernel": KERNEL.T}, ValueError, r"kernel must have shape \(8, classes\) .* pass transposed=True"),
        ({"transposed": True}, ValueError, r"kernel must have shape \(classes, 8\) .* pass transposed=False"),
        ({"kernel": KERNEL[0]}, ValueError, "kernel must be a matrix"),
        ({"kernel": KERNEL[:, :0]}, ValueError, "at least one class"),
        ({"labels": LABELS[:2]}, ValueError, r"labels must have shape \(3,\) for x of shape \(3, 8\)"),
        ({"labels": X[:, 0]}, TypeError, "labels must be integers"),
        ({"bias": X[0]}, ValueError, r"bias must have shape \(16,\)"),
        ({"weights": X}, ValueError, r"weights must have the labels' shape \(3,\)"),
        ({"weights": LABELS * 1j}, TypeError, "weights must be real"),
        ({"reduction": "average"}, ValueError, "reduction must be one of 'none', 'sum', 'mean'"),
        ({"chunk_size": 0}, ValueError, "chunk_size must be at least 1"),
        ({"chunk_size": 2.0}, TypeError, "chunk_size must be a constant integer"),
        ({"softcap": 0}, ValueError, "softcap must be greater than 0"),
        ({"return_argmax": 1}, TypeError, "return_argmax must be True or False"),
    ],
)
@pytest.mark.parametrize("name", ["xla", "auto", "mosaic"])
def test_errors(name, change, error, message):
    with pytest.raises(error, match=message):
        loss(**{"x": X, "kernel": KERNEL, "labels": LABELS} | change, backend=name)
