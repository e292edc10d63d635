"""The paper's sampler."""

import dataclasses
from typing import Literal

import numpy as np

from diffusion_jax.process.gaussians import Variance, posterior, reverse_variances
from diffusion_jax.process.schedules import Batch, Schedule, at
from diffusion_jax.sampling.grids import Grid
from diffusion_jax.sampling.loop import Memory, Sampler, Step


@dataclasses.dataclass(frozen=True)
class Ancestral(Sampler):
    """x_{t−1} = μ̃_t(x_t, x̂_0) + σ_t z, with no noise at the last step. Algorithm 2."""

    variance: Variance | Literal["learned"] = "beta"
    grid: Grid = "even"

    @property
    def needs_variance(self) -> bool:
        return self.variance == "learned"

    def step(
        self, schedule: Schedule, t: Step, x: Batch, x0: Batch, z: Batch, memory: Memory
    ) -> tuple[Batch, Memory]:
        mean, _ = posterior(schedule, x0, x, t)
        fixed: Variance = "beta_tilde" if self.variance == "learned" else self.variance
        sigma = np.append(0.0, np.sqrt(reverse_variances(schedule, fixed)[1:]))
        return mean + at(sigma, t) * z, memory
