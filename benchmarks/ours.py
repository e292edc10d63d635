"""Our side: the programs that the command line runs, on one device."""

import dataclasses
from collections.abc import Callable

import jax
import numpy as np
from jax.sharding import Mesh

from benchmarks import measure
from benchmarks.measure import Job, Result
from diffusion_jax import parallel
from diffusion_jax.cli.config_files import load_config
from diffusion_jax.config import Config
from diffusion_jax.generation import MAX_STEPS_PER_CALL, sampling_programs
from diffusion_jax.model import Params, init_params
from diffusion_jax.recipes import read_config
from diffusion_jax.training.feeding import Feed
from diffusion_jax.training.state import new_state
from diffusion_jax.training.step import parallel_train_step


def run(job: Job) -> Result:
    config = read_config(load_config(job.config, [f"--config.network.dtype={job.dtype}"]))
    device = jax.local_devices()[0]
    mesh, on_cpu = parallel.whole_mesh(1), device.platform == "cpu"
    if job.task == "train":
        steps, call = 1, _training(config, mesh, job.batch_size)
    else:
        steps = 2 if on_cpu else MAX_STEPS_PER_CALL
        call = _sampling(config, mesh, job.batch_size, steps)
    timing = measure.time_calls(call, jax.block_until_ready)
    peak = measure.peak_resident_bytes() if on_cpu else device.memory_stats()["peak_bytes_in_use"]

    side = measure.matmul_side(on_cpu)
    matrix = jax.random.normal(jax.random.key(0), (side, side), job.dtype)
    matmul = measure.time_calls(lambda: matrix @ matrix, jax.block_until_ready)
    return Result(
        device.device_kind,
        job.batch_size * steps / timing.seconds,
        timing.spread,
        timing.first_seconds,
        peak,
        2 * side**3 / matmul.seconds,
    )


def _training(config: Config, mesh: Mesh, batch_size: int) -> Callable[[], object]:
    state = new_state(config, config.spec, jax.random.key(0))
    state = dataclasses.replace(state, params=_awake(state.params))
    state = jax.device_put(state, parallel.replicated(mesh))
    batch = measure.random_pixels((batch_size, *config.data.shape))
    on_device, step = jax.device_put(Feed(batch), parallel.split(mesh)), parallel_train_step(mesh)

    def call() -> object:
        nonlocal state
        state, metrics = step(state, on_device)
        return metrics

    return call


def _sampling(config: Config, mesh: Mesh, batch_size: int, steps: int) -> Callable[[], object]:
    spec, rng = config.spec, jax.random.key(0)
    params = jax.device_put(_awake(init_params(spec, rng)), parallel.replicated(mesh))
    start, advance = sampling_programs(
        mesh, spec.shape, spec.plan("ancestral", spec.diffusion.steps)
    )
    trajectory = start(rng, np.arange(batch_size))
    timesteps = spec.diffusion.steps // 2 - np.arange(steps)
    return lambda: advance(params, trajectory, timesteps, None)


def _awake(params: Params) -> Params:
    """Untrained blocks end in near-zero weights, and accelerators run faster on zeros."""
    rng = np.random.default_rng(0)
    return jax.tree.map(lambda w: np.asarray(w) + rng.normal(0, 0.01, w.shape).astype("f4"), params)
