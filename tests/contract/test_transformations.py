"""Every op under JAX's transformations.

The interpreter cannot run under `jax.checkpoint`, and it is slow. So most tests here run on "auto":
on the CPU they pass through the same derivative rules as on a GPU, and lowering them for CUDA shows
that the kernels stay in the program. On a GPU they run the kernels.
"""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export
from jax.experimental import checkify

import jaxkern as jk
from tests import support
from tests.contract.ops import every_op
from tests.support import BF16, F32, on_both

SMALL = (2, 3, 2, 32)


def assert_as_reference(op, f, *args):
    """`f` gives the same values and gradients as on "xla"."""
    cotangents = support.cotangents_for(f, args)
    got = jax.jit(support.with_gradients(f))(args, cotangents)
    with jk.use_backend("xla"):
        op.assert_close(got, jax.jit(support.with_gradients(f))(args, cotangents), summed=True)


def assert_keeps_kernels(op, f, *args):
    with jk.use_backend("auto" if op.default_kernels else "mosaic"):
        kernels = support.cuda_kernels(support.with_gradients(f), args, support.cotangents_for(f, args))
    assert set(kernels) == set(op.default_kernels or op.kernels)


def stacked(op, count):
    return tuple(
        np.stack(each) for each in zip(*(op.inputs(shape=SMALL, seed=10 * i) for i in range(count)), strict=True)
    )


def wavy_sum(y):
    """Bounded, and far from constant even on a softmax, whose rows sum to one."""
    return jnp.sum(jnp.sin(y + jnp.arange(y.size).reshape(y.shape) % 3))


def scalar_loss(op):
    return lambda *args: sum(map(wavy_sum, jax.tree.leaves(op.call(*args))))


@every_op
def test_nested_vmap_over_everything_then_x(op, kernel):
    args = stacked(op, 2)
    f = jax.vmap(jax.vmap(op.call), in_axes=(2, *[None] * (len(args) - 1)))
    args = (np.stack([args[0], args[0] * 2], axis=2), *args[1:])
    assert_as_reference(op, f, *args)
    assert_keeps_kernels(op, f, *args)


@every_op
def test_per_example_gradients(op, kernel):
    axes = op.batch_axes
    args = [x if axis == 0 else x[0] for x, axis in zip(stacked(op, 3), axes, strict=True)]
    wrt = tuple(i for i, x in enumerate(args) if support.is_float(x))
    f = jax.vmap(jax.grad(scalar_loss(op), wrt), axes)
    got = jax.jit(f)(*args)
    with jk.use_backend("xla"):
        op.assert_close(got, jax.jit(f)(*args), summed=True)


@every_op
@on_both
def test_scan_of_checkpoint(op, platform):
    def layers(x, *rest):
        def layer(x, rest):
            return op.as_layer(x, *rest), None

        return jax.lax.scan(jax.checkpoint(layer), x, rest, length=2)[0]

    x, *rest = stacked(op, 2)
    assert_as_reference(op, layers, x[0], *rest)
    assert_keeps_kernels(op, layers, x[0], *rest)


@every_op
@on_both
def test_second_derivatives(op, platform):
    x, *rest = op.inputs(shape=SMALL)

    def second(x):
        gradient = jax.grad(lambda x: scalar_loss(op)(x, *rest))
        return jax.grad(lambda x: jnp.sum(gradient(x) ** 2))(x), jax.jvp(gradient, (x,), (jnp.cos(x),))[1]

    got = jax.jit(second)(x)
    with jk.use_backend("xla"):
        op.assert_close(got, jax.jit(second)(x), summed=True, roundings=12)


@every_op
@on_both
def test_second_derivatives_under_scan(op, platform):
    x, *rest = op.inputs(shape=SMALL)

    def loss(x):
        return wavy_sum(jax.lax.scan(lambda x, _: (op.as_layer(x, *rest), None), x, length=2)[0])

    def second(x):
        return jax.jvp(jax.grad(loss), (x,), (jnp.cos(x),))[1], jax.grad(lambda x: jnp.sum(jax.grad(loss)(x) ** 2))(x)

    got = jax.jit(second)(x)
    with jk.use_backend("xla"):
        op.assert_close(got, jax.jit(second)(x), summed=True, roundings=12)


