"""A sampler with its levels and clipping settled, and solving from any denoiser."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Int

from diffusion_jax.errors import InputError, require_one_of
from diffusion_jax.process.schedules import Batch, Level, Schedule
from diffusion_jax.process.targets import Prediction
from diffusion_jax.randomness import example_keys
from diffusion_jax.sampling import loop
from diffusion_jax.sampling.ancestral import Ancestral
from diffusion_jax.sampling.clipping import PLAIN, Threshold, clipped
from diffusion_jax.sampling.ddim import DDIM
from diffusion_jax.sampling.dpm_solver import DPMSolver
from diffusion_jax.sampling.fitted import Fitted
from diffusion_jax.sampling.unipc import UniPC

SamplerName = Literal["ancestral", "ddim", "dpm_solver", "unipc"]
Clip = bool | Threshold

SAMPLERS: dict[str, Callable[..., loop.Sampler]] = {
    "ancestral": Ancestral,
    "ddim": DDIM,
    "dpm_solver": DPMSolver,
    "unipc": UniPC,
}


class Plan(NamedTuple):
    """All that is static about a solve. It is hashable, so equal plans share a compiled program."""

    sampler: loop.Sampler
    levels: Schedule
    threshold: Threshold | None = None

    def advance(
        self,
        denoiser: loop.Denoiser,
        trajectory: loop.Trajectory,
        timesteps: Int[Array, " steps"] | None = None,
    ) -> loop.Trajectory:
        denoiser = clipped(denoiser, self.threshold)
        return loop.advance(denoiser, self.sampler, self.levels, trajectory, timesteps)

    def run(self, denoiser: loop.Denoiser, rng: Array, x: Batch) -> loop.Trajectory:
        """From x at the noisiest level to the data. `rng` is for a stochastic sampler's noise."""
        keys = example_keys(rng, jnp.arange(len(x)))
        return self.advance(denoiser, loop.start(self.sampler, keys, x))


def make_plan(schedule: Schedule, sampler: loop.Sampler, steps: int | None, clip: Clip) -> Plan:
    if not isinstance(clip, Clip):
        raise InputError(f"clip must be True, False or a Threshold, not {clip!r}")
    if clip and isinstance(sampler, Fitted):
        raise InputError("the fitted sampler cannot clip: it was fitted to unclipped predictions")
    threshold = clip if isinstance(clip, Threshold) else PLAIN if clip else None
    return Plan(sampler, sampler.levels(schedule, steps), threshold)


def solve(
    denoiser: loop.Denoiser,
    schedule: Schedule,
    rng: Array,
    noise: Batch,
    *,
    sampler: str | loop.Sampler = "unipc",
    steps: int | None = None,
    clip: Clip = False,
) -> Batch:
    """Runs a sampler from `noise`, x_T, to x_0, in the denoiser's own space and for any shape.

    Like `lax.scan`, it traces `denoiser` at each call: put it under your own `jit` to reuse it.
    """
    if not isinstance(sampler, loop.Sampler):
        require_one_of("sampler", sampler, SAMPLERS)
        sampler = SAMPLERS[sampler]()
    noise = jnp.asarray(noise)
    if not noise.ndim or not jnp.issubdtype(noise.dtype, jnp.floating):
        raise InputError(f"noise must be a batch of floats, not {jax.typeof(noise)}")

    def checked(x: Batch, level: Level) -> Batch | Prediction:
        given = denoiser(x, level)
        x0 = given.x0 if isinstance(given, Prediction) else given
        if jnp.shape(x0) != x.shape:
            raise InputError(f"the denoiser gave shape {jnp.shape(x0)} for noise of {x.shape}")
        return jax.tree.map(lambda part: part.astype(x.dtype), given)

    noise = noise.astype(jnp.promote_types(noise.dtype, jnp.float32))
    return make_plan(schedule, sampler, steps, clip).run(checked, rng, noise).x
