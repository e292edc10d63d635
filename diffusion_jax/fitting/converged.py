"""The converged solution of the probability-flow ODE, which a fit aims at."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import ArrayLike, Float

from diffusion_jax.model import Images, Params, denoiser
from diffusion_jax.process.schedules import Schedule
from diffusion_jax.sampling.plans import Plan
from diffusion_jax.sampling.recording import Recording
from diffusion_jax.sampling.unipc import UniPC
from diffusion_jax.scaling import Scaling

STEP_IN_HALF_LOG_SNR = 0.2  # 49 steps on the paper's schedule


class Paths(NamedTuple):
    """x and the unclipped x̂_0 at each level, from the noisiest to t = 0."""

    x: Float[np.ndarray, "batch levels *shape"]
    x0: Float[np.ndarray, "batch levels *shape"]


def fine_levels(schedule: Schedule, steps: int | None = None) -> Schedule:
    """Even in λ, with both ends."""
    first, last = schedule.half_log_snr[[0, -1]]
    steps = steps or math.ceil((first - last) / STEP_IN_HALF_LOG_SNR)
    return schedule.through(schedule.times_of(np.linspace(first, last, steps + 1)))


@jax.jit(static_argnames="levels")
def converged_paths(params: Params, noise: Images, levels: Schedule) -> Paths:
    plan = Plan(Recording(UniPC(order=3), levels.num_steps), levels)
    return Paths(*plan.run(denoiser(params), jax.random.key(0), noise).memory[:2])


def rmse(
    a: Float[ArrayLike, " batch *shape"],
    b: Float[ArrayLike, " batch *shape"],
    scaling: Scaling | None = None,
) -> Float[Array, " batch"]:
    """Of each pair of images in the model's space, as they would be saved: arrays unclipped."""
    most = math.inf if scaling else 1
    difference = jnp.clip(a, -most, most) - jnp.clip(b, -most, most)
    return jnp.sqrt(jnp.mean(difference.reshape(len(difference), -1) ** 2, axis=1))
