"""What is built for which card. `tests/ptxas` assembles it."""

import re

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AxisType

import jaxkern as jk
from jaxkern._gpu import card
from jaxkern._gpu.card import KNOWN, Card, Target
from tests import support
from tests.support import BF16, F32

KB = 1024
X, SCALE = jax.ShapeDtypeStruct((4096, 8192), BF16), jax.ShapeDtypeStruct((8192,), F32)


@pytest.fixture
def attach(monkeypatch):
    return lambda *cards: monkeypatch.setattr(card, "attached_cards", lambda: cards)


def kernels(backend=None):
    return support.cuda_kernels(lambda x: jk.rms_norm(x, backend=backend), X)


def reason():
    (entry,) = jk.explain(lambda x: jk.rms_norm(x), X).entries
    return entry.reason


def gradients():
    """A new function, because a change of the variable does not retrace."""
    return jax.grad(lambda x, scale: jk.layer_norm(x, scale).astype(F32).sum(), (0, 1))


@pytest.mark.parametrize(
    ("capability", "multiprocessors", "size"),
    [
        ("8.0", 108, 1),
        ("8.9", 58, 1),
        ("9.0", 132, 16),
        ("9.0", 78, 8),
        ("9.0", 16, 8),
        ("9.0", 7, 4),
        ("10.0", 148, 8),
    ],
)
def test_only_a_whole_h100_gets_more_than_a_portable_cluster(capability, multiprocessors, size):
    assert Card.of("any", capability, multiprocessors, 99 * KB).max_cluster_size == size


@pytest.mark.parametrize(
    ("name", "multiprocessors", "fast"),
    [
        ("NVIDIA H200", 132, True),
        ("NVIDIA H200 MIG 3g.71gb", 60, False),
        ("NVIDIA H100 80GB HBM3", 132, False),
        ("NVIDIA H20", 78, False),
    ],
)
def test_only_a_whole_h200_prefetches_to_l2(attach, name, multiprocessors, fast):
    attach(Card.of(name, "9.0", multiprocessors, 227 * KB))
    assert ("cp.async.bulk.prefetch.L2" in support.cuda_text(lambda x: jk.rms_norm(x), X)) == fast


def test_amperes_code_on_an_h200_has_no_bulk_prefetch(attach, monkeypatch):
    attach(Card.of("NVIDIA H200", "9.0", 132, 227 * KB))
    monkeypatch.setenv("JAXKERN_ARCH", "8.0")
    assert "cp.async.bulk" not in support.cuda_text(gradients(), X, SCALE)


def test_an_h100_is_the_default():
    assert KNOWN["9.0"] == Card()


def test_a_card_before_ampere_takes_the_reference(attach):
    attach(Card.of("Tesla T4", "7.5", 40, 64 * KB))
    assert not kernels() and "8.0 or newer, and Tesla T4 has 7.5" in reason()
    with pytest.raises(ValueError, match=r"Tesla T4 has 7\.5"):
        kernels("mosaic")


@pytest.mark.parametrize(
    ("cards", "cause"),
    [([KNOWN["8.0"], Card()], "this one has 8.0 and 9.0"), ([Card()] * 9, "at most 8 GPUs in a process")],
    ids=["unlike", "nine"],
)
def test_more_than_mosaic_can_serve_takes_the_reference(attach, cards, cause):
    attach(*cards)
    assert not kernels() and cause in reason()
    with pytest.raises(ValueError, match="CUDA_VISIBLE_DEVICES"):
        kernels("mosaic")
    attach(*cards[1:])
    assert kernels()


def test_an_unknown_card_takes_the_reference_unless_told_otherwise(attach):
    attach(Card.of("Future", "13.0", 200, 227 * KB))
    assert not kernels() and "Future has compute capability 13.0" in reason()
    assert kernels("mosaic")


@pytest.mark.parametrize("capability", KNOWN)
def test_every_known_card_takes_the_kernels(attach, capability):
    attach(KNOWN[capability])
    assert kernels() and not reason()


