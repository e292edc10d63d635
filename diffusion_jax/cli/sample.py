"""--mode=sample"""

import argparse
import collections
import contextlib
import dataclasses
import re

import jax
import numpy as np
from jax import Array
from jaxtyping import Int

from diffusion_jax import hosts, parallel
from diffusion_jax.cli.devices import on_all_hosts
from diffusion_jax.cli.flags import SAMPLER_OPTIONS
from diffusion_jax.cli.inputs import key_of, source_of
from diffusion_jax.errors import InputError
from diffusion_jax.generation import generate
from diffusion_jax.labels import class_numbers, draw_labels
from diffusion_jax.model import DEFAULT_NUM_SAMPLES
from diffusion_jax.places import Remote, place_of
from diffusion_jax.progress import Progress, say
from diffusion_jax.sampling.clipping import Threshold
from diffusion_jax.sampling.plans import Clip, Plan
from diffusion_jax.spec import Spec
from diffusion_jax.storage.models import load_located
from diffusion_jax.storage.samples import write_samples
from diffusion_jax.weights import digest

CLIPS: dict[str, Clip] = {"none": False, "plain": True, "dynamic": Threshold()}


def run(flags: argparse.Namespace) -> int:
    with on_all_hosts(flags, to_save_memory="lower --batch_size"):
        _draw(flags)
    return 0


def _draw(flags: argparse.Namespace) -> None:
    mesh, count = parallel.whole_mesh(), flags.num_samples or DEFAULT_NUM_SAMPLES
    with hosts.together():
        rng = key_of(flags)
        if flags.batch_size:
            parallel.check_batch_size(mesh, "--batch_size", flags.batch_size)
        params = load_located(source_of(flags))
        spec, plan = params.spec, _plan(params.spec, flags)
        default = f"samples_seed{flags.seed or 0}.{'npz' if spec.scaling else 'png'}"
        output, labels = place_of(flags.output or default), _labels(spec, flags.labels, rng, count)
        if isinstance(output, Remote) and output.names():
            raise InputError(f"{output} is not empty; choose a new folder for the samples")
    if hosts.count() > 1:
        hosts.require_same("models", digest(params.weights), "give each the same one")

    say(f"Devices: {parallel.describe(mesh)}, computing in {spec.network.compute_dtype}")
    say(f"Drawing {count:,} samples with {plan.sampler} in {plan.levels.num_steps:,} steps")
    evaluations = count * plan.levels.num_steps
    with contextlib.closing(Progress("Denoising steps", evaluations)) as progress:
        images = generate(
            mesh,
            params,
            rng,
            count,
            plan,
            flags.batch_size,
            on_progress=lambda fraction: progress.show(int(fraction * evaluations)),
            labels=labels,
            guidance=1.0 if flags.guidance is None else flags.guidance,
        )
        if hosts.is_leader():
            write_samples(output.local, (count, *spec.shape), images, spec.scaling, labels=labels)
            output.publish()
        else:
            collections.deque(images, maxlen=0)
    hosts.exchange("written")
    say(f"Samples: {output}")


def _labels(
    spec: Spec, text: str | None, rng: Array, count: int
) -> Int[np.ndarray, " count"] | None:
    """A name wins over a number, and may itself hold a comma."""
    if text is None:
        return jax.device_get(draw_labels(spec, rng, count)) if spec.classes else None
    words = [text] if text in spec.classes else [word.strip() for word in text.split(",")]
    given = [int(w) if w not in spec.classes and re.fullmatch(r"-?\d+", w) else w for w in words]
    return np.resize(np.asarray(class_numbers(spec, given, len(given))), count)


def _plan(spec: Spec, flags: argparse.Namespace) -> Plan:
    (steps,) = flags.steps or [None]
    sampler = spec.sampler(flags.sampler, steps)
    for name in SAMPLER_OPTIONS:
        if (value := getattr(flags, name)) is not None:
            if name not in vars(sampler):
                raise InputError(f"--{name} is not an option of {sampler}; see --help")
            sampler = dataclasses.replace(sampler, **{name: value})  # type: ignore[type-var]
    return spec.plan(sampler, steps, CLIPS.get(flags.clip))
