"""The ops with matrices under data parallelism, FSDP and tensor parallelism, beside the same code in plain jnp."""

import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType, NamedSharding

import jaxkern as jk
from tests import support
from tests.contract.test_sharding import launches  # noqa: F401
from tests.support import BF16, assert_close, make_mesh, normal

BATCH, SEQ, WIDTH, WIDE = 4, 24, 32, 256
X, LABELS = normal(0, (BATCH, SEQ, WIDTH), BF16), np.arange(BATCH * SEQ).reshape(BATCH, SEQ) * 37 % WIDE
UP, GATE, DOWN = (normal(i, (WIDTH, WIDE)) / 6 for i in (1, 2, 3))
# How the rows of x, and the two axes of a (width, wide) matrix, are split.
LAYOUTS = {
    "tokens": (("a", "b"), None, None),
    "fsdp": ((("a", "b"), None), ("a", "b"), None),
    "tensor": (("a", None), None, "b"),
    "fsdp-tensor": (("a", None), "a", "b"),
}
every_layout = pytest.mark.parametrize("layout", LAYOUTS)
every_mesh = pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])


def collectives(text):
    """The kind of each, and the size of each array that it gives."""
    found = re.findall(
        r"= (.*) (all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter)(?:-start)?\(", text
    )
    sizes = ((kind, re.findall(r"\[([\d,]*)\]", result)) for result, kind in found)
    return [(kind, math.prod(map(int, filter(None, dims.split(","))))) for kind, each in sizes for dims in each]


def run(f, args, specs, kind):
    """Values and gradients, with each gradient split as its argument is, and the collectives that they took."""
    mesh = make_mesh(kind, kind)
    shardings = tuple(NamedSharding(mesh, spec) for spec in specs)
    floats = tuple(i for i, x in enumerate(args) if support.is_float(x))
    step = jax.jit(
        jax.value_and_grad(f, floats, has_aux=True), out_shardings=(None, tuple(shardings[i] for i in floats))
    )
    args = jax.device_put(args, shardings)
    with jax.set_mesh(mesh):
        compiled = step.lower(*args).compile()
    return compiled(*args), collectives(compiled.as_text())


def assert_as_stock(ours, stock, args, specs, kind, roundings=4):
    (((loss, argmax), gradients), made), (want, allowed) = (
        run(ours, args, specs, kind),
        run(stock, args, specs, AxisType.Auto),
    )
    assert_close((loss, gradients), (want[0][0], want[1]), roundings * support.TOLERANCES["bfloat16"])
    assert argmax is None or np.mean(np.asarray(argmax) == np.asarray(want[0][1])) > 0.95  # Stock rounds the logits.
    assert {name for name, _ in made} <= {name for name, _ in allowed}
    assert max(size for _, size in made) <= 1.25 * max(size for _, size in allowed) < BATCH * SEQ * WIDE / 2


@every_layout
@every_mesh
@pytest.mark.parametrize("gated", [True, False])
def test_mlp(launches, layout, kind, gated):  # noqa: F811
    rows, width, wide = LAYOUTS[layout]
    ours, stock = (jk.gated_mlp, support.gated_mlp_oracle) if gated else (jk.mlp, support.mlp_oracle)
    args = (X, GATE, UP, DOWN.T) if gated else (X, UP, DOWN.T, GATE[0], GATE[:, 0])
    specs = (P(*rows), *[P(width, wide)] * (1 + gated), P(wide, width), *[P(wide), P(width)] * (not gated))

    def loss(f):
        return lambda *args: (jnp.square(f(*args).astype(jnp.float32)).sum(), None)

    assert_as_stock(loss(ours), loss(stock), args, specs, kind)
    assert math.prod(launches[-1]) == BATCH * SEQ * WIDE // 4  # The backward kernel's share of the slopes.
    assert X.size // (2 if wide else 4) in map(math.prod, launches)


def stock_loss(x, kernel, labels, bias):
    logits = (x @ kernel.astype(BF16)).astype(jnp.float32) + bias
    return support.loss_oracle(logits, labels).mean(), logits.argmax(-1)


@every_layout
@every_mesh
@pytest.mark.parametrize("chunk_size", [None, 32])
@pytest.mark.parametrize("name", ["auto", "mosaic", "xla"])
def test_linear_loss(launches, layout, kind, chunk_size, name):  # noqa: F811
    def ours(x, kernel, labels, bias):
        options = {"reduction": "mean", "chunk_size": chunk_size, "return_argmax": True, "backend": name}
        return jk.linear_cross_entropy(x, kernel, labels, bias=bias, **options)

    rows, width, wide = LAYOUTS[layout]
    specs = P(*rows), P(width, wide), P(*rows), P(wide)
    roundings = 8 if name == "xla" else 4  # On a CPU, XLA adds up the reference's bias gradient in bfloat16.
    assert_as_stock(ours, stock_loss, (X, UP, LABELS, GATE[0]), specs, kind, roundings)
    assert bool(launches) == (name == "mosaic")


@pytest.mark.parametrize(("chunk_size", "reduction"), [(None, "sum"), (40, "sum"), (40, "none")])
@pytest.mark.parametrize("classes", [256, 250])
@pytest.mark.slow
def test_the_launches_on_split_classes(chunk_size, reduction, classes):
    """The interpreter runs each device's own steps. Some rows are far from their label, and some are ignored."""
    x = (X * np.where(np.arange(SEQ) % 5, 1, 64)[:, None]).astype(BF16)
    args = x, UP[:, :classes].T, np.where(classes > LABELS, LABELS, -100)

    def loss(*args):
        options = {"transposed": True, "chunk_size": chunk_size, "reduction": reduction, "return_argmax": True}
        losses, argmax = jk.linear_cross_entropy(*args, **options)
        return losses.sum(), argmax

    with jk.use_backend("interpret"):
        ((value, argmax), gradients), _ = run(loss, args, (P("a"), P("b"), P("a")), AxisType.Explicit)
    (want, want_argmax), want_gradients = jax.value_and_grad(loss, (0, 1), has_aux=True)(*args)
    assert_close((value, gradients), (want, want_gradients), support.TOLERANCES["bfloat16"])
    np.testing.assert_array_equal(argmax, want_argmax)


@pytest.mark.parametrize("reduction", ["sum", "none"])
@pytest.mark.parametrize("name", ["auto", "xla"])
def test_chunks_inside_shard_map(reduction, name):
    f = functools.partial(jk.linear_cross_entropy, reduction=reduction, backend=name)

    @functools.partial(
        jax.shard_map, mesh=make_mesh(*[AxisType.Auto] * 2), in_specs=(P("a"), P(), P("a")), out_specs=P()
    )
    def sharded(*args):
        return jax.lax.psum(f(*args, chunk_size=20).sum(), "a")

    got, want = (jax.jit(jax.value_and_grad(each, (0, 1)))(X, UP, LABELS) for each in (sharded, lambda *a: f(*a).sum()))
    assert_close(got, want, 4 * support.TOLERANCES["bfloat16"])
