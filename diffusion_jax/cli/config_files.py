"""From `--config` and its overrides to a `Config`."""

from collections.abc import Sequence
from pathlib import Path

from absl import flags
from ml_collections import ConfigDict, config_flags

import diffusion_jax
from diffusion_jax.config import Config, read_config
from diffusion_jax.errors import InputError


def load_config(name: str, overrides: Sequence[str]) -> Config:
    path = _find(name)
    argv = ["", f"--config={path}", *overrides]
    values = flags.FlagValues()
    config_flags.DEFINE_config_file("config", flag_values=values, sys_argv=argv)
    try:
        _, *stray = values(argv)
        values.config.to_dict()  # ml_collections holds an OSError back until the first use
    except Exception as error:  # a config file is the user's program, and can raise anything
        raise InputError(f"bad config or flag: {_cause(error)}") from None
    if stray:
        raise InputError(f"unexpected argument {stray[0]!r}; see --help")
    assert isinstance(values.config, ConfigDict)
    return read_config(values.config)


def _find(name: str) -> Path:
    if Path(name).is_file():
        return Path(name)
    package = Path(diffusion_jax.__file__).parent
    # A wheel has the configs inside the package; a checkout, beside it.
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    bundled = {path.stem: path for path in sorted(folder.glob("*.py"))}
    if name not in bundled:
        raise InputError(f"no config file {name!r}; name a file, or one of {', '.join(bundled)}")
    return bundled[name]


def _cause(error: Exception) -> str:
    """ml_collections puts a whole traceback into some messages, with the cause last."""
    text = str(error.args[0] if isinstance(error, KeyError) else error).strip()
    return text.splitlines()[-1] if "Traceback" in text else text
