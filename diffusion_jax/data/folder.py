"""A folder of images, at any depth."""

import dataclasses
import os
import stat
from collections.abc import Iterator
from pathlib import Path

from diffusion_jax.data.cache import Cache, Dataset, digest
from diffusion_jax.data.decoding import Shape

CLUTTER = {"thumbs.db", "desktop.ini", "__macosx", "@eadir"}  # and every name that starts with "."


def open_folder(folder: Path, shape: Shape) -> Dataset:
    stamps, unreachable = [], []
    for path, found in _walk(str(folder), visited=set()):
        if isinstance(found, OSError):
            unreachable.append(f"{os.path.relpath(path, folder)!r}: {found.strerror}")
        else:
            # ctime moves on a change of permissions too, which can make a file readable.
            stamps.append((path, found.st_size, found.st_mtime_ns, found.st_ctime_ns))
    cache = Cache(str(folder), shape)
    cache.refresh(
        digest(stamps),
        len(stamps),
        lambda: ((os.path.relpath(path, folder), Path(path)) for path, *_ in stamps),
    )
    dataset = cache.open()
    return dataclasses.replace(dataset, unreadable=(*unreachable, *dataset.unreadable))


def _walk(path: str, visited: set[str]) -> Iterator[tuple[str, os.stat_result | OSError]]:
    """Files in name order. Links are followed, into each folder once."""
    try:
        status = os.stat(path)
        if stat.S_ISREG(status.st_mode):
            yield path, status
        elif stat.S_ISDIR(status.st_mode) and (real := os.path.realpath(path)) not in visited:
            visited.add(real)
            for name in sorted(os.listdir(path)):
                if not name.startswith(".") and name.lower() not in CLUTTER:
                    yield from _walk(os.path.join(path, name), visited)
    except OSError as error:
        yield path, error
