"""The model, random key, classes and sampler that a command's flags name."""

import argparse
import dataclasses
import re

import jax
import numpy as np
from jax import Array
from jaxtyping import Int

from diffusion_jax.cli.flags import SAMPLER_OPTIONS
from diffusion_jax.config import MAX_SEED
from diffusion_jax.errors import InputError, require_count
from diffusion_jax.labels import Interval, class_numbers, draw_labels, steering_of
from diffusion_jax.progress import say
from diffusion_jax.sampling.clipping import Threshold
from diffusion_jax.sampling.plans import Clip, Plan
from diffusion_jax.spec import Spec
from diffusion_jax.storage.sources import Source, locate, locate_folder

CLIPS: dict[str, Clip] = {"none": False, "plain": True, "dynamic": Threshold()}


def source_of(flags: argparse.Namespace) -> Source:
    if flags.config:
        say("--config is not used: the model describes itself.")
    return locate(flags.model) if flags.model else locate_folder(flags.workdir)


def key_of(flags: argparse.Namespace) -> Array:
    return jax.random.key(require_count("--seed", flags.seed or 0, MAX_SEED, least=0))


def labels_of(
    spec: Spec, text: str | None, rng: Array, count: int
) -> Int[np.ndarray, " count"] | None:
    """A name wins over a number, and may itself hold a comma."""
    if text is None:
        return jax.device_get(draw_labels(spec, rng, count)) if spec.classes else None
    words = [text] if text in spec.classes else [word.strip() for word in text.split(",")]
    given = [int(w) if w not in spec.classes and re.fullmatch(r"-?\d+", w) else w for w in words]
    return np.resize(np.asarray(class_numbers(spec, given, len(given))), count)


def guidance_of(
    spec: Spec, flags: argparse.Namespace, labels: Int[np.ndarray, " count"] | None
) -> tuple[float, Interval | None]:
    if flags.guidance_interval and flags.guidance is None:
        raise InputError("--guidance_interval needs --guidance")
    guidance = 1.0 if flags.guidance is None else flags.guidance
    steering = steering_of(spec, labels, guidance, flags.guidance_interval)
    return guidance, steering.interval if steering else None


def plan_of(spec: Spec, flags: argparse.Namespace) -> Plan:
    (steps,) = flags.steps or [None]
    sampler = spec.sampler(flags.sampler, steps)
    for name in SAMPLER_OPTIONS:
        if (value := getattr(flags, name)) is not None:
            if name not in vars(sampler):
                raise InputError(f"--{name} is not an option of {sampler}; see --help")
            sampler = dataclasses.replace(sampler, **{name: value})  # type: ignore[type-var]
    return spec.plan(sampler, steps, CLIPS.get(flags.clip))
