"""Every op on four virtual devices, through the partitioning code that a GPU uses.

Neither the kernels nor their interpreter can run inside XLA's partitioner on a CPU. So these tests
use the "mosaic" backend with only the launch itself replaced, by the reference, and record the
shapes that each launch was given. One test runs the real kernel bodies on an Explicit mesh.
"""

import functools
import itertools
import math
import re

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding

import jaxkern as jk
import jaxkern.reference
from jaxkern import optim
from jaxkern._core import primitive
from jaxkern._core.op import Kernel
from tests import support
from tests.contract.ops import OPS, SHAPE, every_op, every_rowwise_op, every_tokenwise_op
from tests.support import assert_close, make_mesh

AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
NORMS = [op for op in OPS if op.kernels[0] in ("rms_norm_forward", "layer_norm_forward") and op.name != "projected"]
SPLIT_ANYWHERE = {"adamw", "cross_entropy", "reuse_logits", "linear_cross_entropy", "row_sum", "dequantize_awq"}
SPLIT_ANYWHERE |= {"projected", "ragged_dot", "experts", *(op.name for op in NORMS)}
FEATURES = ("a", None, None, "b")
GATHERS = r" (all-gather|all-to-all|collective-permute)(-start)?\("

_cache_key, _keys = jax.make_user_context(None), itertools.count()


@pytest.fixture
def launches(monkeypatch):
    """The shape of the first operand that each device is given. For AWQ, which takes its scales second, theirs."""
    shapes, launch_vmapped = [], primitive._launch_vmapped

    def record(self, target, vmap_axes, operands):
        if hasattr(operands, "scales"):
            shapes.append((*operands.scales.shape[:-2], operands.scales.shape[-2] * 8))
        else:
            shapes.append(jax.tree.leaves(operands)[0].shape)
        if self.takes_vmap_axes:  # Its reference does not.
            return functools.reduce(lambda f, _: jax.vmap(f), range(vmap_axes), self.reference)(operands)
        return launch_vmapped(self, target, vmap_axes, operands)

    def subclasses(kind):
        return [each for direct in kind.__subclasses__() for each in (direct, *subclasses(direct))]

    monkeypatch.setattr(primitive, "_launch_vmapped", record)
    for kind in subclasses(Kernel):
        if "launch" in vars(kind) and kind.__module__.startswith("jaxkern"):
            monkeypatch.setattr(kind, "launch", lambda self, target, operands: self.reference(operands))
    with _cache_key(next(_keys)), jk.use_backend("mosaic"):  # Keeps these traces out of other tests' caches.
        yield shapes


@functools.cache
def unsharded(op, shape):
    """The arguments and cotangents, and the reference's values and gradients."""
    args = op.inputs(shape=shape)
    cotangents = support.cotangents_for(op.call, args)
    with jk.use_backend("xla"):
        return args, cotangents, jax.jit(support.with_gradients(op.call))(args, cotangents)


def run_sharded(op, mesh, axes, f=None, shape=SHAPE):
    """Checks values and gradients against the unsharded reference. Returns the compiled program's text."""
    args, cotangents, want = unsharded(op, shape)
    args = jax.device_put(args, tuple(NamedSharding(mesh, spec) for spec in op.specs(*axes)))

    def like_x(y):
        return NamedSharding(mesh, jax.P(*(axes[: y.ndim] if y.ndim > 1 else axes[3:])))

    cotangents = jax.device_put(cotangents, jax.tree.map(like_x, cotangents))
    with jax.set_mesh(mesh):
        compiled = jax.jit(support.with_gradients(f or op.call)).lower(args, cotangents).compile()
    got = compiled(args, cotangents)
    op.assert_close(got, want, summed=True)
    assert all(y.sharding.is_equivalent_to(like_x(y), y.ndim) for y in jax.tree.leaves(got[0]) if y.ndim > 1)
    return compiled.as_text()


