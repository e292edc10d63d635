"""diffusers' side of `solvers`: two of its defaults, and the best of many settings."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from diffusers import (
    DDIMScheduler,
    DDPMPipeline,
    DPMSolverMultistepScheduler,
    UniPCMultistepScheduler,
)

from diffusion_jax.fitting.converged import rmse

BEST = "diffusers, best setting"
TRIAL_IMAGES = 4
GRIDS: list[dict[str, Any]] = [
    {"timestep_spacing": "linspace", "final_sigmas_type": "sigma_min"},
    {"use_karras_sigmas": True},
    {"use_exponential_sigmas": True},
    {"use_beta_sigmas": True},
]
SETTINGS = [
    {"solver_order": order, "solver_type": kind, **grid}
    for (order, kind), grid in itertools.product([(2, "bh2"), (3, "bh2"), (3, "bh1")], GRIDS)
]


def results(
    model: str, noise: np.ndarray, converged: np.ndarray, all_steps: list[int]
) -> Iterator[tuple[str, int, np.ndarray]]:
    pipeline = DDPMPipeline.from_pretrained(model)
    unet, config = pipeline.unet.to(memory_format=torch.channels_last), pipeline.scheduler.config

    @torch.inference_mode()
    def solve(kind: Any, settings: dict[str, Any], steps: int, noise: np.ndarray) -> np.ndarray:
        scheduler, x = kind.from_config(config, **settings), torch.tensor(noise).permute(0, 3, 1, 2)
        scheduler.set_timesteps(steps)
        for t in scheduler.timesteps:
            x = scheduler.step(unet(x, t).sample, t, x).prev_sample
        return x.permute(0, 2, 3, 1).numpy()

    def trial(settings: dict[str, Any], steps: int) -> float:
        images = solve(UniPCMultistepScheduler, settings, steps, noise[:TRIAL_IMAGES])
        return float(np.nan_to_num(rmse(images, converged[:TRIAL_IMAGES]).mean(), nan=np.inf))

    for steps in all_steps:
        yield "diffusers DDIM", steps, solve(DDIMScheduler, {}, steps, noise)
        default = {"timestep_spacing": "linspace"}  # or it would inherit DDPMScheduler's
        yield (
            "diffusers DPM-Solver++",
            steps,
            solve(DPMSolverMultistepScheduler, default, steps, noise),
        )
        best = min(SETTINGS, key=lambda settings, steps=steps: trial(settings, steps))  # type: ignore[misc]
        print(f"(its best at {steps}: UniPC with {best})")
        yield BEST, steps, solve(UniPCMultistepScheduler, best, steps, noise)
