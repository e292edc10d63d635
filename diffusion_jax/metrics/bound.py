"""A model's variational bound on images, in bits for each dimension."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from diffusion_jax.errors import InputError
from diffusion_jax.labels import GivenLabels, Labels, class_numbers
from diffusion_jax.model import GivenImages, Images, Params, check_shape, denoiser
from diffusion_jax.process.gaussians import q_sample
from diffusion_jax.process.likelihood import bound_term, prior_term
from diffusion_jax.process.schedules import Schedule
from diffusion_jax.process.targets import Prediction
from diffusion_jax.randomness import Keys, example_keys, fold_each, normal_each
from diffusion_jax.sampling.clipping import PLAIN, clipped
from diffusion_jax.units import to_bytes, to_model_space


class Bound(NamedTuple):
    prior: Float[Array, " batch"]  # L_T
    steps: Float[Array, "batch steps"]  # the decoder's L_0, then each L_{t−1}

    @property
    def total(self) -> Float[Array, " batch"]:
        return self.prior + self.steps.sum(-1)


def bits_per_dim(
    params: Params, rng: Array, images: GivenImages, *, labels: GivenLabels | None = None
) -> Bound:
    """The paper's bound on −log₂ p(image), per dimension, with one draw of noise at every t.

    `images` are uint8, or floats in [0, 1], which are rounded to 256 levels.
    """
    if params.spec.scaling:
        raise InputError("bits per dimension need 8-bit images, and this model is of arrays")
    check_shape(params.spec, "images", images)
    x0, schedule = to_model_space(None, to_bytes(images)), params.spec.schedule
    keys, numbers = (
        example_keys(rng, jnp.arange(len(x0))),
        class_numbers(params.spec, labels, len(x0)),
    )
    steps = step_bits(params, keys, x0, jnp.arange(schedule.num_steps), numbers)
    return Bound(prior_bits(schedule, x0), steps)


def prior_bits(schedule: Schedule, x0: Images) -> Float[Array, " batch"]:
    return _mean_bits(prior_term(schedule, x0))


@jax.jit
def step_bits(
    params: Params,
    keys: Keys,
    x0: Images,
    timesteps: Int[Array, " steps"],
    labels: Labels | None = None,
) -> Float[Array, "batch steps"]:
    schedule, sampling = params.spec.schedule, params.spec.sampling
    denoise = clipped(
        denoiser(params, labels, with_variance=True), PLAIN if sampling.clip else None
    )

    def at_step(t: Int[Array, ""]) -> Float[Array, " batch"]:
        x_t = q_sample(schedule, x0, t, normal_each(fold_each(keys, t), x0.shape[1:]))
        given = denoise(x_t, schedule.level(t, x_t))
        x0_hat, variance = given if isinstance(given, Prediction) else (given, sampling.variance)
        return _mean_bits(bound_term(schedule, x0, t, x0_hat, variance))

    return jax.lax.map(at_step, timesteps).T


def _mean_bits(nats: Images) -> Float[Array, " batch"]:
    return nats.mean((1, 2, 3)) / math.log(2)