def assert_gathers_no_rows(op, text):
    """Only a learned table's gradient may gather anything: a row of each table, and a position, for each token."""
    allowed = SHAPE[0] * SHAPE[1] * SHAPE[3] if "t" in op.arguments else 0
    for result, *_ in re.findall(r"= (.*)" + GATHERS, text):
        sizes = [math.prod(map(int, dims.split(","))) for dims in re.findall(r"\[([\d,]+)\]", result)]
        assert max(sizes) <= allowed, result


def assert_local(op, text, tokens_split):
    """No row is gathered, and each parameter's gradient is summed once."""
    assert_gathers_no_rows(op, text)
    if op.narrow:  # test_products.py compares their collectives with stock's.
        return
    summed = re.findall(r"f32\[[\d,]*\]", " ".join(re.findall(r"= (.*) all-reduce(?:-start)?\(", text)))
    vectors = op.arguments.count("v") + (op.name == "col_sum")
    assert summed.count(f"f32[{SHAPE[-1]}]") == vectors
    assert len(summed) == vectors + op.arguments.count("e") * tokens_split or set(op.arguments) & set(
        "tmk"
    )  # XLA sums those gradients as it likes.


@every_tokenwise_op
@pytest.mark.parametrize(
    ("kind", "axes", "local"),
    [
        (AUTO, ("a", "b"), (2, 3, 2, 64)),
        (AUTO, ("b", None, "a"), (2, 6, 1, 64)),
        (EXPLICIT, (None, "a", "b"), (4, 3, 1, 64)),
        (EXPLICIT, (("a", "b"),), (1, 6, 2, 64)),
    ],
    ids=["auto-batch-seq", "auto-batch-heads", "explicit-seq-heads", "explicit-batch"],
)
def test_rows_stay_sharded(op, launches, kind, axes, local):
    assert_local(op, run_sharded(op, make_mesh(kind, kind), axes), tokens_split=any(axes[1:]))
    assert launches[-len(op.kernels) :] == [local] * len(op.kernels)


@pytest.mark.parametrize("op", [op for op in OPS if "t" in op.arguments], ids=lambda op: op.name)
@pytest.mark.parametrize("kind", [AUTO, EXPLICIT], ids=["auto", "explicit"])
def test_fixed_tables_gather_nothing(op, launches, kind):
    shardings = tuple(NamedSharding(make_mesh(kind, kind), spec) for spec in op.specs("a", "b"))
    f = jax.jit(jax.value_and_grad(lambda *args: (op.call(*args) ** 2).sum()))
    assert not re.findall(GATHERS, f.lower(*jax.device_put(op.inputs(), shardings)).compile().as_text())
    assert launches[-1] == (2, 3, 2, 64)


@every_rowwise_op
@pytest.mark.parametrize("check_vma", [True, False])
def test_inside_shard_map(op, launches, check_vma):
    mesh = make_mesh(AUTO, AUTO)
    axes = ("a", None, "b")
    f = jax.shard_map(op.call, mesh=mesh, in_specs=op.specs(*axes), out_specs=jax.P(*axes), check_vma=check_vma)
    text = run_sharded(op, mesh, axes, f)
    assert launches[-1] == (2, 6, 1, 64)
    assert not re.findall(GATHERS, text)


@every_rowwise_op
def test_under_pmap(op, launches):
    args, cotangents, want = unsharded(op, SHAPE)
    f = jax.pmap(op.call, in_axes=op.batch_axes, devices=jax.devices("cpu"))
    got = support.with_gradients(f)(args, cotangents)
    assert launches[-1] == SHAPE[1:]
    op.assert_close(got, want, summed=True)


@every_rowwise_op
@pytest.mark.parametrize("kind", [AUTO, EXPLICIT], ids=["auto", "explicit"])
def test_vmap_over_a_sharded_axis(op, launches, kind):
    text = run_sharded(op, make_mesh(kind, kind), ("a", "b"), jax.vmap(op.call, op.batch_axes))
    assert_gathers_no_rows(op, text)
    assert launches[-1] == (2, 3, 2, 64)


