"""The scan that runs every sampler."""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Int

from diffusion_jax.process.schedules import Batch, Level, Schedule
from diffusion_jax.randomness import Keys, fold_each, normal_each

Denoiser = Callable[[Batch, Level], Batch]  # x_t at a noise level -> x̂_0
Memory = Any  # a pytree of batch-first arrays that a sampler keeps between steps


class Sampler(abc.ABC):
    """A rule for one step towards the data. Subclasses are frozen dataclasses."""

    def init(self, x: Batch) -> Memory:
        return ()

    @abc.abstractmethod
    def step(
        self, schedule: Schedule, t: Int[Array, ""], x: Batch, x0: Batch, z: Batch, memory: Memory
    ) -> tuple[Batch, Memory]:
        """From x_t to x_{t−1}, given the denoiser's x̂_0 and fresh noise z ~ N(0, I)."""


class Trajectory(NamedTuple):
    x: Batch
    memory: Memory
    keys: Keys


def start(
    sampler: Sampler, keys: Keys, shape: tuple[int, ...], noise: Batch | None = None
) -> Trajectory:
    """x_T ~ N(0, I), unless the caller brings it."""
    x = normal_each(fold_each(keys, 0), shape) if noise is None else noise
    return Trajectory(x, sampler.init(x), keys)


def advance(
    denoiser: Denoiser,
    sampler: Sampler,
    schedule: Schedule,
    trajectory: Trajectory,
    timesteps: Int[Array, " steps"] | None = None,
) -> Trajectory:
    """Steps down through `timesteps`: by default the whole schedule, which ends at x_0."""

    def step(now: Trajectory, t: Int[Array, ""]) -> tuple[Trajectory, None]:
        x0 = denoiser(now.x, schedule.level(t, now.x))
        z = normal_each(fold_each(now.keys, t + 1), now.x.shape[1:])
        return Trajectory(*sampler.step(schedule, t, now.x, x0, z, now.memory), now.keys), None

    if timesteps is None:
        timesteps = jnp.arange(schedule.num_steps)[::-1]
    return jax.lax.scan(step, trajectory, timesteps)[0]


def clipped(denoiser: Denoiser) -> Denoiser:
    """Keeps x̂_0 within [−1, 1], as the paper's code does."""
    return lambda x, level: jnp.clip(denoiser(x, level), -1, 1)
