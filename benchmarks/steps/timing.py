"""Compiles and measures one whole train step."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax.experimental import serialize_executable

from benchmarks import harness, tracing

FIRST_STEPS = 3
_RUN_MS = 400  # About so long is each of the timed runs.


class Job(NamedTuple):
    """`state = create()`, and then `state, loss = step(state, batch)`."""

    create: Callable[[], Any]
    step: Callable[[Any, Any], tuple[Any, jax.Array]]
    batch: Any


class Compiled(NamedTuple):
    """A job whose state is a flat list, so that a process can load it without the model's package."""

    create: Any
    step: Any
    batch: Any
    peak_bytes: int

    @classmethod
    def of(cls, job: Job, options: dict[str, Any]) -> "Compiled":
        create = jax.jit(job.create)
        state = create.eval_shape()

        def step(leaves: list[jax.Array], batch: Any) -> tuple[list[jax.Array], jax.Array]:
            new, loss = job.step(jax.tree.unflatten(jax.tree.structure(state), leaves), batch)
            return jax.tree.leaves(new), loss

        compiled = jax.jit(step, donate_argnums=0).lower(jax.tree.leaves(state), job.batch).compile(options)
        memory = compiled.memory_analysis()
        assert memory is not None
        flat_create = jax.jit(lambda: jax.tree.leaves(create())).lower().compile(harness.UNTUNED)
        return cls(flat_create, compiled, job.batch, memory.argument_size_in_bytes + memory.temp_size_in_bytes)

    def serialized(self) -> "Compiled":
        return self._with_programs(serialize_executable.serialize)

    def loaded(self) -> "Compiled":
        load = functools.partial(serialize_executable.deserialize_and_load, execution_devices=jax.devices()[:1])
        return self._with_programs(lambda program: load(*program))

    def _with_programs(self, change: Callable[[Any], Any]) -> "Compiled":
        return self._replace(create=change(self.create), step=change(self.step))

    def measure(self, profile: bool = False) -> dict[str, Any]:
        state, batch = self.create(), jax.device_put(self.batch)

        def run() -> jax.Array:
            nonlocal state
            state, loss = self.step(state, batch)
            return loss

        losses = [round(float(run()), 4) for _ in range(FIRST_STEPS)]
        result = {"ms": harness.wall_ms(run, _RUN_MS), "peak_bytes": self.peak_bytes, "losses": losses}
        return result | (tracing.summary(tracing.record(run, 1), 1) if profile else {})
