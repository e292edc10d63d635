"""Lingering at each level, as RePaint does (Lugmayr et al. 2022)."""

import dataclasses

import jax
import jax.numpy as jnp

from diffusion_jax.process.gaussians import posterior, q_step
from diffusion_jax.process.schedules import Batch, Schedule
from diffusion_jax.sampling.loop import Memory, Sampler, Step


@dataclasses.dataclass(frozen=True)
class Resampling(Sampler):
    """At each level, steps down and up again `repeats` − 1 times before `sampler` moves on.

    One pass leaves an inpainted region at odds with the rest; these let the two settle together.
    Its schedule holds each level `repeats` times.
    """

    sampler: Sampler
    repeats: int

    def init(self, x: Batch) -> Memory:
        return self.sampler.init(x), jnp.zeros_like(x)

    def step(
        self, schedule: Schedule, t: Step, x: Batch, x0: Batch, z: Batch, memory: Memory
    ) -> tuple[Batch, Memory]:
        levels, (inner, last_z) = schedule.pick(range(0, schedule.num_steps, self.repeats)), memory
        t, repeats_left = jnp.divmod(t, self.repeats)
        # Down and up is a Langevin step of size β. Sharing each z between two of them keeps a
        # Gaussian's variance exact (Leimkuhler and Matthews 2013); RePaint's noise shrinks it.
        down, _ = posterior(levels, x0, x, t)
        stayed = q_step(levels, down, t, (last_z + z) / 2**0.5), (inner, z)
        x, inner = self.sampler.step(levels, t, x, x0, z, inner)
        return jax.tree.map(
            lambda a, b: jnp.where(repeats_left, a, b), stayed, (x, (inner, last_z))
        )
