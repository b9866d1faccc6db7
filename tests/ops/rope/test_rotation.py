"""RoPE's variants, and inputs on which it is known to go wrong."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkern as jk
from jaxkern._engines.rows.plan import Plan
from jaxkern._ops.rope import arguments
from jaxkern._ops.rope.kernels import Rotate
from tests import support
from tests.support import BF16, F16, F32, assert_close, assert_same_bits, normal

STYLES = pytest.mark.parametrize("interleaved", [False, True], ids=["half", "interleaved"])


def unit_heads(*tokens, width=2):
    """Heads whose pairs are all (1, 0), so that the result is the cosines and then the sines."""
    return jnp.broadcast_to(jnp.repeat(jnp.array([1.0, 0.0]), width // 2), (*tokens, 1, width))


@STYLES
@pytest.mark.parametrize(
    ("width", "rotary_dim"), [(2, None), (80, None), (96, 24), (64, 16), (128, 64), (256, 64), (510, None)]
)
@pytest.mark.slow
def test_widths(kernel, interleaved, width, rotary_dim):
    options = {"theta": 5e5, "rotary_dim": rotary_dim, "interleaved": interleaved}
    shape = (2, 5, 3, width) if kernel == "interpret" else (2, 257, 7, width)
    positions = np.random.default_rng(0).integers(-(10**6), 10**6, shape[:2], np.int32)
    support.assert_matches_oracle(
        lambda x, scale, p: (
            jk.rope(x, p, jk.RopeConfig(**options)),
            jk.rms_norm_rope(x, scale, p, jk.RopeConfig(**options), scale_offset=1.0),
        ),
        lambda x, scale, p: (
            support.rope_oracle(x, p, **options),
            support.rope_oracle(support.norm_oracle(False, x, scale + 1), p, **options),
        ),
        *(normal(0, shape), normal(1, width), positions),
    )


@STYLES
@pytest.mark.parametrize(("width", "rotary_dim", "heads"), [(128, 64, 8), (64, 16, 9), (96, 40, 3), (82, 32, 4)])
@pytest.mark.slow
def test_reusing_the_input_changes_no_bits(kernel, interleaved, width, rotary_dim, heads):
    shape = (8, 3 if kernel == "interpret" else 1031, heads, width)
    values, dy = normal(0, shape, BF16), normal(1, shape, BF16)
    rope = functools.partial(jk.rope, config=jk.RopeConfig(rotary_dim=rotary_dim, interleaved=interleaved))
    want = jax.jit(support.with_gradients(rope))([values], dy)
    with jax.enable_x64():
        assert_close(want[0], support.rope_oracle(support.f64(values), rotary_dim=rotary_dim, interleaved=interleaved))
    assert_same_bits(want[0][..., rotary_dim:], values[..., rotary_dim:])
    reusing = support.with_gradients(functools.partial(rope, reuse_input=True))
    mine = [jnp.asarray(values)], jnp.asarray(dy)
    assert_same_bits((jax.jit(reusing)(*mine), mine), (want, ([values], dy)))
    assert_same_bits(jax.jit(reusing, donate_argnums=(0, 1))(*mine), want)


@pytest.mark.parametrize(("reuse", "seq", "shares"), [(False, 4096, False), (True, 4096, True), (True, 4095, False)])
def test_only_a_reused_input_shares_a_buffer_with_the_result(reuse, seq, shares):
    x, table = jax.ShapeDtypeStruct((seq, 9, 64), BF16), np.ones((seq, 8), F32)
    for f in (jk.rope, functools.partial(jk.apply_rope, cos=table, sin=table)):
        text = support.cuda_text(support.with_gradients(functools.partial(f, reuse_input=reuse)), [x], x)
        launches = [line for line in text.splitlines() if "@mosaic_gpu_v2" in line]
        assert ["output_operand_alias<" in line for line in launches] == [shares] * 2


@pytest.mark.parametrize("width", [64, 96, 256, 512])
def test_widths_lower_for_cuda(width):
    x = jax.ShapeDtypeStruct((3, 4099, 9, width), F16)
    assert support.cuda_kernels(lambda x: jk.rope(x, config=jk.RopeConfig(interleaved=width > 96)), x) == ["rope"]


def test_positions_are_not_rounded_to_bfloat16(backend):
    y = jk.rope(jnp.ones((2, 1, 64), BF16), jnp.array([256, 257]))
    assert not np.array_equal(y[0], y[1])


def test_angles_do_not_drift(backend):
    np.testing.assert_allclose(jk.rope(unit_heads(1), jnp.array([131071])).ravel(), [-0.817983, -0.575242], atol=1e-6)
    positions = np.concatenate([[0, 1048575, 2**24 - 1, 2**24], np.random.default_rng(0).integers(0, 2**24, 60)])
    angles = positions[:, None] / 10000 ** (np.arange(64) / 64)
    y = jk.rope(unit_heads(64, width=128), positions.astype(np.int32))[:, 0]
    np.testing.assert_allclose(y, np.concatenate([np.cos(angles), np.sin(angles)], axis=1), atol=2e-6, rtol=0)


def test_partial_rotation_pairs_within_rotary_dim(backend):
    y = jk.rope(jnp.eye(8)[1].reshape(1, 1, 8), jnp.array([100]), jk.RopeConfig(rotary_dim=4))
    np.testing.assert_allclose(y.ravel(), [0, 0.5403, 0, 0.8415, 0, 0, 0, 0], atol=1e-4)


def test_positions_differ_by_example(backend):
    y = jk.rope(unit_heads(2, 1), jnp.array([[0], [5]]))
    np.testing.assert_allclose(y.reshape(2, 2), [[1, 0], [0.2837, -0.9589]], atol=1e-4)


def test_an_explicit_attention_factor_is_kept(backend):
    scaling = {"rope_type": "yarn", "factor": 16, "attention_factor": 1, "original_max_position_embeddings": 4096}
    x = normal(0, (1, 2, 64))
    np.testing.assert_array_equal(jk.rope(x, config=jk.RopeConfig(scaling=scaling)), x)


def test_decoding_equals_the_full_pass_and_compiles_once(kernel):
    x = normal(0, (2, 9, 3, 64), BF16)
    full, step = jk.rope(x), jax.jit(lambda x, positions: jk.rope(x, positions))
    for t in (0, 4, 8):
        assert_same_bits(step(x[:, t : t + 1], np.array([t], np.int32)), full[:, t : t + 1])
    assert step._cache_size() == 1


@pytest.mark.parametrize("dtype", [np.int8, np.uint16, np.uint32, np.int64, np.uint64, BF16, F32, np.float64])
def test_position_dtypes(dtype):
    x, positions = normal(0, (3, 2, 8)), np.array([0, 7, 120])
    with jax.enable_x64(np.dtype(dtype).itemsize == 8):
        y = jk.rope(x, positions.astype(dtype))
    assert y.dtype == F32
    assert_close(y, jk.rope(x, positions))


def test_fractional_positions_and_their_gradient(backend):
    positions = np.array([[0.5, -3.25, 1e6 + 0.125]], F32)
    support.assert_matches_oracle(jk.rope, support.rope_oracle, normal(0, (1, 3, 2, 16)), positions)


def test_positions_broadcast_over_leading_axes():
    x, positions = normal(0, (2, 3, 4, 1, 8)), np.arange(8).reshape(2, 1, 4)
    assert_same_bits(jk.rope(x, positions), jk.rope(x, np.broadcast_to(positions, (2, 3, 4))))
    assert_same_bits(jk.rope(x, positions[:1]), jk.rope(x))


@STYLES
def test_tables_of_other_dtypes_and_partial_width(backend, interleaved):
    support.assert_matches_oracle(
        functools.partial(jk.apply_rope, interleaved=interleaved),
        lambda x, cos, sin: support.table_oracle(x, cos[:5], sin[:5], interleaved),
        *(normal(0, (2, 5, 3, 80)), normal(1, (7, 20), BF16), normal(2, (7, 20), F16)),
    )


@pytest.mark.parametrize(("tokens", "dtype"), [(1031, BF16), (18547, BF16), (4097, F32)])
@pytest.mark.slow
def test_every_entry_of_a_learned_tables_gradient(backend, tokens, dtype):
    tokens = tokens // 64 if backend == "interpret" else tokens
    x, dy = (normal(i, (1, tokens, 3, 32)) for i in (0, 1))
    table = normal(2, (tokens - 1, 16), dtype)
    terms = (dy[..., ::2] + 1j * support.f64(dy[..., 1::2])) * (x[..., ::2] - 1j * support.f64(x[..., 1::2]))

    @jax.jit
    def gradients(x, dy, cos, sin, positions):
        return jax.vjp(lambda *tables: jk.apply_rope(x, *tables, positions, interleaved=True), cos, sin)[1](dy)

    for seed in range(20 if backend == "mosaic" else 2):  # Which entries a faulty sum loses depends on the positions.
        positions, want = (
            np.random.default_rng(seed).integers(0, len(table), tokens, np.int32),
            np.zeros(table.shape, complex),
        )
        np.add.at(want, positions, terms.sum((0, 2)))
        got = support.f64(gradients(x, dy, table, table, positions))
        np.testing.assert_allclose(got, [want.real, want.imag], rtol=2**-8 * (dtype == BF16), atol=1e-5)


def test_a_position_outside_the_table_gives_nan_in_that_token(backend):
    positions = jnp.array([0, -1, 3, 4, 2**31 - 1, -(2**31)])
    y = jk.apply_rope(jnp.ones((6, 2, 64)), jnp.ones((4, 32)), jnp.zeros((4, 32)), positions)
    np.testing.assert_array_equal(y, np.broadcast_to(np.array([1, np.nan, 1, *[np.nan] * 3])[:, None, None], y.shape))


@pytest.mark.parametrize("dtype", [np.int64, np.uint64])
def test_a_64_bit_position_does_not_wrap_into_the_table(dtype):
    y = jk.apply_rope(jnp.ones((2, 1, 2)), jnp.ones((4, 1)), jnp.zeros((4, 1)), np.array([1, 2**32 + 1], dtype))
    np.testing.assert_array_equal(y.ravel(), [1, 1, np.nan, np.nan])


X = jnp.ones((2, 3, 1, 8))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: jk.rope(jnp.ones((3, 1, 7))), ValueError, "head width must be even, to form pairs; got 7"),
        (lambda: jk.rope(jnp.ones((3, 8))), ValueError, r"x must have shape \(\.\.\., seq, heads, head_dim\)"),
        (lambda: jk.rope(X, config=jk.RopeConfig(rotary_dim=10)), ValueError, "at most x's head width, 8; got 10"),
        (
            lambda: jk.rope(X, jnp.arange(2)),
            ValueError,
            r"positions must have shape \(3,\) or \(2, 3\).*got shape \(2,\)",
        ),
        (lambda: jk.rope(X, jnp.zeros((2, 1))), ValueError, "positions must have shape"),
        (lambda: jk.rope(X, np.array([0, 2**32, 1])), ValueError, "must fit in int32 unless x64.*got 4294967296"),
        (lambda: jk.RopeConfig(theta=np.array("1")), TypeError, "theta must be a real number"),
        (lambda: jk.rope(X, 3), ValueError, "positions must have shape"),
        (lambda: jk.rope(X, jnp.ones(3, bool)), TypeError, "positions must be integers or floats; got bool"),
        (lambda: jk.rope(X, None, 10000.0), TypeError, "config must be a RopeConfig; got float"),
        (lambda: jk.RopeConfig(rotary_dim=3), ValueError, "rotary_dim must be even"),
        (lambda: jk.RopeConfig(theta=0), ValueError, "theta must be greater than 0"),
        (lambda: jk.apply_rope(X, jnp.ones((3, 8)), jnp.ones((3, 8))), ValueError, "at most 4 columns"),
        (lambda: jk.apply_rope(X, jnp.ones((3, 4)), jnp.ones((2, 4))), ValueError, r"sin must have shape \(3, 4\)"),
        (lambda: jk.apply_rope(X, jnp.ones((3, 4)), jnp.ones((3, 4)), jnp.ones(3)), TypeError, "must be integers"),
        (lambda: jk.rope(X, reuse_input=1), TypeError, "reuse_input must be True or False"),
        (lambda: jk.rms_norm_rope(X, jnp.ones(4)), ValueError, r"scale must have shape \(8,\)"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.gpu
@pytest.mark.parametrize("threads_per_row", [2, 4])
def test_a_staged_tile_is_not_refilled_before_it_is_read(threads_per_row):
    """Deep staging under a flood of small stores shows the race that the ring's fence prevents."""
    x = jax.random.normal(jax.random.key(0), (28, 4096, 9, 64), BF16)
    options, operands = arguments.with_config(x, None, jk.RopeConfig(), reuse_input=False)
    staged = Rotate(options, plan=Plan(8, threads_per_row, blocks_per_sm=12, stages=3))
    want = jk.rope(x, backend="mosaic")
    assert all(jnp.array_equal(staged("mosaic", operands), want) for _ in range(5))
