"""`Spec`: all that a model is, apart from its weights."""

import dataclasses
import functools
from typing import Literal, get_args

from diffusion_jax.errors import InputError, require_one_of
from diffusion_jax.networks.unet import Architecture
from diffusion_jax.process.gaussians import Variance
from diffusion_jax.process.schedules import Schedule, cosine_schedule, linear_schedule
from diffusion_jax.process.targets import Target
from diffusion_jax.sampling.ancestral import Ancestral
from diffusion_jax.sampling.ddim import DDIM
from diffusion_jax.sampling.loop import Sampler

SamplerName = Literal["ancestral", "ddim"]

# Sampling starts from N(0, I), which is wrong if x_T still holds more of the signal than this.
MAX_FINAL_ALPHA_BAR = 0.01


@dataclasses.dataclass(frozen=True)
class Diffusion:
    schedule: Literal["linear", "cosine"] = "linear"
    steps: int = 1000  # T
    beta_start: float = 1e-4  # of the linear schedule
    beta_end: float = 0.02
    prediction: Target = "eps"

    def __post_init__(self) -> None:
        final = self.build().signal_powers[-1]
        if final > MAX_FINAL_ALPHA_BAR:
            raise InputError(
                f"this schedule never reaches noise: its last ᾱ is {final:.3g}, above "
                f"{MAX_FINAL_ALPHA_BAR}; raise beta_end or steps, or use the cosine schedule"
            )

    def build(self) -> Schedule:
        if self.schedule == "cosine":
            return cosine_schedule(self.steps)
        return linear_schedule(self.steps, self.beta_start, self.beta_end)


@dataclasses.dataclass(frozen=True)
class Sampling:
    """What `sample` does unless it is told otherwise."""

    sampler: SamplerName = "ancestral"
    steps: int | None = None  # None is all T
    variance: Variance = "beta"  # σ² of the ancestral sampler and of the KL loss
    clip: bool = True


@dataclasses.dataclass(frozen=True)
class Spec:
    shape: tuple[int, int, int]  # height, width, channels
    network: Architecture
    diffusion: Diffusion
    sampling: Sampling

    @functools.cached_property
    def schedule(self) -> Schedule:
        return self.diffusion.build()

    def plan(
        self, sampler: str | Sampler | None = None, steps: int | None = None
    ) -> tuple[Sampler, Schedule]:
        """The sampler and the levels it visits, with this model's defaults filled in."""
        sampler = self.sampling.sampler if sampler is None else sampler
        steps = self.sampling.steps if steps is None else steps
        if not isinstance(sampler, Sampler):
            require_one_of("sampler", sampler, get_args(SamplerName))
            sampler = {"ancestral": Ancestral(self.sampling.variance), "ddim": DDIM()}[sampler]
        return sampler, self.schedule if steps is None else self.schedule.strided(steps)
