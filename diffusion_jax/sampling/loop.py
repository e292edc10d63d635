"""The scan that runs every sampler."""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Int

from diffusion_jax.errors import InputError
from diffusion_jax.process.likelihood import log_excess
from diffusion_jax.process.schedules import Batch, Level, Schedule
from diffusion_jax.process.targets import Prediction
from diffusion_jax.randomness import Keys, example_keys, fold_each, normal_each
from diffusion_jax.sampling.grids import Grid, on_grid

Denoiser = Callable[[Batch, Level], Any]  # x_t at a noise level -> x̂_0, or a Prediction
Memory = Any  # a pytree of batch-first arrays that a sampler keeps between steps
Step = Int[Array, ""]  # counts a sampler's own levels, from the noisiest down to 0


class Sampler(abc.ABC):
    """A rule for one step towards the data. Subclasses are frozen dataclasses."""

    grid: Grid = "even"

    @property
    def reversible(self) -> bool:
        """Whether `step` draws no noise, and holds for rising levels too."""
        return False

    @property
    def needs_variance(self) -> bool:
        """Whether the denoiser must give a `Prediction`, whose variance then scales z."""
        return False

    def levels(self, schedule: Schedule, steps: int | None) -> Schedule:
        """The shorter chain that `step` is given, with a level for each network evaluation."""
        return on_grid(schedule, self.grid, schedule.num_steps if steps is None else steps)

    def init(self, x: Batch) -> Memory:
        return ()

    @abc.abstractmethod
    def step(
        self, schedule: Schedule, t: Step, x: Batch, x0: Batch, z: Batch, memory: Memory
    ) -> tuple[Batch, Memory]:
        """From x_t to x_{t−1}, given the denoiser's x̂_0 and fresh noise z ~ N(0, I)."""


class Trajectory(NamedTuple):
    x: Batch
    memory: Memory
    keys: Keys


def starting_noise(keys: Keys, shape: tuple[int, ...]) -> Batch:
    return normal_each(fold_each(keys, 0), shape)


@jax.jit(static_argnames=("count", "shape"))
def draw_noise(rng: Array, count: int, shape: tuple[int, ...]) -> Batch:
    """x_T for samples 0 to `count` − 1."""
    return starting_noise(example_keys(rng, jnp.arange(count)), shape)


def start(sampler: Sampler, keys: Keys, x: Batch) -> Trajectory:
    return Trajectory(x, sampler.init(x), keys)


def advance(
    denoiser: Denoiser,
    sampler: Sampler,
    schedule: Schedule,
    trajectory: Trajectory,
    timesteps: Int[Array, " steps"] | None = None,
) -> Trajectory:
    """Steps down through `timesteps`: by default the whole schedule, which ends at x_0.

    Under `grad` each step is computed again, so memory holds only one step's activations.
    """

    def step(now: Trajectory, t: Step) -> tuple[Trajectory, None]:
        x0 = denoiser(now.x, schedule.level(t, now.x))
        z = normal_each(fold_each(now.keys, t + 1), now.x.shape[1:])
        if isinstance(x0, Prediction):
            x0, mix = x0
            if sampler.needs_variance and schedule.num_steps > 1:  # the last step adds no noise
                z *= jnp.exp(log_excess(schedule, t, mix, z) / 2)
        elif sampler.needs_variance:
            raise InputError(
                "this sampler needs a model with diffusion.learned_variance, "
                "or its dj.denoiser(params, with_variance=True)"
            )
        return Trajectory(*sampler.step(schedule, t, now.x, x0, z, now.memory), now.keys), None

    if timesteps is None:
        timesteps = jnp.arange(schedule.num_steps)[::-1]
    return jax.lax.scan(jax.checkpoint(step, prevent_cse=False), trajectory, timesteps)[0]
