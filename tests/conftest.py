import functools
import gc
import os

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Test workers share one GPU.
# XLA would tune every product of every test, in all the workers that share the GPU at once.
os.environ["XLA_FLAGS"] = f"--xla_gpu_autotune_level=0 {os.environ.get('XLA_FLAGS', '')}"
os.environ.pop("JAXKERN_BACKEND", None)

import jax
import numpy as np
import pytest

import jaxkern
from jaxkern import _compat
from jaxkern._core import callbacks, stored
from tests import selection, support

NEWER_CARDS_ONLY = (
    "the fused matmul needs compute capability 9.0",
    "the attention kernels need compute capability 9.0",
    "fp8 needs compute capability 8.9",
)

jax.config.update("jax_num_cpu_devices", 4)
if jax.default_backend() == "cpu":  # The tests' programs run once on tiny arrays: optimising them does not pay.
    jax.config.update("jax_disable_most_optimizations", True)
# Read before any test names a card of its own. On a Hopper, one that then takes a fallback must fail, and not skip.
CARD_LACKS = () if support.has_fused_product() else NEWER_CARDS_ONLY


def pytest_addoption(parser):
    selection.add_options(parser)


def pytest_configure(config):
    """Half of the tests' time goes to XLA's compiler. Many compile the same program, and a later run most of them."""
    if hasattr(config, "cache") and not jax.config.jax_compilation_cache_dir:
        jax.config.update("jax_compilation_cache_dir", str(config.cache.mkdir("xla")))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    gc.set_threshold(50_000, 20, 100)  # JAX's caches hold millions of objects, which each full collection walks.


def pytest_collection_modifyitems(config, items):
    dropped = selection.dropped(config, items)
    config.hook.pytest_deselected(items=list(dropped))
    items[:] = [item for item in items if item not in dropped]


@pytest.fixture(scope="session", autouse=True)
def quick_callbacks():
    """The interpreter makes a callback for every memory access, and JAX first puts each argument on a device.

    That takes longer than all the rest, and only indices need it, which repeat. This fails if JAX renames the step.
    """
    index = functools.cache(lambda value: jax.device_put(np.int32(value), jax.devices("cpu")[0]))

    def call(*args, callback, **_):
        args = (index(x.item()) if x.dtype == np.int32 and not x.ndim else np.array(x) for x in args)
        return jax.tree.map(np.asarray, callback(*args))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("jax._src.callback.io_callback_impl", call)
        yield


@pytest.fixture(autouse=True)
def no_launch_outlives_a_test(request, monkeypatch):
    """Tests patch launches and plans, which a digest cannot see. So only some may put one in the persistent cache."""
    if not request.node.get_closest_marker("caches_launches"):
        monkeypatch.setattr(stored, "path_for", lambda *_: None)
        monkeypatch.setattr(callbacks, "name_by_digest", lambda *_: None)


def has_gpu():
    device = jax.devices()[0]
    return device.platform == "gpu" and float(device.compute_capability) >= 8


@pytest.fixture(autouse=True)
def device(request, monkeypatch):
    """Tests marked `gpu` run on it; all others run on the CPU, on any machine."""
    if not any(map(request.node.get_closest_marker, ("gpu", "ptxas"))):
        monkeypatch.delenv("JAXKERN_ARCH", raising=False)
    if request.node.get_closest_marker("gpu"):
        if not has_gpu():
            pytest.skip("needs an NVIDIA GPU of compute capability 8.0 or newer")
        yield
    else:
        with jax.default_device(jax.devices("cpu")[0]):
            yield


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """A test has nothing to test if it insists on a kernel or an interpreter that this card or JAX lacks."""
    lacking = [_compat.interpreter_obstacle(), *(CARD_LACKS if item.get_closest_marker("gpu") else ())]
    try:
        return (yield)
    except (ValueError, AssertionError) as error:  # `pytest.raises` quotes an error that it did not expect.
        if reason := next((each for each in lacking if each and each in str(error)), None):
            pytest.skip(reason)
        raise


pytest_runtest_setup = pytest_runtest_call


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


@pytest.fixture
def as_with_cudnn(monkeypatch):
    """Lets a machine without a GPU trace and lower cuDNN's attention, as for an H100."""
    module = "jax._src.cudnn.fused_attention_stablehlo"
    monkeypatch.setattr(f"{module}.check_cudnn_version", lambda: 91000)
    monkeypatch.setattr(f"{module}.check_compute_capability", lambda capability: float(capability) <= 9)


@pytest.fixture
def fused_product(kernel):
    """As `kernel`, for a test that expects `accelerate` to place a fused matmul."""
    if not support.has_fused_product():
        pytest.skip("the fused matmul needs compute capability 9.0")


@pytest.fixture(params=["xla", "interpret", pytest.param("mosaic", marks=pytest.mark.gpu)])
def backend(request):
    """Runs the test on the reference and on the kernel."""
    with jaxkern.use_backend(request.param):
        yield request.param
