"""A folder of images, at any depth."""

import os
from collections.abc import Iterator
from pathlib import Path

from diffusion_jax.data.cache import Cache, Dataset, digest
from diffusion_jax.data.decoding import Shape

CLUTTER = {"thumbs.db", "desktop.ini", "__macosx", "@eadir"}  # and every name that starts with "."


def open_folder(folder: Path, shape: Shape) -> Dataset:
    files = list(_walk(str(folder), visited=set()))
    # ctime moves on a change of permissions too, which can make an unreadable file readable.
    stamps = [(f.path, (s := f.stat()).st_size, s.st_mtime_ns, s.st_ctime_ns) for f in files]
    cache = Cache(str(folder), shape)
    cache.refresh(
        digest(stamps),
        len(files),
        lambda: ((os.path.relpath(f.path, folder), Path(f.path)) for f in files),
    )
    return cache.open()


def _walk(folder: str, visited: set[str]) -> Iterator[os.DirEntry[str]]:
    """Files in name order. Links are followed, into each folder once."""
    if (real := os.path.realpath(folder)) in visited:
        return
    visited.add(real)
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if entry.name.startswith(".") or entry.name.lower() in CLUTTER:
            continue
        if entry.is_dir():
            yield from _walk(entry.path, visited)
        elif entry.is_file():
            yield entry
