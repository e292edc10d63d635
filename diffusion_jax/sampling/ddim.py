"""DDIM (Song, Meng and Ermon 2021, eqs. 12 and 16)."""

import dataclasses

import numpy as np

from diffusion_jax.errors import InputError
from diffusion_jax.process.schedules import Batch, Schedule, at
from diffusion_jax.sampling.grids import Grid
from diffusion_jax.sampling.loop import Memory, Sampler, Step


@dataclasses.dataclass(frozen=True)
class DDIM(Sampler):
    """x_{t−1} = √ᾱ_{t−1} x̂_0 + √(1 − ᾱ_{t−1} − σ_t²) ε + σ_t z, with σ_t² = η² β̃_t.

    ε is the one that x̂_0 implies after any clipping.
    """

    eta: float = 0.0
    grid: Grid = "even"

    def __post_init__(self) -> None:
        if not 0 <= self.eta <= 1:
            raise InputError(f"eta must lie from 0 to 1, not {self.eta!r}")

    @property
    def reversible(self) -> bool:
        return self.eta == 0

    def step(
        self, schedule: Schedule, t: Step, x: Batch, x0: Batch, z: Batch, memory: Memory
    ) -> tuple[Batch, Memory]:
        level, alpha_bar_prev = schedule.level(t, x), schedule.tables.alpha_bar_prev
        fresh = self.eta**2 * schedule.tables.beta_tilde
        kept = np.maximum(1 - alpha_bar_prev - fresh, 0)
        eps = (x - level.signal * x0) / level.noise
        signal, old, new = (at(np.sqrt(power), t) for power in (alpha_bar_prev, kept, fresh))
        return signal * x0 + old * eps + new * z, memory
