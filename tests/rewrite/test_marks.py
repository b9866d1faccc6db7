"""Sharding constraints and checkpoint names hide no op, and keep their effect."""

import collections
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P, lax
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import AxisType

import jaxkern as jk
from tests.contract.test_products import collectives
from tests.contract.test_sharding import launches  # noqa: F401
from tests.rewrite.checks import assert_accelerates, assert_agree, both, kernels, reasons
from tests.rewrite.test_spellings import ANGLES, DOWN, GATE, HEAD_SCALE, HEADS, UP, X, normalised
from tests.support import BF16, F32, make_mesh, normal

policies = jax.checkpoint_policies
MLP = X, GATE, UP, DOWN


def mlp(x, gate, up, down, mark=checkpoint_name):
    hidden = jax.nn.silu(mark(x @ gate, "gate")) * mark(x @ up, "up")
    return mark(mark(hidden, "hidden") @ down, "out")


def norm_and_rope(x, scale, angles, mark=checkpoint_name):
    a, b = jnp.split(mark((mark(normalised(x), "unscaled") * scale).astype(x.dtype), "normed"), 2, -1)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)


def constraint(x, _):
    return lax.with_sharding_constraint(x, jax.NamedSharding(make_mesh(AxisType.Auto, AxisType.Auto), P("a")))


def saved(f, *args):
    """The shapes of the arrays that the backward pass keeps, other than arguments, and where they are."""
    jaxpr = jax.make_jaxpr(lambda *args: jax.vjp(lambda *args: jnp.sin(f(*args)), *args)[1])(*args)
    kept = (x.aval for x in jaxpr.outvars if not any(x is each for each in jaxpr.invars))
    return sorted((aval.shape, aval.memory_space.name) for aval in kept)


@pytest.mark.every_case
@pytest.mark.parametrize("mark", [checkpoint_name, constraint])
def test_a_mark_hides_nothing(mark):
    assert_accelerates(functools.partial(mlp, mark=mark), *MLP, finds={"gated_mlp": 1})
    f = functools.partial(norm_and_rope, mark=mark)
    assert_accelerates(f, HEADS, HEAD_SCALE, ANGLES, finds={"rms_norm_rope": 1})


def offloading(*names):
    spaces = {"offload_src": "device", "offload_dst": "pinned_host"}
    return policies.save_and_offload_only_these_names(
        names_which_can_be_saved=[], names_which_can_be_offloaded=names, **spaces
    )


@pytest.mark.every_case
@pytest.mark.parametrize(
    ("policy", "because"),
    [
        (policies.save_only_these_names("other"), None),
        (policies.save_only_these_names("out"), None),
        (offloading("out"), None),
        (policies.save_only_these_names("gate", "up"), "policy saves 'gate'"),
        (policies.save_any_names_but_these("gate", "up"), "policy saves 'hidden'"),
        (offloading("up"), "policy saves 'up'"),
        (policies.dots_with_no_batch_dims_saveable, "saves matmuls"),
    ],
)
def test_a_policy_saves_what_it_did(policy, because):
    f = jax.checkpoint(lambda *args: jnp.sin(mlp(*args)), policy=policy)
    assert kernels(jk.accelerate(f), *MLP) == ({} if because else {"gated_mlp": 1})
    assert (because or "") in reasons(jk.accelerate(f), *MLP)
    assert saved(jk.accelerate(f), *MLP) == saved(f, *MLP)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_a_checkpoint_around_accelerate_may_save_any_name(wrap):
    around = functools.partial(jax.checkpoint, policy=policies.save_only_these_names("gate", "up"))
    assert saved(around(wrap(jk.accelerate(mlp))), *MLP) == saved(around(mlp), *MLP)
    assert "put it inside" in reasons(around(wrap(jk.accelerate(mlp))), *MLP)


@pytest.mark.parametrize(
    ("name", "found", "said"),
    [
        ("normed", {"rms_norm": 1, "apply_rope": 1}, "rms_norm_rope"),
        ("unscaled", {"rms_norm": 1}, "scale stays outside"),
    ],
)
def test_a_saved_name_parts_a_fusion_and_explain_says_so(name, found, said):
    f, args = jax.checkpoint(norm_and_rope, policy=policies.save_only_these_names(name)), (HEADS, HEAD_SCALE, ANGLES)
    assert_accelerates(f, *args, finds=found)
    assert any(said in line and repr(name) in line for line in str(jk.explain(jk.accelerate(f), *args)).splitlines())
    assert saved(jk.accelerate(f), *args) == saved(f, *args)


def test_a_saved_residual_stream_is_not_made_again():
    def layer(x, matrix):
        return jnp.sin(normalised(checkpoint_name(x + x @ matrix, "stream")))

    f, args = jax.checkpoint(layer, policy=policies.save_only_these_names("stream")), (X, GATE[:, :16])
    assert kernels(jk.accelerate(f), *args) == {"rms_norm": 1}
    ours, stock = (
        str(jax.make_jaxpr(jax.grad(lambda *a, f=f: F32(f(*a)).sum()))(*args)) for f in (jk.accelerate(f), f)
    )
    assert ours.count("dot_general") == stock.count("dot_general")


def test_the_parts_of_a_packed_matmul_take_its_name():
    def layer(x, matrix):
        return sum(map(normalised, jnp.split(checkpoint_name(x @ matrix, "qkv"), 3, -1)))

    f, args = jax.checkpoint(layer, policy=policies.save_only_these_names("qkv")), (X, normal(1, (16, 384), BF16))
    assert [shape for shape, _ in saved(jk.accelerate(f), *args)] == [(2, 12, 128)] * 4
    assert_accelerates(f, *args, finds={"rms_norm": 3})


