"""Where a sampler with few steps evaluates the network."""

from typing import Literal, get_args

import numpy as np

from diffusion_jax.errors import require_count, require_one_of
from diffusion_jax.process.schedules import Schedule

Grid = Literal["auto", "even", "quadratic", "log_snr", "karras"]

KARRAS_RHO = 7  # Karras et al. 2022, eq. 5
LEAST_HALF_LOG_SNR = -10  # the cosine schedule's. A zero terminal SNR needs no steps below it.


def on_grid(schedule: Schedule, grid: Grid, steps: int) -> Schedule:
    """The levels at which `steps` equal intervals begin. The last interval ends at the data."""
    require_one_of("grid", grid, get_args(Grid))
    steps = require_count("steps", steps, schedule.num_steps)
    share = np.arange(1, steps + 1) / steps
    ends = schedule.half_log_snr[[0, -1]].clip(LEAST_HALF_LOG_SNR)
    match grid:
        case "even":
            whole = np.round(np.arange(1, steps + 1) * schedule.num_steps / steps)
            return schedule.pick(whole.astype(int) - 1)
        case "auto":  # measured: few steps cannot spare any for low noise, and many should
            power = np.clip(1 + 0.4 * np.log2(steps / 5), 1, 2)
            return schedule.through(share**power * schedule.times[-1])
        case "quadratic":
            return schedule.through(share**2 * schedule.times[-1])
        case "log_snr":
            half_log_snr = np.interp(share, (0, 1), ends)
        case "karras":  # even in (noise / signal)^(1/ρ)
            half_log_snr = -KARRAS_RHO * np.log(
                np.interp(share, (0, 1), np.exp(-ends / KARRAS_RHO))
            )
    return schedule.through(np.append(schedule.times_of(half_log_snr[:-1]), schedule.times[-1]))
