"""--mode=train"""

import argparse
import shlex
import sys
from pathlib import Path

from diffusion_jax.cli.compilation_cache import enable_compilation_cache
from diffusion_jax.cli.config_files import load_config
from diffusion_jax.config import fields_of
from diffusion_jax.files import local_path
from diffusion_jax.progress import say
from diffusion_jax.training.interrupts import Interrupted
from diffusion_jax.training.trainer import train


def run(flags: argparse.Namespace) -> int:
    fields = fields_of(load_config(flags.config, flags.overrides))
    workdir = local_path(flags.workdir)
    enable_compilation_cache()
    try:
        grid = train(fields, workdir)
    except Interrupted as stop:
        say(str(stop))
        return stop.exit_status
    # By full path, so that it runs as printed whether or not the environment is activated.
    program = [sys.executable, sys.argv[0]] if sys.argv[0].endswith(".py") else [sys.argv[0]]
    more = [f"--workdir={flags.workdir}", f"--output={Path(flags.workdir, 'more.png')}"]
    say(f"Samples: {grid}")
    say(f"To draw more:\n  {shlex.join([*program, '--mode=sample', '--num_samples=64', *more])}")
    return 0
