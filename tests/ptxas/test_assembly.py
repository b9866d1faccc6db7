"""Every kernel family through ptxas, for each generation of cards. Lowering alone does not check inline PTX."""

import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkern as jk
from jaxkern import optim
from jaxkern._engines.rows.plan import Plan
from jaxkern._gpu import card, inline
from jaxkern._ops.norm.kernels import Norm
from jaxkern._ops.norm.reference import Operands, Options
from tests.contract.ops import OPS, every_op
from tests.rewrite import test_lora
from tests.rewrite.test_spellings import by_matrices, clipped, normalised, xent
from tests.support import BF16, F16, F32, has_fused_product, is_float

pytestmark = pytest.mark.ptxas
BY_NAME = {op.name: op for op in OPS}
# In a warpgroup; unaligned; the widest in one pass with clusters of 1, 8 and 16 blocks; in two passes.
WIDTHS = {
    "layer_norm": [1152, 4097, 8192, 16384, 65536, 131072, 262144],
    "add_rms_norm": [4097, 12288, 98304, 196608],
    "gated": [1152, 4096, 8192, 32768, 65536, 262144],
    "softmax": [4097, 16384, 131072, 262144],
    "softcap": [50257],
    "entropy": [50257],
    "soft_labels": [1000],
    "kl_divergence": [50257, 151936],
    "argmax": [50257],
}
ROWS = jax.ShapeDtypeStruct((2048, 16384), F32)


def both_passes(op):
    def run(*args):
        results, pullback = jax.vjp(op.call, *args)
        return results, [g for g, x in zip(pullback(results), args, strict=True) if is_float(x)]

    return run if len(op.kernels) > 1 else op.call


@every_op
def test_every_op(assemble, op):
    if op.narrow and not has_fused_product():
        pytest.skip("the fused matmuls are for compute capability 9.0")
    assemble(both_passes(op), *op.abstract_inputs(BF16, (8, 1024, 4, 128)))


@pytest.mark.parametrize(("name", "width"), [(name, width) for name, widths in WIDTHS.items() for width in widths])
def test_every_kind_of_plan(assemble, name, width):
    """float32 takes the most shared memory, and bfloat16 the most columns in a load."""
    op = BY_NAME[name]
    for dtype in (BF16, F32) if "norm" in name else (BF16,):
        assemble(both_passes(op), *op.abstract_inputs(dtype, (2, 1031, width)))


@pytest.fixture
def h200(monkeypatch):
    if card.named_capability() != "9.0":
        pytest.skip("an H200 has compute capability 9.0")
    monkeypatch.setitem(card.KNOWN, "9.0", card.Card(fast_memory=True))


@pytest.mark.parametrize("width", [576, 2048, 8192, 16384])
def test_the_norm_plans_of_an_h200(assemble, h200, width):
    op = BY_NAME["layer_norm"]
    for dtype in (BF16, F32):
        assemble(both_passes(op), *op.abstract_inputs(dtype, (8, 1031, width)))


@pytest.mark.parametrize(("width", "rotary_dim"), [(128, None), (256, 64)])
def test_the_rope_plans_of_an_h200(assemble, h200, width, rotary_dim):
    """A head that turns only in part gives each thread more columns, which leaves no registers for a second row."""

    def gradients(x, scale):
        y, pullback = jax.vjp(
            functools.partial(jk.rms_norm_rope, config=jk.RopeConfig(rotary_dim=rotary_dim)), x, scale
        )
        return pullback(y)

    assemble(gradients, jax.ShapeDtypeStruct((8, 1024, 32, width), BF16), jax.ShapeDtypeStruct((width,), F32))