@pytest.mark.parametrize("value", ["80", "sm_80", "8", "7.5", "13.0", "A100"])
def test_a_bad_capability_is_named(monkeypatch, value):
    monkeypatch.setenv("JAXKERN_ARCH", value)
    with pytest.raises(ValueError, match=rf"JAXKERN_ARCH must be a compute capability, one of 8\.0, .*got '{value}'"):
        kernels()


@pytest.mark.parametrize(
    ("attached", "named", "limits"),
    [
        ([], "8.6", ("8.6", 82, 99 * KB, 1)),
        ([Card()], "8.0", ("8.0", 132, 163 * KB, 1)),
        ([KNOWN["12.0"]], "8.0", ("8.0", 170, 99 * KB, 1)),
        ([KNOWN["8.9"]], "8.0", ("8.0", 128, 99 * KB, 1)),
        ([Card.of("H20", "9.0", 78, 227 * KB)], "9.0", ("9.0", 78, 227 * KB, 8)),
        ([KNOWN["8.6"]], "10.0", ("10.0", 148, 227 * KB, 8)),
        ([Card(), Card.of("H20", "9.0", 78, 227 * KB)], "", ("9.0", 132, 227 * KB, 8)),
    ],
)
def test_a_launch_fits_every_card_that_can_run_it(attach, monkeypatch, attached, named, limits):
    attach(*attached)
    monkeypatch.setenv("JAXKERN_ARCH", named)
    got = Target.of(interpret=False).card
    assert (got.compute_capability, got.multiprocessors, got.shared_memory_bytes, got.max_cluster_size) == limits


@pytest.mark.parametrize(
    ("capability", "copy"),
    [("8.0", "cp.async.cg.shared"), ("9.0", "cp.async.bulk.shared::cluster"), ("12.0", "cp.async.bulk.shared::cta")],
)
def test_the_ring_uses_the_copy_that_the_card_has(attach, monkeypatch, capability, copy):
    attach()
    monkeypatch.setenv("JAXKERN_ARCH", capability)
    text = support.cuda_text(gradients(), X, SCALE)
    assert set(re.findall(r"(cp\.async\.[a-z.:]+)\.global", text)) == {copy}
    assert ("mbarrier" in text) == (capability != "8.0")  # Mosaic adds some of its own, unless it knows the card.


@pytest.mark.parametrize("capability", ["8.0", "9.0", "12.0"])
@pytest.mark.parametrize(("rows", "whole_units"), [(20000, True), (20001, False)])
def test_the_ring_stops_within_a_unit_where_the_array_does(attach, monkeypatch, capability, rows, whole_units):
    attach()
    monkeypatch.setenv("JAXKERN_ARCH", capability)
    text = support.cuda_text(gradients(), X.update(shape=(rows, 201)), SCALE.update(shape=(201,)))
    assert "cp.async" in text
    assert (", 16, left;" in text) != whole_units


@pytest.mark.parametrize("manual", [False, True])
def test_mosaic_learns_the_capability_on_a_mesh_too(monkeypatch, manual):
    monkeypatch.setenv("JAXKERN_ARCH", "8.0")
    mesh, specs = support.make_mesh(AxisType.Explicit, AxisType.Explicit), (jax.P("a"), jax.P())
    args = [x.update(sharding=jax.NamedSharding(mesh, spec)) for x, spec in zip((X, SCALE), specs, strict=True)]
    step = jax.shard_map(gradients(), mesh=mesh, in_specs=specs, out_specs=specs) if manual else gradients()
    text = support.cuda_text(step, *args)
    assert "cp.async.cg" in text and "mbarrier" not in text


def test_other_cards_compose_the_loss_from_cublas_and_a_kernel(monkeypatch):
    monkeypatch.setenv("JAXKERN_ARCH", "8.0")
    shapes = [((8192, 1024), BF16), ((1024, 32768), F32), ((8192,), jnp.int32)]
    args = [jax.ShapeDtypeStruct(*each) for each in shapes]
    assert support.cuda_kernels(jk.linear_cross_entropy, *args) == ["cross_entropy_forward"]
