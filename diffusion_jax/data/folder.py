"""A folder of images, at any depth. Its subfolders are its classes."""

import array
import hashlib
import os
import posixpath
import stat
import unicodedata
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from jaxtyping import Int

from diffusion_jax.data.cache import ImageFiles, decoded
from diffusion_jax.data.dataset import NO_CLASS, Dataset
from diffusion_jax.data.decoding import FORMATS
from diffusion_jax.data.sizing import Wanted, shape_for
from diffusion_jax.data.workers import Workers
from diffusion_jax.errors import InputError

# Besides these, every name that starts with ".", and the notes that Windows keeps on downloads.
CLUTTER = {
    *("thumbs.db", "ehthumbs.db", "desktop.ini", "$recycle.bin", "system volume information"),
    *("__macosx", "icon\r", "lost+found", "@eadir", "#recycle", "@__thumb"),
}
SPLITS = {"train", "test", "val", "valid", "validation"}


def open_folder(folder: Path, wanted: Wanted, workers: Workers) -> Dataset:
    root, names, unreadable = os.path.join(folder, ""), [], []
    stamps, lots, total_bytes = array.array("Q"), array.array("Q"), 0
    for name, found in _walk(root, "", visited=set()):
        if isinstance(found, OSError):
            unreadable.append(f"{name or '.'!r}: {found.strerror}")
            continue
        names.append(name)
        lots.append(_hash(name))
        # ctime moves even when a file is replaced by one with the same size and date.
        stamps.append(_hash(f"{name}/{found.st_size}/{found.st_mtime_ns}/{found.st_ctime_ns}"))
        total_bytes += found.st_size
    _require_images(folder, len(names), unreadable)  # so that an unmounted disk keeps its cache

    files = ImageFiles(
        root,
        np.array(stamps, np.uint64),
        lambda places: (root + names[place] for place in places),
        total_bytes / len(names),
    )
    images = decoded(files, shape_for(files, wanted, workers), workers)
    unreadable += [f"{names[place]!r}: {reason}" for place, reason in images.reasons.items()]
    kept = np.flatnonzero(images.rows >= 0)
    _require_images(folder, len(kept), unreadable)
    classes, labels = _classes([names[place] for place in kept])
    return Dataset(
        images.pixels,
        images.rows[kept],
        labels,
        np.array(lots, np.uint64)[kept],
        classes,
        unreadable=tuple(unreadable),
    )


def _walk(
    root: str, name: str, visited: set[str]
) -> Iterator[tuple[str, os.stat_result | OSError]]:
    """Files in name order, named from `root`. Links are followed, into each folder once."""
    try:
        if (real := os.path.realpath(root + name)) in visited:
            return
        visited.add(real)
        entries = sorted(os.listdir(root + name))
    except OSError as error:
        yield name, error
        return
    for entry in entries:
        if entry[0] == "." or entry.lower() in CLUTTER or entry.endswith("Zone.Identifier"):
            continue
        try:
            status = os.stat(root + name + entry)
        except OSError as error:
            yield name + entry, error
            continue
        if stat.S_ISREG(status.st_mode):
            yield name + entry, status
        elif stat.S_ISDIR(status.st_mode) and not _is_alias(root, name + entry):
            yield from _walk(root, f"{name}{entry}/", visited)


def _is_alias(root: str, name: str) -> bool:
    """Whether it is a link to a folder that is walked under its own name."""
    real = Path(os.path.realpath(root + name))
    inside = os.path.islink(root + name) and real.is_relative_to(root)
    return inside and not any(part[0] == "." for part in real.relative_to(root).parts)


def _classes(names: list[str]) -> tuple[tuple[str, ...], Int[np.ndarray, " examples"]]:
    """The subfolders of the deepest folder that holds every image, or of its splits."""
    shared = posixpath.commonpath([posixpath.dirname(name) for name in (names[0], names[-1])])
    above = len(shared) + bool(shared)
    by_split = all(name[above:].partition("/")[0].lower() in SPLITS for name in names)
    numbers: dict[str, int] = {}
    labels = np.full(len(names), NO_CLASS, np.int32)
    for place, name in enumerate(names):
        folders = name[above:].split("/")[:-1]
        if folders := folders[1:] if by_split else folders:
            labels[place] = numbers.setdefault(folders[0], len(numbers))
    # As they would be typed: macOS stores accents apart, and a name need not be valid text.
    typed = (name.encode(errors="backslashreplace").decode() for name in numbers)
    return tuple(unicodedata.normalize("NFC", name) for name in typed), labels


def _hash(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(os.fsencode(text), digest_size=8).digest())


def _require_images(folder: Path, count: int, unreadable: list[str]) -> None:
    if not count:
        example = f" ({unreadable[0]})" if unreadable else ""
        raise InputError(
            f"{folder} holds no readable image{example}; the formats looked for, at any depth, "
            f"are {', '.join(FORMATS)}; arrays go in one .npy or .npz file"
        )
