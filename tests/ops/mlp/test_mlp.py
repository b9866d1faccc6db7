"""The MLPs: their cases, every activation, ragged shapes, what they save, and their errors."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkern as jk
from jaxkern._core.dot import Term
from jaxkern._engines.products.plan import Plan
from jaxkern._gpu import card
from jaxkern._ops.lora import reference as lora
from jaxkern._ops.mlp.kernels import Forward, ForwardOperands, Mlp
from jaxkern._ops.mlp.reference import Operands, Options
from tests import support
from tests.support import ACTIVATION_ORACLES, BF16, F16, F32, assert_close, assert_matches_oracle, normal


def arguments(gated, rows, width, hidden, dtype=BF16):
    x, up, gate = normal(0, (rows, width), dtype), *(normal(i, (width, hidden)) / width**0.5 for i in (1, 2))
    down = normal(3, (hidden, width)) / hidden**0.5
    return (x, gate, up, down) if gated else (x, up, down, normal(4, hidden), normal(5, width))


def check(gated, *shape, activation="silu", dtype=BF16):
    op, oracle = (jk.gated_mlp, support.gated_mlp_oracle) if gated else (jk.mlp, support.mlp_oracle)
    op, oracle = (functools.partial(each, activation=activation) for each in (op, oracle))
    assert_matches_oracle(op, oracle, *arguments(gated, *shape, dtype), products=True)


@pytest.mark.parametrize(("activation", "want"), [("gelu", 269.111), ("gelu_exact", 269.064)])
def test_each_gelu_is_its_own(activation, want):
    one = np.ones((1, 1), np.float32)
    assert jk.gated_mlp(one, 2.7 * one, 100 * one, one, activation=activation).item() == pytest.approx(want, abs=1e-3)


@pytest.mark.parametrize("activation", ACTIVATION_ORACLES)
@pytest.mark.slow
def test_activations_and_slopes_element_by_element(kernel, activation):
    """In float16, which tells the two GELUs apart. The products only pass each number on."""
    x, eye = (
        np.append(np.linspace(-4, 12, 504), [0, -0.0, -30, -200, 200, 1e-3, -1e-3, 2.7]).astype(F16),
        np.eye(8, dtype=F16),
    )
    y, pullback = jax.vjp(lambda x: jk.mlp(x.reshape(-1, 8), eye, eye, activation=activation).ravel(), x)
    with jax.enable_x64():
        want = jax.jvp(ACTIVATION_ORACLES[activation], [x.astype(np.float64)], [np.ones(len(x))])
    for got, exact in zip((y, *pullback(jnp.ones_like(y))), want, strict=True):
        np.testing.assert_allclose(np.float64(got), exact, rtol=5e-4, atol=1e-6)


@pytest.mark.parametrize(
    ("gated", "activation", "dtype"),
    [(True, "relu", F16), (True, "gelu", BF16), (False, "relu", BF16), (False, "relu2", F16)],
)
@pytest.mark.slow
def test_against_the_oracle(kernel, gated, activation, dtype):
    check(gated, 70, 64, 136, activation=activation, dtype=dtype)


@pytest.mark.parametrize("gated", [True, False])
@pytest.mark.slow
def test_a_ragged_tile_leaks_into_no_sum(backend, gated):
    check(gated, 1031, 72, 200)


@pytest.mark.parametrize("gated", [True, False])
@pytest.mark.slow
def test_one_row_and_widths_that_need_padding(kernel, gated):
    check(gated, 1, 77, 301)


@pytest.mark.gpu
@pytest.mark.parametrize("gated", [True, False])
@pytest.mark.parametrize("shape", [(5003, 584, 1544), (2049, 1032, 3080), (1100, 2056, 4104)])
def test_many_tiles_on_each_plan(gated, shape):
    with jk.use_backend("mosaic"):
        check(gated, *shape, activation="silu" if gated else "gelu")


@pytest.mark.parametrize("plan", [Plan(rows=192, cluster_size=1), Plan(64, 256, band_bytes=0)], ids=str)
@pytest.mark.slow
def test_other_plans_are_free_of_races(plan):
    x, gate, up, _ = (jnp.asarray(each, BF16) for each in arguments(True, 400, 136, 136))
    forward = Forward(Options("silu"), saves_slopes=True, plan=plan)
    operands = ForwardOperands(Term(x, (gate, up)), (None, None))
    assert_close(forward("interpret", operands), forward.reference(operands))


@pytest.mark.slow
def test_transposed_matrices_give_the_same(kernel):
    x, gate, up, down = (each.astype(BF16) for each in arguments(True, 70, 72, 136))

    def transposed(x, gate, up, down):
        operands = Operands(x, (gate.T, up.T), (None, None), down.T)
        return Mlp(Options("silu", *[lora.Options(transposed=True)] * 2)).apply("gated_mlp", operands, None)

    assert_matches_oracle(transposed, support.gated_mlp_oracle, x, gate, up, down, products=True)


@pytest.mark.parametrize("gated", [True, False])
def test_float32_takes_the_reference(gated):
    op, oracle = (jk.gated_mlp, support.gated_mlp_oracle) if gated else (jk.mlp, support.mlp_oracle)
    args = arguments(gated, 9, 16, 24, F32)
    assert_matches_oracle(op, oracle, *args)
    assert not support.cuda_kernels(op, *args)
    with pytest.raises(ValueError, match="takes bfloat16 and float16, and x is float32"):
        op(*args, backend="mosaic")


@pytest.mark.parametrize("activation", ["gelu", "relu"])
def test_second_derivatives_of_its_own_backward_pass(activation):
    """On float32, which only the kernels' references take, so that rounding hides no fault."""
    x, up, down, bias, _ = arguments(False, 9, 16, 24, F32)

    def curvature(backend):
        def loss(operands):
            return jnp.sin(Mlp(Options(activation)).differentiable(backend, operands)).sum()

        operands = jax.tree.map(jnp.asarray, Operands(x, (up,), (bias,), down))
        return jax.jvp(jax.grad(loss), (operands,), (operands,))

    assert_close(curvature("auto"), curvature("xla"), 1e-5)


