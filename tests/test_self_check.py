"""`jaxkern.testing`, and `python -m jaxkern`, which is built on it."""

import functools
import logging
import re
import sys

import jax
import pytest

import jaxkern as jk
from jaxkern import __main__ as self_check
from jaxkern.testing import assert_matches_reference
from tests import support
from tests.support import BF16, normal


def spoiled(change):
    return functools.wraps(jk.rms_norm)(lambda x, scale: change(jk.rms_norm(x, scale), scale))


def test_wrong_values_and_wrong_gradients_are_caught():
    args = normal(0, (4, 64)), normal(1, 64)
    with pytest.raises(AssertionError, match="result 0 has relative error 1e-05"):
        assert_matches_reference(spoiled(lambda y, _: y * 1.00001), *args)
    with pytest.raises(AssertionError, match="the gradient of scale"):
        assert_matches_reference(spoiled(lambda y, scale: y + scale - jax.lax.stop_gradient(scale)), *args)
    with pytest.raises(TypeError, match="op must be one of jaxkern's functions"):
        assert_matches_reference(print)


def test_a_gradients_tolerance_goes_by_whether_it_is_a_sum():
    def off_by_5e_6(x, scale):
        return jk.rms_norm(x, scale + 5e-6 * (scale - jax.lax.stop_gradient(scale)))

    op, x, scale = functools.wraps(jk.rms_norm)(off_by_5e_6), normal(0, (4, 64)), normal(1, 64)
    assert_matches_reference(op, x, scale)
    with pytest.raises(AssertionError, match=r"the gradient of scale .* allows 2e-06"):
        assert_matches_reference(op, x[0], scale)


@pytest.mark.slow
def test_mixed_dtypes_and_keywords():
    x = normal(0, (4, 64), BF16)
    assert_matches_reference(jk.add_layer_norm, x, x[::-1], bias=normal(1, 64), dtype="float32", backend="interpret")


@pytest.fixture
def main(monkeypatch):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["jaxkern", *arguments])
        monkeypatch.setattr(logging.getLogger("jaxkern"), "propagate", True)  # Restored afterwards.
        return self_check.main()

    return run


@pytest.mark.gpu
def test_passes_on_the_gpu(main, capsys):
    """On a card with no fused matmul, "mosaic" refuses the MLPs."""
    assert main("--backend", "mosaic" if support.has_fused_product() else "auto") == 0
    assert re.search(r"^layer_norm +ok: mosaic", capsys.readouterr().out, re.MULTILINE)


def test_a_bad_capability_gets_one_message(main, monkeypatch, capsys):
    monkeypatch.setenv("JAXKERN_ARCH", "ampere")
    with pytest.raises(SystemExit):
        main()
    assert "JAXKERN_ARCH must be a compute capability" in capsys.readouterr().err


def test_a_mismatch_fails_and_says_why(main, monkeypatch, capsys):
    wrong = functools.partial(assert_matches_reference, spoiled(lambda y, _: -y), normal(0, (4, 64)), normal(1, 64))
    monkeypatch.setattr(self_check, "_checks", lambda rows: {"rms_norm": wrong})
    assert main("--backend", "xla") == 1
    assert (
        "FAILED (AssertionError: rms_norm: result 0 has relative error 2; float32 allows 2e-06): xla, as requested"
        in capsys.readouterr().out
    )
