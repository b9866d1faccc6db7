"""Attention's kernels against float64, for each kind of shape, mask and bias."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkern as jk
from jaxkern._engines.attention.plan import KINDS
from jaxkern._engines.attention.schedule import Schedule
from jaxkern._ops.attention import masks
from jaxkern._ops.attention.reference import Hiding, Mask
from tests import support
from tests.support import BF16, F16, F32, assert_close, assert_matches_oracle, assert_same_bits, normal

on_gpu = pytest.mark.gpu


def operands(batch=1, queries=130, keys=None, heads=2, key_heads=1, width=64, out=None, dtype=BF16):
    keys = keys or queries
    shapes = (queries, heads, width), (keys, key_heads, width), (keys, key_heads, out or width)
    return [normal(i, (batch, *shape), dtype) for i, shape in enumerate(shapes)]


def patchy(*shape):
    """Has tiles that are empty, full and mixed, and a query that sees nothing."""
    mask = np.random.default_rng(0).random(shape) < 0.5
    mask[..., :128, 128:] = False
    mask[..., 128:256, :128] = True
    mask[..., -1:, :] &= shape[-2] == 1
    return mask


def check(arrays, visible=True, **options):
    oracle = functools.partial(support.attention_oracle, visible=visible, softcap=options.get("softcap"))
    call, tolerance = functools.partial(jk.dot_product_attention, **options), support.TOLERANCES[arrays[0].dtype.name]
    assert_matches_oracle(call, oracle, *arrays, tolerance=tolerance, products=True)


@pytest.mark.parametrize(
    "shape",
    [
        {"width": 8},
        {"width": 72, "keys": 77, "dtype": F16},
        {"width": 128, "queries": 256, "heads": 1},
        {"width": 192, "out": 128, "queries": 65, "keys": 140, "heads": 1},
        {"width": 256, "heads": 1},
        {"queries": 1, "keys": 1, "batch": 2, "heads": 4, "key_heads": 2},
    ],
    ids=str,
)
def test_shapes(kernel, shape):
    arrays = operands(**shape)
    if arrays[1].shape[1] == 1:  # Then the scores have no gradient, and nothing to be relative to.
        return assert_same_bits(jk.dot_product_attention(*arrays), np.repeat(arrays[2], 2, axis=2))
    check(arrays)


@pytest.mark.parametrize("shape", [(2, 1, 260, 260), (1, 2, 260, 260), (2, 1, 1, 260), (260, 1)], ids=str)
def test_any_mask(kernel, shape):
    mask = patchy(*shape) if shape[-2] > 1 else np.arange(260) < np.reshape([140, 0], (2, 1, 1, 1))
    check(operands(shape[0] if len(shape) > 2 else 1, 260, width=16), mask, mask=mask)


@pytest.mark.parametrize("shape", [(1, 2, 130, 130), (3, 1, 1, 130), (3, 2, 130, 130), (130,)], ids=str)
@pytest.mark.parametrize("dtype", [F32, BF16])
def test_a_bias_and_its_gradient(kernel, shape, dtype):
    arrays, mask = [*operands(3, width=16), normal(7, shape, dtype)], patchy(130, 130)
    call = functools.partial(jk.dot_product_attention, mask=mask, softcap=5.0)
    oracle = functools.partial(support.attention_oracle, visible=mask, softcap=5.0)
    cotangents = support.cotangents_for(call, arrays)
    got = jax.jit(support.with_gradients(call))(arrays, cotangents)
    with jax.enable_x64():
        want = support.with_gradients(oracle)(support.f64(arrays), support.f64(cotangents))
    assert_close(got, want, support.TOLERANCES["bfloat16"])


QUERY, KEY = np.arange(300)[:, None], np.arange(300)
SEGMENTS = np.array([np.arange(300) // 140, np.arange(300) % 3])
LENGTHS = np.array([150, 0], np.int32)


@pytest.mark.parametrize(
    ("options", "visible"),
    [
        ({"is_causal": True, "softcap": 2.0}, KEY <= QUERY),
        ({"local_window_size": (130, 3)}, (QUERY - 130 <= KEY) & (KEY <= QUERY + 3)),
        ({"segment_ids": SEGMENTS}, SEGMENTS[:, None, :, None] == SEGMENTS[:, None, None]),
        (
            {"key_value_seq_lengths": LENGTHS, "local_window_size": 9},
            (abs(KEY - QUERY) <= 9) & (LENGTHS[:, None, None, None] > KEY),
        ),
    ],
    ids=["causal", "window", "segments", "lengths"],
)
def test_flags(kernel, options, visible):
    check(operands(2, 300, heads=1, width=16), visible, **options)


def test_all_flags_at_once_mean_what_they_do_in_jax(backend):
    options = {"is_causal": True, "local_window_size": (40, 7), "mask": patchy(1, 2, 140, 150), "scale": 0.3}
    options |= {"query_seq_lengths": np.int32([100, 140]), "key_value_seq_lengths": np.int32([150, 60])}
    arrays = operands(2, 140, 150, width=16)
    cotangents = normal(5, arrays[0].shape, BF16)
    got, want = (
        jax.jit(support.with_gradients(functools.partial(f, **options)))(arrays, cotangents)
        for f in (jk.dot_product_attention, jax.nn.dot_product_attention)
    )
    assert_close(got, want, 2 * support.TOLERANCES["bfloat16"])
    assert not np.any(got[0][0, 100:])


@pytest.mark.parametrize("fill", [-1e9, float(np.finfo(np.float32).min)])
def test_a_mask_in_the_bias_can_hide_whole_rows(kernel, fill):
    """With left padding under a causal mask, the first queries then have only hidden keys to choose from."""
    arrays, bias = operands(width=16), np.where(np.arange(130) < 5, fill, 0).astype(np.float32)
    got, want = (
        jax.jit(support.with_gradients(functools.partial(f, bias=bias, is_causal=True)))(arrays, arrays[0])
        for f in (jk.dot_product_attention, jax.nn.dot_product_attention)
    )
    assert_close(got, want, 2 * support.TOLERANCES["bfloat16"])


@pytest.mark.parametrize(("size", "dtype"), [(3e3, BF16), (5e4, F16), (-3e6, BF16)])
@pytest.mark.parametrize("biased", [False, True])
def test_huge_scores_cost_no_accuracy(kernel, size, dtype, biased):
    """All scores are equal, and between 1e6 and 1e13 in size, as in a run that diverges."""
    query, key, value = (np.array(x) for x in operands(width=16, dtype=dtype))
    query[..., 0], query[..., 1:], key[..., 0] = abs(size), 0, size
    options = {"bias": np.zeros(130, F32) if biased else None, "scale": 0.3, "is_causal": True}
    cotangent = normal(5, query.shape, dtype) / 64

    def results(backend):
        call = functools.partial(jk.dot_product_attention, **options, backend=backend)
        output, dquery, *rest = jax.tree.leaves(jax.jit(support.with_gradients(call))([query, key, value], cotangent))
        return output, dquery[..., 1:], *rest  # The first column is a sum that cancels.

    assert_close(results(kernel), results("xla"), 2 * support.TOLERANCES[np.dtype(dtype).name])


@on_gpu
@pytest.mark.parametrize("width", [64, 80, 128, 256])
@pytest.mark.parametrize("biased", [False, True])
def test_many_tiles_for_each_block_repeat_bit_for_bit(width, biased):
    arrays = [*operands(5, 777, 901, heads=12, key_heads=3, width=width), *[normal(3, (12, 777, 901))] * biased]
    mask = patchy(5, 1, 777, 901)
    call = functools.partial(jk.dot_product_attention, mask=mask, backend="mosaic")
    run, cotangents = jax.jit(support.with_gradients(call)), normal(9, arrays[0].shape, BF16)
    first = run(arrays, cotangents)
    assert_same_bits(run(arrays, cotangents), first)
    alone = jk.dot_product_attention(*(x[-1:] for x in arrays[:3]), *arrays[3:], mask=mask[-1:], backend="mosaic")
    assert_same_bits(alone, first[0][-1:])
    with jax.default_matmul_precision("highest"):
        oracle = support.with_gradients(functools.partial(support.attention_oracle, visible=mask))
        want = jax.jit(oracle)([x.astype(F32) for x in arrays], cotangents.astype(F32))
    assert_close(first, want, support.TOLERANCES["bfloat16"])


@pytest.mark.parametrize("length", [8192, 65536])
@on_gpu
def test_memory_grows_with_the_length(length):
    def loss(query, segments):
        options = {"is_causal": True, "softcap": 30.0, "segment_ids": segments, "backend": "mosaic"}
        return jk.dot_product_attention(query, query, query, **options).astype(F32).sum()

    query, segments = jax.ShapeDtypeStruct((1, length, 8, 64), BF16), jax.ShapeDtypeStruct((1, length), np.int32)
    memory = jax.jit(jax.grad(loss)).lower(query, segments).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 6 * 2 * query.size


def test_only_visible_tiles_are_listed():
    mask = np.tri(400, dtype=bool) & ~np.tri(400, k=-130, dtype=bool)
    for given, hiding in [(Mask(mask[None, None, None]), Hiding()), (Mask(), Hiding(before=129, after=0))]:
        tiles = masks.prepare(given, None, hiding, 400, 400, False)
        visited = [[int(entry) // KINDS for entry in row[1 : 1 + row[0]]] for row in tiles.by_query[0, 0, 0]]
        assert visited == [[0], [0, 1], [0, 1, 2], [1, 2, 3]]
        np.testing.assert_array_equal(tiles.visible(400, 400)[0, 0, 0], mask)


@pytest.mark.parametrize("shared", [(1, 1, 1), (7, 1, 1), (1, 3, 5), (7, 3, 5)])
@pytest.mark.parametrize("multiprocessors", [1, 4, 132])
def test_the_schedule_takes_every_tile_once(shared, multiprocessors):
    schedule = Schedule((7, 3, 5), multiprocessors, last_first=True, shared=shared)
    first = schedule.first(jnp.arange(schedule.tasks)[:, None])
    links = np.arange(schedule.chain)[None]
    places = np.stack(np.broadcast_arrays(*schedule.link(first, links)), -1)[links < schedule.length(first)]
    assert sorted(map(tuple, places[:, :3].tolist())) == list(np.ndindex(7, 3, 5))
    sums = np.stack([*(index // each for index, each in zip(first, shared, strict=False)), first.copy], -1)
    assert len(np.unique(sums, axis=0)) == schedule.tasks
