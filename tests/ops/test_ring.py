"""Arrays with enough rows for blocks to go round the ring. They are small enough to run under compute-sanitizer."""

import dataclasses
import functools

import jax
import pytest

import jaxkern as jk
from jaxkern._gpu import card
from tests import support
from tests.support import BF16, F32, normal

pytestmark = pytest.mark.gpu


def change_cards(monkeypatch, **changes):
    cards = tuple(dataclasses.replace(each, **changes) for each in card.attached_cards())
    monkeypatch.setattr(card, "attached_cards", lambda: cards)


def text_with_ring(f, args):
    """Both passes, lowered. With an H100's shared memory, every shape here has room for a ring."""
    text = support.cuda_text(support.with_gradients(f), args, jax.eval_shape(f, *args))
    if "cp.async" not in text and card.target_cards()[0].shared_memory_bytes < card.Card().shared_memory_bytes:
        pytest.skip("no stage of the ring fits in this card's shared memory")
    assert "cp.async" in text
    return text


@pytest.fixture(params=["usual", "fast"])
def fast_memory(request, device, monkeypatch):
    """An H100 and an H200 can run each other's plans."""
    fast = request.param == "fast"
    if fast and card.target_cards()[0].major != 9:
        pytest.skip("an H200 has compute capability 9.0")
    change_cards(monkeypatch, fast_memory=fast)
    return fast


@pytest.mark.parametrize(
    ("rows", "width", "dtype"),
    [
        (20001, 201, BF16),
        (7001, 576, BF16),
        (5003, 768, BF16),
        (1201, 2047, F32),
        (801, 4097, BF16),
        (700, 8192, BF16),
        (403, 16384, BF16),
        (403, 16384, F32),
    ],
)
def test_layer_norm(fast_memory, rows, width, dtype):
    """Odd sizes end within one of the 16-byte units that the ring copies."""
    args = normal(0, (rows, width), dtype), normal(1, width), normal(2, width)

    def layer_norm(*args):  # A new function, because another card does not retrace.
        return jk.layer_norm(*args)

    with jk.use_backend("mosaic"):
        text = text_with_ring(layer_norm, args)
        if width in (576, 768, 8192):  # At the other widths the forward pass can loop, and then prefetches nothing.
            assert ("prefetch.L2" in text) == fast_memory
        support.assert_matches_oracle(layer_norm, lambda *args: support.norm_oracle(True, *args), *args)


@pytest.mark.parametrize(("rows", "width"), [(404, 201), (401, 201), (29, 4097), (8193, 7)])
def test_a_small_card(device, monkeypatch, rows, width):
    """Few enough accesses for racecheck. With 404 rows, only the float32 arrays end in a whole unit."""
    change_cards(monkeypatch, multiprocessors=2)
    args = normal(0, (rows, width), BF16), normal(1, (rows, width), F32), normal(2, width)
    f = functools.partial(jk.add_rms_norm, epsilon=1.0, backend="mosaic")
    assert ", 16, left;" in text_with_ring(f, args)

    def oracle(x, residual, scale):
        return support.add_norm_oracle(False, F32, x, residual, scale, 0.0, 1.0)

    support.assert_matches_oracle(f, oracle, *args)


@pytest.mark.parametrize(("rows", "width"), [(3, 3), (7, 5), (101, 201)])
def test_examples_that_start_and_end_within_a_unit(device, rows, width):
    """At the smallest size, a tile is shorter than a unit."""
    args = normal(0, (301, rows, width), BF16), normal(1, (301, width))
    f = jax.vmap(functools.partial(jk.rms_norm, backend="mosaic"))
    assert ", 16, left;" in text_with_ring(f, args)
    support.assert_matches_oracle(f, jax.vmap(functools.partial(support.norm_oracle, False)), *args)
