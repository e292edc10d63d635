"""Folders in the data cache, each for one process at a time."""

import contextlib
import hashlib
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import filelock

from diffusion_jax.errors import InputError
from diffusion_jax.files import cache_folder, replacing, require_space
from diffusion_jax.progress import say


@contextlib.contextmanager
def locked_entry(*identity: object) -> Iterator[Path]:
    name = hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:32]
    folder = cache_folder("data") / name
    lock = filelock.FileLock(folder / "lock")
    try:
        lock.acquire(timeout=2)
    except filelock.Timeout:
        say("Waiting for another process, which is reading the same data")
        lock.acquire()
    try:
        yield folder
    finally:
        lock.release()


def remembered(path: Path, version: str, compute: Callable[[], Any]) -> Any:
    """`compute()` as JSON gives it back, computed again only for another version."""
    with contextlib.suppress(FileNotFoundError, ValueError):
        stored_version, value = json.loads(path.read_bytes())
        if stored_version == version:
            return value
    path.unlink(missing_ok=True)  # first, since `compute` may write the files that it describes
    text = json.dumps([version, compute()])
    with replacing(path) as partial:
        partial.write_text(text)
    return json.loads(text)[1]


def require_cache_space(folder: Path, needed: int) -> None:
    try:
        require_space(folder, needed)
    except OSError as error:
        raise InputError(
            f"the data does not fit in {folder.parent} ({error}); "
            "set XDG_CACHE_HOME to a folder on a larger disk"
        ) from None
