"""A scale, bias and gate for each example, as a diffusion transformer has them."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType

import jaxkern as jk
from jaxkern.testing import assert_matches_reference
from tests import support
from tests.support import BF16, F16, F32, assert_close, assert_matches_oracle, assert_same_bits, make_mesh, normal


def gated(centre, x, residual, gate, *params):
    return (jk.add_layer_norm if centre else jk.add_rms_norm)(x, residual, *params, gate=gate, scale_offset=1.0)


def check(shape, gate, *params, dtypes=(F32, F32, F32)):
    """`gate` and `params` are shapes, and a bias makes it a LayerNorm. `dtypes`: of x, the residual and them."""
    centre, sum_dtype = len(params) == 2, jnp.promote_types(*dtypes[:2])
    args = [normal(i, shape, dtype) for i, dtype in enumerate(dtypes[:2])]
    # With few bits in the gate, its product is exact, so the oracle's sum rounds the same way.
    args += [normal(2 + i, each, BF16).astype(dtypes[2]) for i, each in enumerate((gate, *params))]

    def oracle(x, residual, gate, scale, *bias):
        return support.add_norm_oracle(centre, sum_dtype, gate * x, residual, 1 + scale, *bias)

    assert_matches_oracle(functools.partial(gated, centre), oracle, *args)


@pytest.mark.parametrize("tokens", [1, 2, 7, 37])
@pytest.mark.slow
def test_any_number_of_tokens(kernel, tokens):
    check((3, tokens, 72), *[(3, 1, 72)] * 3, dtypes=(BF16, BF16, BF16))


@pytest.mark.parametrize(
    ("gate", "scale", "bias"),
    [
        ((40,), (40,), (40,)),
        ((40,), (2, 1, 1, 40), (1, 1, 1, 40)),
        ((2, 3, 1, 40), (2, 1, 1, 40), (40,)),
        ((2, 3, 5, 40), (2, 3, 5, 40), (2, 1, 1, 40)),
    ],
    ids=["vectors", "examples", "frames", "tokens"],
)
@pytest.mark.slow
def test_parameters_of_different_shapes(backend, gate, scale, bias):
    check((2, 3, 5, 40), gate, scale, bias, dtypes=(BF16, F32, F16))


@pytest.mark.parametrize("width", [1152, 3072, 33000])
@pytest.mark.slow
def test_a_row_over_a_block_a_cluster_and_two_passes(kernel, width):
    check((2, 3, width), *[(2, 1, width)] * (2 + (width < 4096)), dtypes=(BF16, BF16, F32))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "shape", [(64, 256, 1024), (5, 4099, 1152), (300, 77, 3072), (70001, 2, 64), (9001, 1, 768), (3, 67, 12288)]
)
def test_many_tiles(shape):
    with jk.use_backend("mosaic"):
        check(shape, *[(shape[0], 1, shape[2])] * 3, dtypes=(BF16, F32, F32))


@pytest.mark.parametrize("name", ["scale", "bias"])
def test_one_parameter_alone(backend, name):
    assert_matches_reference(jk.layer_norm, normal(2, (2, 5, 48)), **{name: normal(1, (2, 1, 48))})


def test_one_kernel_each_way():
    args = [jax.ShapeDtypeStruct(shape, BF16) for shape in [(64, 256, 1152)] * 2 + [(64, 1, 1152)] * 3]
    run = support.with_gradients(functools.partial(gated, True))
    assert support.cuda_kernels(run, args, tuple(args[:2])) == ["layer_norm_backward", "layer_norm_forward"]


def test_modulation_is_not_rounded_to_16_bits(backend):
    x, scale = np.tile(np.array([-1, 1], BF16), (2, 3, 64)), np.full((2, 1, 128), 2.0**-10, F32)
    y = jk.layer_norm(x, scale, scale_offset=1.0, epsilon=0.0, dtype=F32)
    np.testing.assert_allclose(y, x.astype(F32) * 1.000977, rtol=1e-6)


def test_an_examples_gradient_adds_up_in_float32(backend):
    x, ones = jnp.ones((2, 600, 16), BF16), jnp.ones((2, 1, 16), BF16)
    gradients = jax.grad(
        lambda gate, bias: sum(y.sum() for y in jk.add_layer_norm(x, x, None, bias, gate=gate)), (0, 1)
    )
    assert_same_bits(gradients(ones, ones), (600 * ones, 600 * ones))  # A sum in bfloat16 would stop at 256.


@pytest.mark.parametrize("name", ["xla", "interpret"])
def test_an_examples_sum_covers_every_device(name):
    mesh = jax.make_mesh((4,), ("a",), axis_types=(AxisType.Explicit,), devices=jax.devices("cpu"))
    with jax.set_mesh(mesh):
        x = jax.device_put(np.ones((2, 8, 128), F32), P(None, "a"))
        gradient = jax.jit(jax.grad(lambda scale, x: jk.rms_norm(x, scale, backend=name).sum()))
        np.testing.assert_allclose(gradient(jnp.ones((2, 1, 128)), x), 8, rtol=1e-5)


def test_a_vector_beside_a_parameter_for_each_example_on_an_explicit_mesh():
    args = normal(0, (4, 2, 32)), normal(1, 32), normal(2, (4, 1, 32))
    run, dy = jax.jit(support.with_gradients(jk.layer_norm)), normal(3, (4, 2, 32))
    want = run(args, dy)
    with jax.set_mesh(make_mesh(AxisType.Explicit, AxisType.Explicit)):
        assert_close(run(*jax.device_put((args, dy), ((P("a"), P("b"), P("a")), P("a")))), want)


@pytest.mark.slow
def test_a_token_has_the_same_bits_alone_as_in_its_example(kernel):
    x, residual, *params = (normal(i, (3, tokens, 200), BF16) for i, tokens in enumerate([9, 9, 1, 1, 1]))
    run = support.with_gradients(lambda x, residual: gated(True, x, residual, *params))
    whole = run((x, residual), (residual, x))
    assert_same_bits(
        run(*jax.tree.map(lambda a: a[:, 4:5], ((x, residual), (residual, x)))),
        jax.tree.map(lambda a: a[:, 4:5], whole),
    )


def test_only_the_sum_is_used(backend):
    x, gate = normal(0, (2, 3, 16)), normal(1, (2, 1, 16))
    x[0, 0, 0] = np.inf  # The unused norm of this row is NaN.
    got, want = (
        jax.grad(lambda *args, f=f: f(*args).sum(), (0, 1, 2))(x, x, gate)
        for f in (lambda x, r, g: jk.add_layer_norm(x, r, gate=g)[1], lambda x, r, g: g * x + r)
    )
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-6), got, want)


def test_a_fixed_gate_does_not_keep_x_for_the_backward_pass():
    x, gate = jnp.ones((2, 3, 16)), jnp.ones((2, 1, 16))

    def saved_rows(f, *args):
        return [each.shape for each in jax.tree.leaves(jax.vjp(f, *args)[1])].count(x.shape)

    assert saved_rows(lambda x: jk.add_rms_norm(2 * x, x, gate=gate), x) == 1
    assert saved_rows(lambda x, gate: jk.add_rms_norm(2 * x, x, gate=gate), x, gate) == 2


def test_accelerate_fuses_the_add_before_it_and_keeps_it_out_of_rope():
    def f(x, scale):
        return jk.rope(jk.rms_norm(x + jnp.sin(x), scale)) + jk.rope(jk.rms_norm(x, scale))

    args = normal(0, (2, 3, 2, 32)), normal(1, (2, 1, 1, 32))
    assert {entry.op for entry in jk.explain(jk.accelerate(f), *args).entries} == {"add_rms_norm", "rms_norm", "rope"}
    assert_close(*(jax.jit(support.with_gradients(each))(args, args[0]) for each in (jk.accelerate(f), f)))
