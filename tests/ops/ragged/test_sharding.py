"""Experts on four virtual devices, beside `jax.lax.ragged_dot`."""

import collections
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import AxisType, NamedSharding

import jaxkern as jk
from jaxkern._gpu import card
from jaxkern._ops.ragged import blocks, kernels
from tests import support
from tests.contract.test_products import run
from tests.contract.test_sharding import launches  # noqa: F401
from tests.rewrite.checks import kernels as placed
from tests.rewrite.checks import reasons
from tests.support import BF16, F32, assert_close, make_mesh, normal

ROWS, WIDTH, HIDDEN, SIZES = 256, 32, 64, np.int32([30, 0, 101, 9, 0, 70, 40, 1])
X, GATE, UP = normal(0, (ROWS, WIDTH), BF16), *(normal(i, (8, WIDTH, HIDDEN), BF16) / 6 for i in (1, 2))
ARGS = X, GATE, UP, UP.mT[::-1]
TOLERANCE = 4 * support.TOLERANCES["bfloat16"]
# How x's rows are split, and the three axes of an (experts, width, hidden) matrix.
LAYOUTS = {
    "rows": (("a", "b"), None, None, None),
    "fsdp": (("a", "b"), None, ("a", "b"), None),
    "experts": ("a", "b", None, None),
    "hidden": ("a", None, None, "b"),
    "experts and hidden": (None, "a", None, "b"),
    "rows and experts on one axis": ("a", "a", None, None),
}


def stock(x, gate, up, down, sizes=SIZES):
    dot = functools.partial(lax.ragged_dot, group_sizes=sizes)
    return dot(jax.nn.silu(dot(x, gate)) * dot(x, up), down)


def ours(*args, sizes=SIZES):
    return jk.gated_mlp(*args, group_sizes=sizes)


def loss(f):
    return lambda *args: (jnp.square(F32(f(*args))).sum(), None)


@pytest.fixture
def in_blocks(monkeypatch):
    """Runs the real launches, on each device's own rows and groups, with cuBLAS's blocks in the engine's place.

    Gives the rows of each.
    """
    monkeypatch.setattr(card, "attached_cards", lambda: (card.Card(),))
    monkeypatch.setattr(kernels.RaggedDot, "drawback", lambda *_: None)
    monkeypatch.setattr(kernels, "best", lambda options, *_: kernels.RaggedDot(options, in_blocks=True))
    monkeypatch.setattr(
        kernels.RaggedDot, "differentiable", lambda op, _, x: super(type(op), op).differentiable("mosaic", x)
    )
    rows, switch = [], blocks.switch
    monkeypatch.setattr(blocks, "switch", lambda *args: rows.append(args[1]) or switch(*args))
    jax.clear_caches()
    yield rows
    jax.clear_caches()


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("way", ["auto", "explicit", "accelerate"])
def test_on_a_mesh_it_moves_no_more_than_stock(in_blocks, layout, way):
    rows, experts, width, hidden = LAYOUTS[layout]
    specs = P(rows), *[P(experts, width, hidden)] * 2, P(experts, hidden, width)
    f = jk.accelerate(stock) if way == "accelerate" else ours
    got, made = run(loss(f), ARGS, specs, AxisType.Explicit if way == "explicit" else AxisType.Auto)
    want, allowed = run(loss(stock), ARGS, specs, AxisType.Auto)
    assert_close(got, want, TOLERANCE)
    assert in_blocks[-1] == ROWS // math.prod(2 for _ in jax.tree.leaves(rows))
    assert len(made) <= len(allowed) and sum(size for _, size in made) <= sum(size for _, size in allowed)


def experts_apart(f, x, *matrices):
    """Each device has two experts, and moves their rows to the top."""
    first = 2 * lax.axis_index(("a", "b"))
    start = jnp.sum(SIZES * (np.arange(8) < first))
    y = f(jnp.roll(x, -start, 0), *matrices, sizes=lax.dynamic_slice(SIZES, [first], [2]))
    return lax.psum(jnp.roll(y, start, 0), ("a", "b"))


def hidden_apart(f, *args):
    return lax.psum(f(*args), ("a", "b"))


@pytest.mark.parametrize("split", ["experts", "hidden"])
@pytest.mark.parametrize("way", ["call", "accelerate"])
@pytest.mark.parametrize("check_vma", [True, False])
def test_inside_shard_map(launches, split, way, check_vma):  # noqa: F811
    every, mesh = ("a", "b"), make_mesh(AxisType.Auto, AxisType.Auto)
    specs = (P(), *[P(every)] * 3) if split == "experts" else (P(), *[P(None, None, every)] * 2, P(None, every))

    def sharded(f):
        body = functools.partial(experts_apart if split == "experts" else hidden_apart, f)
        return jax.shard_map(body, mesh=mesh, in_specs=specs, out_specs=P(), check_vma=check_vma)

    f = sharded(ours) if way == "call" else jk.accelerate(sharded(stock))
    (got, made), (want, allowed) = (run(loss(each), ARGS, specs, AxisType.Auto) for each in (f, sharded(stock)))
    assert placed(f, *ARGS) == {"gated_mlp": 1} and launches
    assert_close(got, want, TOLERANCE)
    assert collections.Counter(made) <= collections.Counter(allowed)


def test_batched_experts_are_fused_inside_shard_map(launches):  # noqa: F811
    def batched(x, gate, up, down):
        return (jax.nn.silu(x @ gate) * (x @ up)) @ down

    mesh, spec = make_mesh(AxisType.Auto, AxisType.Auto), P(("a", "b"))
    args = jax.device_put((X.reshape(8, 32, WIDTH), *ARGS[1:]), NamedSharding(mesh, spec))
    with jk.use_backend("auto"):
        assert "inside jax.shard_map" in reasons(jk.accelerate(batched), *args)
    sharded = jk.accelerate(jax.shard_map(batched, mesh=mesh, in_specs=spec, out_specs=spec))
    (got, made), (want, allowed) = (run(loss(f), args, [spec] * 4, AxisType.Auto) for f in (sharded, batched))
    assert_close(got, want, TOLERANCE)
    assert (64, HIDDEN) in launches and made == allowed
