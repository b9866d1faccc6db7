"""A seeded generator of whole small programs, each of which `accelerate` must leave meaning the same.

    python -m tests.rewrite.programs FIRST_SEED COUNT [PRECISION]

A program is a few blocks and a head. They mix the patterns with masks, extreme fills, `stop_gradient`, dtypes, effects
and control flow, and only some of the arrays are differentiated.
"""

import random
import sys
import traceback

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

import jaxkern as jk
from jaxkern.testing import assert_matches_reference
from tests.support import BF16, F16, F32, lowering_any_size, normal

BATCH, SEQ, WIDTH, HEAD, HIDDEN = 2, 4, 16, 8, 24


class Program:
    """Calling it makes the same choices every time. It takes the arrays that are differentiated, by name."""

    def __init__(self, seed):
        self.seed, self.random = seed, random.Random(seed)
        self.dtype, self.classes = self.pick(F32, F32, BF16, BF16, BF16, F16), self.pick(19, 24)
        self.share_trained, self.frozen_stream = self.pick(0.3, 0.7, 1, 1), self.chance(0.15)
        self.share_adapted = self.pick(0, 0, 0.5, 1)
        self.counter, self.seen, self.trained = jax.new_ref(jnp.ones(WIDTH)), [], {}
        jax.eval_shape(lambda: self(None))  # Fills `trained`.

    def pick(self, *options):
        return self.random.choice(options)

    def chance(self, probability):
        return self.random.random() < probability

    def array(self, *shape, spread=1.0, mean=0.0, may_train=True):
        name = f"a{self.random.getrandbits(24)}"
        value = (normal(int(name[1:]), shape) * spread + mean).astype(self.pick(F32, F32, self.dtype))
        if not self.chance(self.share_trained) or not may_train or (self.frozen_stream and not self.in_probe):
            return jnp.asarray(value)
        if self.given is None:
            self.trained[name] = value
        return jnp.asarray(value) if self.given is None else self.given[name]

    def mask(self, *shape):
        """Its first entry is true, and its last is false."""
        mask = np.random.default_rng(self.random.getrandbits(24)).random(shape) < 0.7
        mask.flat[0], mask.flat[-1] = True, False
        return mask

    def fill(self, dtype):
        return self.pick(-1e4, float(jnp.finfo(dtype).min), *[-1e9] * (dtype != F16))

    def __call__(self, given):
        self.given, self.random, self.returned, self.in_probe = given, random.Random(f"{self.seed}"), [], False
        self.nested = False
        x = self.array(BATCH, SEQ, WIDTH).astype(self.pick(self.dtype, self.dtype, F32))
        for _ in range(self.pick(0, 1, 1, 2)):
            x = self.wrapped(self.pick(self.mlp, self.attention, self.modulated), x)
            if self.frozen_stream:
                x = self.probed(x)
        self.in_probe = True
        return self.pick(self.loss, self.loss, self.two_copies, self.distilled, self.norm)(x), self.returned

    def touch(self, x, rate=0.06):
        """Now and then, does something to an intermediate that a pattern must not overlook."""
        if not self.chance(rate):
            return x
        kind = self.pick("stop", "round", "widen", "return", "callback", "write", "read", "mask", "half stop")
        if kind == "return" and not self.nested:
            self.returned.append(x)
        if kind == "callback" and not self.nested:
            tag = self.random.getrandbits(16)
            jax.debug.callback(lambda _: self.seen.append(tag), x, ordered=True)
        if kind == "write" and not self.nested:
            self.counter[...] = self.counter[...] * 0.5 + jnp.tanh(lax.stop_gradient(x).astype(F32).ravel()[0] / 8) + 1
        changes = {
            "stop": lax.stop_gradient,
            "half stop": lambda x: (x + lax.stop_gradient(x)) / 2,
            "round": lambda x: x.astype(self.dtype).astype(x.dtype),
            "widen": lambda x: x.astype(F32),
            "mask": lambda x: jnp.where(self.mask(*x.shape), x, jnp.asarray(0.5, x.dtype)),
            "read": lambda x: x * self.counter[...].astype(x.dtype) if x.shape[-1] == WIDTH and not self.nested else x,
        }
        return changes.get(kind, lambda x: x)(x)

    def wrapped(self, block, x):
        kind, state = self.pick("plain", "plain", "plain", "jit", "checkpoint", "scan", "cond"), self.random.getstate()

        def step(x):
            self.random.setstate(state)
            self.nested = kind != "plain"
            y = block(x).astype(x.dtype)
            self.nested = False
            return y

        if kind == "scan":
            return lax.scan(lambda x, _: (step(x), None), x, length=2)[0]
        if kind == "cond":
            return lax.cond(x.astype(F32).sum() < 1e30, step, jnp.negative, x)
        return {"jit": jax.jit, "checkpoint": jax.checkpoint}.get(kind, lambda f: f)(step)(x)

    def probed(self, x):
        """A trainable norm reads a frozen stream, which goes on through something that JAX cannot differentiate."""
        x = x + self.array(*x.shape).astype(x.dtype)
        self.in_probe = True
        self.returned.append(self.norm(x))
        self.in_probe = False
        if self.chance(0.5):
            return jax.pure_callback(lambda x: x, jax.ShapeDtypeStruct(x.shape, x.dtype), x)
        return lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, c[1] * 0.75), (0, x))[1]

    def norm(self, x, affine=True):
        t, width, dtype = self.touch, x.shape[-1], x.dtype
        if self.chance(0.1):  # Padding is rows of zeros.
            x = x * self.mask(*x.shape[:-1], 1).astype(dtype)
        y, epsilon = t(x.astype(F32 if dtype == F16 else self.pick(F32, F32, dtype))), self.pick(1e-3, 1e-2)
        if self.chance(0.4):
            y = t(y - t(y.mean(-1, keepdims=True)))
        spread = t(t(self.pick(jnp.square, lambda y: y * y, lambda y: y**2)(y)).mean(-1, keepdims=True))
        y = t(self.pick(lambda: y * t(lax.rsqrt(spread + epsilon)), lambda: y / t(jnp.sqrt(spread + epsilon)))())
        y = y.astype(self.pick(y.dtype, dtype))
        if affine and self.chance(0.8):
            offset = self.pick(0, 1)
            scale = self.array(width, spread=0.2, mean=1 - offset).astype(self.pick(F32, dtype))
            y = t(y * t(scale + offset if offset else scale))
        if affine and self.chance(0.3):
            y = y + t(self.array(width, spread=0.2))
        return t(y.astype(self.pick(dtype, self.dtype)))

    def dense(self, x, width, bias=0.3, gain=1.0):
        matrix, transposed = self.array(x.shape[-1], width, spread=gain * x.shape[-1] ** -0.5), self.chance(0.3)
        x, matrix = x.astype(self.dtype), self.touch(matrix.astype(self.dtype))
        y = self.touch(jnp.einsum("...i,ji->...j", x, matrix.T) if transposed else x @ matrix)
        if self.chance(bias):
            added = self.array(width, spread=0.5).astype(self.pick(F32, self.dtype))
            y = self.pick(lambda: y + added, lambda: added + y)()
        if self.chance(self.share_adapted):
            added = self.adapter(x, width)
            y = self.pick(lambda: y + added, lambda: added + y)()
        return y

    def adapter(self, x, width):
        t, rank, dtype = self.touch, self.pick(3, 8), self.pick(x.dtype, x.dtype, F32)
        if self.chance(0.2):
            keep = self.mask(*x.shape)
            x = self.pick(lambda: jnp.where(keep, x / 0.7, 0), lambda: x * keep / 0.7)()
        a, b = (
            self.array(x.shape[-1], rank, spread=0.2).astype(dtype),
            self.array(rank, width, spread=0.3).astype(dtype),
        )
        y = t(t(t(x.astype(dtype), 0.02) @ a, 0.02) @ b, 0.02)
        y = y + self.array(width, spread=0.3).astype(dtype) if self.chance(0.1) else y
        return y * self.pick(1, 2, 0.3)

    def mlp(self, x):
        h = self.norm(x)
        activation = self.pick(jax.nn.silu, jax.nn.gelu, lambda x: jnp.square(jax.nn.relu(x)), jnp.tanh)
        if self.chance(0.2):
            gate, up = jnp.split(self.dense(h, 2 * HIDDEN), 2, axis=-1)
        else:
            gate, up = self.dense(h, HIDDEN), self.dense(h, HIDDEN) if self.chance(0.5) else None
        hidden = self.touch(activation(gate))
        return x + self.dense(hidden if up is None else self.touch(hidden * up), WIDTH)

    def rope(self, x):
        x = self.norm(x) if self.chance(0.4) else x
        angles = np.arange(SEQ)[:, None, None] * 0.5 ** np.arange(HEAD // 2, dtype=np.float32)
        angles = angles + self.array(SEQ, 1, HEAD // 2, spread=0.1) if self.chance(0.2) else angles
        cos, sin = (self.touch(f(angles).astype(self.pick(F32, x.dtype))) for f in (jnp.cos, jnp.sin))
        if self.chance(0.5):
            a, b = map(self.touch, jnp.split(x, 2, axis=-1))
            return jnp.concatenate([a * cos - b * sin, self.touch(b * cos) + a * sin], -1).astype(x.dtype)
        a, b = x[..., ::2], x[..., 1::2]
        return jnp.stack([a * cos - b * sin, b * cos + a * sin], -1).reshape(x.shape).astype(x.dtype)

    def attention(self, x):
        h = self.norm(x)
        q, k, v = (self.dense(h, WIDTH).reshape(BATCH, SEQ, -1, HEAD) for _ in range(3))
        scores = jnp.einsum("bqhd,bkhd->bhqk", self.rope(q), self.rope(k)) / 4
        scores = self.touch(3 * jnp.tanh(scores / 3) if self.chance(0.2) else scores)
        weights = jax.nn.softmax(jnp.where(self.mask(BATCH, 1, SEQ, SEQ), scores, self.fill(scores.dtype)))
        return x + self.dense(jnp.einsum("bhqk,bkhd->bqhd", self.touch(weights), v).reshape(x.shape), WIDTH)

    def modulated(self, x):
        scale, shift, gate = (self.touch(self.array(BATCH, 1, WIDTH, spread=0.3).astype(x.dtype)) for _ in range(3))
        x = x + self.touch(gate * self.dense(x, WIDTH))
        return x + self.touch(self.touch(self.norm(x, affine=self.chance(0.3)) * (1 + scale)) + shift)

    def logits(self, x):
        logits = self.dense(self.norm(x), self.classes, gain=2.0)
        logits = logits.astype(self.pick(logits.dtype, F32))
        if self.chance(0.25):
            logits = self.touch(4 * self.touch(jnp.tanh(logits / 4)))
        return self.touch(logits.astype(F32 if self.dtype == F16 else self.pick(logits.dtype, F32, F32)))

    def losses(self, logits, labels, finite=True):
        """Each row's. The last three kinds multiply every log-probability, so they need finite ones."""
        t, kind = self.touch, self.pick("optax", "gather", "z-loss", *["one-hot", "smoothed", "entropy"] * finite)
        if kind == "optax":
            return optax.softmax_cross_entropy_with_integer_labels(logits, labels)
        if kind == "z-loss":
            total = t(jax.nn.logsumexp(logits, -1))
            return total - jnp.take_along_axis(logits, labels[..., None], -1)[..., 0] + 1e-2 * jnp.tanh(total) ** 2
        log_p = t(jax.nn.log_softmax(logits))
        if kind in ("one-hot", "smoothed"):
            target = jax.nn.one_hot(labels, self.classes, dtype=self.pick(F32, logits.dtype))
            return -t(log_p * optax.smooth_labels(target, 0.125) if kind == "smoothed" else log_p * target).sum(-1)
        if kind == "entropy":
            # A larger cotangent would overflow on masked classes, in the program as written.
            self.returned.append(-(jnp.exp(log_p) * log_p).sum(-1) / 16)
        return -t(jnp.take_along_axis(log_p, labels[..., None], -1))[..., 0]

    def labels(self):
        return np.random.default_rng(self.random.getrandbits(24)).integers(self.classes, size=(BATCH, SEQ), dtype="i4")

    def loss(self, x):
        logits, labels, kept = self.logits(x), self.labels(), self.mask(BATCH, SEQ)
        masking = self.pick(None, None, "bias", "classes", "rows", "-inf")
        if masking == "bias":  # The rows whose label is removed are masked afterwards.
            allowed, dtype = self.mask(self.classes), self.pick(F32, logits.dtype)
            logits = logits + jnp.asarray(np.where(allowed, 0, self.fill(dtype)), dtype)
            kept &= allowed[labels]
        elif masking == "-inf":
            allowed = self.mask(self.classes) | np.isin(np.arange(self.classes), labels)
            logits = logits + jnp.asarray(np.where(allowed, 0, -np.inf), self.pick(F32, logits.dtype))
        elif masking == "classes":
            allowed = self.mask(*logits.shape) | (labels[..., None] == np.arange(self.classes))
            logits = jnp.where(allowed, logits, self.fill(logits.dtype))
        elif masking == "rows":
            logits = jnp.where(kept[..., None], logits, self.fill(logits.dtype))
        if self.chance(0.2):
            logits, labels, kept = logits[:, :-1], labels[:, :-1], kept[:, :-1]
        losses = self.touch(self.losses(logits, labels, finite=masking != "-inf"), 0.15).astype(F32)
        if masking or self.chance(0.5):
            losses = self.pick(lambda: losses * kept, lambda: jnp.where(kept, losses, 0))()
        return losses / 16 if self.chance(0.7) else (losses / 16).sum()

    def distilled(self, x):
        t, logits, kind = self.touch, self.logits(x), self.pick("optax", "logs", "reverse", "soft", "given")
        others = self.logits(x) if self.chance(0.6) else self.array(*logits.shape, spread=2)
        others, temperature = self.pick(lax.stop_gradient, t)(others), self.pick(1, 2, 0.7)
        rows = self.pick(slice(None), slice(None), slice(1, None))
        logits, others = (F32(each[:, rows]) / temperature for each in (logits, others))
        log_p, freeze = t(jax.nn.log_softmax(logits)), self.pick(lax.stop_gradient, t, t)
        q, log_q = freeze(jax.nn.softmax(others)), freeze(jax.nn.log_softmax(others))
        losses = {
            "optax": lambda: optax.kl_divergence(log_p, q),
            "logs": lambda: optax.losses.kl_divergence_with_log_targets(log_p, log_q),
            "reverse": lambda: t(t(jnp.exp(log_p)) * t(log_p - log_q)).sum(-1),
            "soft": lambda: optax.softmax_cross_entropy(logits, q),
            "given": lambda: optax.kl_divergence(log_p, t((jnp.square(others) + 1) / 99)),
        }[kind]()
        if self.chance(0.3):
            losses += self.losses(self.pick(logits, others), self.labels()[:, rows])
        return losses / 16

    def two_copies(self, x):
        """As DPO has them."""
        state, labels = self.random.getstate(), self.labels()

        def copy(freeze):
            self.random.setstate(state)
            return self.losses(freeze(self.logits(x)), labels).astype(F32)

        policy, frozen = copy(lambda logits: logits), copy(lax.stop_gradient)
        return policy, jax.nn.log_sigmoid(frozen - policy)


@lowering_any_size()
def check(seed, precision=None):
    """Returns the ops that were placed."""
    program = Program(seed)
    fast = jk.accelerate(lambda trained: program(trained), precision=precision)
    assert_matches_reference(fast, program.trained)
    jax.effects_barrier()
    # The rewritten program ran first, and then the written one four times.
    assert program.seen == program.seen[: len(program.seen) // 5] * 5
    return {entry.op for entry in jk.explain(fast, program.trained).entries if entry.kernel}


if __name__ == "__main__":
    jax.config.update("jax_disable_most_optimizations", jax.default_backend() == "cpu")
    first, count = map(int, sys.argv[1:3])
    failures = rewritten = 0
    for seed in range(first, first + count):
        try:
            rewritten += bool(check(seed, *sys.argv[3:]))
        except Exception as error:
            failures += 1
            print(seed, traceback.format_exception_only(error)[0][:300].strip(), flush=True)
        if seed % 50 == 0:
            jax.clear_caches()
    print(f"{count} programs, {rewritten} with a kernel, {failures} failed")
    sys.exit(bool(failures))
