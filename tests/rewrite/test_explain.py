import functools
import inspect

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training import train_state
from jax import P
from jax.sharding import AxisType

import jaxkern as jk
import jaxkern.linen
import jaxkern.nnx
from jaxkern import optim
from jaxkern._gpu import card
from tests.rewrite.checks import kernels, reasons
from tests.support import BF16, make_mesh, normal

pytestmark = pytest.mark.every_case

X, PARAMS = normal(0, (4, 8, 32)), {"scale": normal(1, 32)}


def line_of(function, offset=1):
    return f"{__file__}:{inspect.getsourcelines(function)[1] + offset}"


def norm(x):
    return x / jnp.sqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6)


def test_each_entry_has_the_users_line_and_a_count_for_the_forward_pass():
    def layer(x, _):
        x = jk.layer_norm(jnp.sin(x))
        return nn.RMSNorm(use_scale=False).apply({}, jk.softmax(x, backend="xla")), None

    def loss(x):
        return jax.lax.scan(jax.checkpoint(layer), norm(jnp.sin(norm(x))), length=5)[0].sum()

    report = jk.explain(jax.grad(jk.accelerate(loss)), jax.ShapeDtypeStruct(X.shape, BF16))
    assert [(entry.op, entry.kernel, entry.count, entry.source) for entry in report.entries] == [
        ("softmax", False, 5, line_of(layer, 2)),
        ("rms_norm", True, 2, line_of(norm)),
        ("layer_norm", True, 5, line_of(layer)),
        ("rms_norm", True, 5, line_of(layer, 2)),
    ]
    assert ["placed by accelerate" in entry.reason for entry in report.entries] == [False, True, False, True]
    assert 'backend "xla"' in report.entries[0].reason
    assert str(report).splitlines()[3].split()[:3] == ["rms_norm", "2", "yes"]


def test_plain_jnp_outside_accelerate_is_listed():
    assert not kernels(norm, X) and "outside jaxkern.accelerate" in reasons(norm, X)
    assert "before grad" in reasons(jax.grad(lambda x: norm(x).sum()), X)


def test_why_an_op_or_a_module_is_off_its_kernel():
    assert "262144" in reasons(jk.rms_norm, jax.ShapeDtypeStruct((2, 300_000), BF16)).replace(",", "")
    layer = jaxkern.linen.LayerNorm(use_scale=False, use_bias=False)
    (entry,) = jk.explain(lambda x: layer.apply({}, x, mask=x > 0), X).entries
    assert (entry.op, entry.kernel) == ("layer_norm", False) and "mask" in entry.reason


def test_without_a_gpu_it_reports_for_an_h100(monkeypatch):
    monkeypatch.setattr(card, "attached_cards", tuple)
    report = jk.explain(jk.accelerate(norm), X)
    assert "no NVIDIA GPU" in str(report) and "H100" in str(report) and report.entries[0].kernel


def test_an_old_card_is_named(monkeypatch):
    monkeypatch.setattr(card, "attached_cards", lambda: (card.Card("Tesla T4", "7.5"),))
    assert "7.5" in reasons(jk.accelerate(norm), X) and "Tesla T4" in str(jk.explain(norm, X))


def test_it_runs_nothing_and_leaves_nothing_behind():
    calls, dropout = [], nnx.Dropout(0.5, rngs=nnx.Rngs(0))
    f = jax.jit(lambda x: jax.debug.callback(calls.append, x) or jk.rms_norm(x, backend="xla"))
    jk.explain(lambda dropout, x: f(dropout(x)), dropout, X)
    assert not calls and dropout.rngs.count[...] == 0
    assert "jaxkern_note" not in str(jax.make_jaxpr(f)(X))


def adam_entry(tx, kind=jaxkern.linen.TrainState, **jit):
    state = jax.eval_shape(lambda: kind.create(apply_fn=None, params=PARAMS, tx=tx))
    step = jax.jit(lambda state, grads: state.apply_gradients(grads=grads), **jit)
    return [entry for entry in jk.explain(step, state, PARAMS).entries if entry.op == "adam"][-1]


