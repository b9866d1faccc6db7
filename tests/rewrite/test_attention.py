"""Attention as libraries and people write it. Each is found, or left with its reason, and keeps its meaning."""

import functools

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax

import jaxkern as jk
import jaxkern.reference
from tests import support
from tests.rewrite.checks import assert_accelerates, assert_agree, assert_left_alone, both, kernels, reasons
from tests.support import BF16, F16, F32, normal

B, T, H, K, D = 2, 12, 4, 2, 8
ONE = {"dot_product_attention": 1}
KEPT = np.arange(T) < np.array([[T], [7]])
PADDED = KEPT[:, None, :, None] & KEPT[:, None, None]  # The second example has queries that see nothing.
RNG = jax.random.key(0)


def arguments(dtype=BF16):
    return *(normal(i, (B, T, n, D), dtype) for i, n in enumerate((H, K, K))), normal(3, (H, T, T)), PADDED


def repeated(x):
    return jnp.repeat(x, H // K, axis=2)


def around(weights):
    """The two matmuls around `weights(scores, bias, mask)`."""

    def attention(q, k, v, bias, mask):
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, repeated(k), preferred_element_type=F32) / 3
        return jnp.einsum("bhqk,bkhd->bqhd", weights(scores, bias, mask).astype(v.dtype), repeated(v))

    return attention


def of_scores(change):
    return around(lambda *args: jax.nn.softmax(change(*args)))


def by_matmul(q, k, v, bias, mask):
    q, k, v = (x.swapaxes(1, 2) for x in (q * 0.5, jnp.tile(k, (1, 1, 2, 1)) / 2, jnp.tile(v, (1, 1, 2, 1))))
    return jax.nn.softmax(jnp.where(~mask, -1e9, q @ k.mT)) @ v


def grouped(q, k, v, bias, mask):
    scores = jnp.einsum("btkgd,bskd->btkgs", q.reshape(B, T, K, -1, D), k).reshape(B, T, H, T)
    scores = jnp.where(mask[:, 0, :, None], jnp.tanh(scores / 5) * 5, -2.38e38)
    return jnp.einsum("btkgs,bskd->btkgd", jax.nn.softmax(scores).reshape(B, T, K, -1, T), v)


def keys_first(q, k, v, bias, mask):
    weights = jax.nn.softmax(jnp.einsum("bkhd,bqhd->kbhq", repeated(k), q) * 0.25, axis=0)
    return jnp.einsum("bkhd,kbhq->dqbh", repeated(v), weights)


def normalised_last(q, k, v, bias, mask):
    scores = jnp.where(mask, jnp.einsum("bqhd,bkhd->bhqk", q, repeated(k)) / 4, -1e30)
    weights = jnp.exp(scores - scores.max(-1, keepdims=True))
    return jnp.einsum("bhqk,bkhd->bqhd", weights, repeated(v)) / jnp.moveaxis(weights.sum(-1, keepdims=True), 2, 1)


def one_head(q, k, v, mask):
    return jax.nn.softmax(jnp.where(mask, q @ k.T / 3, jnp.finfo(q.dtype).min)) @ v


def vmapped(q, k, v, bias, mask):
    return jax.vmap(jax.vmap(one_head, (1, 1, 1, None), 1))(q, repeated(k), repeated(v), mask[:, 0])


def learned_queries(q, k, v, bias, mask):
    return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(jnp.einsum("qhd,bkhd->bhqk", q[0, :, :K], k) / 3), v)


def written_out(scores, *_):
    weights = jnp.exp(scores - lax.stop_gradient(scores.max(-1, keepdims=True)))
    return weights * (1 / weights.sum(-1)[..., None])


def equinox_head(x):
    return eqx.nn._attention.dot_product_attention(x, x / 2, x, PADDED[1, 0], eqx.nn.Dropout(0.25), key=RNG)


def by_logsumexp(scores):
    return jnp.exp(scores - jax.nn.logsumexp(scores, -1)[..., None])