@pytest.mark.parametrize(("gated", "activation", "count"), [(True, "silu", 3), (False, "gelu", 2), (False, "relu", 1)])
def test_it_saves_no_more_than_the_products_and_the_hidden_layer(gated, activation, count):
    op = functools.partial(jk.gated_mlp if gated else jk.mlp, activation=activation)
    pullback = jax.eval_shape(lambda *args: jax.vjp(op, *args)[1], *arguments(gated, 9, 16, 24))
    assert [x.dtype for x in jax.tree.leaves(pullback) if x.shape == (9, 24)] == [BF16] * count


@pytest.mark.slow
def test_slopes_are_written_only_for_a_backward_pass_that_reads_them():
    def results(f):
        text = support.cuda_text(f, *arguments(True, 16, 32, 64))
        launches = [line for line in text.splitlines() if "jaxkern_mlp_forward" in line and "@mosaic_gpu_v2" in line]
        return sorted(line.rpartition(" -> ")[2].count("16x64xbf16") for line in launches)

    assert results(jk.gated_mlp) == [1]
    assert results(jax.value_and_grad(lambda *args: jax.checkpoint(jk.gated_mlp)(*args).sum())) == [1, 3]


@pytest.mark.parametrize(
    ("rows", "width", "hidden", "capability", "reason"),
    [
        (8192, 1024, 3072, "9.0", ""),
        (8192, 8192, 28672, "9.0", "above a width of"),
        (16, 1024, 3072, "9.0", "too few tiles"),
        (8192, 1024, 3071, "9.0", "8 does not divide"),
        (8192, 1024, 3072, "10.0", "needs compute capability 9.0"),
    ],
)
def test_auto_takes_the_fused_product_where_it_wins(monkeypatch, rows, width, hidden, capability, reason):
    monkeypatch.setattr(card, "attached_cards", lambda: (card.Card(compute_capability=capability),))
    args = (jax.ShapeDtypeStruct(shape, BF16) for shape in [(rows, width), (width, hidden), (hidden, width)])
    (entry,) = jk.explain(lambda *args: jk.mlp(*args), *args).entries
    assert (entry.op, entry.kernel) == ("mlp", not reason) and reason in entry.reason


X, UP, DOWN = np.ones((3, 8), BF16), np.ones((8, 16), BF16), np.ones((16, 8), BF16)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: jk.gated_mlp(X, DOWN, UP, DOWN), ValueError, r"gate must have shape \(8, hidden\) .* \(16, 8\)"),
        (lambda: jk.gated_mlp(X, UP, UP[:, :8], DOWN), ValueError, r"up must have gate's shape \(8, 16\)"),
        (lambda: jk.gated_mlp(X, UP, UP, UP), ValueError, r"down must have shape \(16, out\)"),
        (lambda: jk.gated_mlp(X, UP, None, DOWN), TypeError, "up must be an array"),
        (lambda: jk.mlp(X, UP[None], DOWN), ValueError, "up must be a matrix"),
        (lambda: jk.mlp(X, UP, DOWN, X[0]), ValueError, r"up_bias must have shape \(16,\)"),
        (lambda: jk.mlp(X, UP, DOWN, None, UP[0]), ValueError, r"down_bias must have shape \(8,\)"),
        (lambda: jk.mlp(X.astype(int), UP, DOWN), TypeError, "x must have a real floating-point dtype"),
        (lambda: jk.mlp(X, UP, DOWN, activation="swish"), ValueError, "activation must be one of 'silu', .*'swish'"),
        (lambda: jk.mlp(X, UP, DOWN, activation=jax.nn.silu), ValueError, "activation must be one of"),
    ],
)
@pytest.mark.parametrize("name", ["xla", "auto", "mosaic"])
def test_errors(name, call, error, message):
    with jk.use_backend(name), pytest.raises(error, match=message):
        call()
