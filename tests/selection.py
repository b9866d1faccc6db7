"""Which CPU tests a run takes. XLA compiles a few programs for each case, so a default run cannot take all."""

import collections
import random

import pytest

# Between them they have sums over rows, an in-place launch, several launches, and a tree of operands.
REPRESENTATIVE_OPS = ("add_rms_norm", "reuse_input", "linear_cross_entropy", "adamw")
# The quick run has a case of each test in these, and of one in so many of the others, off the slow interpreter.
ALWAYS, QUICK_ONE_IN = ("tests/contract/", "tests/released/", "tests/test_docs.py", "tests/test_imports.py"), 5


def add_options(parser):
    parser.addoption("--each-test", action="store_true", help="run one case of each test that is not marked slow")
    parser.addoption("--matrix", action="store_true", help="run every case: each op under each transformation and mesh")
    parser.addoption(
        "--one-in",
        type=int,
        default=1,
        metavar="N",
        help="with --matrix or named files, run about one in N of the cases outside tests/contract",
    )
    parser.addoption("--draw", default="", metavar="TEXT", help="seeds the choice of those cases")


def dropped(config, items):
    """The items to leave out. GPU tests all run, and so does all that a run names by its files or by -k."""
    options, tests = config.option, collections.defaultdict(list)
    names_tests = config.args_source == pytest.Config.ArgsSource.ARGS or options.keyword
    items = [item for item in items if not any(map(item.get_closest_marker, ("gpu", "download", "every_case")))]
    if options.matrix or names_tests:
        others = (item for item in items if not item.nodeid.startswith("tests/contract/"))
        return {item for item in others if random.Random(item.nodeid + options.draw).randrange(options.one_in)}
    for item in items:
        name = item.nodeid.partition("[")[0]
        is_drawn = not random.Random(f"quick {name}").randrange(QUICK_ONE_IN)
        if options.each_test or name.startswith(ALWAYS) or (is_drawn and "interpret" not in _parameters(item).values()):
            tests[name].append(item)
    return set(items).difference(*(_by_default(cases, random.Random(name)) for name, cases in tests.items()))


def _by_default(cases, draw):
    cases = [case for case in cases if not case.get_closest_marker("slow")]
    on_kernel = [case for case in cases if {"interpret", "mosaic"} & set(_parameters(case).values())] or cases
    if cases and cases[0].get_closest_marker("each_op"):
        return [
            draw.choice([case for case in on_kernel if _op(case) == op]) for op in dict.fromkeys(map(_op, on_kernel))
        ]
    representative = [case for case in on_kernel if _op(case) in REPRESENTATIVE_OPS] or on_kernel
    return draw.sample(representative, min(len(representative), 1))


def _parameters(case):
    """Those that are names. Others may be arrays, which cannot be compared."""
    given = case.callspec.params if hasattr(case, "callspec") else {}
    return {key: name for key, value in given.items() if isinstance(name := getattr(value, "name", value), str)}


def _op(case):
    return _parameters(case).get("op") if case.nodeid.startswith("tests/contract/") else None
