"""`ragged_dot`: its cases, any sizes, the blocks for other cards, and its errors."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkern as jk
import jaxkern.reference
from jaxkern._core.dot import Term
from jaxkern._engines.products.plan import Plan
from jaxkern._gpu import card
from jaxkern._ops.ragged import kernels
from jaxkern._ops.ragged.reference import Groups, Operands, Options
from tests import support
from tests.support import BF16, F16, F32, assert_close, assert_matches_oracle, assert_same_bits, normal, on_both

ROWS = 300
SIZES = {
    "even": [60] * 5,
    "at the edges of boxes": [64, 0, 128, 65, 43],
    "a few large": [81, 50, 59, 50, 60],
    "one takes all": [0, 0, ROWS, 0, 0],
    "one takes half": [30, 150, 40, 40, 40],
    "spare rows": [0, 1, 130, 0, 7],
    "none": [0] * 5,
    "too many": [200, 90, 50, 0, 9],
    "negative": [100, -70, 31, -(2**31), 100],
    "huge": [3, 2**31 - 1, 2**31 - 1, 2**31 - 1, 5],
}


def arguments(rows, width, columns, groups, dtype=BF16):
    return normal(0, (rows, width), dtype), normal(1, (groups, width, columns)) / width**0.5


def check(sizes, x, matrices, op=jk.ragged_dot):
    """The sizes are hidden from the compiler."""

    def f(x, matrices):
        return op(x, matrices, jax.lax.optimization_barrier(jnp.asarray(sizes, jnp.int32)))

    assert_matches_oracle(f, functools.partial(support.ragged_oracle, group_sizes=sizes), x, matrices, products=True)


def gradients(x, matrices, sizes, op=jk.ragged_dot, dy=1):
    y, pullback = jax.vjp(lambda *args: op(*args, jnp.array(sizes)), x, matrices)
    return [np.float32(each).ravel().tolist() for each in (y, *pullback(jnp.ones_like(y) * dy))]


def column(*numbers):
    return np.array(numbers, BF16)[:, None]


def test_an_empty_group_gets_a_gradient_of_zero(backend):
    assert gradients(column(1, 2, 4), column(1, 1, 1)[..., None], [2, 0, 1])[2] == [3, 0, 4]


def test_a_row_past_the_last_group_gives_zeros_whatever_it_holds(backend):
    got = gradients(column(1, 2, np.nan), column(10, 100)[..., None], [1, 1], dy=column(1, 1, np.nan))
    assert got == [[10, 200, 0], [10, 100, 0], [1, 2]]


def assert_nan_stays_in_its_group(op):
    x, matrices = arguments(ROWS, 8, 8, 5)
    x[100], matrices[1], sizes = np.nan, np.inf, [5, 200, 30, 25, 20]
    y, pullback = jax.vjp(lambda *args: op(*args, jnp.array(sizes)), x, matrices)
    dx, dmatrices = pullback(y)
    for got, start, end in [(y, 5, 205), (dx, 5, 205), (dmatrices, 1, 2)]:
        is_finite = np.isfinite(np.float32(got)).reshape(len(got), -1).all(1)
        assert np.flatnonzero(~is_finite).tolist() == list(range(start, end))


def test_a_nan_stays_in_its_group(backend):
    assert_nan_stays_in_its_group(jk.ragged_dot)


@pytest.mark.parametrize("name", SIZES)
def test_any_sizes(backend, name):
    check(SIZES[name], *arguments(ROWS, 72, 136, 5))


@pytest.mark.parametrize("dtype", [BF16, F16])
def test_widths_that_need_padding(kernel, dtype):
    check([3, 0, 66], *arguments(71, 13, 67, 3, dtype))


@pytest.mark.parametrize("dtype", [F32, F16])
def test_a_result_of_another_dtype(backend, dtype):
    (x, matrices), sizes = arguments(150, 72, 72, 3), [70, 9, 66]
    y, pullback = jax.vjp(
        lambda *args: jk.ragged_dot(*args, np.array(sizes), preferred_element_type=dtype), x, matrices
    )
    want, exact = jax.vjp(lambda *args: support.ragged_oracle(*args, sizes), F32(x), F32(matrices.astype(BF16)))
    assert y.dtype == dtype
    with jax.default_matmul_precision("highest"):
        assert_close(y, support.ragged_oracle(F32(x), F32(matrices.astype(BF16)), sizes))
    assert_close(pullback(y), exact(want), 2 * support.TOLERANCES["bfloat16"])


def test_transposed_matrices(kernel):
    def op(x, matrices, sizes):
        operands = Operands(x, matrices.mT.astype(BF16), Groups.of(sizes, len(x)))
        return kernels.RaggedDot(Options(transposed=True)).apply("ragged_dot", operands, None)

    check([70, 0, 9, 66], *arguments(150, 72, 136, 4), op)


PLANS = [
    Plan(),
    Plan(192, cluster_size=1),
    Plan(128, 192, cluster_size=1),
    Plan(64, cluster_size=1),
    Plan(64, 256, cluster_size=1, buffers=2, cooperative=True),
]


@pytest.mark.parametrize("plan", PLANS, ids=str)
@pytest.mark.slow
def test_other_plans(kernel, fused_product, plan):
    (x, matrices), groups = arguments(400, 136, 264, 4), Groups.of(jnp.array([70, 0, 270, 9]), 400)
    matmul, operands = (
        kernels.Matmul(Options(), plan=plan),
        kernels.MatmulOperands((Term(x, (BF16(matrices),)),), groups),
    )
    assert_close(y := matmul(kernel, operands), matmul.reference(operands))
    if not plan.cooperative:
        cotangent, operands = kernels.MatrixCotangent(Options(), plan=plan), kernels.CotangentOperands(x, y, groups)
        assert_close(cotangent(kernel, operands), cotangent.reference(operands))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["mosaic", "blocks"])
@pytest.mark.parametrize(
    "shape", [(9001, 264, 520, 512), (5003, 1032, 776, 32), (3001, 2056, 4104, 3), (5, 64, 64, 128)]
)
def test_many_tiles_repeat_bit_for_bit(name, shape):
    rng, (x, matrices) = np.random.default_rng(0), arguments(*shape)
    sizes = rng.multinomial(shape[0] * 0.97, rng.dirichlet(np.full(shape[-1], 0.5)))
    op = in_blocks if name == "blocks" else functools.partial(jk.ragged_dot, backend=name)
    run = jax.jit(support.with_gradients(op))
    dy = normal(2, (shape[0], shape[2]), BF16)
    got = run((x, matrices, sizes), dy)
    assert_same_bits(got, run((x, matrices, sizes), dy))
    x, matrices, dy, ends = np.float32(x), np.float32(matrices.astype(BF16)), np.float32(dy), np.cumsum(sizes)
    xs, dys, spare = np.split(x, ends)[:-1], np.split(dy, ends)[:-1], [(0, len(x) - ends[-1]), (0, 0)]
    y, dx = (np.pad(np.vstack(list(map(np.dot, *each))), spare) for each in [(xs, matrices), (dys, matrices.mT)])
    assert_close(
        got, (y, [dx, np.stack([a.T @ b for a, b in zip(xs, dys, strict=True)])]), support.TOLERANCES["bfloat16"]
    )


def in_blocks(x, matrices, sizes):
    """The interpreter's backend reaches the launches, which here are plain jnp."""
    operands = Operands(x, matrices.astype(x.dtype), Groups.of(sizes, len(x)))
    op = kernels.RaggedDot(Options(precision="highest"), in_blocks=True)
    return op.apply("ragged_dot", operands, "interpret")


