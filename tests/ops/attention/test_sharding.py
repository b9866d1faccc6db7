"""The batch and the heads stay split, on four virtual devices. Each launch is its reference."""

import functools
import re

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding

import jaxkern as jk
from tests import support
from tests.contract.test_sharding import AUTO, EXPLICIT, GATHERS, launches  # noqa: F401
from tests.support import BF16, assert_close, make_mesh, normal


def written(query, key, value, bias, mask):
    return support.attention_oracle(query, key, value, bias, mask)


@pytest.mark.parametrize("kind", [AUTO, EXPLICIT], ids=["auto", "explicit"])
@pytest.mark.parametrize("key_heads", [1, 2, 4])
def test_batch_and_heads(launches, kind, key_heads):  # noqa: F811
    mesh, mask = make_mesh(kind, kind), np.random.default_rng(0).random((4, 1, 8, 8)) < 0.5
    args = (
        *(normal(i, (4, 8, n, 16), BF16) for i, n in enumerate((4, key_heads, key_heads))),
        normal(3, (4, 8, 8)),
        mask,
    )
    cotangents, of_query = normal(4, args[0].shape, BF16), jax.P("a", None, "b")
    want = jax.jit(support.with_gradients(written))(args, cotangents)
    specs = (of_query, *[of_query if key_heads > 1 else jax.P("a")] * 2, jax.P("b"), jax.P("a")), of_query
    inputs = jax.device_put((args, cotangents), jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs))
    for f in [jk.dot_product_attention, *[jk.accelerate(written)] * (kind == AUTO)]:
        with jax.set_mesh(mesh):
            compiled = jax.jit(support.with_gradients(f)).lower(*inputs).compile()
        assert_close(compiled(*inputs), want, 2 * support.TOLERANCES["bfloat16"])
        assert not re.findall(GATHERS, compiled.as_text())
        assert launches[-1][0] == 2 and np.prod(launches[-1][2:4]) == 2


@pytest.mark.parametrize("way", ["shard_map", "vmap"])
def test_inside_other_maps(launches, way):  # noqa: F811
    mesh, spec = make_mesh(EXPLICIT, EXPLICIT), jax.P("a", None, "b")
    args, mask = [normal(i, (4, 8, 2, 16), BF16) for i in range(3)], np.tri(8, k=-1, dtype=bool)
    want = jax.jit(support.with_gradients(lambda *args: written(*args, 0.0, mask)))(args, args[0])
    f = functools.partial(jk.dot_product_attention, mask=mask)
    f = jax.vmap(f) if way == "vmap" else jax.shard_map(f, mesh=mesh, in_specs=spec, out_specs=spec)
    with jax.set_mesh(mesh):
        inputs = jax.device_put((args, args[0]), spec)
        compiled = jax.jit(support.with_gradients(f)).lower(*inputs).compile()
    assert_close(compiled(*inputs), want, 2 * support.TOLERANCES["bfloat16"])
    assert not re.findall(GATHERS, compiled.as_text()) and np.prod(launches[-1]) == args[0].size // 4


def test_a_split_sequence_is_left_to_xla():
    query = jax.device_put(
        normal(0, (2, 128, 2, 16), BF16), NamedSharding(make_mesh(EXPLICIT, EXPLICIT), jax.P(None, "a"))
    )
    (entry,) = jk.explain(jk.dot_product_attention, query, query, query).entries
    assert not entry.kernel and "a sequence is split" in entry.reason
    assert_close(jk.dot_product_attention(query, query, query), written(*[np.asarray(query)] * 3, 0.0, True), 8e-3)
