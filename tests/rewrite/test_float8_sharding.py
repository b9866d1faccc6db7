"""`precision=` on four virtual devices, beside the program as written."""

import functools

import jax
import jax.numpy as jnp
import pytest
from jax import P
from jax.sharding import AxisType

import jaxkern as jk
from tests import support
from tests.contract.test_products import DOWN, GATE, LAYOUTS, UP, X, every_layout, every_mesh, run
from tests.contract.test_sharding import launches  # noqa: F401
from tests.rewrite.checks import kernels
from tests.rewrite.test_float8 import any_size, fp8  # noqa: F401
from tests.support import BF16, F32, assert_close, make_mesh

ARGS = X, GATE, UP, DOWN.T


def loss(x, gate, up, down, *, fused=True, sharding=None):
    x = support.norm_oracle(False, F32(x)).astype(x.dtype)
    activation = jax.nn.silu if fused else jnp.tanh
    hidden = activation(x @ gate.astype(x.dtype)) * (x @ up.astype(x.dtype))
    return jnp.square(F32(jnp.matmul(hidden, down.astype(x.dtype), out_sharding=sharding))).sum(), None


@every_layout
@every_mesh
@pytest.mark.parametrize(("precision", "fused"), [("float8", True), ("float8", False), ("bfloat16", False)])
def test_only_scalars_are_added_to_stocks_exchanges(launches, layout, kind, precision, fused):  # noqa: F811
    rows, width, wide = LAYOUTS[layout]
    specs, args = (P(*rows), P(width, wide), P(width, wide), P(wide, width)), ARGS
    args = args if precision == "float8" else (F32(X), *ARGS[1:])
    f = functools.partial(loss, fused=fused, sharding=P(*rows) if kind == AxisType.Explicit else None)
    ours = jk.accelerate(f, precision=precision)
    (got, made), (want, allowed) = run(ours, args, specs, kind), run(f, args, specs, kind)
    assert_close(got, want, 0.13 if precision == "float8" else 0.016)
    assert support.relative_error(got[1][1], want[1][1]) > (0.02 if precision == "float8" else 1e-3)
    assert sum(size for _, size in made if size > 3) <= sum(size for _, size in allowed if size > 3), (made, allowed)


@pytest.mark.parametrize("check_vma", [True, False])
def test_inside_shard_map(launches, check_vma):  # noqa: F811
    specs = P("a"), P(None, "b"), P(None, "b"), P("b")

    @jax.shard_map(mesh=make_mesh(AxisType.Auto, AxisType.Auto), in_specs=specs, out_specs=P("a"), check_vma=check_vma)
    def f(*args):
        return jax.lax.psum(support.gated_mlp_oracle(*args), "b")

    assert kernels(fp8(f), *ARGS) == {"float8_matmul": 3}
    got, want = (jax.jit(support.with_gradients(each))(ARGS, BF16(X)) for each in (fp8(f), f))
    assert_close(got, want, 0.13)
