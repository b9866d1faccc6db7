"""JAX's persistent compilation cache, on an Auto mesh."""

import os
import re
import subprocess
import sys

import jax
import pytest

import jaxkern as jk
from jaxkern._core import digest
from tests import support
from tests.contract.ops import OPS
from tests.core.test_processes import ROOT

WORKER = """
import sys
import jax, numpy as np
import jaxkern as jk
from jaxkern._ops.norm.kernels import Norm

Norm.launch = lambda self, target, operands: self.reference(operands)
jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_compilation_cache_dir", sys.argv[1])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
jax.config.update("jax_remove_custom_partitioning_ptr_from_cache_key", True)
mesh = jax.make_mesh((2,), ("rows",), axis_types=(jax.sharding.AxisType.Auto,))
x = jax.device_put(np.ones((8, 128), np.float32), jax.NamedSharding(mesh, jax.P("rows")))
events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
for epsilon in map(float, sys.argv[2:]):
    events.clear()
    y = np.asarray(jax.jit(lambda x: jk.rms_norm(x, epsilon=epsilon, backend="mosaic"))(x))
    print(f"{y[0, 0]:.3f}", "hit" if "/jax/compilation_cache/cache_hits" in events else "miss")
"""


def test_a_new_process_gets_the_same_kernel_from_the_cache_and_no_other(tmp_path):
    def run(*epsilons):
        environment = os.environ | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": str(ROOT)}
        command = [sys.executable, "-c", WORKER, str(tmp_path), *epsilons]
        return subprocess.check_output(command, env=environment, text=True).splitlines()

    assert run("1e-6") == ["1.000 miss"]
    assert run("3", "1e-6") == ["0.500 miss", "1.000 hit"]


@pytest.mark.parametrize("op", [op for op in OPS if op.name in ("mrope", "mlp", "adamw")], ids=lambda op: op.name)
def test_a_digest_has_no_address_in_it(op, monkeypatch):
    calls = []
    monkeypatch.setattr(digest, "of_launch", lambda call: calls.append(repr(call)) or "")
    mesh = support.make_mesh(*[jax.sharding.AxisType.Auto] * 2)
    shapes = zip(op.abstract_inputs(support.F32, (8, 3, 1, 32)), op.specs("a"), strict=True)
    args = [x.update(sharding=jax.NamedSharding(mesh, spec)) for x, spec in shapes]
    with jk.use_backend("mosaic"):
        support.cuda_text(op.call, *args)
    assert calls and not re.search("0x[0-9a-f]{6}", " ".join(calls))