@pytest.mark.parametrize("name", SIZES)
@pytest.mark.parametrize("dtype", [BF16, F32])
@on_both
def test_any_sizes_in_blocks(platform, name, dtype):
    x, matrices = arguments(ROWS, 8, 24, 5, dtype)
    op = functools.partial(in_blocks, sizes=jnp.array(SIZES[name]))
    oracle = functools.partial(support.ragged_oracle, group_sizes=SIZES[name])
    assert_matches_oracle(op, oracle, x, matrices, tolerance=support.TOLERANCES[jnp.dtype(dtype).name])


@pytest.mark.parametrize("sizes", [[70, 70, 60, 60], [100, 50, 55, 55], [240, 10, 0, 10]], ids=str)
@on_both
def test_a_matrixs_gradient_is_rounded_once_in_blocks(platform, sizes):
    x, matrices = arguments(260, 32, 64, 4, BF16)
    dy, starts = normal(2, (260, 64), BF16), np.cumsum(sizes)[:-1]
    _, (_, got) = jax.jit(support.with_gradients(functools.partial(in_blocks, sizes=jnp.array(sizes))))(
        (x, matrices), dy
    )
    want = np.stack([a.T @ b for a, b in zip(*(np.split(np.float64(each), starts) for each in (x, dy)), strict=True)])
    assert_close(got, want, 1.05 * support.relative_error(want.astype(BF16), want))


