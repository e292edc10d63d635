"""Keeping x̂_0 within the data's range: [−1, 1] for images."""

import dataclasses
import math

import jax.numpy as jnp
import numpy as np

from diffusion_jax.errors import InputError
from diffusion_jax.process.schedules import Batch, Level
from diffusion_jax.process.targets import Prediction
from diffusion_jax.sampling.loop import Denoiser

Bounds = tuple[tuple[float, ...], tuple[float, ...]]  # lows and highs: one, or one a channel
UNIT_BOUNDS: Bounds = (-1.0,), (1.0,)


@dataclasses.dataclass(frozen=True)
class Threshold:
    """Dynamic thresholding (Saharia et al. 2022): clip(x̂_0, −s, s) / s.

    s is each example's `quantile` of |x̂_0|, kept from 1 to `limit`. So a limit of 1 is the paper's
    plain clipping. Other `bounds` are mapped to [−1, 1] and back.
    """

    quantile: float = 0.995
    limit: float = math.inf
    bounds: Bounds = dataclasses.field(default=UNIT_BOUNDS, repr=False)

    def __post_init__(self) -> None:
        if not (0 < self.quantile <= 1 <= self.limit):
            raise InputError(f"{self} needs a quantile in (0, 1] and a limit of at least 1")

    def __call__(self, x0: Batch) -> Batch:
        low, high = np.array(self.bounds, x0.dtype)
        if self.limit == 1:
            return jnp.clip(x0, low, high)
        centre, radius = (high + low) / 2, (high - low) / 2
        unit, axes = (x0 - centre) / np.where(radius, radius, 1), tuple(range(1, x0.ndim))
        s = jnp.quantile(jnp.abs(unit), self.quantile, axes, keepdims=True).clip(1, self.limit)
        return centre + radius * jnp.clip(unit, -s, s) / s


PLAIN = Threshold(limit=1)


def clipped(denoiser: Denoiser, threshold: Threshold | None = PLAIN) -> Denoiser:
    if threshold is None:
        return denoiser

    def denoise(x: Batch, level: Level) -> Batch | Prediction:
        given = denoiser(x, level)
        return (
            given._replace(x0=threshold(given.x0))
            if isinstance(given, Prediction)
            else threshold(given)
        )

    return denoise
