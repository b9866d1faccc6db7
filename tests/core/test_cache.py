"""What is lowered and compiled once: in a process, and through JAX's persistent compilation cache."""

import os
import pathlib
import re
import shutil
import subprocess
import sys

import jax
import numpy as np
import pytest
from jax.interpreters import mlir

import jaxkern as jk
from jaxkern._core import digest, lowering, primitive
from jaxkern._gpu import custom_call, precompile, ptxas
from tests import support
from tests.contract.ops import OPS
from tests.core.test_processes import ROOT

pytestmark = pytest.mark.caches_launches
X = jax.ShapeDtypeStruct((64, 256), support.BF16)
_process = jax.make_user_context(None)  # A new value misses all of jit's caches.

WORKER = """
import sys
import jax, numpy as np
import jaxkern as jk
from jaxkern._ops.norm.kernels import Norm

Norm.launch = lambda self, target, operands: self.reference(operands)
jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_compilation_cache_dir", sys.argv[1])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
mesh = jax.make_mesh((2,), ("rows",), axis_types=(jax.sharding.AxisType.Auto,))
x = jax.device_put(np.ones((8, 128), np.float32), jax.NamedSharding(mesh, jax.P("rows")))
events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
for epsilon in map(float, sys.argv[2:]):
    events.clear()
    y = np.asarray(jax.jit(lambda x: jk.rms_norm(x, epsilon=epsilon, backend="mosaic"))(x))
    print(f"{y[0, 0]:.3f}", "hit" if "/jax/compilation_cache/cache_hits" in events else "miss")
"""
STEP = """
import hashlib, sys
import flax.linen as nn, jax, jax.numpy as jnp, numpy as np, optax
import jaxkern as jk, jaxkern.optim

def loss(p, x):
    x += nn.gelu(nn.RMSNorm(use_scale=False).apply({}, x) @ p["up"].astype(x.dtype)) @ p["up"].T.astype(x.dtype)
    logits, labels = x.astype(jnp.float32), jnp.zeros(len(x), int)
    entropy = -(jax.nn.softmax(logits) * jax.nn.log_softmax(logits)).sum(-1)
    return (optax.softmax_cross_entropy_with_integer_labels(logits, labels) + entropy).mean()

def step(p, state, x):
    value, grads = jax.value_and_grad(jk.accelerate(loss))(p, x)
    return jaxkern.optim.step(tx, grads, state, p), value

def lower(f, *args):
    with jk.use_backend("mosaic"):
        return jax.jit(f).trace(*args).lower(lowering_platforms=("cuda",))

rng, tx = np.random.default_rng(0), jaxkern.optim.adamw(0.1)
p, x = {"up": rng.standard_normal((256, 256), np.float32) / 16}, rng.standard_normal((128, 256)).astype(jnp.bfloat16)
"""
PRINT_PROGRAMS = """
mesh = jax.make_mesh((2,), ("rows",), axis_types=(jax.sharding.AxisType.Auto,))
for x in (x, jax.device_put(x, jax.NamedSharding(mesh, jax.P("rows")))):
    text = lower(step, p, tx.init(p), x).as_text()
    print(text.count("@mosaic_gpu_v2"), text.count("@CustomSPMD"), hashlib.sha256(text.encode()).hexdigest())
"""
PRINT_HITS = """
from jaxkern._core import primitive
events, traced, launch = [], [], primitive._launch_vmapped
jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
primitive._launch_vmapped = lambda *args: traced.append(1) or launch(*args)
lowered = lower(step, p, state := tx.init(p), x)
events.clear()
compiled = lowered.compile()
print("/jax/compilation_cache/cache_hits" in events, bool(traced))
results = jax.tree.leaves(compiled(p, state, x))
print(hashlib.sha256(b"".join(np.asarray(each).tobytes() for each in results)).hexdigest())
"""


def python(*arguments, cwd=ROOT, **environment):
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": str(cwd)} | environment
    return subprocess.check_output([sys.executable, *arguments], env=environment, cwd=cwd, text=True).splitlines()


