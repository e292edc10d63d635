"""Keeping what a sampler saw on its way."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from diffusion_jax.process.schedules import Batch, Schedule
from diffusion_jax.sampling.loop import Memory, Sampler, Step


class Record(NamedTuple):
    x: Float[Array, "batch frames *shape"]
    x0: Float[Array, "batch frames *shape"]
    memory: Memory


@dataclasses.dataclass(frozen=True)
class Recording(Sampler):
    """`sampler`, with a memory that holds x_t and x̂_0 at evenly spread steps, up to the last."""

    sampler: Sampler
    frames: int

    @property
    def needs_variance(self) -> bool:
        return self.sampler.needs_variance

    def init(self, x: Batch) -> Record:
        blank = jnp.zeros((len(x), self.frames, *x.shape[1:]), x.dtype)
        return Record(blank, blank, self.sampler.init(x))

    def step(
        self, schedule: Schedule, t: Step, x: Batch, x0: Batch, z: Batch, memory: Record
    ) -> tuple[Batch, Record]:
        # A frame is written at every step of its stretch, and the last one stays.
        steps = schedule.num_steps
        frame = jnp.asarray(np.arange(steps)[::-1] * self.frames // steps)[t]
        x_next, inner = self.sampler.step(schedule, t, x, x0, z, memory.memory)
        return x_next, Record(memory.x.at[:, frame].set(x), memory.x0.at[:, frame].set(x0), inner)