@pytest.mark.parametrize(
    ("wrap", "bits", "dtype"),
    [(optim.MultiSteps, None, F32), (optim.apply_if_finite, 8, F32), (optim.apply_if_finite, None, F16)],
)
def test_a_wrapped_step_works_in_place(assemble, wrap, bits, dtype):
    if wrap is optim.MultiSteps and jax.__version__ == "0.11.0":
        pytest.skip('it does not there, so "auto" takes the reference')
    tx = wrap(optim.adamw(0.1, max_grad_norm=1.0, moment_bits=bits), 4)
    params = [ROWS, ROWS, jax.ShapeDtypeStruct((65, 64), dtype)]
    args = params, jax.eval_shape(tx.init, params), params
    step = assemble(lambda params, state, grads: optim.step(tx, grads, state, params), *args, donate_argnums=(0, 1))
    assert step.memory_analysis().temp_size_in_bytes < ROWS.size
    assert not re.search(r"\[2048,16384\]\S* copy\(", step.as_text())


def norm_with(plan, x):
    return Norm(Options(False, 1e-6, 0.0, np.dtype(F32)), plan=plan)("mosaic", Operands(x))


def test_bad_ptx_fails(assemble, monkeypatch):
    ptx = inline.ptx
    monkeypatch.setattr(inline, "ptx", lambda code, *rest: ptx(f"no.such.instruction; {code}", *rest))
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"[Pp]ass pipeline failed"):
        assemble(functools.partial(jk.layer_norm, epsilon=0.125), ROWS)


def test_too_much_shared_memory_fails(assemble, monkeypatch):
    capability = card.named_capability()
    monkeypatch.setitem(
        card.KNOWN, capability, dataclasses.replace(card.KNOWN[capability], shared_memory_bytes=1 << 20)
    )
    with pytest.raises(ValueError, match="exceeds available shared memory"):
        assemble(functools.partial(norm_with, Plan(4, 128, warpgroups=2, blocks_per_sm=1, stages=4)), ROWS)


def test_heavy_spills_fail(assemble):
    with pytest.raises(AssertionError, match="spills"):
        assemble(functools.partial(norm_with, Plan(4, 128, rows_per_thread=4)), ROWS)


@pytest.mark.parametrize("width", [1024, 2048])
@pytest.mark.parametrize("change", [lambda y: y / 0.9, lambda y: clipped(y / 0.9)], ids=["scaled", "clipped"])
@pytest.mark.parametrize("returned", [False, True])
def test_the_losses_that_only_accelerate_places(assemble, width, change, returned):
    def loss(x, head, labels):
        logits = x @ head
        return xent(change(F32(logits)), labels).mean(), logits if returned else None

    shapes = [((4096, width), BF16), ((width, 32768), BF16), ((4096,), np.int32)]
    assemble(jax.grad(jk.accelerate(loss), (0, 1), has_aux=True), *(jax.ShapeDtypeStruct(*each) for each in shapes))


@pytest.mark.parametrize(
    ("width", "rank", "dropout"), [(1024, 16, False), (2048, 256, False), (4096, 16, False), (1024, 1, True)]
)
def test_adapters(assemble, width, rank, dropout):
    if not has_fused_product():
        pytest.skip("the fused matmuls are for compute capability 9.0")

    def loss(x, projection, *mlp):
        return F32(test_lora.gated("gud", dropout)(test_lora.adapted(x, *projection), *mlp)).sum()

    def layer(rows, columns):
        return [jax.ShapeDtypeStruct(shape, BF16) for shape in [(rows, columns), (rows, rank), (rank, columns)]]

    mlp = *layer(width, 2048), *layer(width, 2048), *layer(2048, width)
    step = jax.value_and_grad(jk.accelerate(loss), range(11))
    assemble(step, jax.ShapeDtypeStruct((8192, width), BF16), layer(width, width), *mlp)


def test_xla_does_not_merge_a_matmul_with_its_adapters(assemble):
    """It would copy the matrix, and round the matmul before its bias, unlike in the model without adapters."""

    def f(x, w, a, b):
        x = jk.rms_norm(x)
        return x @ w + w[0] + x @ a @ b

    shapes = (jax.ShapeDtypeStruct(shape, BF16) for shape in [(24, 16), (16, 16), (16, 8), (8, 16)])
    assert "concatenate(" not in assemble(jk.accelerate(f), *shapes).as_text()


