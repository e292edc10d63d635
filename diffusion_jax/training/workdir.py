"""Taking a workdir for a run, without harming what is in it."""

import contextlib
import dataclasses
import json
from collections.abc import Iterator
from pathlib import Path

import filelock

from diffusion_jax.config import Config
from diffusion_jax.errors import InputError
from diffusion_jax.files import replacing
from diffusion_jax.storage.sources import is_checkpoint, latest_checkpoint

OUR_FILES = ("config.json", "metrics.jsonl", "checkpoints", "samples", "data.png", "unreadable.txt")


@contextlib.contextmanager
def claim(workdir: Path) -> Iterator[None]:
    """Makes the folder, and keeps other runs out of it until the block or the process ends."""
    if any(map(is_checkpoint, [workdir, *workdir.parents])):
        raise InputError(f"{workdir} is within a checkpoint; pass the run's folder as --workdir")
    taken = [name for name in OUR_FILES if (workdir / name).exists()]
    if taken and not _holds_a_run(workdir):
        raise InputError(
            f"{workdir} already has a {taken[0]} that is not from a run; choose another --workdir"
        )
    lock = filelock.FileLock(workdir / ".lock", blocking=False)
    try:
        workdir.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout:
        raise InputError(f"another run is using {workdir}; stop it or choose another") from None
    except OSError as error:
        raise InputError(
            f"cannot write to {workdir} ({error.strerror}); choose another --workdir"
        ) from None
    try:
        yield
    finally:
        lock.release()


def write_config(workdir: Path, config: Config) -> None:
    with replacing(workdir / "config.json") as partial:
        partial.write_text(json.dumps(dataclasses.asdict(config), indent=2) + "\n")


def _holds_a_run(workdir: Path) -> bool:
    checkpoint = latest_checkpoint(workdir)
    if checkpoint is not None and is_checkpoint(checkpoint):
        return True
    try:
        sections = json.loads((workdir / "config.json").read_bytes())
    except (FileNotFoundError, ValueError):
        return False
    return isinstance(sections, dict) and sections.keys() >= {
        "data",
        "network",
        "diffusion",
        "train",
    }