@every_op
@pytest.mark.gpu
@pytest.mark.parametrize("way", ["static", "loop"])
def test_sliced_operands_and_results(op, way):
    """XLA folds a slice into a custom call if its size is a multiple of 256 bytes, wherever it starts.

    XLA does so with its own cuBLAS calls too, which then fail. So the ops with products need XLA's Triton products on.
    """
    args = op.inputs(BF16, (4, 16, 2, 128))
    inputs = args, support.cotangents_for(op.call, args)
    run = support.with_gradients(op.call)

    def shifted(buffers, flat, start):
        def cut(x, like):
            return (x[1:-1] if way == "static" else jax.lax.dynamic_slice(x, [start], [like.size])).reshape(like.shape)

        results = run(*jax.tree.map(cut, flat, inputs))
        return jax.tree.map(lambda out, y: jax.lax.dynamic_update_slice(out, y.ravel(), [start]), buffers, results)

    def sliced(buffers, flat):
        if way == "static":
            return shifted(buffers, flat, 1)
        return jax.lax.fori_loop(0, 2, lambda i, buffers: shifted(buffers, flat, i), buffers)

    with jk.use_backend("mosaic"):
        want = jax.jit(run)(*inputs)
        buffers = jax.tree.map(lambda y: jnp.zeros(y.size + 2, y.dtype), want)
        got = jax.jit(sliced, donate_argnums=0)(buffers, jax.tree.map(lambda x: np.pad(x.ravel(), 1), inputs))
    tolerance = (
        support.TOLERANCES["bfloat16"] if "m" in op.arguments else None
    )  # Products round to their operands' dtype.
    op.assert_close(jax.tree.map(lambda out, y: out[1:-1].reshape(y.shape), got, want), want, tolerance)


@every_op
def test_a_barrier_stands_before_every_kernel_operand(op):
    """What `test_sliced_operands_and_results` rests on, as far as it shows without a GPU."""
    args = op.inputs(shape=SMALL)
    with jk.use_backend("mosaic"):
        text = support.cuda_text(support.with_gradients(op.call), args, support.cotangents_for(op.call, args))
    launches = 0
    for function in text.split("func.func"):
        guarded = set(re.findall(r"(%\w+)(?::\d+)? = stablehlo.optimization_barrier", function))
        for operands in re.findall(r"@mosaic_gpu_v2\((.*?)\)", function):
            assert set(re.findall(r"%\w+", operands)) <= guarded
            launches += 1
    assert launches


@every_op
@on_both
def test_symbolic_export(op, platform):
    def run(*args):
        return support.with_gradients(op.call)(args, op.call(*args))

    specs = op.abstract_inputs(F32, (*export.symbolic_shape("batch, seq"), *SMALL[2:]))
    exported = export.export(jax.jit(run), platforms=["cpu", "cuda"])(*specs)
    args = op.inputs(shape=SMALL)
    with jk.use_backend("xla"):
        op.assert_close(exported.call(*args), jax.jit(run)(*args), summed=True)
    with jk.use_backend("mosaic"), pytest.raises(ValueError, match="is symbolic"):
        export.export(jax.jit(run), platforms=["cuda"])(*specs)


@every_op
@on_both
def test_export_for_two_platforms_keeps_the_kernel(op, platform):
    args = op.inputs(shape=SMALL)
    exported = export.export(jax.jit(op.call), platforms=["cpu", "cuda"])(*args)
    assert ("@mosaic_gpu_v2" in exported.mlir_module()) == bool(op.default_kernels)
    with jk.use_backend("xla"):
        op.assert_close(exported.call(*args), op.call(*args), summed=True)


@every_op
@pytest.mark.parametrize("abstract", [False, True], ids=["Mesh", "AbstractMesh"])
def test_export_for_cuda_on_an_auto_mesh(op, abstract):
    mesh = support.make_mesh(*[jax.sharding.AxisType.Auto] * 2)
    args = [
        x.update(sharding=jax.NamedSharding(mesh.abstract_mesh if abstract else mesh, spec))
        for x, spec in zip(op.abstract_inputs(F32, SMALL), op.specs("a"), strict=True)
    ]
    exported = export.export(jax.jit(op.call), platforms=["cuda"])(*args)
    assert exported.nr_devices == 4 and "@mosaic_gpu_v2" not in exported.mlir_module()
    with jk.use_backend("mosaic"), pytest.raises(ValueError, match="cannot be exported here: on an Auto mesh"):
        export.export(jax.jit(op.call), platforms=["cuda"])(*args)


