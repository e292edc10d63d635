"""A solver as a vector of unknowns: each step's λ, then each step's row of weights.

Row k makes the next x from the starting noise and the k + 1 evaluations so far. The weights alone
settle how noisy each x is, so λ is only what the network is told, and may differ from the truth.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from jaxtyping import Float64

from diffusion_jax.process.schedules import Schedule
from diffusion_jax.sampling.fitted import Fitted

Unknowns = Float64[np.ndarray, " unknowns"]


def steps_of(unknowns: Unknowns) -> int:
    return (math.isqrt(25 + 8 * len(unknowns)) - 5) // 2  # there are n + n (n + 3) / 2


def unroll(unknowns: Any, denoise: Callable[[Any, Any], Any], noise: Any) -> Any:
    """The solver's result, for NumPy or JAX arrays. `denoise` takes x and λ.

    It is not a scan, since on a CPU XLA differentiates convolutions much more slowly inside one.
    """
    x, terms = noise, [noise]
    for k, row in enumerate(_rows(unknowns)):
        terms.append(denoise(x, unknowns[k]))
        x = sum(weight * term for weight, term in zip(row, terms, strict=True))
    return x


def to_sampler(unknowns: Unknowns, schedule: Schedule) -> Fitted:
    """A sampler's step has the latest x in place of the starting noise, which is part of x."""
    before, weights = np.ones(1), []
    for row in _rows(unknowns):
        of_x = row[0] / before[0]
        of_x0 = row[1:] - of_x * np.append(before[1:], 0)
        weights.append((float(of_x), *of_x0[::-1].tolist()))
        before = row
    times = schedule.times_of(unknowns[: len(weights)])
    return Fitted(tuple(times.tolist()), tuple(weights))


def from_sampler(fitted: Fitted, schedule: Schedule) -> Unknowns:
    rows = [np.ones(1)]
    for of_x, *of_x0 in fitted.weights:
        rows.append(of_x * np.append(rows[-1], 0) + np.append(0, of_x0[::-1]))
    half_log_snr = np.interp(fitted.times, schedule.times, schedule.half_log_snr)
    return np.concatenate([half_log_snr, *rows[1:]])


def _rows(unknowns: Any) -> list[Any]:
    steps = steps_of(unknowns)
    starts = [steps + k * (k + 3) // 2 for k in range(steps)]
    return [unknowns[start : start + k + 2] for k, start in enumerate(starts)]
