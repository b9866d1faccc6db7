import os

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Test workers share one GPU.
# XLA would tune every product of every test, in all the workers that share the GPU at once.
os.environ["XLA_FLAGS"] = f"--xla_gpu_autotune_level=0 {os.environ.get('XLA_FLAGS', '')}"
os.environ.pop("JAXKERN_BACKEND", None)

import jax
import pytest

import jaxkern

jax.config.update("jax_num_cpu_devices", 4)
if jax.default_backend() == "cpu":  # The tests' programs run once on tiny arrays: optimising them does not pay.
    jax.config.update("jax_disable_most_optimizations", True)


def has_gpu():
    device = jax.devices()[0]
    return device.platform == "gpu" and float(device.compute_capability) >= 9


@pytest.fixture(autouse=True)
def device(request):
    """Tests marked `gpu` run on it; all others run on the CPU, on any machine."""
    if request.node.get_closest_marker("gpu"):
        if not has_gpu():
            pytest.skip("needs an NVIDIA GPU of compute capability 9.0 or newer")
        yield
    else:
        with jax.default_device(jax.devices("cpu")[0]):
            yield


@pytest.fixture(autouse=True)
def no_races(capsys):
    """The interpreter reports a race only by printing it."""
    yield
    jax.effects_barrier()
    assert "RACE DETECTED" not in capsys.readouterr().out


@pytest.fixture(params=["interpret", pytest.param("mosaic", marks=pytest.mark.gpu)])
def kernel(request):
    """Runs the test on each backend that raises rather than fall back."""
    with jaxkern.use_backend(request.param):
        yield request.param


@pytest.fixture(params=["xla", "interpret", pytest.param("mosaic", marks=pytest.mark.gpu)])
def backend(request):
    """Runs the test on the reference and on the kernel."""
    with jaxkern.use_backend(request.param):
        yield request.param
