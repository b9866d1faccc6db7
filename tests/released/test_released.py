"""What was promised: each release's signatures, and the optimizer state that it saved.

`record.py` made the files beside this one. If a test fails, mend the code or write a migration; never edit them.
"""

import json
import pathlib
import pickle

import jax
import numpy as np
import pytest
from flax import serialization

from jaxkern import optim
from tests.released import record
from tests.support import assert_close, assert_same_bits

RELEASES = sorted(pathlib.Path(__file__).parent.glob("[0-9]*"))
NOT_YET_IN = {"0.2.0": {"8_bits", "wrapped"}}
SAVED = [
    release / f"{name}.msgpack"
    for release in RELEASES
    for name in record.OPTIMIZERS
    if name not in NOT_YET_IN.get(release.name, ())
]


@pytest.mark.every_case
@pytest.mark.parametrize("release", RELEASES[1:], ids=lambda release: release.name)
def test_signatures_only_gain_optional_parameters(release):
    text = (release / "signatures.json").read_text()
    if release.name == "0.3.0":  # See the changelog.
        text = text.replace("stochastic_rounding=False", "stochastic_rounding=None")
    released, current = json.loads(text), record.signatures()
    assert len(released) > 40
    for name, old in released.items():
        new = current[name]
        assert set(old) <= set(new) and all("=" in each for each in set(new) - set(old)), name
        before, after = ([each for each in side if each.startswith("POSITIONAL")] for side in (old, new))
        assert after[: len(before)] == before, name


@pytest.mark.parametrize("file", SAVED, ids=lambda file: f"{file.parent.name}-{file.stem}")
def test_saved_state_loads_whole_and_steps_on(file):
    name = file.stem
    with record.small_pieces:
        tx, params = record.OPTIMIZERS[name](), record.tree(0, name)
        template = params, tx.init(params)
        data = file.read_bytes()
        loaded = serialization.from_bytes({"saved": template, "following": params}, data)
        assert_same_bits(serialization.to_state_dict(loaded), serialization.msgpack_restore(data))
        assert_same_bits(pickle.loads(file.with_suffix(".pickle").read_bytes()), loaded["saved"])
        params, state = jax.device_put(loaded["saved"], jax.tree.map(lambda x: x.sharding, template))
        following, new_state = optim.step(tx, record.tree(2, name), state, params)
    for dtype, want in loaded["following"].items():
        # Before 0.4.0, all was rounded to nearest, as master weights still are.
        if dtype == "float32" or name in ("every_option", "cpu_adamw") or file.parent.name >= "0.4.0":
            assert_close(following[dtype], want)
        else:  # The release took the nearer of two neighbours, and the default now takes either.
            assert abs(np.asarray(following[dtype]).view(np.int16) - want.view(np.int16)).max() <= 1
    assert not np.array_equal(following["float32"], params["float32"])
    assert jax.tree.map(jax.typeof, (following, new_state)) == jax.tree.map(jax.typeof, (params, state))
