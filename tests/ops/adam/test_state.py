"""The optimizer state that users save, and state that was made under other settings."""

import pickle

import jax
import jax.numpy as jnp
import optax
import pytest

from jaxkern import optim
from tests.support import BF16, F32, assert_close

SCHEDULE = optax.linear_schedule(0.1, 0.0, 8)
SMALL = {"w": jnp.ones(3, BF16)}
LARGE = {"b": jax.ShapeDtypeStruct((3,), F32), "w": jax.ShapeDtypeStruct((4100, 4096), BF16)}
EVERY_OPTION = {"max_grad_norm": 1.0, "skip_nonfinite": True, "master_weights": True, "stochastic_rounding": True}


def layout(tx):
    leaves = jax.tree.leaves_with_path(jax.eval_shape(tx.init, LARGE))
    return {jax.tree_util.keystr(path, simple=True, separator="/"): (x.dtype.name, *x.shape) for path, x in leaves}


def test_the_saved_layout_is_that_of_the_first_release():
    """If this fails, write a migration. Do not edit what it expects."""
    common = {
        "0/count": ("int32",),
        "0/mu/b": ("float32", 3),
        "0/nu/b": ("float32", 3),
        "2/count": ("int32",),
        "3/grad_norm": ("float32",),
        "3/skipped_steps": ("int32",),
    }
    held = {"0/mu/w": "bfloat16", "0/nu/w": "bfloat16", "3/master/w": "float32"}
    whole = {path: (dtype, 4100, 4096) for path, dtype in held.items()}
    pieces = {f"{path}/parts/{i}": (dtype, n, 4096) for path, dtype in held.items() for i, n in enumerate((4096, 4))}
    assert layout(optim.adamw(SCHEDULE, **EVERY_OPTION)) == common | whole
    assert layout(optim.cpu_adamw(SCHEDULE, **EVERY_OPTION)) == common | pieces


def test_pickles_of_the_first_release_find_their_classes():
    state = jax.eval_shape(optim.cpu_adamw(0.1, **EVERY_OPTION).init, LARGE)
    assert pickle.loads(b"cjaxkern._ops.adam.state\nExtraState\n.") is type(state[-1])
    assert pickle.loads(b"cjaxkern._ops.adam.state\nPieces\n.") is type(state[0].mu["w"])


def clipping(**options):
    return optim.adamw(0.1, max_grad_norm=1.0, **options)


@pytest.mark.parametrize(
    ("maker", "user", "params", "cause"),
    [
        (clipping(master_weights=True), clipping(), SMALL, "made with master_weights"),
        (clipping(), clipping(master_weights=True), SMALL, r"no master weights for \['w'\], which is bfloat16"),
        (clipping(), clipping(skip_nonfinite=True), SMALL, "made without skip_nonfinite"),
        (clipping(skip_nonfinite=True), clipping(), SMALL, "made with skip_nonfinite"),
        (optim.adamw(0.1, master_weights=True), clipping(master_weights=True), SMALL, "made without max_grad_norm"),
        (optim.adamw(0.1), optim.adamw(SCHEDULE), SMALL, "learning_rate is a schedule"),
        (optim.adamw(0.1), optim.adam(0.1, max_grad_norm=1.0), SMALL, r"ExtraState\); got .*EmptyState\)"),
        (optim.adam(0.1, max_grad_norm=1.0), optim.adamw(0.1), SMALL, r"learning_rate\); got .*ExtraState\)"),
        (optim.cpu_adamw(0.1), optim.adamw(0.1), SMALL, r"\['w'\] are .* in other memory"),
        (optim.cpu_adamw(0.1), optim.adamw(0.1), {"w": LARGE["w"]}, r"\['w'\] are in pieces"),
        (optim.adamw(0.1), optim.cpu_adamw(0.1), LARGE, r"\['w'\] in 2 pieces; got 1"),
    ],
)
def test_state_from_other_settings_is_refused(maker, user, params, cause):
    with pytest.raises(ValueError, match=f"opt_state must come from this optimizer's init, but .*{cause}"):
        jax.eval_shape(lambda params: optim.step(user, params, maker.init(params), params), params)


def test_an_option_can_be_turned_on_in_a_saved_run():
    params, stock, tx = {"w": jnp.arange(3.0)}, optax.adamw(0.1), optim.adamw(0.1, skip_nonfinite=True)
    _, saved = stock.update({"w": jnp.ones(3)}, stock.init(params), params)
    new, state = optim.step(tx, params, (*saved, tx.init(params)[-1]), params)
    assert_close(new, optim.step(optim.adamw(0.1), params, saved, params)[0])
    assert state[0].count == 2
