"""Small inputs with known answers, and bad arguments. Scores are zero unless a test gives others."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkern as jk
from tests.support import BF16, F16, F32


def column(*numbers, width=8):
    """One head, whose first column has these numbers."""
    return np.pad(np.reshape(numbers, (1, -1, 1, 1)), [(0, 0)] * 3 + [(0, width - 1)]).astype(F16)


def attend(queries, values, **options):
    values = column(*values)
    return jk.dot_product_attention(column(*[0] * queries), 0 * values, values, **options)[0, :, 0, 0]


def assert_near(got, want):
    np.testing.assert_allclose(np.float32(got), want, rtol=5e-4)


@pytest.mark.parametrize(
    ("values", "options", "want"),
    [
        ([1, 3], {"mask": np.zeros(2, bool)}, [2]),
        ([1, 2, 3, 4], {"is_causal": True}, [1, 1.5]),
        ([1, 2, 3, 4], {"mask": np.tri(2, 4, 2, bool)}, [2, 2.5]),
        ([1, 2, 3, 4], {"is_causal": True, "local_window_size": (1, 0)}, [1, 1.5, 2.5, 3.5]),
        ([1, 2, 3, 4], {"is_causal": True, "segment_ids": [0, 0, 1, 1]}, [1, 1.5, 3, 3.5]),
        (range(129), {}, [64]),
        ([1, 3], {"query_seq_lengths": np.int64([1]), "key_value_seq_lengths": np.int64([2**40])}, [2, 0]),
    ],
    ids=["blind", "top left", "bottom right", "window", "segments", "129 keys", "lengths"],
)
def test_masks(backend, values, options, want):
    assert_near(attend(len(want), values, **options), want)


def test_each_key_head_serves_a_run_of_query_heads(backend):
    values = np.concatenate([column(1), column(2)], axis=2)
    assert_near(jk.dot_product_attention(np.zeros((1, 1, 4, 8), F16), values, values)[0, 0, :, 0], [1, 1, 2, 2])


def test_the_cap_comes_before_the_mask(backend):
    options = {"mask": np.array([True, True, False]), "scale": 1.0, "softcap": 1.0}
    assert_near(jk.dot_product_attention(column(1), column(4, 0, 0), column(1, 0, 100), **options).max(), 0.730927)


@pytest.mark.parametrize(("scale", "want"), [(8**-0.5, 0.944193), (-(8**-0.5), 1 - 0.944193), (0, 0.5)])
def test_the_scale_is_not_taken_from_the_width(backend, scale, want):
    arrays = column(1, width=64), column(8, 0, width=64), column(1, 0, width=64)
    np.testing.assert_allclose(jk.dot_product_attention(*arrays, scale=scale).max(), want, atol=5e-4)


def test_a_traced_scale_has_a_gradient(backend):
    def f(scale):
        return jk.dot_product_attention(column(1), column(1, 0), column(1, 0), scale=scale).sum()

    assert_near(jax.grad(f)(0.0), 0.25)


def test_a_shared_bias_sums_its_gradient_over_the_examples(backend):
    values = np.concatenate([column(1, 0)] * 2)
    gradient = jax.grad(lambda bias: jk.dot_product_attention(0 * values[:, :1], values, values, bias).sum())
    got = gradient(np.zeros((1, 1, 1, 2), F32))
    assert got.dtype == F32
    assert_near(got.ravel(), [0.5, -0.5])


X = np.zeros((2, 6, 4, 8), BF16)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"query": X[0, 0]}, ValueError, r"query must be \(batch, length, heads, width\)"),
        ({"query": X.astype(int)}, TypeError, "query must have a real floating-point dtype"),
        ({"key": X.astype(F32)}, TypeError, "must have one dtype; got bfloat16, float32 and bfloat16"),
        ({"key": X[:1]}, ValueError, "key must have the query's batch size 2 and width 8"),
        ({"key": X[..., :4]}, ValueError, "key must have the query's batch size 2 and width 8"),
        ({"value": X[:, :5]}, ValueError, "value must have the key's shape"),
        ({"key": X[:, :, :3], "value": X[:, :, :3]}, ValueError, "a multiple of the key's 3 heads; got 4"),
        ({"mask": np.ones((2, 6, 6), bool)}, ValueError, r"mask must broadcast to .* = \(2, 4, 6, 6\)"),
        ({"mask": np.ones((6, 6))}, TypeError, "mask must be boolean.* goes in bias"),
        ({"bias": np.ones((6, 6), bool)}, TypeError, "bias must have a real floating-point dtype"),
        ({"bias": np.ones((1,) * 5)}, ValueError, "bias must broadcast"),
        ({"segment_ids": np.zeros((2, 5), int)}, ValueError, r"segment_ids must have shape \(2, 6\)"),
        ({"query": X[:, :3], "segment_ids": np.zeros((2, 3), int)}, ValueError, "as many queries as keys"),
        ({"query_seq_lengths": np.ones(2)}, TypeError, "query_seq_lengths must have an integer dtype"),
        ({"local_window_size": (1, 2, 3)}, TypeError, "local_window_size must be an integer, or a pair"),
        ({"softcap": 0}, ValueError, "softcap must be greater than 0"),
        ({"scale": np.nan}, ValueError, "scale must be finite"),
        ({"is_causal": "yes"}, TypeError, "is_causal must be True or False"),
    ],
)
@pytest.mark.every_case
def test_bad_arguments(change, error, message):
    for attention in (jk.dot_product_attention, jk.reference.dot_product_attention):
        with pytest.raises(error, match=message):
            attention(**{"query": X, "key": X, "value": X} | change)


@pytest.mark.parametrize(
    ("query", "keys", "dtype", "reason"),
    [
        ((8, 512, 8, 64), 512, F32, "this attention is in float32"),
        ((8, 512, 8, 20), 512, BF16, "head widths that 8 divides, up to 256, not 20"),
        ((8, 512, 8, 512), 512, BF16, "up to 256, not 512"),
        ((64, 1, 32, 128), 4096, BF16, "as in decoding"),
        ((1, 64, 8, 128), 32768, BF16, "as in decoding"),
        ((4096, 16, 8, 64), 16, BF16, "would be padding"),
    ],
)
@pytest.mark.every_case
def test_what_stays_on_the_reference_says_why(query, keys, dtype, reason):
    query, key = (jax.ShapeDtypeStruct((query[0], length, *query[2:]), dtype) for length in (query[1], keys))
    (entry,) = jk.explain(jk.dot_product_attention, query, key, key).entries
    assert not entry.kernel and reason in entry.reason


def test_segments_beyond_32_bits_stay_apart():
    with jax.enable_x64():
        got = attend(2, [1, 3], segment_ids=jnp.array([[0, 2**32]]), backend="auto")
    assert_near(got, [1, 3])
