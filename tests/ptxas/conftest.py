"""Compiles for the card that JAXKERN_ARCH names, which need not be attached. A process can compile for only one."""

import concurrent.futures
import importlib.util
import pathlib
import re

import jax
import pytest
from jax.experimental import topologies
from jax.experimental.mosaic.gpu.core import artificial_shared_memory_limit

import jaxkern as jk
from jaxkern._gpu import precompile
from jaxkern._gpu.card import KNOWN, named_capability
from tests import support

MAX_SPILLED_BYTES = 256  # Of a thread: a quarter of the most registers that it can have.
_assembled = set()  # Mosaic runs ptxas once for each kernel in a process.


def absent_device(card):
    major, minor = card.compute_capability.split(".")
    gpu = {
        "core_count": card.multiprocessors,
        "shared_memory_per_block": 48 * 1024,
        "shared_memory_per_block_optin": card.shared_memory_bytes,
        "shared_memory_per_core": card.shared_memory_bytes + 1024,
        "threads_per_warp": 32,
        "threads_per_block_limit": 1024,
        "threads_per_core_limit": 1536,
        "registers_per_block_limit": 1 << 16,
        "registers_per_core_limit": 1 << 16,
        "block_dim_limit_x": 2**31 - 1,
        "block_dim_limit_y": 65535,
        "block_dim_limit_z": 65535,
        # The rest only steers XLA's cost model.
        "fpus_per_core": 128,
        "clock_rate_ghz": 1.5,
        "l2_cache_size": 32 << 20,
        "memory_bandwidth": 10**12,
        "device_memory_size": 80 << 30,
    }
    fields = " ".join(f"{name}: {value}" for name, value in gpu.items())
    features = "feature_extension: ACCELERATED_FEATURES" if card.major >= 9 else ""
    config = f"""
        gpu_device_info {{ {fields} cuda_compute_capability {{ major: {major} minor: {minor} {features} }} }}
        platform_name: "CUDA" device_description_str: "{card.name}" dnn_version_info {{ major: 9 }}
        runtime_version {{ major: 13 }}"""
    jax.devices()  # Loads the CUDA plugin.
    return topologies.get_topology_desc(platform="cuda", target_config=config, topology="1x1x1").devices[0]


@pytest.fixture
def assemble(monkeypatch, capfd):
    """A function that compiles `f` for these shapes, and fails unless each of its kernels fits the card."""
    packages, capability = importlib.util.find_spec("nvidia"), named_capability()
    assert packages and capability and jax.config.jax_platforms == "cpu", "run these tests with .ci/ptxas"
    (cuda,) = (root for folder in packages.submodule_search_locations for root in pathlib.Path(folder).glob("cu13"))
    monkeypatch.setenv("CUDA_ROOT", str(cuda))
    monkeypatch.setenv("MOSAIC_GPU_DUMP_PTXAS", "1")
    card = KNOWN[capability]
    sharding = jax.sharding.make_single_device_sharding(absent_device(card))

    def assemble(f, *shapes, **jit):
        shapes = jax.tree.map(lambda x: x.update(sharding=sharding), shapes)
        with jk.use_backend("mosaic"), artificial_shared_memory_limit(card.shared_memory_bytes):
            lowered = jax.jit(lambda *args: f(*args), **jit).lower(*shapes)
        kernels = support.kernel_hashes(lowered.as_text())
        concurrent.futures.wait(precompile.started.values())
        log = capfd.readouterr().out
        compiled = lowered.compile({"xla_gpu_cuda_data_dir": str(cuda)})
        later, warnings = capfd.readouterr()
        assert "entry function" not in later, "XLA compiled a kernel that a thread should have"
        assert "DynamicSliceFusion" not in warnings
        assert "wgmma.mma_async instructions are serialized" not in log
        reports = re.findall(r"entry function '(\w+)' for 'sm_(\d+).*?(\d+) bytes spill stores", log, re.DOTALL)
        assert kernels and len(reports) >= len(kernels - _assembled), "ptxas did not report on every kernel"
        _assembled.update(kernels)
        for name, arch, spilled in reports:
            assert arch == capability.replace(".", "")
            assert int(spilled) <= MAX_SPILLED_BYTES, f"{name} spills {spilled} bytes a thread"
        return compiled

    return assemble


@pytest.fixture(autouse=True)
def no_races():
    """Nothing is interpreted here, and the fixture of this name above would take the output that `assemble` reads."""
