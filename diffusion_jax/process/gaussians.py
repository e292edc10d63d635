"""The forward, posterior and reverse Gaussians of Ho et al. 2020, by their equation numbers.

These are the bare equations: nothing is clipped. A variance broadcasts against its mean.
"""

from typing import Literal, get_args

import numpy as np
from jax import Array
from jaxtyping import Float

from diffusion_jax.errors import require_one_of
from diffusion_jax.process.schedules import Batch, Schedule, Table, Timestep, at
from diffusion_jax.process.targets import to_x0

Variance = Literal["beta", "beta_tilde"]
Gaussian = tuple[Batch, Float[Array, "..."]]  # mean and variance


def q_step(schedule: Schedule, x_prev: Batch, t: Timestep, noise: Batch) -> Batch:
    """Draws from q(x_t | x_{t−1}) = N(√α_t x_{t−1}, β_t I). Eq. 2."""
    s = schedule.tables
    return _combine(t, np.sqrt(s.alpha), x_prev, np.sqrt(s.beta), noise)


def q_sample(schedule: Schedule, x0: Batch, t: Timestep, noise: Batch) -> Batch:
    """Draws from q(x_t | x_0) = N(√ᾱ_t x_0, (1 − ᾱ_t) I). Eq. 4."""
    level = schedule.level(t, x0, noise)
    return level.signal * x0 + level.noise * noise


def posterior(schedule: Schedule, x0: Batch, x_t: Batch, t: Timestep) -> Gaussian:
    """q(x_{t−1} | x_t, x_0) = N(μ̃_t, β̃_t I). Eqs. 6 and 7.

    μ̃_t = [√ᾱ_{t−1} β_t x_0 + √α_t (1 − ᾱ_{t−1}) x_t] / (1 − ᾱ_t)
    """
    s = schedule.tables
    from_x0 = np.sqrt(s.alpha_bar_prev) * s.beta / (1 - s.alpha_bar)
    from_x_t = np.sqrt(s.alpha) * (1 - s.alpha_bar_prev) / (1 - s.alpha_bar)
    return _combine(t, from_x0, x0, from_x_t, x_t), at(s.beta_tilde, t, x0, x_t)


def predict_x0(schedule: Schedule, x_t: Batch, t: Timestep, eps: Batch) -> Batch:
    """x_0 = (x_t − √(1 − ᾱ_t) ε) / √ᾱ_t. Eq. 15."""
    return to_x0("eps", schedule.level(t, x_t, eps), x_t, eps)


def reverse(
    schedule: Schedule, x_t: Batch, t: Timestep, eps: Batch, variance: Variance = "beta"
) -> Gaussian:
    """p(x_{t−1} | x_t) = N(μ_θ, σ_t² I), with μ_θ = (x_t − β_t ε / √(1 − ᾱ_t)) / √α_t. Eq. 11."""
    s = schedule.tables
    from_eps = -s.beta / np.sqrt((1 - s.alpha_bar) * s.alpha)
    mean = _combine(t, 1 / np.sqrt(s.alpha), x_t, from_eps, eps)
    return mean, at(reverse_variances(schedule, variance), t, mean)


def reverse_variances(schedule: Schedule, variance: Variance) -> Table:
    """σ_t² = β_t or β̃_t. Section 3.2."""
    require_one_of("variance", variance, get_args(Variance))
    return schedule.tables.beta if variance == "beta" else schedule.tables.beta_tilde


def _combine(t: Timestep, a: Table, x: Batch, b: Table, y: Batch) -> Batch:
    """a_t x + b_t y"""
    return at(a, t, x, y) * x + at(b, t, x, y) * y
