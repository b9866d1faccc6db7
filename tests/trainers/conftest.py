"""Runs docs/recipes.md as it is written, in other people's trainers. `.ci/trainers` installs them."""

import pathlib
import re

import jax
import pytest

from jaxkern._core import primitive
from jaxkern._rewrite.accelerate import on_any_platform

RECIPES = (pathlib.Path(__file__).parents[2] / "docs/recipes.md").read_text()


@pytest.fixture
def device():
    """In place of the suite's: these tests take the GPU if there is one. A CPU runs the rewritten program too."""
    with on_any_platform(jax.default_backend() != "gpu"):
        yield


@pytest.fixture
def follow():
    def follow(heading, **names):
        exec(re.search(rf"^#+ {heading}\n.*?```py\n(.*?)```", RECIPES, re.DOTALL | re.MULTILINE)[1], names)

    return follow


@pytest.fixture
def families(monkeypatch):
    """Each folder of `_ops` from which a kernel has come into a program."""
    found, bind = set(), primitive.Call.bind
    jax.clear_caches()

    def record(call, *arrays):
        found.add(type(call.kernel).__module__.split(".")[2])
        return bind(call, *arrays)

    monkeypatch.setattr(primitive.Call, "bind", record)
    return found