@every_op
@on_both
@pytest.mark.slow
def test_checking_modes(op, platform):
    args = op.inputs(shape=(3, 2, 1, 32))  # A shape of its own, so that no trace comes from a cache.
    inputs = args, support.cotangents_for(op.call, args)
    run = support.with_gradients(op.call)
    with support.checking_leaks(), jax.enable_checks(), jax.debug_key_reuse():
        want = jax.jit(run)(*inputs)
    with jax.disable_jit():
        op.assert_close(run(*inputs), want, summed=True)
    with jax.debug_nans(), jax.debug_infs():
        op.assert_close(run(*inputs), want, summed=True)
    error, got = jax.jit(checkify.checkify(run, checkify.all_checks))(*inputs)
    error.throw()
    op.assert_close(got, want, summed=True)


@every_op
def test_building_the_kernels_leaks_no_tracer(op):
    args = op.abstract_inputs(BF16, (3, 1, 1, 32))
    with jk.use_backend("mosaic"), support.checking_leaks(), jax.enable_checks():
        assert support.cuda_kernels(support.with_gradients(op.call), args, jax.eval_shape(op.call, *args))


@every_op
def test_jvp_on_xla(op):
    x, *rest = op.inputs(shape=SMALL)
    tangent = support.normal(9, SMALL)
    with jk.use_backend("xla"):
        got = jax.jit(lambda x: jax.jvp(lambda x: op.call(x, *rest), (x,), (tangent,))[1])(x)
    with jax.enable_x64():
        want = jax.jvp(lambda x: op.oracle(F32, x, *support.f64(rest)), (support.f64(x),), (support.f64(tangent),))[1]
    op.assert_close(got, want)


@every_op
@pytest.mark.filterwarnings("ignore:Some donated buffers")  # Not every op has a result of x's shape.
def test_eager_and_donated_calls_agree_and_spare_the_callers_arrays(op, kernel):
    original = op.inputs(shape=SMALL)
    args = [jnp.asarray(x) for x in original]
    eager = op.call(*args)
    support.assert_same_bits(tuple(args), original)
    donated = jax.jit(op.call, donate_argnums=0)(*args)
    op.assert_close(donated, eager)
    assert jax.eval_shape(op.call, *original) == jax.eval_shape(lambda: eager)


@every_op
def test_x64_mode_with_strict_promotion(op, kernel):
    args = op.inputs(BF16, SMALL)
    cotangents = support.cotangents_for(op.call, args)
    want = jax.jit(support.with_gradients(op.call))(args, cotangents)
    with jax.enable_x64(), jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        got = jax.jit(support.with_gradients(op.call))(args, cotangents)
        assert_keeps_kernels(op, op.call, *args)
    assert [x.dtype for x in jax.tree.leaves(got)] == [x.dtype for x in jax.tree.leaves(want)]
    op.assert_close(got, want, summed=True)


@every_op
def test_float64_takes_xla_and_stays_float64(op):
    args = support.f64(op.inputs(shape=SMALL))
    with jax.enable_x64():
        assert support.cuda_kernels(op.call, *args) == []
        got = jax.tree.leaves(jax.jit(op.call)(*args))[0]
        assert got.dtype == jnp.float64
        support.assert_close(got, jax.tree.leaves(op.oracle(jnp.float64, *args))[0], tolerance=1e-12)
        with jk.use_backend("mosaic"), pytest.raises(ValueError, match="not float64"):
            op.call(*args)


@every_op
def test_other_platforms_take_the_reference(op):
    traced = jax.jit(op.call).trace(*op.inputs())
    for platform in ("cpu", "tpu", "rocm"):
        assert "custom_call" not in traced.lower(lowering_platforms=(platform,)).as_text()


@every_op
@pytest.mark.gpu
def test_cpu_arrays_on_a_gpu_machine(op):
    args = op.inputs()
    on_cpu = op.call(*jax.device_put(args, jax.devices("cpu")[0]))
    assert {device.platform for y in jax.tree.leaves(on_cpu) for device in y.devices()} == {"cpu"}
    op.assert_close(op.call(*args), on_cpu)


@every_op
def test_equal_layers_share_their_kernels(op):
    def model(x, *rest):
        for _ in range(48):
            x = op.as_layer(x, *rest)
        return x

    args = op.inputs(shape=SMALL)
    with jk.use_backend("mosaic"):
        text = support.cuda_text(lambda x, *rest: jax.value_and_grad(lambda x: model(x, *rest).sum())(x), *args)
    assert len(support.kernel_hashes(text)) == len(set(op.kernels) if op.narrow else op.kernels)
