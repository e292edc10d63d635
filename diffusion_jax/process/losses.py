"""Training objectives: each is a weight w_t on ‖ε − ε_θ‖², and a distribution over t."""

from collections.abc import Callable
from typing import Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from diffusion_jax.errors import require_one_of
from diffusion_jax.process.gaussians import Variance, q_sample
from diffusion_jax.process.likelihood import positive_variances
from diffusion_jax.process.schedules import Batch, Schedule, Table, Timestep, at

LossKind = Literal["simple", "kl", "v"]
Timesteps = Literal["uniform", "log_snr_normal"]
NoisePredictor = Callable[[Batch, Timestep], Batch]

# Of ½ log SNR under "log_snr_normal": EDM's distribution, widened and moved towards more noise.
HALF_LOG_SNR_MEAN, HALF_LOG_SNR_STD = 0.4, 1.4


def kl_weight(
    schedule: Schedule, t: Timestep, variance: Variance = "beta"
) -> Float[Array, "*batch"]:
    """w_t = β_t² / (2 σ_t² α_t (1 − ᾱ_t)), so that L_{t−1} = w_t ‖ε − ε_θ‖² + constant. Eq. 12."""
    return at(loss_weights(schedule, "kl", variance), t)


def loss_weights(schedule: Schedule, kind: LossKind, variance: Variance) -> Table:
    require_one_of("loss", kind, get_args(LossKind))
    s = schedule.tables
    match kind:
        case "simple":  # eq. 14
            return np.ones_like(s.beta)
        case "kl":  # eq. 12
            sigma_squared = positive_variances(schedule, variance)
            return s.beta**2 / (2 * sigma_squared * s.alpha * (1 - s.alpha_bar))
        case "v":  # ‖v − v_θ‖² = ‖ε − ε_θ‖² / ᾱ_t
            return 1 / s.alpha_bar


def denoising_loss(
    predict_noise: NoisePredictor,
    schedule: Schedule,
    weights: Table,
    x0: Batch,
    t: Timestep,
    noise: Batch,
) -> Float[Array, ""]:
    """The mean of w_t (ε − ε_θ(√ᾱ_t x_0 + √(1 − ᾱ_t) ε, t))². Algorithm 1."""
    x_t = q_sample(schedule, x0, t, noise)
    return jnp.mean(at(weights, t, x_t) * (noise - predict_noise(x_t, t)) ** 2)


def draw_timestep(schedule: Schedule, distribution: Timesteps, key: Array) -> Int[Array, ""]:
    match distribution:
        case "uniform":
            return jax.random.randint(key, (), 0, schedule.num_steps)
        case "log_snr_normal":
            drawn = HALF_LOG_SNR_MEAN + HALF_LOG_SNR_STD * jax.random.normal(key)
            return jnp.argmin(jnp.abs(drawn - schedule.half_log_snr))
