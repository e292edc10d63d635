"""The command line. Each mode is a module with a `run`, imported only when it is asked for."""

import importlib
import sys
from collections.abc import Sequence

from diffusion_jax.cli.flags import parse_flags
from diffusion_jax.errors import InputError, error_line


def main(argv: Sequence[str] | None = None) -> int:
    try:
        flags = parse_flags(sys.argv[1:] if argv is None else argv)
        return importlib.import_module(f"diffusion_jax.cli.{flags.mode}").run(flags)
    except (InputError, OSError) as error:
        print(error_line(error), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
