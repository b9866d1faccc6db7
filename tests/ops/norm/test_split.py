"""Norms whose feature axis is split over devices. tests/contract/test_sharding.py has the collectives."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType

import jaxkern as jk
from jaxkern._gpu.card import Target
from jaxkern._ops.norm.kernels import Norm, NormBackward
from jaxkern._ops.norm.reference import BackwardOperands, checked
from tests import support
from tests.support import BF16, F32, assert_close, f64, make_mesh, normal

AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit


def in_steps(kernel, interpret, operands, parts=2):
    """Runs a kernel's steps on one device, with vmap in the place of the devices that split the features."""
    (first, second), target = kernel.steps(), Target.of(interpret=interpret)
    shards = [jax.tree.map(lambda x, i=i: jnp.split(x, parts, -1)[i], operands) for i in range(parts)]
    measured = jax.tree.map(lambda *each: jnp.stack(each), *(first.launch(target, shard) for shard in shards))
    merged = jax.vmap(lambda each: first.merge(each, jax.tree.map(lambda _: "parts", each)), axis_name="parts")(
        measured
    )
    results = (
        second.launch(target, (shard, jax.tree.map(lambda x, i=i: x[i], merged))) for i, shard in enumerate(shards)
    )
    return jax.tree.map(lambda *each: jnp.concatenate(each, -1), *results)


@pytest.mark.parametrize(("centre", "width", "tokens"), [(False, 200, 5), (True, 72, 1), (True, 9000, 3)])
@pytest.mark.slow
def test_a_shards_kernels(kernel, centre, width, tokens):
    """These are the kernels that several GPUs would run, so one GPU can test them."""
    shape = (2 if kernel == "interpret" else 301, tokens, width)
    x, residual, dy = (normal(i, shape) for i in range(3))
    scale, gate = (normal(i, (shape[0], 1, width)) for i in (3, 4))
    options, operands = checked(x, scale, gate=gate, centre=centre, epsilon=1e-6, scale_offset=1.0, dtype=None)
    operands, forward = operands.with_residual(residual), Norm(options)
    results = jax.jit(functools.partial(in_steps, forward, kernel == "interpret"))(operands)
    want, pullback = jax.vjp(forward.reference, operands)
    assert_close(results, want)

    backward = NormBackward(options, jax.tree.map(jnp.result_type, operands))
    saved = BackwardOperands(results.total, dy=dy, dtotal=x, scale=operands.scale, gate=operands.gate, gated=x)
    gradients = jax.jit(functools.partial(in_steps, backward, kernel == "interpret"))(saved)
    assert_close(gradients, pullback(want._replace(y=dy, total=x))[0], summed=True)


@pytest.mark.parametrize("width", [1152, 2560])
@pytest.mark.slow
def test_a_16_bit_shard_that_is_no_whole_number_of_loads(kernel, width):
    x, scale = normal(0, (3 if kernel == "interpret" else 1031, 2 * width), BF16), normal(1, 2 * width)
    options, operands = checked(x, scale, centre=True, epsilon=1e-6, scale_offset=0.0, dtype=None)
    results = jax.jit(functools.partial(in_steps, Norm(options), kernel == "interpret"))(operands)
    assert_close(results.y, support.norm_oracle(True, f64(x), f64(scale)))


@pytest.mark.parametrize("offsets", [(1e4, 1e4), (-300, 300)], ids=["far from zero", "far apart"])
def test_a_large_mean_does_not_cancel_across_shards(offsets):
    x, dy = normal(0, (4, 64)) + np.repeat(np.float32(offsets), 32), normal(1, (4, 64))
    with jax.enable_x64():
        want = support.with_gradients(functools.partial(support.norm_oracle, True))([f64(x)], f64(dy))
    with jax.set_mesh(make_mesh(EXPLICIT, EXPLICIT)), jk.use_backend("interpret"):
        got = jax.jit(support.with_gradients(jk.layer_norm))(*jax.device_put(([x], dy), P("a", "b")))
    assert_close(got, want)


def test_features_over_two_mesh_axes_and_a_nan_in_one_shard():
    x = normal(0, (3, 64), BF16)
    x[1, 60] = np.nan
    with jax.set_mesh(make_mesh(EXPLICIT, EXPLICIT)):
        y = jk.layer_norm(jax.device_put(x, P(None, ("a", "b"))), backend="interpret")
    assert y.sharding.spec == P(None, ("a", "b")) and np.isnan(f64(y)[1]).all()
    assert_close(np.asarray(y)[::2], support.norm_oracle(True, f64(x)[::2]))


@pytest.mark.parametrize(
    ("size", "kernels"), [(1, ["rms_norm_forward"]), (2, ["rms_norm_forward", "rms_norm_moments"])]
)
def test_a_mesh_axis_of_one_device_keeps_the_single_pass(size, kernels):
    mesh = jax.make_mesh((size,), ("b",), axis_types=(EXPLICIT,), devices=jax.devices("cpu")[:size])
    x = jax.ShapeDtypeStruct((512, 1024), BF16, sharding=jax.NamedSharding(mesh, P(None, "b")))
    assert support.cuda_kernels(jk.rms_norm, x) == kernels


@pytest.mark.parametrize("other", [EXPLICIT, AUTO], ids=["explicit", "auto"])
def test_inside_a_shard_map_over_only_some_axes(other):
    mesh = make_mesh(other, other)
    f = jax.shard_map(jk.rms_norm, mesh=mesh, in_specs=(P("a"), P()), out_specs=P("a"), axis_names={"a"})
    host = normal(0, (4, 64)), normal(1, 64, F32)
    want = support.with_gradients(jk.rms_norm)(host, host[0])
    with jax.set_mesh(mesh):
        args = jax.device_put(host, (P("a", "b"), P("b")))
        (entry,) = jk.explain(f, *args).entries
        with jk.use_backend("interpret" if entry.kernel else "auto"):
            assert_close(jax.jit(support.with_gradients(f))(args, args[0]), want)
        kernels = support.cuda_kernels(f, *args)
    assert entry.kernel == bool(kernels) == (other == EXPLICIT)
    assert entry.kernel or "Auto axes" in entry.reason
