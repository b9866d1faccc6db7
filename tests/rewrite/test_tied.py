"""A table that makes both the embeddings and the logits."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType

import jaxkern as jk
from tests.rewrite.checks import assert_agree, both, changes, kernels
from tests.support import BF16, F16, F32, normal, relative_error

TABLE, LABELS = normal(0, (64, 32)) / 4, np.arange(24).reshape(2, 12) * 5 % 32
TOKENS = np.arange(24).reshape(2, 12) % 7 - 1  # Each comes several times, and one counts from the end.
CHANGE = "tied table's two gradients"


def in_flax(table, dtype):
    embed = nn.Embed(*table.shape, dtype=dtype).bind({"params": {"embedding": table}})
    return embed.attend(jnp.sin(embed(jnp.asarray(TOKENS))))


def cast_after_the_lookup(table, dtype):
    return jnp.einsum("btd,vd->btv", jnp.sin(table[TOKENS].astype(dtype)), table.astype(dtype))


def two_lookups(table, dtype):
    x = table.astype(dtype)[TOKENS] * jnp.take(table.astype(dtype), LABELS, axis=0)
    return 2 * jnp.tanh(x @ table.astype(dtype).T / 2)


def loss_of(logits, dtype=BF16):
    def loss(table):
        return optax.softmax_cross_entropy_with_integer_labels(logits(table, dtype).astype(F32), LABELS).sum()

    return loss


@pytest.mark.parametrize("logits", [in_flax, cast_after_the_lookup, two_lookups])
@pytest.mark.slow
def test_its_gradient_is_never_rounded_to_16_bits(fused_product, logits):
    loss = loss_of(logits)
    assert CHANGE in changes(jk.accelerate(loss), TABLE)
    assert kernels(jk.accelerate(loss), TABLE) == {"linear_cross_entropy": 1}
    program = jax.make_jaxpr(jax.grad(jk.accelerate(loss)))(TABLE)
    sums = [eqn.outvars[0].aval for eqn in program.eqns if eqn.primitive.name in ("scatter-add", "dot_general")]
    assert {aval.dtype for aval in sums if aval.shape == TABLE.shape} == {jnp.dtype(F32)}
    with jax.default_matmul_precision("highest"):
        exact = jax.grad(loss_of(logits, F32))(jnp.asarray(TABLE))
    ours, stock = (relative_error(jax.jit(jax.grad(f))(TABLE), exact) for f in (jk.accelerate(loss), loss))
    assert ours <= 1.25 * stock


@pytest.mark.parametrize(
    "transform",
    [
        lambda loss: lambda table: jax.vmap(jax.grad(loss))(jnp.stack([table, -table])),
        lambda loss: jax.grad(jax.checkpoint(loss)),
        lambda loss: lambda table: jax.jvp(jax.grad(loss), (table,), (table,)),
    ],
    ids=["vmap", "checkpoint", "second derivative"],
)
@pytest.mark.slow
def test_transformations(transform):
    loss = loss_of(in_flax)
    assert_agree(*(jax.jit(transform(f))(TABLE) for f in (jk.accelerate(loss), loss)), 1.6e-2)


def test_float16_logits():
    loss = loss_of(in_flax, F16)
    assert CHANGE in changes(jk.accelerate(loss), TABLE)
    assert_agree(*both(loss, TABLE), 1.6e-2)


def test_strict_dtype_promotion():
    with jax.numpy_dtype_promotion("strict"):
        assert_agree(*both(loss_of(cast_after_the_lookup), TABLE), 1.6e-2)


def one_cast(table, dtype):
    narrow = table.astype(dtype)
    return jnp.sin(narrow[TOKENS]) @ narrow.T


@pytest.mark.parametrize(
    "logits",
    [
        one_cast,
        lambda table, dtype: in_flax(table, F32),
        lambda table, dtype: in_flax(table, dtype) + table.sum(),
        lambda table, dtype: jnp.ones((*TOKENS.shape, 32), dtype) @ table.astype(dtype).T,
        lambda table, dtype: jnp.tile(table[TOKENS].astype(dtype), 2) @ table.astype(dtype),
    ],
    ids=["one cast", "float32", "another reader", "no lookup", "not transposed"],
)
def test_other_uses_of_a_table_stay(logits):
    loss = loss_of(logits)
    assert CHANGE not in changes(jk.accelerate(loss), TABLE)
    assert_agree(*both(loss, TABLE), 1.6e-2)


@pytest.mark.parametrize(("devices", "kind"), [(2, AxisType.Auto), (1, AxisType.Explicit)])
def test_it_stays_on_a_mesh_that_adds_up_gradients(devices, kind):
    with jax.set_mesh(jax.make_mesh((devices,), ("batch",), (kind,), devices=jax.devices("cpu")[:devices])):
        assert CHANGE not in changes(jk.accelerate(loss_of(in_flax)), jax.device_put(TABLE, jax.P()))