@every_op
@pytest.mark.parametrize(
    ("types", "axes"),
    [
        ((AUTO, AUTO), ("a", None, None, "b")),
        ((EXPLICIT, EXPLICIT), ("a", None, None, "b")),
        ((EXPLICIT, AUTO), ("a",)),
    ],
    ids=["auto-features", "explicit-features", "mixed"],
)
def test_awkward_shardings_are_still_right(op, launches, types, axes):
    mesh = make_mesh(*types)

    def constrained(*args):
        results = op.call(*args)
        if types == (AUTO, AUTO):
            return jax.tree.map(lambda y: jax.lax.with_sharding_constraint(y, jax.P(*axes[: y.ndim])), results)
        return results

    if types != (AUTO, AUTO):  # Where the types show the trouble, "auto" avoids it.
        with jk.use_backend("auto"):
            run_sharded(op, mesh, axes, constrained)
        assert not launches or (types == (EXPLICIT, EXPLICIT) and op.name in SPLIT_ANYWHERE)
    run_sharded(op, mesh, axes, constrained)
    assert launches


@pytest.mark.parametrize("op", NORMS, ids=lambda op: op.name)
@pytest.mark.parametrize("kind", [AUTO, EXPLICIT], ids=["auto", "explicit"])
@pytest.mark.parametrize("batched", [False, True], ids=["plain", "vmap"])
def test_a_norm_on_split_features_exchanges_a_few_numbers_a_row(op, launches, kind, batched):
    f = jax.vmap(op.call, op.batch_axes) if batched else None
    with jk.use_backend("auto" if kind == EXPLICIT else "mosaic"):
        args = jax.device_put(op.inputs(), tuple(NamedSharding(make_mesh(kind, kind), s) for s in op.specs(*FEATURES)))
        assert [entry.kernel and "gathered" not in entry.reason for entry in jk.explain(op.call, *args).entries] == [1]
    text = run_sharded(op, make_mesh(kind, kind), FEATURES, f)
    assert launches[-4:] == [(2, 6, 2, 32)] * 4
    for result, name in re.findall(r"= (.*) (all-\w+|collective-permute)(?:-start)?\(", text):
        sizes = [math.prod(map(int, dims.split(","))) for dims in re.findall(r"\[([\d,]+)\]", result)]
        # Four numbers for each of 24 rows. The test's parameters are whole on every device, so their gradients are too.
        assert max(sizes) <= 4 * 24 or (max(sizes) == 2 * 64 and "e" in op.arguments), (name, result)


@pytest.mark.parametrize("op", NORMS, ids=lambda op: op.name)
def test_kernel_bodies_on_split_features(op):
    with jk.use_backend("interpret"):
        run_sharded(op, make_mesh(EXPLICIT, EXPLICIT), FEATURES, shape=(4, 3, 1, 64))


@every_tokenwise_op
def test_kernel_bodies_on_an_explicit_mesh(op):
    mesh = make_mesh(EXPLICIT, EXPLICIT)
    with jk.use_backend("interpret"):
        run_sharded(op, mesh, ("a", "b"))
    if op.name == "dequantize_awq":  # Under vmap its launch is left to the partitioner, so lowering does not show it.
        return
    args = jax.device_put(op.inputs(), tuple(NamedSharding(mesh, spec) for spec in op.specs("a", "b")))
    with jk.use_backend("mosaic"):
        launch, *others = [line for line in support.cuda_text(op.call, *args).splitlines() if "@mosaic_gpu_v2" in line]
    assert len(others) == (op.name == "linear_cross_entropy")
    dtype = "bf16" if op.narrow else "f32"
    assert re.search(rf"tensor<(12x64|768|2x64|6x2x64|2x6x64)x{dtype}>", launch.rsplit(" : ", 1)[1])


@every_rowwise_op
def test_kernel_bodies_under_a_vmap_over_every_explicit_axis(op):
    with jk.use_backend("interpret"):
        run_sharded(op, make_mesh(EXPLICIT, EXPLICIT), (("a", "b"),), jax.vmap(op.call, op.batch_axes), (4, 2, 1, 64))


