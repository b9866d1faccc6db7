"""M-RoPE, and tables with a row for each token."""
# ruff: noqa: E501

import copy
import functools
import importlib

import jax.numpy as jnp
import numpy as np
import pytest

import jaxkern as jk
import jaxkern.nnx
from tests import support
from tests.support import BF16, F32, assert_close, assert_matches_oracle, assert_same_bits, normal

LAYOUTS = pytest.mark.parametrize("alternate", [False, True], ids=["blocks", "alternating"])
CONFIG, X = jk.RopeConfig(sections=(2, 1, 1)), normal(0, (2, 5, 1, 8))


def positions_for(*shape, limit=2**24):
    return np.random.default_rng(0).integers(-limit, limit, shape, np.int32)


@pytest.mark.parametrize(
    ("alternate", "angles"),
    [(True, [1, 0.430887, 0.139248, 0.01, 0.004309, 0.001392]), (False, [1, 0.215443, 0.092832, 0.02, 0.006463, 0.001392])],
)  # fmt: skip
def test_each_pair_follows_its_section(backend, alternate, angles):
    config = jk.RopeConfig(sections=(2, 2, 2), interleaved_sections=alternate)
    y = jk.rope(jnp.repeat(jnp.array([1.0, 0.0]), 6)[None, None], jnp.array([[1, 2, 3]]), config).ravel()
    np.testing.assert_allclose(np.arctan2(y[6:], y[:6]), angles, atol=1e-6)


def test_what_does_not_turn_stays(backend):
    y = jk.rope(jnp.ones((1, 1, 16)), jnp.array([[1, 2, 3]]), jk.RopeConfig(rotary_dim=4, sections=(1, 1, 0))).ravel()
    assert (y[4:] == 1).all() and (y[:4] != 1).all()


@LAYOUTS
@pytest.mark.parametrize(
    ("width", "sections", "interleaved"), [(128, (24, 20, 20), False), (256, (11, 11, 10), False), (80, (8, 12), True)]
)
@pytest.mark.parametrize("norm", [False, True], ids=["rope", "rms_norm_rope"])
@pytest.mark.slow
def test_exact_at_long_positions(kernel, alternate, width, sections, interleaved, norm):
    options = {"rotary_dim": 2 * sum(sections), "interleaved": interleaved}
    options |= {"sections": sections, "interleaved_sections": alternate}
    shape = (2, 3, 2, width) if kernel == "interpret" else (2, 257, 7, width)
    positions = positions_for(*shape[:2], len(sections))

    def oracle(x, *scale):
        return support.rope_oracle(support.norm_oracle(False, x, *scale) if norm else x, positions, **options)

    call = functools.partial(
        jk.rms_norm_rope if norm else jk.rope, positions=positions, config=jk.RopeConfig(**options)
    )
    assert_matches_oracle(call, oracle, normal(0, shape), *[normal(1, width)] * norm)


@pytest.mark.slow
def test_float_positions_get_gradients(backend):
    oracle = functools.partial(support.rope_oracle, sections=CONFIG.sections)
    assert_matches_oracle(functools.partial(jk.rope, config=CONFIG), oracle, X, 9 * normal(1, (5, 3)))


@pytest.mark.parametrize("shape", [(5,), (1, 5), (2, 5)])
@pytest.mark.slow
def test_text_needs_only_one_position(backend, shape):
    positions = positions_for(*shape)
    plain = jk.rope(X, positions)
    assert_same_bits(jk.rope(X, positions, CONFIG), plain)
    assert_close(jk.rope(X, np.stack([positions] * 3, -1), CONFIG), plain)
    assert_same_bits(jk.rope(X, config=CONFIG), jk.rope(X))


def test_the_nnx_module_takes_them():
    positions = positions_for(5, 3)
    assert_same_bits(jaxkern.nnx.RoPE(config=CONFIG)(X[..., 0, :], positions), jk.rope(X, positions, CONFIG)[..., 0, :])


@pytest.mark.parametrize("leading", [(2, 3), (1, 1), (2, 1), (1,)])
@pytest.mark.parametrize(("pairs", "interleaved", "dtype"), [(32, False, F32), (12, True, BF16)])
def test_tables_for_each_token(backend, leading, pairs, interleaved, dtype):
    tables = [normal(i, (*leading, 5, pairs), dtype) for i in (1, 2)]
    call, oracle = (functools.partial(f, interleaved=interleaved) for f in (jk.apply_rope, support.table_oracle))
    assert_matches_oracle(call, oracle, normal(0, (2, 3, 5, 2, 64), dtype), *tables)


