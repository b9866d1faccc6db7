"""Refs, callbacks, checks, and what a function writes to its arguments."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import lax
from jax.experimental import checkify

import jaxkern as jk
from jaxkern._gpu import card
from tests.rewrite.checks import assert_agree, kernels
from tests.support import normal

X, SCALE = normal(0, (4, 16)), normal(1, 16)
NORM = {"rms_norm": 1}
jit_or_eager = pytest.mark.parametrize("jit", [jax.jit, lambda f: f], ids=["jit", "eager"])


def norm(x, scale=SCALE):
    return x * lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-3) * scale


def assert_as_written(run):
    """`run` takes what wraps its function."""
    assert_agree(run(jk.accelerate), run(lambda f: f), 1e-5)


class Net(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.batch, self.drop = nnx.BatchNorm(16, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x):
        return norm(self.drop(self.batch(x)))


@pytest.mark.parametrize("jit", [jax.jit, nnx.jit, lambda f: f], ids=["jax.jit", "nnx.jit", "eager"])
def test_nnx_state_in_refs(jit):
    def three_calls(wrap):
        with nnx.var_defaults(ref=True):
            net = Net()
        step = jit(wrap(lambda net, x: net(x)))
        return [step(net, X) for _ in range(3)], net.batch.mean[...], net.batch.var[...]

    assert kernels(jk.accelerate(Net()), X) == NORM
    assert_as_written(three_calls)


@pytest.mark.parametrize("cards", [(), (card.Card(),)], ids=["no GPU", "a GPU"])
@pytest.mark.parametrize("shape", [(), (16,)])
@jit_or_eager
def test_a_closed_over_ref_is_never_read_while_tracing(monkeypatch, jit, shape, cards):
    monkeypatch.setattr(card, "attached_cards", lambda: cards)

    def two_calls(wrap):
        ref = jax.new_ref(jnp.zeros(shape))

        def body(x, _):
            ref[...] += 1
            return norm(x, ref[...]), None

        step = jit(jax.value_and_grad(wrap(lambda x: jnp.sin(lax.scan(body, x, length=2)[0]).sum())))
        return step(X), step(X), ref[...]

    assert_as_written(two_calls)


def test_a_read_that_feeds_a_kernel_stays_after_a_write():
    def f(x):
        ref = jax.new_ref(jnp.ones(16))
        total = x + x[::-1]
        y = norm(total, 1.0)
        ref[...] = total[0]
        scale = ref[...]
        ref[...] = jnp.zeros(16)
        return y * scale, ref[...]

    assert kernels(jk.accelerate(f), X)
    assert_as_written(lambda wrap: jax.jit(wrap(f))(X))


def test_callbacks_keep_their_order_when_a_kernel_moves_their_operands():
    seen = []

    def f(x):
        total = x + x[::-1]
        for name, read in [("first", total), ("second", x)]:
            jax.debug.callback(lambda _, name=name: seen.append(name), read, ordered=True)
        return norm(total, jnp.cos(x[0]))

    assert kernels(jk.accelerate(f), X) == {"add_rms_norm": 1}
    jax.block_until_ready(jax.jit(jk.accelerate(f))(X))
    jax.effects_barrier()
    assert seen == ["first", "second"]


@pytest.mark.parametrize("make_net", [Net, lambda: norm], ids=["nnx", "function"])
@jit_or_eager
def test_writes_to_a_dict_or_list_argument(jit, make_net):
    def f(net, x, log):
        log["h"] = net(x)
        log["steps"].append({"mean": log["h"].mean()})
        del log["stale"]
        return log["h"].sum()

    def step(wrap, x):
        log = {"steps": [x], "stale": 0}
        return wrap(f)(make_net(), x, log), log

    assert_as_written(lambda wrap: jit(functools.partial(step, wrap))(X))


def test_a_write_beside_an_nnx_object_is_refused():
    def f(parts):
        parts["h"] = parts["net"](X)

    with pytest.raises(ValueError, match="changes a dict or list that also holds an nnx object"):
        jk.accelerate(f)({"net": Net()})


@pytest.mark.parametrize(
    "decorate",
    [lambda wrap, f: wrap(nn.compact(f)), lambda wrap, f: nn.compact(wrap(f))],
    ids=["outside compact", "inside compact"],
)
def test_on_a_linen_method(decorate):
    def model(wrap):
        def call(self, x):
            x = nn.Dropout(0.5, deterministic=False)(nn.BatchNorm(use_running_average=False)(nn.Dense(16)(x)))
            self.sow("intermediates", "x", x)
            return norm(x, self.param("scale", nn.initializers.normal(), (16,)))

        return type("Model", (nn.Module,), {"__call__": decorate(wrap, call)})()

    def apply(wrap, variables):
        return model(wrap).apply(variables, X, rngs=jax.random.key(1), mutable=["batch_stats", "intermediates"])

    variables = jax.jit(model(lambda f: f).init)(jax.random.key(0), X)
    assert_agree(jax.jit(model(jk.accelerate).init)(jax.random.key(0), X), variables, 1e-5)
    assert kernels(functools.partial(apply, jk.accelerate), variables) == NORM
    assert_as_written(lambda wrap: jax.jit(functools.partial(apply, wrap))(variables))


def test_on_a_linen_submodule_and_on_a_bound_module():
    def run(wrap):
        model = nn.Sequential([lambda x: wrap(nn.RMSNorm())(x)])
        y, variables = jax.jit(model.init_with_output)(jax.random.key(0), X)
        bound = nn.RMSNorm().bind({"params": {"scale": SCALE}})
        return y, variables, jax.jit(lambda x: wrap(bound)(x))(X)

    assert_as_written(run)


@pytest.mark.parametrize(("label", "is_reported"), [(99, True), (63, False)])
def test_checkify_reports_a_label_that_is_no_class(label, is_reported):
    fast = jk.accelerate(lambda logits, labels: optax.softmax_cross_entropy_with_integer_labels(logits, labels).sum())
    args = normal(0, (2, 64)), np.array([0, label])
    assert kernels(fast, *args) == {"cross_entropy": 1}
    error, _ = jax.jit(checkify.checkify(jax.value_and_grad(fast), checkify.index_checks))(*args)
    assert ("index 99 is out of bounds" in (error.get() or "")) == is_reported == bool(error.get())
