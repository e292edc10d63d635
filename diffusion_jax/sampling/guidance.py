"""Steering a denoiser with the caller's likelihood."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from diffusion_jax.process.schedules import LEAST_USEFUL_ALPHA_BAR, Batch, Level
from diffusion_jax.process.targets import Prediction
from diffusion_jax.sampling.loop import Denoiser

LogLikelihood = Callable[[Batch, Level], Float[Array, "*batch"]]  # of the observation, given x̂_0


def guided(denoiser: Denoiser, log_likelihood: LogLikelihood) -> Denoiser:
    """The denoiser given an observation y: x̂_0 + (σ² / α) ∇_x log p(y | x̂_0(x)).

    That is Bayes' rule on the score, with the likelihood taken at x̂_0 (Chung et al. 2023). Each
    evaluation also costs a gradient through the denoiser.
    """

    def denoise(x: Batch, level: Level) -> Batch | Prediction:
        def with_mix(x: Batch) -> tuple[Batch, Batch | None]:
            given = denoiser(x, level)
            return (given.x0, given.mix) if isinstance(given, Prediction) else (given, None)

        x0, pull_back, mix = jax.vjp(with_mix, x, has_aux=True)
        (gradient,) = pull_back(jax.grad(lambda x0: jnp.sum(log_likelihood(x0, level)))(x0))
        # With almost no signal, 1 / α would only magnify the network's error.
        useful = level.signal**2 >= LEAST_USEFUL_ALPHA_BAR
        x0 += jnp.where(useful, level.noise**2 / level.signal, 0) * gradient
        return x0 if mix is None else Prediction(x0, mix)

    return denoise