@on_both
def test_a_nan_stays_in_its_group_in_blocks(platform):
    assert_nan_stays_in_its_group(in_blocks)


@pytest.mark.parametrize(("arch", "dtype"), [("8.0", BF16), ("9.0", F32)])
def test_without_the_kernel_no_array_grows_with_groups_times_rows(monkeypatch, arch, dtype):
    monkeypatch.setenv(card.ARCH_VARIABLE, arch)
    rows, groups = 1 << 15, 128
    shapes = [((rows, 256), dtype), ((groups, 256, 256), dtype), ((groups,), np.int32)]
    args = tuple(jax.ShapeDtypeStruct(*each) for each in shapes)
    text = support.cuda_text(support.with_gradients(jk.ragged_dot), args, args[0])
    sizes = [np.prod(list(map(int, each.split("x")))) for each in re.findall(r"tensor<([\dx]+)x[a-z]", text)]
    assert "mosaic_gpu" not in text and max(sizes) <= 2 * rows * 256
    assert [(each.kernel, each.reason) for each in jk.explain(jk.ragged_dot, *args).entries] == [
        (True, "cuBLAS on blocks of rows")
    ]
    with pytest.raises(ValueError, match="the fused matmul"):
        jax.eval_shape(functools.partial(jk.ragged_dot, backend="mosaic"), *args)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.uint32, np.int64])
def test_sizes_of_any_integer_dtype(dtype):
    x, matrices = arguments(ROWS, 8, 8, 3, F32)
    sizes = np.array([100, 100, np.iinfo(dtype).max], dtype)
    assert_close(
        jk.ragged_dot(x, matrices, sizes), support.ragged_oracle(x, matrices, np.minimum(np.int64(sizes), ROWS))
    )


def test_a_sum_of_sizes_that_passes_32_bits():
    groups = jax.jit(lambda sizes: Groups.of(sizes, 2**29)[:2])(jnp.full(11, 2**31 - 1))
    assert [each.tolist() for each in groups] == [[0, *[2**29] * 10], [2**29] * 11]


@pytest.mark.parametrize(
    ("rows", "width", "columns", "groups"), [(0, 8, 8, 2), (4, 0, 8, 2), (4, 8, 0, 2), (4, 8, 8, 0)]
)
def test_an_empty_axis(backend, rows, width, columns, groups):
    x, matrices = np.ones((rows, width), BF16), np.ones((groups, width, columns), BF16)
    y, pullback = jax.vjp(lambda *args: jk.ragged_dot(*args, np.ones(groups, np.int32)), x, matrices)
    assert y.shape == (rows, columns) and not any(np.any(each) for each in (y, *pullback(jnp.ones_like(y))))


def test_a_frozen_matrix_saves_no_input():
    x, matrices = arguments(ROWS, 8, 24, 5)
    _, pullback = jax.vjp(lambda x: jk.ragged_dot(x, matrices, np.array(SIZES["even"])), x)
    assert x.shape not in [each.shape for each in jax.tree.leaves(pullback)]


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"lhs": np.ones((2, 3, 8))}, ValueError, r"lhs must have shape \(rows, width\).*got shape \(2, 3, 8\)"),
        ({"lhs": np.ones((6, 8), np.int8)}, TypeError, "lhs must have a real floating-point dtype; got int8"),
        ({"rhs": np.ones((8, 4))}, ValueError, r"rhs must have shape \(2, 8, out\).*got shape \(8, 4\)"),
        ({"rhs": np.ones((2, 4, 8))}, ValueError, r"rhs must have shape \(2, 8, out\)"),
        ({"group_sizes": np.array([1, 2, 3])}, ValueError, r"rhs must have shape \(3, 8, out\) for group_sizes"),
        ({"group_sizes": np.array([[3, 3]])}, ValueError, r"group_sizes must have shape \(groups,\)"),
        ({"group_sizes": np.array([3.0, 3.0])}, TypeError, "group_sizes must have an integer dtype; got float32"),
        ({"group_sizes": [3, 3]}, TypeError, "group_sizes must be an array; got list"),
        ({"preferred_element_type": np.int32}, TypeError, "preferred_element_type must be a real floating-point dtype"),
    ],
)
@pytest.mark.parametrize("op", [jk.ragged_dot, jk.reference.ragged_dot])
def test_errors(op, change, error, message):
    with pytest.raises(error, match=message):
        op(**{"lhs": np.ones((6, 8)), "rhs": np.ones((2, 8, 4)), "group_sizes": np.array([3, 3])} | change)
