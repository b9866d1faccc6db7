"""Imports run one way, as docs/architecture.md lays out."""

import ast
import graphlib
import itertools
import pathlib

import pytest

ROOT = pathlib.Path(__file__).parents[1]
LAYERS = [
    "_compat",
    "_gpu",
    "_core",
    "_engines",
    "_ops",
    "_optim",
    "_rewrite",
]  # Each may import those before it. The public modules come last.
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for package in ("jaxkern", "benchmarks", "examples")
    for path in (ROOT / package).rglob("*.py")
}


def imported_by(path):
    """Including what a function imports. A name that is not a module of this project counts as its parent."""
    found = set()
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            found |= {node.module if node.module in FILES and name not in FILES else name for name in names}
    return found


IMPORTS = {name: imported_by(path) for name, path in FILES.items()}


def layer(module):
    package, *rest = module.split(".")
    return (
        len(LAYERS) + 1
        if package != "jaxkern"
        else LAYERS.index(rest[0])
        if set(rest[:1]) & set(LAYERS)
        else len(LAYERS)
    )


def test_no_module_imports_a_later_layer_and_none_are_in_a_cycle():
    assert {layer(name) for name in FILES} == set(range(9))
    assert not [(a, b) for a in FILES for b in IMPORTS[a] & FILES.keys() if layer(b) > layer(a)]
    graphlib.TopologicalSorter(IMPORTS).prepare()


@pytest.mark.parametrize(
    ("engine", "other"), list(itertools.permutations(["rows", "leaves", "products", "attention"], 2))
)
def test_the_engines_do_not_know_each_other(engine, other):
    imports = set().union(*(IMPORTS[name] for name in FILES if name.startswith(f"jaxkern._engines.{engine}")))
    assert imports and not [name for name in imports if name.startswith(f"jaxkern._engines.{other}")]


def test_the_step_and_its_wrappers_know_no_adam():
    imports = set().union(*(IMPORTS[name] for name in FILES if name.startswith("jaxkern._optim")))
    assert imports and not [name for name in imports if "adam" in name]


def test_no_reference_imports_pallas():
    reached, pending = set(), {name for name in FILES if name.endswith(".reference")}
    assert len(pending) > 6
    while pending:
        reached |= pending
        pending = set().union(*(IMPORTS.get(name, ()) for name in pending)) - reached
    assert not [name for name in reached if "pallas" in name or "mosaic" in name]


def test_nothing_private_to_another_library_is_imported():
    outside = {name for names in IMPORTS.values() for name in names if name.split(".")[0] not in FILES}
    assert not [name for name in outside if "._" in name]


def test_only_the_op_layer_defines_a_custom_vjp():
    assert [name for name, path in FILES.items() if "jax.custom_vjp" in path.read_text()] == ["jaxkern._core.op"]
