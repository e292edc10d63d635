"""Denoisers that are exact, for data whose distribution is known."""

import jax
import jax.numpy as jnp
import numpy as np


def mixture_denoiser(weights, means, std):
    """E[x_0 | x_t] for scalars drawn from a mixture of Gaussians."""

    def denoise(x, level):
        variance = (level.signal * std) ** 2 + level.noise**2
        offsets = x - level.signal * jnp.array(means)[:, None]
        shares = jax.nn.softmax(jnp.log(jnp.array(weights))[:, None] - offsets**2 / 2 / variance, 0)
        each = jnp.array(means)[:, None] + level.signal * std**2 / variance * offsets
        return (shares * each).sum(0)

    return denoise


def gaussian_denoiser(covariance):
    """E[x_0 | x_t] for vectors drawn from N(0, covariance)."""
    powers, axes = np.linalg.eigh(covariance)

    def denoise(x, level):
        gains = level.signal * powers / (level.signal**2 * powers + level.noise**2)
        return (x @ axes * gains) @ axes.T

    return denoise