QWEN2 = {"hidden_size": 256, "num_attention_heads": 2, "rope_theta": 1e6}
QWEN3 = {"head_dim": 128, "rope_theta": 5e6}
QWEN35 = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25, "mrope_interleaved": True}
YARN = {"rope_type": "yarn", "factor": 3.0, "original_max_position_embeddings": 64}
FILES = {
    "qwen2_vl": (QWEN2 | {"rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]}}, jk.RopeConfig(1e6, sections=(16, 24, 24))),
    "qwen2_5_vl": ({"text_config": QWEN2 | {"model_type": "qwen2_5_vl_text", "rope_scaling": YARN | {"mrope_section": [8, 28, 28]}}}, jk.RopeConfig(1e6, scaling=YARN, sections=(8, 28, 28))),
    "qwen3_vl": ({"text_config": QWEN3 | {"model_type": "qwen3_vl_text"}}, jk.RopeConfig(5e6, sections=(24, 20, 20), interleaved_sections=True)),
    "qwen3_5": ({"text_config": {"model_type": "qwen3_5_text", "head_dim": 256, "rope_parameters": QWEN35 | {"mrope_section": [11, 11, 10]}}}, jk.RopeConfig(1e7, 64, sections=(11, 11, 10), interleaved_sections=True)),
}  # fmt: skip


@pytest.mark.parametrize("name", FILES)
def test_from_hf(name):
    mapping, expected = FILES[name]
    assert jk.RopeConfig.from_hf({"model_type": name, **mapping}) == expected


@pytest.mark.download
@pytest.mark.parametrize("name", FILES)
def test_equals_transformers(name):
    import torch
    from transformers import AutoConfig

    theirs = AutoConfig.for_model(name, **copy.deepcopy(FILES[name][0]))
    code = importlib.import_module(f"transformers.models.{name}.modeling_{name}")
    (rotary,) = (kind for key, kind in vars(code).items() if key.endswith("RotaryEmbedding") and "Vision" not in key)
    x, positions = normal(0, (2, 5, 2, 256 if name == "qwen3_5" else 128)), positions_for(2, 5, 3, limit=40)
    heads = torch.tensor(x).transpose(1, 2)
    tables = rotary(theirs.get_text_config())(heads, torch.tensor(positions).movedim(-1, 0))
    want = code.apply_rotary_pos_emb(heads, heads, *tables)[0].transpose(1, 2).numpy()
    for source in ({"model_type": name, **FILES[name][0]}, theirs.to_dict()):
        np.testing.assert_allclose(jk.rope(x, positions, jk.RopeConfig.from_hf(source)), want, atol=2e-5)


def qwen3(**settings):
    return jk.RopeConfig.from_hf(QWEN3 | {"model_type": "qwen3_vl_text", "rope_scaling": settings})


FULL, HALF = jnp.ones((2, 5, 8)), jnp.ones((2, 5, 4))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: jk.RopeConfig(rotary_dim=8, sections=(2, 2, 2)), ValueError, r"add up to 4, .* got \(2, 2, 2\)"),
        (lambda: jk.rope(X, config=jk.RopeConfig(sections=(4, 2, 2))), ValueError, "must add up to 4, .* to 8"),
        (lambda: jk.RopeConfig(sections=(2.0, 2)), TypeError, "sections must be a sequence of integers"),
        (lambda: jk.RopeConfig(sections=3), TypeError, "sections must be a sequence of integers"),
        (lambda: jk.RopeConfig(sections=(5, -1)), ValueError, "none of them negative"),
        (lambda: jk.RopeConfig(interleaved_sections=True), ValueError, "got sections=None"),
        (lambda: jk.rope(X, positions_for(2, 5, 3)), ValueError, "M-RoPE needs a RopeConfig with sections"),
        (lambda: jk.rope(X, positions_for(2, 5, 2), CONFIG), ValueError, r"must have shape \(2, 5, 3\) or \(5, 3\)"),
        (lambda: jk.rope(X, positions_for(3, 2, 5), CONFIG), ValueError, r"moveaxis\(positions, 0, -1\)"),
        (lambda: jk.rope(jnp.ones((3, 3, 1, 8)), positions_for(3, 3), CONFIG), ValueError, r"shape \(3, 3, 3\)"),
        (lambda: qwen3(mrope_interleaved=False), ValueError, "'mrope_interleaved' must be True"),
        (lambda: qwen3(mrope_section="24,20,20"), TypeError, "config's 'mrope_section' must be a sequence"),
        (lambda: jk.apply_rope(X, FULL, FULL), ValueError, r"pass cos\[\.\.\., :4\] and sin\[\.\.\., :4\]"),
        (lambda: jk.apply_rope(X, FULL[0], FULL[0], interleaved=True), ValueError, r"pass cos\[\.\.\., ::2\]"),
        (lambda: jk.apply_rope(X, HALF, HALF, jnp.arange(5)), ValueError, "positions must be None"),
        (lambda: jk.apply_rope(X, HALF[:, :4], HALF[:, :4]), ValueError, r"cos must have shape .*\(2, 5, 4\)"),
        (lambda: jk.rms_norm_rope(X, jnp.ones((2, 1, 1, 8))), ValueError, r"scale must have shape \(8,\)"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()
