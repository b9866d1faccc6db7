"""Two real processes on loopback, with the kernel bodies' partitioning between them."""

import os
import pathlib
import socket
import subprocess
import sys

import pytest

ROOT = pathlib.Path(__file__).parents[2]

WORKER = """
import sys
import jax, numpy as np
jax.distributed.initialize(sys.argv[1], 2, int(sys.argv[2]), coordinator_bind_address=sys.argv[1])
import jaxkern as jk
from jaxkern._ops.norm.kernels import Norm, NormBackward

shapes = []
def launch(self, target, operands):
    shapes.append(operands.x.shape)
    return self.reference(operands)
Norm.launch = NormBackward.launch = launch

for kind in (jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit):
    mesh = jax.make_mesh((2,), ("rows",), axis_types=(kind,))
    x = jax.make_array_from_process_local_data(jax.NamedSharding(mesh, jax.P("rows")), np.ones((8, 128), np.float32))
    f = jax.jit(jax.grad(lambda scale, x: jk.rms_norm(x, scale, backend="mosaic").sum()))
    compiled = f.lower(np.ones(128, np.float32), x).compile()
    np.testing.assert_allclose(compiled(np.ones(128, np.float32), x).addressable_data(0), 16, rtol=1e-5)
    assert shapes[-1] == (8, 128) and "all-gather" not in compiled.as_text()
print("summed once")
"""


def run_two(arguments):
    """Runs `arguments(address, process)` in two Pythons, and returns what each printed."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": str(ROOT)}
    workers = [
        subprocess.Popen(
            [sys.executable, *arguments(address, str(i))], env=environment, stdout=subprocess.PIPE, text=True
        )
        for i in range(2)
    ]
    try:
        outputs = [worker.communicate(timeout=240)[0] for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    assert [worker.returncode for worker in workers] == [0, 0]
    return outputs


@pytest.mark.slow
def test_the_scale_gradient_is_summed_over_processes():
    assert all("summed once" in output for output in run_two(lambda address, i: ["-c", WORKER, address, i]))


@pytest.mark.slow
def test_the_example_trains_on_two_processes():
    def arguments(address, i):
        return [str(ROOT / "examples/train.py"), "--steps", "3", "--distributed", address, "2", i]

    first, second = run_two(arguments)
    assert "2 x cpu" in first and "final loss" in first
    assert "final loss" not in second