def test_moments_split_finer_than_their_parameters_stay_so_on_an_auto_mesh(launches):
    mesh, tx = make_mesh(AUTO, AUTO), optim.adam(0.5)
    params = jax.device_put(np.ones((8, 64), np.float32), NamedSharding(mesh, jax.P()))
    state = jax.tree.map(lambda x: jax.device_put(x, NamedSharding(mesh, jax.P(*"a"[: x.ndim]))), tx.init(params))
    params, state = jax.jit(functools.partial(optim.step, tx))(params, state, params)
    np.testing.assert_allclose(params, 0.5, rtol=1e-6)
    assert launches[-1] == state[0].mu.addressable_data(0).shape == (4, 64)


def test_rows_that_do_not_divide_are_not_padded_into_sums(launches):
    mesh = make_mesh(AUTO, AUTO)
    x = jax.device_put(np.ones((8, 128), np.float32), NamedSharding(mesh, jax.P(("a", "b"))))
    gradient = jax.jit(jax.grad(lambda scale, x: jk.rms_norm(x[:7], scale).sum()))(np.ones(128, np.float32), x)
    assert_close(gradient, np.full(128, 7 / np.sqrt(1 + 1e-6)))


def test_a_mesh_that_only_a_constraint_names(launches):
    sharding = NamedSharding(make_mesh(AUTO, AUTO), jax.P(("a", "b")))
    x = support.normal(0, (8, 64))
    compiled = jax.jit(lambda x: jk.rms_norm(jax.lax.with_sharding_constraint(x, sharding))).lower(x).compile()
    assert_close(compiled(x), jk.reference.rms_norm(x))
    assert not re.findall(GATHERS, compiled.as_text())


def test_a_sharded_scale_does_not_move_the_rows(launches):
    mesh = make_mesh(AUTO, AUTO)
    x = jax.device_put(np.ones((16, 128), np.float32), NamedSharding(mesh, jax.P("a")))
    scale = jax.device_put(np.ones(128, np.float32), NamedSharding(mesh, jax.P("a")))
    gradient = jax.jit(jax.grad(lambda scale, x: jk.rms_norm(x, scale).sum()))(scale, x)
    assert_close(gradient, np.full(128, 16 / np.sqrt(1 + 1e-6)))
    assert launches[-1] == (8, 128)


@every_op
@pytest.mark.gpu
@pytest.mark.parametrize("kind", [AUTO, EXPLICIT], ids=["auto", "explicit"])
def test_on_a_mesh_of_real_gpus(op, kind):
    devices = jax.devices()[:4] if jax.device_count() >= 4 else jax.devices()[:1]
    with jk.use_backend("mosaic"):
        text = run_sharded(op, jax.make_mesh((len(devices),), ("a",), axis_types=(kind,), devices=devices), ("a",))
    assert text.count('"mosaic_gpu_v2"') == len(op.kernels)


def test_equal_layers_are_lowered_once_on_an_auto_mesh(launches):
    def model(x):
        return functools.reduce(lambda x, _: jk.rms_norm(x), range(48), x)

    x = jax.device_put(np.ones((8, 64), np.float32), NamedSharding(make_mesh(AUTO, AUTO), jax.P("a")))
    jax.jit(model).lower(x).compile()
    assert launches.count((4, 64)) == 1


@pytest.mark.parametrize("batched", [True, False])
@pytest.mark.parametrize("shape", [(4,), (2, 2)])
def test_kernels_run_inside_a_vmap_over_an_explicit_axis(launches, shape, batched):
    names = "ab"[: len(shape)]
    mesh = jax.make_mesh(shape, tuple(names), axis_types=(EXPLICIT,) * len(shape), devices=jax.devices("cpu"))
    x, shared = (jax.device_put(support.normal(0, (4, 8, 64)), NamedSharding(mesh, p)) for p in (jax.P("a"), jax.P()))

    def f(x, shared):
        return jax.vmap(lambda each: jk.rms_norm(each) if batched else each + jk.rms_norm(shared[0]))(x)

    got = jax.jit(f)(x, shared)
    assert launches[-1] == ((4 // shape[0], 8, 64) if batched else (8, 64))
    with jk.use_backend("xla"):
        assert_close(got, jax.jit(f)(x, shared))
