"""A multistep solver whose table was fitted to one model. `fitting/` makes them."""

import dataclasses

import numpy as np

from diffusion_jax.errors import InputError
from diffusion_jax.process.schedules import Schedule
from diffusion_jax.sampling.multistep import Coefficients, Multistep

MAX_FITTED_STEPS = 20  # by then a plain solver is as near as a fit can be measured


@dataclasses.dataclass(frozen=True, repr=False)
class Fitted(Multistep):
    """Step k denoises at `times[k]`, then combines x and every x̂_0 so far, the latest first."""

    times: tuple[float, ...]
    weights: tuple[tuple[float, ...], ...]  # row k has k + 2 entries

    def __post_init__(self) -> None:
        if not self.times or [len(row) for row in self.weights] != [*range(2, self.depth + 2)]:
            raise InputError("a fit needs a row of k + 2 weights for its kth time")
        if not np.isfinite(np.concatenate([self.times, *self.weights])).all():
            raise InputError("a fit's numbers must be finite")

    def __repr__(self) -> str:
        return f"Fitted({self.depth} steps)"

    @property
    def depth(self) -> int:
        return len(self.times)

    def levels(self, schedule: Schedule, steps: int | None) -> Schedule:
        if steps not in (None, self.depth):
            raise InputError(f"this sampler was fitted for {self.depth} steps, not {steps!r}")
        return schedule.through(np.array(self.times[::-1]))

    def coefficients(self, schedule: Schedule) -> Coefficients:
        table = np.array([np.pad(row, (0, self.depth + 1 - len(row))) for row in self.weights])
        return Coefficients(table[:, 0], np.zeros(self.depth), table[:, 1:])