def here_and_elsewhere(folder, ending, **environment):
    """The step's output. Then that with another install, script, line numbers, hash seed and an earlier kernel."""
    for place, seed, before in (("a", "1", ""), ("elsewhere", "2", "lower(jk.softmax, x)")):
        shutil.copytree(pathlib.Path(jk.__file__).parent, folder / place / "jaxkern")
        (folder / place / f"{place}.py").write_text("# An edit.\n" * len(place) + STEP + before + ending)
        yield python(f"{place}.py", cwd=folder / place, PYTHONHASHSEED=seed, **environment)


def test_a_program_depends_on_no_path_line_or_earlier_kernel(tmp_path):
    first, second = here_and_elsewhere(tmp_path, PRINT_PROGRAMS, JAX_NUM_CPU_DEVICES="2")
    (kernels, *_), (_, callbacks, _) = map(str.split, first)
    assert first == second and int(kernels) >= 6 and int(callbacks) >= 6


@pytest.mark.gpu
def test_another_install_lowers_and_compiles_no_kernel(tmp_path):
    if not support.has_fused_product():
        pytest.skip("the fused matmul needs compute capability 9.0")
    cache = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path / "cache"), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    cold, warm = here_and_elsewhere(tmp_path, PRINT_HITS, JAX_PLATFORMS="", **cache)
    assert (cold[0], warm[0]) == ("False True", "True False") and cold[1] == warm[1]


@pytest.mark.parametrize("removes_addresses", ["false", "true"])
def test_a_new_process_gets_the_same_kernel_from_the_cache_and_no_other(tmp_path, removes_addresses):
    def run(*epsilons):
        flag = {"JAX_REMOVE_CUSTOM_PARTITIONING_PTR_FROM_CACHE_KEY": removes_addresses}
        return python("-c", WORKER, str(tmp_path), *epsilons, **flag)

    assert run("1e-6") == ["1.000 miss"]
    assert run("3", "1e-6") == ["0.500 miss", "1.000 hit"]


def in_float8(x, matrix):
    with support.lowering_any_size():
        return jk.accelerate(lambda x, w: (jax.nn.gelu(x @ w) @ w.T).sum(), precision="float8")(x, matrix)


@pytest.mark.parametrize("op", [*OPS, None], ids=lambda op: op.name if op else "float8")
def test_a_digest_has_no_address_in_it(op, monkeypatch):
    calls = []
    monkeypatch.setattr(digest, "of_launch", lambda *settings: calls.append(repr(settings)) or "")
    mesh = support.make_mesh(*[jax.sharding.AxisType.Auto] * 2)
    shapes, specs = [X, X.update(shape=(256, 256))], [jax.P("a"), jax.P()]
    if op:
        shapes, specs = op.abstract_inputs(support.F32, (8, 3, 1, 32)), op.specs("a")
    args = [x.update(sharding=jax.NamedSharding(mesh, spec)) for x, spec in zip(shapes, specs, strict=True)]
    with jk.use_backend("mosaic"):
        f = op.call if op else in_float8
        support.cuda_text(support.with_gradients(f), args, support.cotangents_for(f, args))
    assert calls and not re.search("0x[0-9a-f]{6}", " ".join(calls))


@pytest.fixture
def lower(monkeypatch):
    """Lowers a norm as a new process would, or with `again` as this one. Returns the text, and if Pallas ran."""
    traced, launch, processes = [], primitive._launch_vmapped, [object()]
    monkeypatch.setattr(primitive, "_launch_vmapped", lambda *args: traced.append(1) or launch(*args))

    def run(epsilon=1e-6, x=X, *, again=False):
        traced.clear()
        processes.append(processes[-1] if again else object())
        with _process(processes[-1]):
            return support.cuda_text(lambda x: jk.rms_norm(x, epsilon=epsilon, backend="mosaic"), x), bool(traced)

    return run


@pytest.fixture
def configure():
    before = dict(jax.config.values)
    changed = []
    yield lambda name, value: changed.append(name) or jax.config.update(name, value)
    for name in changed:
        jax.config.update(name, before[name])


