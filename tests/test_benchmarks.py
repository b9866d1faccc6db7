"""The benchmarks' bookkeeping, with made-up times in place of a GPU's."""

import copy

import numpy as np

from benchmarks import harness, sweep


def test_results_keep_their_cases_order_even_if_the_cases_hold_arrays(monkeypatch):
    def pool(cases, jobs, deadline):  # Workers send back copies: the first case, then the others in any order.
        return ((copy.deepcopy(case), {"XLA": {"us": 1.0}}) for case in [*cases[:1], *reversed(cases[1:])])

    monkeypatch.setattr(harness, "_run_pool", pool)
    kernels = sweep.kernels("cross_entropy", 32000, "bfloat16")
    cases = [sweep.Sweep("cross_entropy", name, kernel, tuple(rest)) for name, (kernel, *rest) in kernels.items()]
    assert any(isinstance(x, np.ndarray) for x in cases[0].operands)
    labels = [[case["label"] for case in run["cases"]] for run in harness.run(cases, jobs=2)]
    assert labels == [["backward"], ["forward", "backward"]]
