"""The model and the random key that a command's flags name."""

import argparse

import jax
from jax import Array

from diffusion_jax.config import MAX_SEED
from diffusion_jax.errors import require_count
from diffusion_jax.progress import say
from diffusion_jax.storage.sources import Source, locate, locate_folder


def source_of(flags: argparse.Namespace) -> Source:
    if flags.config:
        say("--config is not used: the model describes itself.")
    return locate(flags.model) if flags.model else locate_folder(flags.workdir)


def key_of(flags: argparse.Namespace) -> Array:
    return jax.random.key(require_count("--seed", flags.seed or 0, MAX_SEED, least=0))
