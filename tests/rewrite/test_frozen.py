"""A rewrite never has JAX differentiate what it did not before."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import jaxkern as jk
from tests.rewrite.checks import assert_agree, kernels
from tests.support import BF16, F32, normal

A, B, SCALE = normal(0, (2, 4, 16)), normal(1, (2, 4, 16)), normal(2, 16)


def norm(x, scale):
    return x * lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-3) * scale


STREAMS = {
    "sum": (lambda a, b: a + b, "add_rms_norm"),
    "gated sum": (lambda a, b: a + b[:, :1] * b, "add_rms_norm"),
    "skip": (lambda a, b: a, "rms_norm"),
}
READERS = {
    "while_loop": lambda t: lax.while_loop(lambda t: t.max() > 0.5, lambda t: t / 2, t),
    "callback": lambda t: jax.pure_callback(np.sin, jax.ShapeDtypeStruct(t.shape, t.dtype), t),
    "an infinite slope": lambda t: jnp.sqrt(t * 0),
}


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("stream", STREAMS)
def test_a_frozen_stream_beside_a_trainable_scale(stream, reader):
    def f(scale, a, b):
        t = STREAMS[stream][0](a, b)
        return (norm(t, scale) * READERS[reader](t + b)).sum()

    assert kernels(jk.accelerate(f), SCALE, A, B) == {STREAMS[stream][1]: 1}
    assert_agree(*(jax.jit(jax.value_and_grad(each))(SCALE, A, B) for each in (jk.accelerate(f), f)), 1e-5)


def matmuls(f, *args):
    """The result of each in the gradient's compiled program."""
    return sorted(re.findall(r"\[([\d,]*)\]\S* dot\(", jax.jit(jax.grad(f)).lower(*args).compile().as_text()))


@pytest.mark.parametrize("wrap", [lambda f: f, jax.checkpoint], ids=["plain", "checkpoint"])
def test_probes_on_a_frozen_scanned_model_take_no_backward_matmuls(wrap):
    def f(scales, x, matrices):
        def layer(x, each):
            x = x + jnp.tanh(x @ each[1])
            return x, jnp.sin(norm(x, each[0])).sum()

        return lax.scan(wrap(layer), x, (scales, matrices))[1].sum()

    args = normal(3, (3, 16)), A, normal(4, (3, 16, 16)) / 4
    assert kernels(jk.accelerate(f), *args) == {"add_rms_norm": 3}
    assert matmuls(jk.accelerate(f), *args) == matmuls(f, *args)


def test_a_trainable_bias_takes_no_gradient_of_the_frozen_head():
    def f(bias, x, kernel):
        return optax.softmax_cross_entropy_with_integer_labels(F32(x @ kernel) + bias, np.zeros((2, 4), int)).sum()

    args = normal(3, 40), A.astype(BF16), normal(4, (16, 40), BF16)
    assert kernels(jk.accelerate(f), *args) == {"linear_cross_entropy": 1}
    assert set(matmuls(jk.accelerate(f), *args)) <= {"8,40", "40,8"}  # The logits, and the sums of their gradient.
    assert_agree(*(jax.jit(jax.grad(each))(*args) for each in (jk.accelerate(f), f)), 1.6e-2)