@pytest.mark.parametrize(
    ("wrap", "name"),
    [
        (optax.chain, "optax.chain"),
        (functools.partial(optax.masked, mask={"scale": True}), "use jaxkern.optim.masked"),
        (functools.partial(optax.MultiSteps, every_k_schedule=2), "use jaxkern.optim.MultiSteps"),
        (functools.partial(optax.apply_if_finite, max_consecutive_errors=2), "use jaxkern.optim.apply_if_finite"),
        (lambda tx: optax.partition({"all": tx}, {"scale": "all"}), "use jaxkern.optim.partition"),
        (lambda _: optax.inject_hyperparams(optim.adamw)(0.1), "use jaxkern.optim.inject_hyperparams"),
        (lambda tx: optim.chain(tx, optax.scale(0.5)), "last link"),
        (lambda tx: optim.partition({"all": optax.chain(tx)}, {"scale": "all"}), "use jaxkern.optim.chain"),
        (lambda tx: optax.flatten(tx), "optax.flatten; jaxkern.optim has no such wrapper"),
    ],
)
def test_the_wrapper_that_costs_the_one_pass_path_is_named(wrap, name):
    entry = adam_entry(wrap(optim.adamw(0.1)), donate_argnums=0)
    assert not entry.kernel and "one-pass" in entry.reason and name in entry.reason


@pytest.mark.parametrize("wrap", [lambda tx: tx, lambda tx: optim.masked(tx, True), lambda tx: optim.MultiSteps(tx, 2)])
def test_flaxs_train_state_is_named(wrap):
    assert "flax's TrainState" in adam_entry(wrap(optim.adamw(0.1)), train_state.TrainState).reason


@pytest.mark.parametrize("wrap", [lambda tx: tx, lambda tx: optim.MultiSteps(tx, 2)])
def test_state_that_is_not_donated(wrap):
    tx = wrap(optim.chain(optax.clip_by_global_norm(1.0), optim.adamw(0.1)))
    with jk.use_backend("mosaic"):
        kept, donated = adam_entry(tx), adam_entry(tx, donate_argnums=0)
    assert kept.kernel and "not donated" in kept.reason
    assert donated.kernel and not donated.reason


@pytest.mark.parametrize("donate", [(), (0, 1)])
def test_an_nnx_step(donate):
    @functools.partial(nnx.jit, donate_argnums=donate)
    def step(model, optimizer, x):
        loss, grads = nnx.value_and_grad(jk.accelerate(lambda model: model(x).sum()))(model)
        optimizer.update(model, grads)
        return loss

    model = nnx.LayerNorm(32, rngs=nnx.Rngs(0))
    args = model, jaxkern.nnx.Optimizer(model, optim.adam(0.1), wrt=nnx.Param), X
    assert kernels(step, *args) == {"layer_norm": 1, "adam": 1}
    assert ("not donated" in str(jk.explain(step, *args))) == (not donate)
    np.testing.assert_array_equal(model.scale[...], 1)


@pytest.mark.parametrize(("spec", "gathered"), [(P("a", None, "b"), True), (P("a", "b"), False)], ids=str)
def test_rows_that_will_be_gathered(spec, gathered):
    sharding = jax.NamedSharding(make_mesh(AxisType.Auto, AxisType.Auto), spec)
    for f, x in [
        (jk.softmax, jax.ShapeDtypeStruct(X.shape, BF16, sharding=sharding)),
        (jax.jit(lambda x: jk.softmax(2 * x), in_shardings=sharding), X),
        (lambda x: jk.softmax(jax.lax.with_sharding_constraint(x, sharding)), X),
    ]:
        assert ("gathered" in jk.explain(f, x).entries[0].reason) == gathered
