"""Multistep DPM-Solver++ (Lu et al. 2022)."""

import dataclasses

from diffusion_jax.errors import require_count
from diffusion_jax.process.schedules import Schedule
from diffusion_jax.sampling.grids import Grid
from diffusion_jax.sampling.multistep import Coefficients, Multistep, extrapolating


@dataclasses.dataclass(frozen=True)
class DPMSolver(Multistep):
    """Order 1 is DDIM, or with `stochastic` the ancestral sampler with β̃."""

    order: int = 2
    stochastic: bool = False
    grid: Grid = "auto"

    def __post_init__(self) -> None:
        require_count("order", self.order, 3)

    @property
    def reversible(self) -> bool:
        return not self.stochastic

    @property
    def depth(self) -> int:
        return self.order

    def coefficients(self, schedule: Schedule) -> Coefficients:
        return extrapolating(schedule, self.order, self.depth, rate=2 if self.stochastic else 1)
