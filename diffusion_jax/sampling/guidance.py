"""Steering a denoiser with the caller's likelihood."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from diffusion_jax.process.schedules import Batch, Level
from diffusion_jax.sampling.loop import Denoiser

LogLikelihood = Callable[[Batch, Level], Float[Array, "*batch"]]  # of the observation, given x̂_0


def guided(denoiser: Denoiser, log_likelihood: LogLikelihood) -> Denoiser:
    """The denoiser given an observation y: x̂_0 + (σ² / α) ∇_x log p(y | x̂_0(x)).

    That is Bayes' rule on the score, with the likelihood taken at x̂_0 (Chung et al. 2023). Each
    evaluation also costs a gradient through the denoiser.
    """

    def denoise(x: Batch, level: Level) -> Batch:
        x0, pull_back = jax.vjp(lambda x: denoiser(x, level), x)
        (gradient,) = pull_back(jax.grad(lambda x0: jnp.sum(log_likelihood(x0, level)))(x0))
        return x0 + level.noise**2 / level.signal * gradient

    return denoise