@pytest.mark.parametrize(
    ("rows", "width", "hidden", "experts"), [(32768, 1024, 512, 32), (8192, 2048, 768, 512), (8192, 4096, 14336, 8)]
)
def test_experts(assemble, rows, width, hidden, experts):
    if not has_fused_product():
        pytest.skip("the fused matmuls are for compute capability 9.0")

    def loss(x, up, down, bias, sizes):
        x = jk.gated_mlp(x, up, -up, down, group_sizes=sizes) + jk.mlp(x, up, down, bias, group_sizes=sizes)
        return jnp.square(jk.ragged_dot(x, up, sizes, preferred_element_type=F32)).sum()

    shapes = [(rows, width), (experts, width, hidden), (experts, hidden, width), (experts, hidden)]
    args = *(jax.ShapeDtypeStruct(shape, BF16) for shape in shapes), jax.ShapeDtypeStruct((experts,), np.int32)
    assemble(jax.grad(loss, range(4)), *args)


@pytest.mark.parametrize("width", [8, 64, 72, 128, 192, 256])
@pytest.mark.parametrize("extras", ["mask", "flags and a cap", "bias and dropout"])
def test_attention(assemble, width, extras):
    if not has_fused_product():
        pytest.skip("the attention kernels are for compute capability 9.0")

    def with_dropout(query, bias, mask):
        weights = jax.nn.softmax(jnp.where(mask, F32(query @ query.mT) + bias, -1e30))
        return BF16(weights * mask.mT / 0.9) @ query

    def loss(query, bias, mask, segments):
        if extras == "bias and dropout":
            return F32(jk.accelerate(with_dropout)(query.swapaxes(1, 2), bias, mask)).sum()
        flags = {"is_causal": True, "softcap": 30.0, "segment_ids": segments, "key_value_seq_lengths": segments[:, 0]}
        return F32(jk.dot_product_attention(query, query, query, **{"mask": mask} if extras == "mask" else flags)).sum()

    shapes = [((4, 999, 8, width), BF16), ((8, 999, 999), F32), ((4, 1, 999, 999), bool), ((4, 999), np.int32)]
    assemble(jax.grad(loss, (0, 1)), *(jax.ShapeDtypeStruct(*each) for each in shapes))


@pytest.mark.parametrize(("activation", "gated", "dtype"), [(jax.nn.silu, True, BF16), (jax.nn.gelu, False, F32)])
def test_float8_reaches_cublas_with_xlas_default_flags(assemble, activation, gated, dtype):
    if float(card.named_capability()) < 8.9:
        pytest.skip("fp8 needs compute capability 8.9")

    def layer(x, gate, up, down):
        x = jk.layer_norm(x)
        return (activation(x @ gate.astype(dtype)) * (x @ up.astype(dtype) if gated else 1)) @ down.astype(dtype)

    def step(*args):
        y, pullback = jax.vjp(jk.accelerate(layer, precision="float8"), *args)
        return pullback(y)

    shapes = [((4, 2047, 4096), dtype), ((4096, 8192), F32), ((4096, 8192), BF16), ((8192, 4096), F32)]
    text = assemble(step, *(jax.ShapeDtypeStruct(*each) for each in shapes)).as_text()
    assert re.findall(r'custom_call_target="(__cublas[^"]*)', text) == ["__cublas$lt$matmul$f8"] * (9 if gated else 6)
    assert not re.search(r"\[\d+,\d+\]\S* (multiply|dot)\(", text)  # cuBLASLt applies the scales.


def test_a_head_norm_with_a_matrix_for_each_pair(assemble):
    def f(x, scale, matrices):
        return F32(by_matrices(normalised(x) * scale, matrices)).sum()

    shapes = [((4, 1024, 8, 128), BF16), ((128,), BF16), ((1024, 1, 64, 2, 2), F32)]
    assemble(jax.value_and_grad(jk.accelerate(f), (0, 1)), *(jax.ShapeDtypeStruct(*each) for each in shapes))