@pytest.fixture
def cache(tmp_path, monkeypatch, configure):
    """The folder of the launches, as on a machine with a GPU."""
    monkeypatch.setattr(lowering, "_cuda_client", lambda _: "a client")
    monkeypatch.setattr(precompile, "start", lambda *_: None)
    monkeypatch.setattr(ptxas, "isa_version", lambda: 90)
    configure("jax_compilation_cache_dir", str(tmp_path))
    return tmp_path / "jaxkern"


def test_a_process_lowers_a_launch_once(lower):
    (text, traced), again = lower(), lower(again=True)
    assert traced and again == (text, False)


def test_a_stored_launch_serves_only_its_own_settings(lower, cache, monkeypatch):
    text, traced = lower()
    assert traced and lower() == (text, False)
    assert lower(3.0)[1] and lower(x=X.update(shape=(128, 256)))[1] and lower(x=X.update(dtype=support.F16))[1]
    with jax.enable_x64():
        assert lower()[1]
    for owner, name, value in [
        (ptxas, "isa_version", lambda: 88),
        (jax, "__version__", "1"),
        (digest, "_SOURCE", ""),
    ]:
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, value)
            assert lower()[1]
    monkeypatch.setenv("JAXKERN_ARCH", "8.0")
    assert lower()[1] and len(list(cache.iterdir())) == 9


@pytest.mark.every_case
@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-9], lambda data: data[:99] + data[100:]])
def test_a_damaged_file_is_replaced(lower, cache, damage):
    text, _ = lower()
    (file,) = cache.iterdir()
    file.write_bytes(damage(file.read_bytes()))
    assert [lower(), lower()] == [(text, True), (text, False)]


def test_a_cache_that_cannot_be_written_only_costs_time(lower, cache):
    cache.touch()
    assert lower() == lower() and lower()[1]


@pytest.mark.every_case
@pytest.mark.parametrize(
    "setting",
    [
        ("jax_enable_compilation_cache", False),
        ("jax_compilation_cache_max_size", 1 << 30),
        ("jax_compilation_cache_dir", "gs://bucket/cache"),
    ],
)
def test_nothing_is_stored_in_a_cache_that_is_off_limited_or_remote(lower, cache, configure, monkeypatch, setting):
    monkeypatch.chdir(cache.parent)
    configure(*setting)
    assert lower()[1] and not list(cache.parent.iterdir())


def test_kernels_keep_their_source_lines_if_metadata_is_in_the_key(lower, configure):
    assert ".py" not in lower()[0]
    configure("jax_compilation_cache_include_metadata_in_key", True)
    assert ".py" in lower()[0]


def test_without_a_context_of_its_own_a_launch_is_lowered_in_place(lower, monkeypatch):
    assert "@launch" in lower()[0]
    monkeypatch.setattr(mlir, "ModuleContext", lambda: None)
    text, _ = lower()
    assert "@mosaic_gpu_v2" in text and "@launch" not in text


def test_a_custom_call_that_looks_otherwise_is_left_alone(lower, monkeypatch):
    monkeypatch.setattr(custom_call, "_CONFIG", "renamed")
    assert ".py" in lower()[0]


def test_a_kernel_that_no_thread_can_compile_is_left_to_xla(lower, monkeypatch):
    monkeypatch.setattr(lowering, "_cuda_client", lambda _: "no client")
    monkeypatch.setattr(precompile, "started", {})
    monkeypatch.setattr(ptxas, "isa_version", lambda: None)
    assert "@mosaic_gpu_v2" in lower()[0]
    assert [each.result() for each in precompile.started.values()] == [False]


@pytest.mark.gpu
def test_a_thread_compiles_each_kernel(monkeypatch):
    monkeypatch.setattr(precompile, "started", {})
    x = support.normal(0, (64, 264))
    got = jax.jit(lambda x: jk.softmax(jk.rms_norm(x, backend="mosaic"), backend="mosaic"))(x)
    assert [each.result() for each in precompile.started.values()] == [True, True] and ptxas.isa_version() >= 80
    np.testing.assert_allclose(got, jax.nn.softmax(support.norm_oracle(False, x)), rtol=1e-4)
