"""Runs the code in the README, the docs and the docstrings, and checks the generated tables."""

import doctest
import functools
import importlib
import inspect
import pathlib
import pkgutil
import re
import subprocess
import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import jaxkern
import jaxkern.reference
from benchmarks import report, saved

ROOT = pathlib.Path(__file__).parents[1]
PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if "```python" in page.read_text()]


@pytest.mark.every_case
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_pages(page):
    namespace = {"__name__": __name__}
    for code in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        exec(compile(code, str(page), "exec"), namespace)


@pytest.mark.parametrize("attention", [nn.dot_product_attention, nnx.dot_product_attention], ids=["linen", "nnx"])
def test_the_attention_fn_with_rope_keeps_dropout(attention):
    (code,) = re.findall(r"(def with_rope.*?return attend\n)", (ROOT / "docs/rope.md").read_text(), re.DOTALL)
    exec(code, names := {"functools": functools, "jk": jaxkern, "jnp": jnp})
    options = {"dropout_rate": 0.5, "attention_fn": names["with_rope"](attention)}
    x, key = jax.random.normal(jax.random.key(0), (1, 4, 8)), jax.random.key(1)
    if attention is nn.dot_product_attention:
        layer = nn.MultiHeadAttention(2, **options)
        call = functools.partial(layer.apply, layer.init(key, x, deterministic=True), rngs={"dropout": key})
    else:
        call = nnx.MultiHeadAttention(2, 8, **options, decode=False, rngs=nnx.Rngs(0))
    assert abs(call(x, deterministic=False) - call(x, deterministic=True)).max() > 0.1


@pytest.mark.slow
def test_the_logging_example_prints():
    (code,) = re.findall(r"```python\n(import logging.*?)```", (ROOT / "docs/api.md").read_text(), re.DOTALL)
    result = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert "rms_norm: xla, as requested" in result.stderr


def test_docstrings():
    names = [module.name for module in pkgutil.walk_packages(jaxkern.__path__, "jaxkern.")]
    results = [doctest.testmod(importlib.import_module(name)) for name in names]
    assert sum(result.attempted for result in results) > 50
    assert sum(result.failed for result in results) == 0


def test_each_reference_has_its_ops_arguments():
    assert set(jaxkern.reference.__all__) == set(jaxkern.__all__) - {
        "RopeConfig",
        "accelerate",
        "explain",
        "use_backend",
    }
    for name in jaxkern.reference.__all__:
        ours, reference = (
            inspect.signature(getattr(module, name)).parameters for module in (jaxkern, jaxkern.reference)
        )
        assert list(ours.values())[:-1] == list(reference.values()) and list(ours)[-1] == "backend"


@pytest.mark.every_case
@pytest.mark.parametrize("page", report.PAGES, ids=lambda page: page.name)
def test_the_tables_show_the_saved_results(page):
    assert report.fill(page.read_text(), saved.load()) == page.read_text()


def test_every_link_has_its_file_and_heading():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md"), *report.PAGES):
        prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
        for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose):
            target = page.parent / file if file else page
            assert target.exists(), f"{page.name}: {file}"
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else ()
            anchors = [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
            assert not anchor or anchor in anchors, f"{page.name}: {file}#{anchor}"


@pytest.mark.slow
def test_benchmarks_say_when_there_is_no_gpu(monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    result = subprocess.run([sys.executable, "-m", "benchmarks.ops", "rope"], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 1 and "need an NVIDIA GPU" in result.stderr
