"""--mode=export"""

import argparse

from diffusion_jax.cli.inputs import source_of
from diffusion_jax.progress import say
from diffusion_jax.storage.models import export, load_located


def run(flags: argparse.Namespace) -> int:
    export(load_located(source_of(flags)), flags.output, flags.format or "safetensors")
    say(f"Exported: {flags.output}")
    return 0
