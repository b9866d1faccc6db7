"""Seeded random calls of the kernels beside float64: shapes, dtypes, options and extreme values.

Errors are taken row by row, so that neither a huge row nor many right ones can hide a wrong one.
"""

import functools
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkern as jk
from jaxkern import optim
from jaxkern.testing import assert_matches_reference
from tests import support
from tests.support import BF16, F16, F32, TOLERANCES, f64

DTYPES = [F32, BF16, F16]
SUMMED = ("softmax", "log_softmax", "cross_entropy", "softcap", "row_sum", "col_sum")
VALUES = ["normal", "offset", "row scales", "spike", "ties", "nan"]


class Draw(random.Random):
    """Draws small arrays for the interpreter, and for a GPU arrays that reach every kind of plan."""

    def __init__(self, seed, on_gpu):
        super().__init__(seed)
        self.on_gpu, self.numpy = on_gpu, np.random.default_rng(self.getrandbits(32))

    def size(self, least, most):
        """Spread evenly over the powers of two, and often next to one."""
        exponent = self.uniform(np.log2(least), np.log2(most))
        near_a_power = 2 ** round(exponent) + self.choice([-8, -1, 0, 1, 8])
        return int(np.clip(self.choice([2**exponent, near_a_power]), least, most))

    def shape(self, widest):
        width = self.size(16, widest if self.on_gpu else 300)
        return self.size(1, max(2**21 // width, 3) if self.on_gpu else 9), width

    def array(self, shape, dtype=None, values="normal"):
        dtype = dtype or self.choice(DTYPES)
        x = self.numpy.standard_normal(shape, F32).reshape(-1, shape[-1])
        rows, spots = len(x), (np.arange(len(x)), self.numpy.choice([0, shape[-1] // 2, -1], len(x)))
        if values == "offset":
            x += self.numpy.choice([0, 0.9, 1.1, -30], (rows, 1))
        elif values == "row scales":
            x *= 10 ** (self.numpy.uniform(-1, 1, (rows, 1)) * (2 if dtype == F16 else 12))
        elif values == "spike":
            x[spots] = 3000
        elif values == "ties":
            x = np.round(x)
        elif values == "nan":
            x[spots[0][-1], spots[1][-1]] = np.nan
        return x.reshape(shape).astype(dtype)


def norm(draw, centre):
    shape, dtype, offset = draw.shape(2**18), draw.choice(DTYPES), draw.choice([0.0, 1.0])
    epsilon, params = draw.choice([1e-12, 1e-6, 1.0]), [draw.array(shape[1:]) for _ in range(1 + centre)]
    call = jk.layer_norm if centre else jk.rms_norm

    def oracle(x, scale, *bias):
        return support.norm_oracle(centre, x, scale + offset, *bias, epsilon=epsilon)

    return functools.partial(call, epsilon=epsilon, scale_offset=offset, dtype=dtype), oracle, shape, params


def add_norm(draw, centre):
    shape = draw.shape(2**18)
    rest = [draw.array(shape, F32), *(draw.array(shape[1:]) for _ in range(1 + centre))]
    oracle = functools.partial(support.add_norm_oracle, centre, F32)
    return jk.add_layer_norm if centre else jk.add_rms_norm, oracle, shape, rest


def modulated(draw, centre):
    (rows, width), examples = draw.shape(2**16), draw.choice([1, 2, 5])
    shape = (examples, rows // examples + 1, width)
    params = [draw.array((examples, 1, width)) for _ in range(1 + centre)]
    return jk.layer_norm if centre else jk.rms_norm, functools.partial(support.norm_oracle, centre), shape, params


def rope(draw, norm):
    rows, width = draw.shape(256)
    heads, pairs = draw.choice([1, 3, 8]), draw.choice([width, draw.randint(1, width)])
    options = {"theta": draw.choice([1e2, 1e6]), "rotary_dim": 2 * pairs, "interleaved": draw.random() < 0.5}
    config, positions = jk.RopeConfig(**options), draw.numpy.integers(-(2**24), 2**24, rows // heads + 1, np.int32)

    def oracle(x, *scale):
        return support.rope_oracle(support.norm_oracle(False, x, *scale) if norm else x, positions, **options)

    call = jk.rms_norm_rope if norm else functools.partial(jk.rope, reuse_input=draw.random() < 0.5)
    call = functools.partial(call, positions=positions, config=config)
    return call, oracle, (len(positions), heads, 2 * width), [draw.array((2 * width,))] * norm


def apply_rope(draw):
    tokens, width = draw.shape(256)
    table_shape, interleaved = (draw.size(1, 2 * tokens), draw.randint(1, width)), draw.random() < 0.5
    positions = draw.numpy.integers(0, table_shape[0], tokens, np.int32)

    def oracle(x, cos, sin):
        return support.table_oracle(x, cos[positions], sin[positions], interleaved)

    call = functools.partial(jk.apply_rope, positions=positions, interleaved=interleaved)
    return call, oracle, (tokens, 2, 2 * width), [draw.array(table_shape) for _ in range(2)]


def softmax(draw, log):
    def oracle(x):
        return support.log_softmax_oracle(x) if log else jnp.exp(support.log_softmax_oracle(x))

    return jk.log_softmax if log else jk.softmax, oracle, draw.shape(2**18), []


def cross_entropy(draw, caps=()):
    shape = draw.shape(2**19)
    options = {"label_smoothing": draw.choice([0.0, 0.1]), "z_loss": draw.choice([0.0, 1e-4])}
    options |= {"softcap": draw.choice(caps)} if caps else {}
    labels = draw.numpy.choice(np.int32([0, shape[1] // 3, shape[1] - 1]), shape[0])
    call = functools.partial(jk.cross_entropy, labels=labels, reuse_logits=draw.random() < 0.5, **options)
    return call, functools.partial(support.loss_oracle, labels=labels, **options), shape, []


def total(draw, axis):
    call = functools.partial(jk.row_sum if axis else jk.col_sum, dtype=F32)
    return call, lambda x: x.sum(axis), draw.shape(2**19), []


# Each draws a call, its oracle, the shape of x and the other arguments.
CALLS = {
    **{name: functools.partial(norm, centre=i) for i, name in enumerate(["rms_norm", "layer_norm"])},
    **{name: functools.partial(add_norm, centre=i) for i, name in enumerate(["add_rms_norm", "add_layer_norm"])},
    **{name: functools.partial(rope, norm=i) for i, name in enumerate(["rope", "rms_norm_rope"])},
    **{name: functools.partial(softmax, log=i) for i, name in enumerate(["softmax", "log_softmax"])},
    **{name: functools.partial(total, axis=i) for i, name in enumerate(["col_sum", "row_sum"])},
    "modulated norm": functools.partial(modulated, centre=True),
    "apply_rope": apply_rope,
    "cross_entropy": cross_entropy,
    "softcap": functools.partial(cross_entropy, caps=(0.5, 30.0, 50.0, 200.0)),
}
seeds = pytest.mark.parametrize(
    ("name", "seed"), [("interpret", 0), *(pytest.param("mosaic", seed, marks=pytest.mark.gpu) for seed in range(5))]
)


def assert_rows_close(got, want, summed=False, terms=0.0):
    """A row may err by its dtype's tolerance of its norm, and by float32's of the `terms` that cancel in it."""
    dtype, got, want = got.dtype, np.atleast_1d(f64(got)), np.atleast_1d(f64(want))
    with np.errstate(over="ignore", invalid="ignore"):
        rounded = f64(want.astype(dtype))
        finite = np.isfinite(rounded)
        np.testing.assert_array_equal(got[~finite], rounded[~finite])
        error, size = (np.linalg.norm(np.where(finite, x, 0), axis=-1) for x in (got - want, want))
    tolerance = 1e-5 if summed and dtype == F32 else TOLERANCES[dtype.name]
    underflow = float(jnp.finfo(dtype).smallest_subnormal if dtype == F16 else jnp.finfo(dtype).tiny) * got.shape[-1]
    np.testing.assert_array_less(error, tolerance * size + TOLERANCES["float32"] * terms + underflow)


@seeds
@pytest.mark.parametrize("op", CALLS)
def test_values_and_gradients(name, seed, op):
    draw = Draw(f"{op} {seed}", name == "mosaic")
    call, oracle, shape, rest = CALLS[op](draw)
    dtype = draw.choice(DTYPES)
    cotangents = support.cotangents_for(call, [draw.array(shape, dtype), *rest])
    ours, exact = (jax.jit(support.with_gradients(f)) for f in (functools.partial(call, backend=name), oracle))
    for values in VALUES:
        args = [draw.array(shape, dtype, values), *rest]
        results, gradients = ours(args, cotangents)
        with jax.enable_x64():
            want, want_gradients = exact(f64(args), f64(cotangents))
        for got, expected in zip(*map(jax.tree.leaves, (results, want)), strict=True):
            assert_rows_close(got, expected, summed=op in SUMMED)
        # A gradient can cancel to far less than its terms, as in a softmax's certain row. The terms have the
        # size of the cotangent, or less where a norm divides them by a large x.
        dy, x = (np.nan_to_num(f64(each)) for each in (jax.tree.leaves(cotangents)[0], args[0]))
        terms = np.linalg.norm(dy, axis=-1) if dy.shape == shape else np.abs(dy) * (op in ("cross_entropy", "softcap"))
        if "norm" in op:
            terms /= np.maximum(np.sqrt(np.mean(x * x, axis=-1)), 1)
        for got, expected in zip(gradients, want_gradients, strict=True):
            like_x = got.shape == shape
            assert_rows_close(got, expected, op in SUMMED or not like_x, terms if like_x and op != "col_sum" else 0)


@seeds
@pytest.mark.parametrize("op", [jk.gated_mlp, jk.mlp, jk.linear_cross_entropy], ids=lambda op: op.__name__)
@pytest.mark.slow
def test_products(name, seed, op):
    draw = Draw(f"{op.__name__} {seed}", name == "mosaic")
    rows, width, columns = (draw.size(8, most if draw.on_gpu else 150) for most in (5000, 2200, 5000))
    x, matrix = draw.array((rows, width), BF16), draw.array((width, columns), F32) / np.float32(width**0.5)
    if op is jk.linear_cross_entropy:
        options = draw.choice([{}, {"softcap": 30.0}, {"label_smoothing": 0.1, "z_loss": 1e-4}])
        options |= {"reduction": draw.choice(["none", "mean"]), "chunk_size": draw.choice([None, rows // 2])}
        rest = [draw.numpy.choice(np.int32([0, columns // 3, columns - 1, -100]), rows)]
    else:
        options = {"activation": draw.choice(["silu", "gelu", "gelu_exact", "relu2"])}
        rest = [matrix[::-1], matrix.T] if op is jk.gated_mlp else [matrix.T, draw.array((columns,), F32)]
    assert_matches_reference(op, x, matrix, *rest, backend=name, **options)


@seeds
def test_argmax(name, seed):
    draw = Draw(seed, name == "mosaic")
    shape, dtype = draw.shape(2**19), draw.choice(DTYPES)
    for values in VALUES:
        x = draw.array(shape, dtype, values)
        np.testing.assert_array_equal(jk.argmax(x, backend=name), np.argmax(f64(x), axis=-1))


@seeds
def test_dequantize_awq(name, seed):
    draw = Draw(seed, name == "mosaic")
    (groups, words), size = draw.shape(2048), draw.choice([1, 3, 8])
    words = words if draw.on_gpu else words % 8 + 1  # The interpreter is slow on the many blocks of an odd width.
    qweight, qzeros = (draw.numpy.integers(-(2**31), 2**31, (n, words), np.int32) for n in (groups * size, groups))
    scales = draw.array((groups, 8 * words), values="row scales")
    with jax.enable_x64():
        want = support.awq_oracle(qweight, f64(scales), qzeros)
    assert_rows_close(jk.dequantize_awq(qweight, scales, qzeros, backend=name), want)


@seeds
@pytest.mark.slow
def test_adamw(name, seed):
    draw = Draw(seed, name == "mosaic")
    options = {"b1": draw.choice([0.0, 0.9]), "b2": draw.choice([0.95, 0.999]), "eps": draw.choice([1e-15, 1e-3])}
    limit, scale = draw.choice([1.0, np.inf]), draw.choice([1.0, 1024.0])
    params = [draw.array((draw.shape(2**18)[1],)) for _ in range(draw.randint(1, 5))]
    wide = {"master_weights": True, "mu_dtype": F32, "nu_dtype": F32}
    tx = optim.adamw(0.1, weight_decay=0.1, max_grad_norm=limit, backend=name, **options, **wide)
    state, step = tx.init(params), jax.jit(functools.partial(optim.step, tx, loss_scale=scale))
    exact = [(p, 0, 0) for p in f64(params)]
    for count, values in enumerate(["normal", "row scales", "spike", "ties"], 1):
        grads = [draw.array(p.shape, p.dtype, values) for p in params]
        params, state = step(grads, state, params)
        norm = np.linalg.norm(np.concatenate(f64(grads))) / scale
        exact = [
            support.adam_oracle(p, g * min(1, limit / norm) / scale, mu, nu, count, 0.1, 0.1, **options)
            for (p, mu, nu), g in zip(exact, f64(grads), strict=True)
        ]
        support.assert_close((state[-1].grad_norm, list(zip(params, *state[0][1:], strict=True))), (norm, exact))
