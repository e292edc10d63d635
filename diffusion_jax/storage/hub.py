"""Downloads from the Hugging Face hub, into its own cache. A cached model opens offline."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, snapshot_download
from huggingface_hub.errors import RemoteEntryNotFoundError
from tqdm import tqdm

from diffusion_jax.errors import InputError, gist


class _NoBar(tqdm):
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, disable=True)


def fetch_configs(repository: str) -> Path:
    """Only these at first, so that a model which we cannot run costs no large download."""
    with _fetching(repository):
        return Path(snapshot_download(repository, allow_patterns="*.json", tqdm_class=_NoBar))


def fetch_file(repository: str, snapshot: Path, path: Path) -> bool:
    """Fills in a `path` within the snapshot, from the same commit. False if it has no such file."""
    with _fetching(repository), contextlib.suppress(RemoteEntryNotFoundError):
        name = path.relative_to(snapshot).as_posix()
        hf_hub_download(repository, name, revision=snapshot.name)
    return path.is_file()


@contextlib.contextmanager
def _fetching(repository: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub's own errors, its HTTP library's and the disk's
        raise InputError(
            f"{repository} is not a folder here, and could not be fetched from the Hugging Face "
            f"hub ({gist(error.__cause__ or error)}); check the name and the connection"
        ) from error