def test_a_constraint_does_not_reach_the_other_users_of_an_array():
    def f(x):
        y = normalised(x)
        return constraint(y, None), y

    jaxpr = jax.make_jaxpr(jk.accelerate(f))(X)
    (eqn,) = (eqn for eqn in jaxpr.eqns if eqn.primitive.name == "sharding_constraint")
    assert list(jaxpr.outvars) == [*eqn.outvars, *eqn.invars]


def test_a_constraint_that_fits_no_operand_keeps_the_code():
    def f(x, scale):
        sharding = jax.NamedSharding(make_mesh(AxisType.Auto, AxisType.Auto), P(None, "a"))
        return lax.with_sharding_constraint(normalised(x).reshape(2, 12, 16), sharding).reshape(x.shape) * scale

    args = X.reshape(24, 16), UP[:, 0]
    assert "fits none of the kernel's operands" in reasons(jk.accelerate(f), *args)
    assert_agree(*both(f, *args), 1.6e-2)


def test_a_constraint_still_splits_the_work(launches):  # noqa: F811
    sharding = jax.NamedSharding(make_mesh(AxisType.Auto, AxisType.Auto), P("a", None, "b"))

    def mark(x, name):
        return lax.with_sharding_constraint(x, sharding) if name == "gate" else x

    f = functools.partial(mlp, mark=mark)
    assert_agree(*both(f, *MLP), 1.6e-2)
    assert {(1, 12, 16), (1, 12, 20)} <= set(launches)  # Forward and backward. The whole shapes are only traced.


def model(params, x, labels, constrain):
    """A layer and a head. `constrain(array, kind)` is as a training library's."""
    h = constrain(jnp.einsum("...k,k->...k", normalised(x), params["scale"]), "stream")
    q, k = (jnp.einsum("btd,dnh->btnh", h, params[name]) for name in "qk")
    turn = functools.partial(norm_and_rope, mark=lambda y, _: constrain(y, "heads"))
    heads = turn(q, params["head_scale"], ANGLES) * turn(k, params["head_scale"], ANGLES)
    x = constrain(x + jnp.einsum("btnh,dnh->btd", heads, params["o"]), "stream")
    matrices = (params[name] for name in ("gate", "up", "down"))
    x += mlp(normalised(x), *matrices, mark=lambda y, name: constrain(y, "stream" if name == "out" else "hidden"))
    logits = constrain(normalised(x) @ params["head"], "hidden")
    return optax.softmax_cross_entropy_with_integer_labels(F32(logits), labels).mean()


# How the batch, the weights' width, the hidden axis and the stream's tokens and width are split.
LAYOUTS = {
    "fsdp": (("a", "b"), ("a", "b"), None, None, None),
    "fsdp-tensor": ("a", "a", "b", None, None),
    "fsdp-tensor, split tokens": ("a", "a", "b", "b", None),
    "fsdp-tensor, split width": ("a", "a", "b", None, "b"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("constrained", [True, False])
def test_no_large_collective_is_added(launches, layout, constrained):  # noqa: F811
    mesh, (batch, width, hidden, *stream) = make_mesh(AxisType.Auto, AxisType.Auto), LAYOUTS[layout]
    specs = {"stream": P(batch, *stream), "hidden": P(batch, None, hidden), "heads": P(batch, None, hidden)}
    shapes = dict.fromkeys("qko", ((64, 4, 32), P(width, hidden)))
    shapes |= dict.fromkeys(("gate", "up", "head"), ((64, 256), P(width, hidden)))
    shapes |= {"down": ((256, 64), P(hidden, width)), "scale": ((64,), P()), "head_scale": ((32,), P())}

    def constrain(x, kind):
        return lax.with_sharding_constraint(x, specs[kind]) if constrained else x

    with jax.set_mesh(mesh):
        params = {
            name: jax.device_put((normal(i, shape) / 8 + (len(shape) == 1)).astype(BF16), spec)
            for i, (name, (shape, spec)) in enumerate(shapes.items())
        }
        x = jax.device_put(normal(0, (32, 12, 64), BF16), specs["stream"])
        args = params, x, jax.device_put(np.arange(384).reshape(32, 12) % 256, P(batch))
        loss, out = functools.partial(model, constrain=constrain), (None, jax.tree.map(lambda x: x.sharding, params))
        ours, stock = (
            jax.jit(jax.value_and_grad(f), out_shardings=out).lower(*args).compile()
            for f in (jk.accelerate(loss), loss)
        )
        assert kernels(jk.accelerate(loss), *args)["rms_norm_rope"] == 2
    assert_agree(ours(*args), stock(*args), 3.2e-2)
    made, allowed = (
        collections.Counter(kind for kind, size in collectives(each.as_text()) if size > 3 * args[2].size)
        for each in (ours, stock)
    )
    assert launches and not made - allowed


@pytest.mark.parametrize(
    "wrap",
    [lambda f: f, lambda f: jax.vmap(f, (0, None, None, None)), lambda f: jax.jit(jax.checkpoint(f))],
    ids=["eager", "vmap", "checkpoint"],
)
def test_moved_constraints_under_other_transformations(wrap):
    f = functools.partial(mlp, mark=constraint)
    ours, stock = (jax.grad(lambda *args, f=f: F32(wrap(f)(*args)).sum(), (0, 1))(*MLP) for f in (jk.accelerate(f), f))
    assert_agree(ours, stock, 1.6e-2)


def test_names_under_remat3():
    jax.config.update("jax_remat3", True)
    try:
        f = jax.checkpoint(functools.partial(mlp), policy=policies.save_only_these_names("up"))
        assert kernels(jk.accelerate(mlp), *MLP) == {"gated_mlp": 1}
        assert "policy saves 'up'" in reasons(jk.accelerate(f), *MLP)
    finally:
        jax.config.update("jax_remat3", False)