def zeroed_afterwards(scores, mask):
    return jnp.where(mask.any(-1, keepdims=True), jax.nn.softmax(jnp.where(mask, scores, -np.inf)), 0)


def flax_layer(attention, **options):
    return lambda q, k, v, bias, mask: attention(q, repeated(k), repeated(v), BF16(bias), F32(mask), **options)


DROPOUT = {"dropout_rng": RNG, "dropout_rate": 0.25}
FOUND = {
    "jax.nn": lambda q, k, v, bias, mask: jax.nn.dot_product_attention(q, k, v, bias, mask, is_causal=True),
    "jax.nn, no mask": lambda q, k, v, *_: jax.nn.dot_product_attention(q[:, :2], k[:, :2], v[:, :2]),
    "logsumexp under vmap": around(lambda s, *_: jax.vmap(by_logsumexp, 2, 2)(s)),
    "jax.nn, lengths": lambda q, k, v, *_: jax.nn.dot_product_attention(q, k, v, query_seq_lengths=np.int32([3, 9])),
    "jax.nn, window": lambda q, k, v, *_: jax.nn.dot_product_attention(q, k, v, local_window_size=(3, 1)),
    "linen": flax_layer(nn.dot_product_attention, **DROPOUT),
    "nnx": flax_layer(nnx.dot_product_attention, **DROPOUT, broadcast_dropout=False),
    "matmul": by_matmul,
    "grouped": grouped,
    "reshaped twice": lambda q, *_: one_head(*[(q / 2).reshape(6, 8, 16).reshape(32, 24)] * 3, True),
    "scaled values": lambda q, k, v, bias, mask: by_matmul(q, k, v / 4, bias, mask),
    "keys first": keys_first,
    "normalised last": normalised_last,
    "vmap": vmapped,
    "learned queries": learned_queries,
    "written out": around(written_out),
    "no shift": around(lambda s, *_: (weights := jnp.exp(s)) / weights.sum(-1, keepdims=True)),
    "exp2": around(lambda s, *_: (weights := jnp.exp2(s - s.max(-1, keepdims=True))) / weights.sum(-1, keepdims=True)),
    "masked exponentials": around(lambda s, *_: (e := jnp.exp(s) * jnp.tri(T, dtype=bool)) / e.sum(-1, keepdims=True)),
    "equinox": lambda q, *_: jax.vmap(equinox_head, 1, 1)(q[0]),
    "traced temperature": of_scores(lambda s, bias, _: s / (1 + bias[0, 0, 0] ** 2)),
    "gain for each head": around(lambda s, bias, _: jax.nn.softmax(s) * bias[:, :1, :1]),
    "log_softmax": around(lambda s, *_: jnp.exp(jax.nn.log_softmax(s))),
    "logsumexp": around(lambda s, *_: jnp.exp(s - jax.nn.logsumexp(s, -1, keepdims=True))),
    "our softmax": around(lambda s, *_: jk.softmax(s)),
    "softmax's where": around(lambda s, _, mask: jax.nn.softmax(s, where=mask)),
    "zeroed afterwards": around(lambda s, _, m: zeroed_afterwards(s, m)),
    "dropout": around(lambda s, *_: jnp.where(jax.random.bernoulli(RNG, 0.5, s.shape), jax.nn.softmax(s) / 0.5, 0)),
    "added": of_scores(lambda s, _, mask: s + (1 - F32(mask)) * -1e9),
    "added with a bias": of_scores(lambda s, bias, mask: s + jnp.where(mask, 0, -1e30) + bias),
    "added twice": of_scores(lambda s, _, mask: s + jnp.where(mask, 0, -1e10) - 1e10 * ~jnp.tri(T, dtype=bool)),
    "added, not absorbed": of_scores(lambda s, _, mask: s - 4e4 * ~mask),
    "added, small": of_scores(lambda s, _, mask: s - 2.0 * ~mask),
    "added infinity": of_scores(lambda s, *_: s + jnp.triu(jnp.full((T, T), -np.inf), 1)),
    "small fill": of_scores(lambda s, _, mask: jnp.where(mask, s, -2.0)),
    "cap after the mask": of_scores(lambda s, _, mask: 2 * jnp.tanh(jnp.where(mask, s, -1e30) / 2)),
    "scale after the bias": of_scores(lambda s, bias, _: (s - bias) * 0.7),
    "scale for each head": of_scores(lambda s, bias, _: s * bias[:, :1, :1]),
    "strictly causal": of_scores(lambda s, *_: jnp.where(jnp.arange(T)[:, None] - jnp.arange(T) > 0, s, -1e30)),
    "anticausal": of_scores(lambda s, *_: jnp.where(jnp.tri(T, k=-3, dtype=bool), -1e30, s)),
    "causal and keys": of_scores(lambda s, _, mask: jnp.where(jnp.tri(T, dtype=bool) & mask[:, :, :1, ::-1], s, -1e30)),
}  # fmt: skip


