"""--mode=sample"""

import argparse
import contextlib

import jax

from diffusion_jax import parallel
from diffusion_jax.cli.compilation_cache import enable_compilation_cache
from diffusion_jax.config import MAX_SEED
from diffusion_jax.errors import InputError
from diffusion_jax.files import local_path
from diffusion_jax.generation import generate
from diffusion_jax.model import DEFAULT_NUM_SAMPLES
from diffusion_jax.progress import Progress, say
from diffusion_jax.storage.checkpoints import load
from diffusion_jax.storage.samples import to_pixels, write_samples


def run(flags: argparse.Namespace) -> int:
    count, seed = flags.num_samples or DEFAULT_NUM_SAMPLES, flags.seed or 0
    if not 0 <= seed <= MAX_SEED:
        raise InputError(f"--seed must lie from 0 to {MAX_SEED}, not {seed}")
    output = local_path(flags.output or f"samples_seed{seed}.png")
    enable_compilation_cache()
    mesh = parallel.local_mesh()
    if flags.batch_size:
        parallel.check_batch_size(mesh, "--batch_size", flags.batch_size)
    params = load(flags.model or flags.workdir)
    sampler, schedule = params.spec.plan(flags.sampler, flags.steps)

    if flags.config:
        say("--config is not used: the checkpoint describes the model.")
    say(f"Devices: {parallel.describe(mesh)}, computing in {params.spec.network.compute_dtype}")
    say(f"Drawing {count:,} samples with {sampler} in {schedule.num_steps:,} steps")
    evaluations = count * schedule.num_steps
    with contextlib.closing(Progress("Denoising steps", evaluations)) as progress:
        images = generate(
            mesh,
            params,
            jax.random.key(seed),
            count,
            sampler,
            schedule,
            flags.batch_size,
            on_progress=lambda fraction: progress.show(int(fraction * evaluations)),
        )
        write_samples(output, (count, *params.spec.shape), map(to_pixels, images))
    say(f"Samples: {output}")
    return 0
