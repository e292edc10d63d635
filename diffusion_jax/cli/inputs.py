"""The model and the random key that a command's flags name."""

import argparse
from pathlib import Path

import jax
from jax import Array

from diffusion_jax.config import MAX_SEED
from diffusion_jax.errors import require_count
from diffusion_jax.files import local_path
from diffusion_jax.progress import say
from diffusion_jax.storage.sources import Source, locate


def source_of(flags: argparse.Namespace) -> Source:
    if flags.config:
        say("--config is not used: the model describes itself.")
    if flags.model:
        return locate(flags.model)
    local_path(flags.workdir)  # refuses a URL, which `Path` would mangle
    return locate(Path(flags.workdir))  # as a path, it is never taken for a hub id


def key_of(flags: argparse.Namespace) -> Array:
    return jax.random.key(require_count("--seed", flags.seed or 0, MAX_SEED, least=0))
