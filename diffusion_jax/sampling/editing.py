"""Solves that start from data. Like the samplers, they see only a denoiser."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float

from diffusion_jax.process.gaussians import q_sample
from diffusion_jax.process.schedules import Batch, Level, Schedule
from diffusion_jax.randomness import example_keys
from diffusion_jax.sampling import loop
from diffusion_jax.sampling.clipping import clipped
from diffusion_jax.sampling.plans import Plan
from diffusion_jax.sampling.resampling import Resampling


def renoised(denoiser: loop.Denoiser, plan: Plan, rng: Array, x0: Batch) -> Batch:
    """Noises x_0 to the plan's top level, and denoises it (Meng et al. 2022, SDEdit)."""
    x_t = q_sample(plan.levels, x0, plan.levels.num_steps - 1, _noise_like(x0, rng))
    return plan.run(denoiser, rng, x_t).x


def inpainted(
    denoiser: loop.Denoiser,
    plan: Plan,
    repeats: int,
    rng: Array,
    x0: Batch,
    unknown: Bool[Array, "..."],
) -> Batch:
    """Draws the `unknown` entries given the others, whose x̂_0 is always the true x_0."""

    def denoise(x: Batch, level: Level) -> Batch:
        return jnp.where(unknown, clipped(denoiser, plan.threshold)(x, level), x0)

    levels = plan.levels.pick(np.arange(plan.levels.num_steps).repeat(repeats))
    return Plan(Resampling(plan.sampler, repeats), levels).run(denoise, rng, _noise_like(x0, rng)).x


def inverted(denoiser: loop.Denoiser, plan: Plan, schedule: Schedule, x0: Batch) -> Batch:
    """The x at the plan's top level that its deterministic sampler would turn into x_0.

    A step's formula holds in either direction, so this is the same loop over the reversed chain. It
    takes x_0 for x at the `schedule`'s first level, and stops short of the step that would denoise.
    """
    chain = schedule.through(np.union1d(0.0, plan.levels.times)[::-1])
    unused_keys = example_keys(jax.random.key(0), jnp.arange(len(x0)))
    start = loop.start(plan.sampler, unused_keys, schedule.level(0, x0).signal * x0)
    return loop.advance(
        denoiser, plan.sampler, chain, start, jnp.arange(1, chain.num_steps)[::-1]
    ).x


def slerp(
    a: Batch, b: Batch, shares: Float[Array, " frames"]
) -> Float[Array, "frames batch *shape"]:
    """Along the arc from each a to its b, since a straight line would pass through weaker noise."""
    axes = tuple(range(1, a.ndim))
    ab, aa, bb = (jnp.sum(u * v, axes, keepdims=True) for u, v in ((a, b), (a, a), (b, b)))
    angle = jnp.arccos(jnp.clip(ab / jnp.sqrt(aa * bb), -1 + 1e-6, 1 - 1e-6))
    shares = shares.reshape(-1, *(1,) * a.ndim)
    return (jnp.sin((1 - shares) * angle) * a + jnp.sin(shares * angle) * b) / jnp.sin(angle)


def _noise_like(x: Batch, rng: Array) -> Batch:
    return loop.draw_noise(rng, len(x), x.shape[1:])