@pytest.mark.parametrize("name", FOUND)
def test_spellings(name):
    assert_accelerates(FOUND[name], *arguments(), finds=ONE)


@pytest.mark.parametrize("name", FOUND)
def test_on_a_card_that_takes_cudnn(monkeypatch, name):
    """On a CPU each call of cuDNN is its reference, so this checks what is done around it."""
    monkeypatch.setenv("JAXKERN_ARCH", "8.0")
    f = jk.accelerate(FOUND[name])
    assert kernels(f, *arguments()) == ONE or "; cuDNN " in reasons(f, *arguments())
    assert_agree(*both(FOUND[name], *arguments()), 1.6e-2)


@pytest.mark.parametrize(
    "name",
    ["scaled values", "linen", "nnx", "softmax's where", "zeroed afterwards", "added", "added twice", "small fill"],
)
def test_on_the_kernels(fused_product, name):
    assert_accelerates(FOUND[name], *arguments(), finds=ONE)


@pytest.mark.parametrize(
    ("attention", "because"),
    [
        (of_scores(lambda s, bias, _: jnp.tanh(s + bias)), "soft cap does not come first"),
        (of_scores(lambda s, bias, mask: jnp.where(mask, s, -1e9) + bias), "add it before"),
        (of_scores(lambda s, bias, mask: jnp.where(mask, s, bias)), "fill is not one constant"),
        (of_scores(lambda s, _, mask: jnp.where(mask.mT, jnp.where(mask, s, -1e9), -1e30)), "two masks"),
        (of_scores(lambda s, bias, _: s * bias), "a factor for each key"),
        (of_scores(lambda s, _, mask: (s - 4e4 * ~mask) * 1e-4), "multiplied by 0.0001"),
        (of_scores(lambda s, *_: jnp.sin(s)), "go through sin"),
        (of_scores(lambda s, *_: jnp.where(s > 0, s, -1e9)), "depends on the scores"),
        (around(lambda s, *_: jax.nn.softmax(s, axis=2)), "softmax is not along the keys"),
        (around(lambda s, *_: (e := jnp.exp(s)) / (1 + e.sum(-1, keepdims=True))), "go through div"),
        (lambda q, k, v, *_: (p := jax.nn.softmax(q @ k[:, :, :1].mT[..., [0] * 4]), p @ q), "is returned"),
        (lambda q, *_: jax.nn.softmax(F32(q @ q.mT)) @ q, "second matmul is in float32"),
        (lambda q, *_: jnp.matmul(jax.nn.softmax(q @ q.mT), q, preferred_element_type=F32), "stays in float32"),
        (lambda q, k, v, *_: jax.nn.dot_product_attention(F32(q) + 1, F32(k), F32(v)), "it is in float32"),
        (lambda q, k, v, *_: jax.nn.dot_product_attention(q[:, :1], k, v), "as in decoding"),
    ],
)
def test_what_is_left(attention, because):
    assert_left_alone(attention, *arguments(), because=because)


