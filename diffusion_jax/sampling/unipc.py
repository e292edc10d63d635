"""UniPC (Zhao et al. 2023), predicting x_0, with B(h) = e^h − 1."""

import dataclasses

import numpy as np

from diffusion_jax.errors import require_count
from diffusion_jax.process.schedules import Schedule
from diffusion_jax.sampling.grids import Grid
from diffusion_jax.sampling.multistep import (
    Coefficients,
    Multistep,
    extrapolating,
    integral_weights,
    order_at,
)


@dataclasses.dataclass(frozen=True)
class UniPC(Multistep):
    """DPM-Solver++, but each evaluation also corrects the step that led to it.

    That costs no evaluation, and the error falls with the power `order` + 1 of the step.
    """

    order: int = 2
    grid: Grid = "auto"

    def __post_init__(self) -> None:
        require_count("order", self.order, 3)

    @property
    def reversible(self) -> bool:
        return True

    @property
    def depth(self) -> int:
        return self.order + 1

    def coefficients(self, schedule: Schedule) -> Coefficients:
        lam, steps = schedule.half_log_snr[::-1], schedule.num_steps
        signal = np.sqrt(schedule.tables.alpha_bar[::-1])
        predictor = extrapolating(schedule, self.order, self.depth)
        correction = np.zeros((steps, self.depth))  # the corrected x less the predicted one
        for i in range(1, steps):
            known = lam[i::-1][: order_at(i - 1, steps, self.order) + 1]
            correction[i, : len(known)] = signal[i] * integral_weights(known, lam[i - 1], lam[i])
            correction[i, 1:] -= predictor.x0[i - 1, :-1]
        return predictor._replace(x0=predictor.x0 + predictor.x[:, None] * correction)
