"""The ops under contract. One line here gives an op every test in this folder."""
# ruff: noqa: E501

import dataclasses
import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxkern as jk
import jaxkern.optim
from tests import support
from tests.support import BF16, F32, TOLERANCES, normal

SHAPE = (4, 6, 2, 64)  # batch, seq, heads, width
TABLE_LEN = 50


@dataclasses.dataclass(frozen=True)
class Op:
    """`arguments` has a letter for each argument.

    x: rows. v: a vector of columns. p: positions. l: labels. q: eight columns packed in a word. t: a table.
    m: a square matrix, which makes the op one with a product. e: a vector for each example. s: three positions a token.
    k: a table with a row for each token. g: a square matrix for each of four experts.
    """

    name: str
    call: Callable
    arguments: str
    oracle: Callable  # Takes the dtype of x first.
    kernels: tuple[str, ...]  # Of the forward pass, then of the backward pass if it has one.
    float32_tolerance: float | None = None  # Where it is not the usual one.
    narrow: bool = False  # Whether it casts x to bfloat16 first, because its kernel takes no float32.

    def inputs(self, dtype=F32, shape=SHAPE, seed=0):
        def make(i, kind):
            if limit := {"p": TABLE_LEN, "s": TABLE_LEN, "l": shape[-1], "q": 2**31}.get(kind):
                return np.random.default_rng(seed + i).integers(0, limit, self.shape_of(kind, shape), np.int32)
            if kind in "mg":
                return normal(seed + i, self.shape_of(kind, shape)) / shape[-1] ** 0.5
            return normal(seed + i, self.shape_of(kind, shape), dtype if kind == "x" else F32)

        return tuple(make(i, kind) for i, kind in enumerate(self.arguments))

    def abstract_inputs(self, dtype, shape):
        dtypes = {"x": dtype, "v": F32, "t": F32, "m": F32, "g": F32, "e": F32, "k": F32}
        return tuple(jax.ShapeDtypeStruct(self.shape_of(k, shape), dtypes.get(k, jnp.int32)) for k in self.arguments)

    @staticmethod
    def shape_of(kind, shape):
        *rows, width = shape
        return tuple(
            {
                "x": shape,
                "v": [width],
                "m": [width, width],
                "g": [4, width, width],
                "e": [rows[0], *[1] * (len(rows) - 1), width],
                "p": rows[:-1],
                "s": [*rows[:-1], 3],
                "k": [*rows[:-1], width // 2],
                "l": rows,
                "q": [*rows, width // 8],
                "t": [TABLE_LEN, width // 2],
            }[kind]
        )

    def specs(self, *axes):
        """Partition specs that split the leading axes of x over `axes`."""
        split = {"x": axes, "q": axes, "l": axes[:3], "e": axes[:1]} | dict.fromkeys("psk", axes[:2])
        return tuple(jax.P(*split.get(kind, ())) for kind in self.arguments)

    @property
    def default_kernels(self):
        """Those that "auto" runs on a GPU."""
        if self.narrow and not support.has_fused_product():
            return passes("cross_entropy") if self.name == "linear_cross_entropy" else ()
        return () if self.name in ("row_sum", "col_sum") else self.kernels

    @property
    def batch_axes(self):
        return tuple(None if kind in "vtmg" else 0 for kind in self.arguments)

    def as_layer(self, x, *rest):
        """The op, with a result of x's shape."""
        y = jax.tree.leaves(self.call(x, *rest))[0]
        return y if y.shape == x.shape else x + (y[..., None] if y.shape == x.shape[:-1] else y) / 64

    def assert_close(self, got, want, tolerance=None, summed=False, roundings=4):
        """For two ways to run it. In bfloat16, each errs by the usual tolerance at each of a few roundings."""
        support.assert_close(got, want, roundings * TOLERANCES["bfloat16"] if self.narrow else tolerance, summed)

    def assert_matches_oracle(self, dtype, shape):
        dtype = BF16 if self.narrow else dtype
        tolerance = self.float32_tolerance if dtype == F32 else None
        tolerance = TOLERANCES["bfloat16"] if self.name == "attention" else tolerance
        support.assert_matches_oracle(
            self.call,
            functools.partial(self.oracle, dtype),
            *self.inputs(dtype, shape),
            tolerance=tolerance,
            products="m" in self.arguments or self.narrow,
        )


def awq(dequantize, scales, qweight, qzeros):
    """Each token is a matrix, with a group for each head."""
    if scales.ndim > 2:
        return jax.vmap(functools.partial(awq, dequantize))(scales, qweight, qzeros)
    return dequantize(qweight, scales, qzeros)


def adamw_step(param, g, mu, root_nu):
    tx = jaxkern.optim.adamw(0.1, weight_decay=0.1)
    nu = jnp.square(root_nu.astype(F32) if root_nu.itemsize < 4 else root_nu) + 1
    state = optax.tree.set(tx.init(param.astype(nu.dtype)), count=jnp.int32(4), mu=mu, nu=nu)
    param, (moments, *_) = jaxkern.optim.step(tx, g, state, param)
    return param, moments.mu, moments.nu


def projected(norm, x, scale, matrix):
    """A norm and a product, which holds the suite to ops with matrices."""
    sharding = jax.typeof(x).sharding
    out_sharding = sharding if sharding.mesh.explicit_axes else None
    y = norm(x, scale).astype(x.dtype)
    return jnp.einsum("...i,ij->...j", y, matrix.astype(x.dtype), precision="highest", out_sharding=out_sharding)


def narrowed(op):
    """An op on x in bfloat16, with a result of at least x's precision. float64 stays."""

    def call(x, *rest):
        y = op(x if x.dtype == np.float64 else x.astype(BF16), *rest)
        if y.shape != x.shape:
            return y
        sharding = jax.typeof(x).sharding
        return jax.reshard(y.astype(x.dtype), sharding) if sharding.mesh.explicit_axes else y.astype(x.dtype)

    return call


def attention(query, key, value):
    return jk.dot_product_attention(
        query, key.astype(query.dtype), value.astype(query.dtype), is_causal=True, softcap=4
    )


def attention_oracle(dtype, query, key, value):
    return support.attention_oracle(query, key, value, visible=np.tri(query.shape[-3], dtype=bool), softcap=4)


def in_groups(op, x, *matrices):
    """All of x's rows, in uneven groups that leave some over."""
    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    count = rows.shape[0]
    sizes = (np if isinstance(count, int) else jnp).array([count // 5, 0, count // 2, count // 4], np.int32)
    return op(rows, *matrices, group_sizes=sizes).reshape(x.shape)


def experts_oracle(x, gate, up, down, group_sizes):
    hidden = jax.nn.silu(support.ragged_oracle(x, gate, group_sizes)) * support.ragged_oracle(x, up, group_sizes)
    return support.ragged_oracle(hidden, down, group_sizes)


def linear_loss(x, kernel, labels, bias):
    return jk.linear_cross_entropy(x, kernel, labels, bias=bias, **LOSS)


def entropy_oracle(x, labels):
    return support.loss_oracle(x / 0.7, labels), support.entropy_oracle(x / 0.7)


def gated(x, residual, scale, bias, gate):
    return jk.add_layer_norm(x, residual, scale, bias, gate=gate, scale_offset=1.0)


def gated_oracle(dtype, x, residual, scale, bias, gate):
    return support.add_norm_oracle(True, dtype, gate * x, residual, 1 + scale, bias)


def mrope(x, positions):
    return jk.rope(x, positions, jk.RopeConfig(**SECTIONS))


def token_tables(x, cos, sin):
    """Tables of rank 2 would be indexed by position."""
    return jk.apply_rope(x, *(table if table.ndim > 2 else table[None] for table in (cos, sin)))


def untyped(oracle, *first, **options):
    return lambda dtype, *args: oracle(*first, *args, **options)


def passes(name):
    return f"{name}_forward", f"{name}_backward"


LOSS = {"label_smoothing": 0.1, "z_loss": 0.01}
RAGGED = ("ragged_dot", "ragged_dot", "ragged_dot_dmatrix")
PARTIAL = {"rotary_dim": 32, "interleaved": True}
SECTIONS = {"rotary_dim": 32, "sections": (6, 5, 5), "interleaved_sections": True}
OPS = [
    Op("layer_norm", jk.layer_norm, "xvv", untyped(support.norm_oracle, True), passes("layer_norm")),
    Op("rms_norm", jk.rms_norm, "xv", untyped(support.norm_oracle, False), passes("rms_norm")),
    Op("add_layer_norm", jk.add_layer_norm, "xxvv", functools.partial(support.add_norm_oracle, True), passes("layer_norm")),
    Op("add_rms_norm", jk.add_rms_norm, "xxv", functools.partial(support.add_norm_oracle, False), passes("rms_norm")),
    Op("modulated", jk.rms_norm, "xe", untyped(support.norm_oracle, False), passes("rms_norm")),
    Op("gated", gated, "xxeee", gated_oracle, passes("layer_norm")),
    Op("projected", functools.partial(projected, jk.rms_norm), "xvm", untyped(projected, functools.partial(support.norm_oracle, False)), passes("rms_norm")),
    Op("rope", jk.rope, "xp", untyped(support.rope_oracle), ("rope", "rope")),
    Op("rope_partial", lambda x: jk.rope(x, config=jk.RopeConfig(**PARTIAL)), "x", untyped(support.rope_oracle, **PARTIAL), ("rope", "rope")),
    Op("mrope", mrope, "xs", untyped(support.rope_oracle, **SECTIONS), ("rope", "rope")),
    Op("token_tables", token_tables, "xkk", untyped(support.table_oracle), ("rope", "rope")),
    Op("apply_rope", jk.apply_rope, "xttp", lambda _, x, c, s, p: support.table_oracle(x, c[p], s[p]), ("rope", "rope")),
    Op("reuse_input", lambda x, c, s, p: jk.apply_rope(x, c[:, :16], s[:, :16], p, reuse_input=True), "xttp", lambda _, x, c, s, p: support.table_oracle(x, c[p, :16], s[p, :16]), ("rope", "rope")),
    Op("rms_norm_rope", jk.rms_norm_rope, "xvp", lambda _, x, s, p: support.rope_oracle(support.norm_oracle(False, x, s), p), passes("rms_norm_rope")),
    Op("softmax", jk.softmax, "x", lambda _, x: jnp.exp(support.log_softmax_oracle(x)), passes("softmax"), 1e-5),
    Op("log_softmax", jk.log_softmax, "x", untyped(support.log_softmax_oracle), passes("log_softmax"), 1e-5),
    Op("cross_entropy", functools.partial(jk.cross_entropy, **LOSS), "xl", untyped(support.loss_oracle, **LOSS), passes("cross_entropy"), 1e-5),
    Op("softcap", functools.partial(jk.cross_entropy, softcap=2.0, **LOSS), "xl", untyped(support.loss_oracle, softcap=2.0, **LOSS), passes("cross_entropy"), 1e-5),
    Op("entropy", functools.partial(jk.cross_entropy, temperature=0.7, return_entropy=True), "xl", untyped(entropy_oracle), passes("cross_entropy"), 1e-5),
    Op("soft_labels", lambda x, y: jk.cross_entropy(x, jnp.square(y.astype(F32) if y.itemsize < 4 else y) / 64, **LOSS), "xx", lambda _, x, y: support.loss_oracle(x, y * y / 64, **LOSS), passes("soft_cross_entropy"), 1e-5),
    Op("kl_divergence", functools.partial(jk.kl_divergence, temperature=2.0), "xx", lambda _, x, y: support.divergence_oracle(x / 2, y / 2), passes("kl_divergence"), 1e-5),
    Op("reuse_logits", functools.partial(jk.cross_entropy, reuse_logits=True), "xl", untyped(support.loss_oracle), passes("cross_entropy"), 1e-5),
    Op("linear_cross_entropy", narrowed(linear_loss), "xmlv", untyped(support.linear_loss_oracle, **LOSS), ("linear_cross_entropy",) * 2, narrow=True),
    Op("gated_mlp", narrowed(jk.gated_mlp), "xmmm", untyped(support.gated_mlp_oracle), passes("mlp"), narrow=True),
    Op("mlp", narrowed(jk.mlp), "xmmvv", untyped(support.mlp_oracle), passes("mlp"), narrow=True),
    Op("ragged_dot", narrowed(functools.partial(in_groups, jk.ragged_dot)), "xg", untyped(in_groups, support.ragged_oracle), RAGGED, narrow=True),
    Op("experts", narrowed(functools.partial(in_groups, jk.gated_mlp)), "xggg", untyped(in_groups, experts_oracle), (*passes("mlp"), *RAGGED, *RAGGED[-1:] * 2), narrow=True),
    Op("attention", narrowed(attention), "xxx", attention_oracle, ("attention_forward", "attention_dquery", "attention_dkey"), narrow=True),
    Op("argmax", lambda x: x * jk.argmax(x)[..., None].astype(x.dtype), "x", lambda _, x: x * x.argmax(-1)[..., None], ("argmax",)),
    Op("row_sum", jk.row_sum, "x", lambda _, x: x.sum(-1), ("row_sum",)),
    Op("col_sum", jk.col_sum, "x", lambda _, x: x.sum(tuple(range(x.ndim - 1))), ("col_sum",), 1e-5),
    Op("dequantize_awq", functools.partial(awq, jk.dequantize_awq), "xqq", untyped(awq, support.awq_oracle), ("dequantize_awq",)),
    Op("adamw", adamw_step, "xxxx", lambda _, p, g, mu, root: support.adam_oracle(p, g, mu, root**2 + 1, 5, 0.1, 0.1), ("adam",)),
]  # fmt: skip

every_op = pytest.mark.parametrize("op", OPS, ids=lambda op: op.name)
# Ops that take each token by itself. tests/ops has the meshes that suit attention and experts.
_TOKENWISE = [op for op in OPS if op.name != "attention" and "g" not in op.arguments]
every_tokenwise_op = pytest.mark.parametrize("op", _TOKENWISE, ids=lambda op: op.name)
# Those for which a batch also gives what its examples give one by one.
every_rowwise_op = pytest.mark.parametrize(
    "op", [op for op in _TOKENWISE if op.name != "col_sum"], ids=lambda op: op.name
)
