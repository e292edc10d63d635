"""The variational bound, L_T + Σ L_{t−1} + L_0, in nats for each dimension. Eq. 5."""

import jax.numpy as jnp
import numpy as np
from jax.scipy.special import log_ndtr

from diffusion_jax.process.gaussians import Variance, posterior, predict_x0, reverse_variances
from diffusion_jax.process.schedules import Batch, Schedule, Table, Timestep, at

HALF_BIN = 1 / 255  # of 256 levels from −1 to 1


def prior_term(schedule: Schedule, x0: Batch) -> Batch:
    """L_T = KL(q(x_T | x_0) ‖ N(0, I))."""
    alpha_bar = schedule.signal_powers[-1]
    return (alpha_bar * x0**2 - float(alpha_bar + np.log1p(-alpha_bar))) / 2


def kl_term(
    schedule: Schedule, x0: Batch, x_t: Batch, t: Timestep, eps: Batch, variance: Variance = "beta"
) -> Batch:
    """L_{t−1} = KL(q(x_{t−1} | x_t, x_0) ‖ p(x_{t−1} | x_t)), in nats per dimension. Eqs. 5 and 8.

    `eps` is the network's prediction.
    """
    x0, x_t, eps = jnp.broadcast_arrays(x0, x_t, eps)
    return _kl(schedule, x0, t, predict_x0(schedule, x_t, t, eps), variance)


def decoder_term(x0: Batch, mean: Batch, variance: Batch) -> Batch:
    """L_0 = −log of the Gaussian's mass in x_0's bin. The outer two reach to infinity. Eq. 13."""
    above = x0 > mean
    # Mirrored into the lower tail, where the logarithm of the mass keeps its digits.
    offset, outward = -jnp.abs(x0 - mean), jnp.where(above, x0, -x0)
    near, far = (log_ndtr((offset + side * HALF_BIN) / jnp.sqrt(variance)) for side in (1, -1))
    near = jnp.where(outward < HALF_BIN - 1, 0, near)
    return -near - jnp.where(outward > 1 - HALF_BIN, 0, jnp.log(-jnp.expm1(far - near)))


def bound_term(
    schedule: Schedule,
    x0: Batch,
    t: Timestep,
    x0_hat: Batch,
    variance: Variance | Batch,
    pixels: bool = True,
) -> Batch:
    """The KL term, or at t = 0 the decoder's, about x̂_0. `variance` may be a learned mix."""
    kl = _kl(schedule, x0, t, x0_hat, variance)
    if not pixels:  # other values have no bins
        return kl
    least = at(positive_variances(schedule, "beta_tilde"), t, x0)
    decoding = at(np.arange(schedule.num_steps, dtype=float), t, x0) == 0
    mean = jnp.where(decoding, x0_hat, x0)  # elsewhere a far x̂_0 would make the gradient NaN
    decoded = decoder_term(x0, mean, least * jnp.exp(log_excess(schedule, t, variance, x0)))
    return jnp.where(decoding, decoded, kl)


def log_excess(schedule: Schedule, t: Timestep, variance: Variance | Batch, like: Batch) -> Batch:
    """log(σ_t² / β̃_t)"""
    least = positive_variances(schedule, "beta_tilde")
    if isinstance(variance, str):
        return at(np.log(positive_variances(schedule, variance) / least), t, like)
    return variance * at(np.log(schedule.tables.beta / least), t, like)


def _kl(
    schedule: Schedule, x0: Batch, t: Timestep, x0_hat: Batch, variance: Variance | Batch
) -> Batch:
    """Both means are the posterior's, which is linear: they differ by its mean for x_0 − x̂_0."""
    apart, _ = posterior(schedule, x0 - x0_hat, jnp.zeros_like(x0), t)
    excess = log_excess(schedule, t, variance, x0)
    squares = apart**2 / at(positive_variances(schedule, "beta_tilde"), t, x0)
    return (excess + jnp.expm1(-excess) + squares * jnp.exp(-excess)) / 2


def positive_variances(schedule: Schedule, variance: Variance) -> Table:
    """β̃ is 0 at the first step. There the paper's code takes the second step's β̃, for either σ²."""
    return np.append(schedule.tables.beta_tilde[1], reverse_variances(schedule, variance)[1:])
