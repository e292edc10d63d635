"""Deterministic DDIM (Song, Meng and Ermon 2021, eq. 12 with σ = 0)."""

import dataclasses

import numpy as np
from jax import Array
from jaxtyping import Int

from diffusion_jax.process.schedules import Batch, Schedule, at
from diffusion_jax.sampling.loop import Memory, Sampler


@dataclasses.dataclass(frozen=True)
class DDIM(Sampler):
    """x_{t−1} = √ᾱ_{t−1} x̂_0 + √(1 − ᾱ_{t−1}) ε, with the ε that x̂_0 implies after any clipping."""

    def step(
        self, schedule: Schedule, t: Int[Array, ""], x: Batch, x0: Batch, z: Batch, memory: Memory
    ) -> tuple[Batch, Memory]:
        level, alpha_bar_prev = schedule.level(t, x), schedule.tables.alpha_bar_prev
        eps = (x - level.signal * x0) / level.noise
        return at(np.sqrt(alpha_bar_prev), t) * x0 + at(
            np.sqrt(1 - alpha_bar_prev), t
        ) * eps, memory
