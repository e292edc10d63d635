"""Keeping x̂_0 within [−1, 1]."""

import dataclasses
import math

import jax.numpy as jnp

from diffusion_jax.errors import InputError
from diffusion_jax.process.schedules import Batch
from diffusion_jax.sampling.loop import Denoiser


@dataclasses.dataclass(frozen=True)
class Threshold:
    """Dynamic thresholding (Saharia et al. 2022): clip(x̂_0, −s, s) / s.

    s is each example's `quantile` of |x̂_0|, kept from 1 to `limit`. So a limit of 1 is the paper's
    plain clipping.
    """

    quantile: float = 0.995
    limit: float = math.inf

    def __post_init__(self) -> None:
        if not (0 < self.quantile <= 1 <= self.limit):
            raise InputError(f"{self} needs a quantile in (0, 1] and a limit of at least 1")

    def __call__(self, x0: Batch) -> Batch:
        if self.limit == 1:
            return jnp.clip(x0, -1, 1)
        axes = tuple(range(1, x0.ndim))
        s = jnp.quantile(jnp.abs(x0), self.quantile, axes, keepdims=True).clip(1, self.limit)
        return jnp.clip(x0, -s, s) / s


PLAIN = Threshold(limit=1)


def clipped(denoiser: Denoiser, threshold: Threshold | None = PLAIN) -> Denoiser:
    return denoiser if threshold is None else lambda x, level: threshold(denoiser(x, level))