@pytest.mark.parametrize(("fill", "want"), [(-1e30, 2), (-np.inf, np.nan)])
def test_a_row_that_sees_nothing_gives_what_the_program_does(fused_product, fill, want):
    f = jk.accelerate(lambda q, v, mask: jax.nn.softmax(jnp.where(mask, F32(q @ v.T), fill)).astype(F16) @ v)
    args = np.zeros((2, 8), F16), np.repeat(F16([[1], [3]]), 8, axis=1), np.array([[False, False], [True, False]])
    assert kernels(f, *args) == ONE
    np.testing.assert_array_equal(f(*args)[:, 0], [want, 1])


def test_dropout_keeps_the_programs_own_mask(fused_product):
    f = jk.accelerate(lambda v, keep: (jax.nn.softmax(jnp.zeros((2, 8), F16) @ v.T) * keep / 0.5 @ v)[0, 0])
    args = np.repeat(F16([[1], [3]]), 8, axis=1), np.array([True, False])
    value, gradient = jax.value_and_grad(f)(*args)
    assert kernels(f, *args) == ONE and value == 1 and gradient[:, 0].tolist() == [1, 0]


def equations(jaxpr, inside=()):
    for eqn in jaxpr.eqns:
        yield eqn, inside
        for body in jax.extend.core.jaxprs_in_params(eqn.params):
            yield from equations(body, (*inside, eqn.primitive.name))


def test_no_array_of_the_scores_size_is_left():
    """jax.nn broadcasts its mask to every head, and builds a window as an array."""
    query, mask = jax.ShapeDtypeStruct((2, 1024, 8, 64), BF16), jax.ShapeDtypeStruct((2, 1, 1, 1024), bool)
    f = jk.accelerate(lambda q, mask: jax.nn.dot_product_attention(q, q, q, mask=mask, local_window_size=99))
    found = equations(jax.make_jaxpr(f)(query, mask))
    (call,) = (eqn for eqn, _ in found if eqn.primitive.name == "jaxkern")
    assert max(x.aval.size for x in call.invars) == query.size


@pytest.mark.parametrize("scanned", [False, True])
def test_a_mask_is_prepared_outside_loops_and_checkpoints(scanned):
    def model(q, k, v, _, mask):
        layer = jax.checkpoint(lambda q, _: (q + jax.nn.dot_product_attention(q, k, v, mask=mask & mask.mT), None))
        return lax.scan(layer, q, length=2)[0] if scanned else layer(layer(q, None)[0], None)[0]

    assert_accelerates(model, *arguments(), finds={"dot_product_attention": 2})
    jaxpr = jax.make_jaxpr(jax.grad(lambda *args: jk.accelerate(model)(*args).sum()))(*arguments())
    places = [inside for eqn, inside in equations(jaxpr) if eqn.params.get("name") == "prepare"]
    assert places and all(set(inside) <= {"jit"} for inside in places)


@pytest.mark.parametrize("way", ["Explicit", "shard_map"])
@pytest.mark.parametrize("name", ["jax.nn", "added"])
def test_on_a_mesh(way, name):
    mesh, specs = support.make_mesh(*[jax.sharding.AxisType.Explicit] * 2), (*[jax.P("a")] * 3, jax.P(), jax.P("a"))
    f = (
        jax.shard_map(FOUND[name], mesh=mesh, in_specs=specs, out_specs=jax.P("a"))
        if way == "shard_map"
        else FOUND[name]
    )
    with jax.set_mesh(mesh):
        args = jax.device_put(arguments(), specs)
        assert kernels(jk.accelerate(f), *args) == ONE
        got, want = (
            jax.jit(jax.grad(lambda *args, f=f: F32(f(*args) ** 2).sum(), range(4)))(*args)
            for f in (jk.accelerate(f), f)
        )
    assert_agree(got, want, 1.6e-2)


