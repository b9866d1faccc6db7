"""Every op against its float64 oracle, and lowered for CUDA at full size."""

import jax
import numpy as np
import pytest

import jaxkern as jk
from tests import support
from tests.contract.ops import OPS, Op, every_op
from tests.support import BF16, F16, F32


@pytest.mark.each_op
@pytest.mark.parametrize(
    ("op", "dtype"),
    [(op, dtype) for op in OPS for dtype in ([BF16] if op.narrow else [F32, BF16, F16])],
    ids=lambda each: each.name if isinstance(each, Op) else each.dtype.name,
)
def test_values_and_gradients(op, backend, dtype):
    op.assert_matches_oracle(dtype, (3, 7, 3, 64))  # 63 rows leave a partial tile.


@every_op
@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [F32, BF16])
def test_many_rows_by_default_run_the_kernel_and_repeat(op, dtype):
    args = op.inputs(dtype, (3, 1031, 9, 128))
    op.assert_matches_oracle(dtype, args[0].shape)
    run, cotangents = jax.jit(support.with_gradients(op.call)), support.cotangents_for(op.call, args)
    compiled = run.lower(args, cotangents).compile()
    assert compiled.as_text().count('"mosaic_gpu_v2"') == len(op.default_kernels)
    support.assert_same_bits(compiled(args, cotangents), compiled(args, cotangents))


@every_op
@pytest.mark.each_op
@pytest.mark.parametrize("name", ["auto", "mosaic", "xla"])
def test_lowers_for_cuda_at_full_size(op, name):
    args = op.abstract_inputs(BF16, (4, 4096, 32, 128))
    with jk.use_backend(name):
        kernels = support.cuda_kernels(support.with_gradients(op.call), args, jax.eval_shape(op.call, *args))
    expected = {"auto": op.default_kernels, "mosaic": op.kernels, "xla": ()}[name]
    if op.narrow:  # These may launch one kernel several times.
        kernels, expected = sorted(set(kernels)), set(expected)
    assert kernels == sorted(expected)


@every_op
def test_empty_batch(op, backend):
    args = op.inputs(shape=(0, 6, 2, 64))
    results, gradients = support.with_gradients(op.call)(args, support.cotangents_for(op.call, args))
    assert all(y.shape[:3] == (0, 6, 2) or op.name == "col_sum" for y in jax.tree.leaves(results))
    assert not any(np.any(x) for x in jax.tree.leaves((results, gradients)))


@pytest.mark.parametrize("op", [op for op in OPS if "m" not in op.arguments and not op.narrow], ids=lambda op: op.name)
def test_a_row_has_the_same_bits_in_any_batch(op, kernel):
    """Not for ops with matmuls, in which cuBLAS and XLA pick the order of some sums by the row count."""
    args = op.inputs(shape=(37, 3, 1, 128) if kernel == "interpret" else (9001, 3, 1, 128))
    cotangents = support.cotangents_for(op.call, args)
    run = jax.jit(support.with_gradients(op.call))

    def rows(tree, which):
        return jax.tree.map(lambda x: x[which] if x.ndim > 1 and len(x) == len(args[0]) else x, tree)

    def row_results(*inputs):
        return [np.asarray(y) for y in jax.tree.leaves(run(*inputs)) if y.ndim >= 3 and y.shape[1] == 3]

    whole = row_results(args, cotangents)
    for which in [slice(-1, None)] + [slice(5, 30)] * (kernel == "mosaic"):
        support.assert_same_bits(row_results(*rows((args, cotangents), which)), rows(whole, which))
