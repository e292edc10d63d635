"""Where caches live, and writing a file so that a kill never leaves half of it."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import platformdirs

from diffusion_jax.errors import InputError


def cache_folder(name: str) -> Path:
    return platformdirs.user_cache_path("diffusion_jax") / name


def local_path(path: str | os.PathLike[str]) -> Path:
    """An absolute path, as Orbax needs. A URL is refused: `Path` would make it a local folder."""
    if "://" in str(path):
        raise InputError(f"{path} is a URL; only local or mounted folders are supported")
    return Path(path).expanduser().resolve()


def require_space(folder: Path, needed: int) -> None:
    if needed > (free := shutil.disk_usage(folder).free):
        raise OSError(
            f"{needed / 1e6:,.0f} MB are needed, and the disk has {free / 1e6:,.0f} MB free"
        )


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a path for a file or folder, which takes the place of `path` if the block succeeds."""
    partial = path.with_name(f".partial-{os.getpid()}-{path.name}")
    try:
        yield partial
        partial.replace(path)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
        partial.unlink(missing_ok=True)