@pytest.mark.parametrize("normalised", [False, True])
def test_rope_on_transposed_heads_stays_on_its_kernel(normalised):
    def f(x, matrix, cos, sin):
        def heads(count):
            y = (x @ matrix[:, : count * 64]).reshape(2, 64, count, 64)
            y = (jk.reference.rms_norm(y) if normalised else y).swapaxes(1, 2)
            return y * cos + jnp.concatenate([-y[..., 32:], y[..., :32]], -1) * sin

        query, key = heads(4), jnp.repeat(heads(2), 2, axis=1)
        return jax.nn.softmax(query @ key.mT / 8) @ key

    args = [jax.ShapeDtypeStruct(shape, BF16) for shape in [(2, 64, 32), (32, 256), (64, 64), (64, 64)]]
    assert kernels(jk.accelerate(f), *args) == ONE | {"rms_norm_rope" if normalised else "apply_rope": 2}


def test_skip_leaves_it():
    f = jk.accelerate(by_matmul, skip=["dot_product_attention"])
    assert not kernels(f, *arguments()) and "skip names it" in reasons(f, *arguments())


def test_a_constraint_that_splits_the_queries_leaves_it():
    sharding = jax.NamedSharding(support.make_mesh(*[jax.sharding.AxisType.Auto] * 2), jax.P(None, None, "a"))
    f = jk.accelerate(of_scores(lambda s, *_: lax.with_sharding_constraint(s, sharding)))
    assert "a sequence is split" in reasons(f, *arguments())


@pytest.mark.parametrize("is_causal", [False, True])
def test_a_call_of_cudnn_is_recognised(as_with_cudnn, is_causal):
    def f(q, k, v, _, mask):
        return jax.nn.dot_product_attention(q, k, v, mask=mask, is_causal=is_causal, implementation="cudnn")

    assert kernels(jk.accelerate(f), *arguments()) == ONE
    assert not kernels(jk.accelerate(f), *arguments()[:4], None)


@pytest.mark.parametrize(
    ("lengths", "options", "is_taken"),
    [
        ((1024, 1024), {"is_causal": True}, True),
        ((8192, 8192), {"is_causal": True}, False),
        ((1024, 2048), {"is_causal": True}, False),
        ((1024, 1024), {}, False),
        ((1024, 1024), {"is_causal": True, "local_window_size": (9, 0)}, False),
        ((1024, 1024), {"is_causal": True, "query_seq_lengths": np.full(2, 9, np.int32)}, False),
    ],
)
def test_which_calls_of_cudnn_by_flags_are_taken_over(as_with_cudnn, lengths, options, is_taken):
    query, key = (jax.ShapeDtypeStruct((2, length, 2, 64), BF16) for length in lengths)
    f = jk.accelerate(functools.partial(jax.nn.dot_product_attention, implementation="cudnn", **options))
    assert kernels(f, query, key, key) == (ONE if is_taken else {})


@pytest.mark.gpu
@pytest.mark.parametrize(("length", "width"), [(1024, 64), (1030, 128)])
def test_causal_cudnn_is_taken_over(length, width):
    if not support.has_fused_product():
        pytest.skip("needs compute capability 9.0")
    attend = functools.partial(jax.nn.dot_product_attention, is_causal=True, scale=0.1, implementation="cudnn")
    assert_accelerates(attend, *(normal(i, (2, length, n, width), BF16) for i, n in enumerate((4, 2, 2))), finds=ONE)


@pytest.mark.gpu
@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("dtype", [BF16, F16])
def test_cudnn_with_a_dense_mask_is_taken_over(is_causal, dtype):
    """cuDNN's gradients are wrong for rows that see nothing, so only its values are compared there."""
    if not support.has_fused_product():
        pytest.skip("needs compute capability 9.0")
    attend = functools.partial(jax.nn.dot_product_attention, is_causal=is_causal, implementation="cudnn")
    arrays, kept = [normal(i, (2, 256, n, 64), dtype) for i, n in enumerate((4, 2, 2))], np.arange(256) >= 9
    mask = (kept & kept[:, None])[None, None]
    assert_accelerates(lambda *arrays: attend(*arrays, mask=mask)[:, 9:], *arrays, finds=ONE)
    assert_agree(*(each[0] for each in both(functools.partial(attend, mask=mask), *arrays)), 1.6e-2)
    assert not kernels(jk.accelerate(attend), *arrays)
