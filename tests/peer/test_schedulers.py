"""Schedulers' configs and solvers' steps, against the real diffusers."""

import json

import diffusers
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from helpers import normal, tiny_config

import diffusion_jax as dj
from diffusion_jax.process.targets import to_x0
from diffusion_jax.recipes import read_config
from diffusion_jax.storage import diffusers_config

UNET, _ = diffusers_config.from_spec(read_config(tiny_config()).spec)
NOISE = normal(0, 2, 8, 8, 3)


def spec_of(scheduler):
    return diffusers_config.to_spec(UNET, json.loads(scheduler.to_json_string()))


def network(x, t, library):
    return 0.9 * x + 0.3 * library.sin(2 * x + t / 300)


def assert_same_solve(scheduler, sampler, **step_options):
    scheduler.set_timesteps(10)
    x = torch.tensor(NOISE)
    for t in scheduler.timesteps:
        x = scheduler.step(network(x, t, torch), t, x, **step_options).prev_sample
    spec = spec_of(scheduler)

    def denoiser(x, level):
        return to_x0(spec.diffusion.prediction, level, x, network(x, level.time, jnp))

    clip = spec.plan().threshold or False
    options = {"sampler": sampler, "steps": 10, "clip": clip}
    ours = dj.solve(denoiser, spec.schedule, jax.random.key(0), NOISE, **options)
    np.testing.assert_allclose(ours, x.numpy(), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", diffusers_config.SCHEDULERS)
def test_each_scheduler_that_we_read_has_our_forward_process(name):
    scheduler = getattr(diffusers, name)()
    ours = spec_of(scheduler).schedule.alphas_cumprod
    np.testing.assert_allclose(ours, scheduler.alphas_cumprod, rtol=1e-4)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"clip_sample": False, "prediction_type": "sample", "num_train_timesteps": 500},
        {"beta_schedule": "squaredcos_cap_v2", "prediction_type": "v_prediction"},
        {"beta_schedule": "scaled_linear", "beta_start": 0.00085, "beta_end": 0.012},
        {"thresholding": True, "sample_max_value": 3, "dynamic_thresholding_ratio": 0.9},
    ],
    ids=str,
)
def test_ddim_honours_the_schedulers_config(options):
    scheduler = diffusers.DDIMScheduler(timestep_spacing="trailing", **options)
    assert_same_solve(scheduler, "ddim", use_clipped_model_output=True)


@pytest.mark.parametrize("order", [1, 2])
def test_dpm_solver(order):
    """At order 3 diffusers halves the last term, so there we test the convergence alone."""
    scheduler = diffusers.DPMSolverMultistepScheduler(
        solver_order=order, timestep_spacing="trailing"
    )
    assert_same_solve(scheduler, dj.DPMSolver(order, grid="even"))


@pytest.mark.parametrize("order", [1, 2, 3])
def test_unipc(order):
    scheduler = diffusers.UniPCMultistepScheduler(solver_order=order, timestep_spacing="trailing")
    assert_same_solve(scheduler, dj.UniPC(order, grid="even"))
