"""Training objectives: each is a weight w_t on ‖ε − ε_θ‖², and a distribution over t."""

import dataclasses
from typing import Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from diffusion_jax.errors import require_one_of
from diffusion_jax.process.gaussians import Variance
from diffusion_jax.process.likelihood import bound_term, positive_variances
from diffusion_jax.process.schedules import Batch, Schedule, Table, Timestep, at
from diffusion_jax.process.targets import Prediction, Target, error_gains, target_of

LossKind = Literal["simple", "kl", "v", "min_snr", "edm"]
Timesteps = Literal["uniform", "stratified", "log_snr_normal"]

MAX_SNR = 5  # Min-SNR's γ
DATA_STD = 0.5  # EDM's, for images in [−1, 1]
HYBRID_WEIGHT = 0.001


@dataclasses.dataclass(frozen=True)
class Objective:
    loss: LossKind = "simple"
    timesteps: Timesteps = "uniform"
    # Of ½ log SNR under "log_snr_normal": EDM's distribution, widened and moved towards more noise.
    half_log_snr: tuple[float, float] = (0.4, 1.4)


def kl_weight(
    schedule: Schedule, t: Timestep, variance: Variance = "beta"
) -> Float[Array, "*batch"]:
    """w_t = β_t² / (2 σ_t² α_t (1 − ᾱ_t)), so that L_{t−1} = w_t ‖ε − ε_θ‖² + constant. Eq. 12."""
    return at(loss_weights(schedule, "kl", variance), t)


def loss_weights(schedule: Schedule, kind: LossKind, variance: Variance) -> Table:
    require_one_of("loss", kind, get_args(LossKind))
    s = schedule.tables
    snr = s.alpha_bar / (1 - s.alpha_bar)
    match kind:
        case "simple":  # eq. 14
            return np.ones_like(s.beta)
        case "kl":  # eq. 12
            sigma_squared = positive_variances(schedule, variance)
            return s.beta**2 / (2 * sigma_squared * s.alpha * (1 - s.alpha_bar))
        case "v":  # ‖v − v_θ‖² = ‖ε − ε_θ‖² / ᾱ_t
            return 1 / s.alpha_bar
        case "min_snr":  # Hang et al. 2023: min(SNR, γ) on the error of x_0
            return np.minimum(1, MAX_SNR / snr)
        case "edm":  # Karras et al. 2022: (σ² + σ_data²) / (σ σ_data)² on the error of x_0
            return 1 + 1 / (snr * DATA_STD**2)


def denoising_loss(
    schedule: Schedule,
    target: Target,
    weights: Table,
    x0: Batch,
    t: Timestep,
    noise: Batch,
    output: Batch,
) -> Float[Array, ""]:
    """The mean of w_t (ε − ε_θ(√ᾱ_t x_0 + √(1 − ᾱ_t) ε, t))². Algorithm 1.

    The error is taken in the network's own `output`: with little signal, that of ε is all rounding.
    """
    error = target_of(target, schedule.level(t, x0), x0, noise) - output
    return jnp.mean(at(weights * error_gains(target, schedule), t, x0) * error**2)


def variance_loss(
    schedule: Schedule, x0: Batch, t: Timestep, prediction: Prediction, pixels: bool
) -> Float[Array, ""]:
    """λ L_vlb in bits, which trains only the variance (Nichol and Dhariwal 2021, eq. 16)."""
    x0_hat = jax.lax.stop_gradient(prediction.x0)
    nats = bound_term(schedule, x0, t, x0_hat, prediction.mix, pixels)
    return HYBRID_WEIGHT * schedule.num_steps * nats.mean() / np.log(2)


def draw_timestep(
    schedule: Schedule, objective: Objective, key: Array, place: Int[Array, ""], count: int
) -> Int[Array, ""]:
    """For the example at this `place` in a batch of `count`."""
    match objective.timesteps:
        case "uniform":
            return jax.random.randint(key, (), 0, schedule.num_steps)
        case "stratified":  # one from each of `count` equal stretches
            share = (place + jax.random.uniform(key)) / count
            return (share * schedule.num_steps).astype(int).clip(max=schedule.num_steps - 1)
        case "log_snr_normal":
            mean, std = objective.half_log_snr
            return jnp.argmin(jnp.abs(mean + std * jax.random.normal(key) - schedule.half_log_snr))
