"""The norms over widths, row counts and dtypes."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkern as jk
from jaxkern._engines.rows.plan import MAX_ON_CHIP, Plan
from jaxkern._gpu.card import KNOWN, Card
from jaxkern._ops.norm import plans
from jaxkern._ops.norm.kernels import NormBackward
from jaxkern._ops.norm.reference import BackwardOperands, Operands, Options, Results
from tests import support
from tests.support import BF16, F16, F32, normal

DTYPES = [F32, BF16, F16]
# One for each way of laying out a row: in a thread, a warp, a warpgroup, a block and a cluster.
WIDTHS = [3, 24, 100, 576, 1000, 2880, 4097, 7168, 20000]
CARDS = [KNOWN["8.6"], KNOWN["9.0"], KNOWN["12.0"], Card.of("small slice", "9.0", 7, 227 << 10)]
CARDS += [Card.of("H200", "9.0", 132, 227 << 10)]
GPU_WIDTHS = [7, 64, 250, 1002, 768, 4096, 5000, 12300, 16384, 32768, 50257, 65536, 131072, 180001, 262143, 262144]


def check(centre, rows, width, x_dtype=F32, residual_dtype=None, param_dtype=F32, dtype=None, offset=0.0, seed=0):
    x = normal(seed, (rows, width), x_dtype)
    params = [normal(seed + i, width, param_dtype) for i in range(1, 2 + centre)]
    options = {"scale_offset": offset, "dtype": dtype}
    if residual_dtype is None:
        op, arrays, oracle = jk.layer_norm if centre else jk.rms_norm, [x], support.norm_oracle
    else:
        op, arrays = jk.add_layer_norm if centre else jk.add_rms_norm, [x, normal(seed + 3, x.shape, residual_dtype)]
        sum_dtype = jnp.promote_types(x_dtype, residual_dtype)

        def oracle(centre, *args):
            return support.add_norm_oracle(centre, sum_dtype, *args)

    def shifted(*args):
        return oracle(centre, *args[: len(arrays)], args[len(arrays)] + offset, *args[len(arrays) + 1 :])

    support.assert_matches_oracle(functools.partial(op, **options), shifted, *arrays, *params)
    results = jax.tree.leaves(jax.eval_shape(functools.partial(op, **options), *arrays, *params))
    assert [y.dtype for y in results] == [dtype or x_dtype] + ([sum_dtype] if residual_dtype else [])


@pytest.mark.parametrize("width", WIDTHS)
def test_widths(kernel, width):
    check(True, 11 if kernel == "interpret" else 1031, width)


@pytest.mark.gpu
@pytest.mark.parametrize("width", GPU_WIDTHS)
def test_more_widths(width):
    with jk.use_backend("mosaic"):
        check(True, 2**22 // width + 21, width, BF16)
        check(False, 3, width, BF16, F32)


@pytest.mark.parametrize("seed", range(10))
def test_random_shapes_and_dtypes(kernel, seed):
    rng = np.random.default_rng(seed)

    def dtype():
        return DTYPES[rng.integers(3)]

    width = int(2 ** rng.uniform(4, 11 if kernel == "interpret" else 16))
    rows = int(rng.integers(1, 40 if kernel == "interpret" else 2**21 // width))
    check(seed % 2, rows, width, dtype(), dtype() if seed % 3 == 0 else None, dtype(), dtype(), seed % 4 // 2, seed)


def test_width_one(kernel):
    x = normal(0, (5, 1))
    np.testing.assert_array_equal(jk.layer_norm(x, np.ones(1, F32), np.full(1, 2, F32)), np.full((5, 1), 2))
    np.testing.assert_allclose(jk.rms_norm(x[0]), np.sign(x[0]), rtol=1e-4)


@pytest.mark.parametrize(("scale", "bias"), [(False, False), (False, True), (True, False)])
def test_optional_parameters(kernel, scale, bias):
    def arguments(args):
        return {name: args[i] for i, name in enumerate(["scale"] * scale + ["bias"] * bias)}

    support.assert_matches_oracle(
        lambda x, *params: jk.layer_norm(x, **arguments(params)),
        lambda x, *params: support.norm_oracle(True, x, **arguments(params)),
        normal(0, (5, 40)),
        *[normal(1, 40)] * (scale + bias),
    )


@pytest.mark.parametrize("used", [0, 1])
def test_only_one_result_of_a_fused_add_is_used(kernel, used):
    support.assert_matches_oracle(
        lambda *args: jk.add_rms_norm(*args)[used],
        lambda *args: support.add_norm_oracle(False, F32, *args)[used],
        *(normal(0, (5, 40), BF16), normal(1, (5, 40)), normal(2, 40)),
    )


@pytest.mark.parametrize("name", ["auto", "mosaic"])
def test_the_backward_pass_keeps_one_array_and_the_scale(name):
    x, scale = jax.ShapeDtypeStruct((64, 256), BF16), jax.ShapeDtypeStruct((256,), F32)
    with jk.use_backend(name):
        for op, args in [(jk.layer_norm, (x, scale, scale)), (jk.add_rms_norm, (x, x, scale))]:
            saved = jax.tree.leaves(jax.eval_shape(lambda *args, op=op: jax.vjp(op, *args)[1], *args))
            assert sorted(each.size * each.dtype.itemsize for each in saved) == [256 * 4, 64 * 256 * 2]


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((1048577, 4096), BF16),
        ((524288, 128), BF16),
        ((16381, 4097), BF16),
        ((1, 1), F32),
        ((509, 65536), F32),
        ((255, 262144), F16),
    ],
)
def test_lowers_for_cuda(shape, dtype):
    x, scale = jax.ShapeDtypeStruct(shape, dtype), jax.ShapeDtypeStruct(shape[1:], F32)
    kernels = support.cuda_kernels(support.with_gradients(jk.layer_norm), (x, scale, scale), x)
    assert kernels == ["layer_norm_backward", "layer_norm_forward", *["layer_norm_moments"] * (shape[1] > 2**17)]


@pytest.mark.parametrize("centre", [False, True])
@pytest.mark.slow
def test_two_passes_over_split_rows(kernel, centre):
    """The design for the widest rows, on narrower ones and under vmap."""
    x, dy, dsum = (normal(i, (2, 5, 4601)) + np.float32(i == 0) * 50 for i in range(3))
    scale, options = normal(3, (2, 4601)), Options(centre, 1e-6, 1.0, x.dtype)
    plan = Plan.fit(Card(), 4601, [F32], columns=16, elements=32, split=True).persistent(4)
    backward = NormBackward(options, Operands(x.dtype, scale=x.dtype, bias=x.dtype if centre else None), plan=plan)
    got = jax.jit(jax.vmap(functools.partial(backward, kernel)))(BackwardOperands(x, dy, dsum, scale))
    with jax.enable_x64():
        oracle = jax.vmap(lambda x, scale: support.norm_oracle(centre, x, scale + 1))
        dx, dscale = jax.vjp(oracle, *support.f64((x, scale)))[1](support.f64(dy))
        support.assert_close(got, [dx + dsum, dscale, dy.sum(1, np.float64)][: 2 + centre])


def test_wider_rows_take_the_reference():
    x = jax.ShapeDtypeStruct((2, 262145), BF16)
    assert support.cuda_kernels(jk.rms_norm, x) == []
    with pytest.raises(ValueError, match="262145 does not fit"):
        jax.eval_shape(functools.partial(jk.rms_norm, backend="mosaic"), x)


@pytest.mark.parametrize("card", CARDS, ids=lambda card: card.name)
def test_every_width_has_a_plan_that_the_hardware_allows(card):
    edges = [2**k + d for k in range(9, 19) for d in (-8, -1, 0, 1, 8)]
    for width in [*range(1, 600), *(w for w in edges if w <= MAX_ON_CHIP), *range(601, MAX_ON_CHIP, 997)]:
        for centre, gated, dtype in itertools.product((False, True), (False, True), (np.dtype(BF16), np.dtype(F32))):
            forward = plans.forward(card, width, [dtype] * 2, Results(dtype, dtype), centre=centre, gated=gated)
            for plan in (forward, plans.backward(card, width, [dtype] * 3, centre=centre, gated=gated)):
                warpgroups = plan.warpgroups * plan.cluster_size
                assert width % plan.vector_length == 0 and plan.chunk * plan.warpgroups_per_row <= width
                assert plan.cluster_size <= card.max_cluster_size and plan.warpgroups <= 4
                assert warpgroups == 1 or (plan.threads_per_row == 128 and plan.rows_per_thread <= 4)
                assert plan.row_splits == 1 or width > (4096 if gated else 8192)


@pytest.mark.parametrize("fit", [plans.moments, plans.forward_after_moments, plans.backward_after_moments])
def test_no_part_of_a_split_row_is_narrower_than_a_load(fit):
    for width, dtype in itertools.product(range(4, 9000, 4), (np.dtype(BF16), np.dtype(F32))):
        plan = fit(Card(), width, [dtype])
        assert plan.chunk * plan.row_splits <= width


def test_plans_follow_the_card():
    assert plans.backward(Card(), 65536, [np.dtype(BF16)] * 3, centre=True).cluster_size == 16
    plan = plans.backward(Card(max_cluster_size=8, max_load_bytes=8), 65536, [np.dtype(BF16)] * 3, centre=True)
    assert (plan.cluster_size, plan.vector_length) == (8, 4)


def test_wide_rows_in_the_interpreter_on_a_mesh():
    x, mesh = normal(0, (4, 20000)), support.make_mesh(*[jax.sharding.AxisType.Explicit] * 2)
    y = jk.rms_norm(jax.device_put(x, jax.NamedSharding(mesh, jax.P(("a", "b")))), backend="interpret")
    support.assert_close(y, support.norm_oracle(False, x))
