"""Images decoded once into a memory-mapped file, so that a batch costs one array lookup."""

import contextlib
import dataclasses
import hashlib
import itertools
import json
import math
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO

import numpy as np
from filelock import FileLock
from jaxtyping import UInt8

from diffusion_jax.data.decoding import Picture, Shape, decode
from diffusion_jax.errors import InputError
from diffusion_jax.files import cache_folder, replacing, require_space
from diffusion_jax.progress import Progress

NamedFile = tuple[str, Path | IO[bytes]]

DECODER_VERSION = 1  # raise it when the same file would decode to other pixels
FILES_AT_ONCE = 256


@dataclasses.dataclass(frozen=True)
class Dataset:
    images: UInt8[np.ndarray, "examples height width channels"]
    unreadable: tuple[str, ...] = ()  # a line for each file left out: its name and why


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]


@dataclasses.dataclass(frozen=True)
class Cache:
    """One source at one shape: `pixels.u8`, and `index.json`, which is written last."""

    source: str
    shape: Shape

    @property
    def folder(self) -> Path:
        return cache_folder("data") / digest([DECODER_VERSION, self.source, self.shape])

    def refresh(self, version: str, count: int, files: Callable[[], Iterable[NamedFile]]) -> None:
        """Decodes `files()`, unless this version of the source is already here."""
        index, pixels = self.folder / "index.json", self.folder / "pixels.u8"
        with FileLock(self.folder / "lock"):
            if index.exists() and pixels.exists():
                stored = json.loads(index.read_text())
                if (stored["version"], stored["bytes"]) == (version, pixels.stat().st_size):
                    return
            index.unlink(missing_ok=True)
            pixels.unlink(missing_ok=True)  # not truncated: a running job may have it mapped
            self._check_space(count)
            unreadable = []
            with pixels.open("wb") as out, contextlib.closing(Progress("Decoding", count)) as bar:
                for done, result in enumerate(self._decode_all(files()), start=1):
                    if isinstance(result, str):
                        unreadable.append(result)
                    else:
                        out.write(result.tobytes())
                    bar.show(done)
            contents = {
                "version": version,
                "bytes": pixels.stat().st_size,
                "unreadable": unreadable,
            }
            with replacing(index) as partial:
                partial.write_text(json.dumps(contents))

    def open(self) -> Dataset:
        with FileLock(self.folder / "lock"):
            stored = json.loads((self.folder / "index.json").read_text())
            if not stored["bytes"]:
                return Dataset(np.empty((0, *self.shape), np.uint8), tuple(stored["unreadable"]))
            pixels = np.memmap(self.folder / "pixels.u8", np.uint8, "r")
            return Dataset(pixels.reshape(-1, *self.shape), tuple(stored["unreadable"]))

    def _check_space(self, count: int) -> None:
        try:
            require_space(self.folder, count * math.prod(self.shape))
        except OSError as error:
            raise InputError(
                f"the decoded images do not fit in {self.folder.parent} ({error}); "
                "set XDG_CACHE_HOME to a folder on a larger disk"
            ) from None

    def _decode_all(self, files: Iterable[NamedFile]) -> Iterator[Picture | str]:
        def attempt(named: NamedFile) -> Picture | str:
            try:
                return decode(named[1], self.shape)
            except MemoryError:  # the machine's fault, so not one to remember against the file
                raise
            except Exception as error:  # Pillow's decoders raise many kinds for a damaged file
                return f"{named[0]!r}: {error}"

        remaining = iter(files)
        with ThreadPoolExecutor() as pool:
            while chunk := list(itertools.islice(remaining, FILES_AT_ONCE)):
                yield from pool.map(attempt, chunk)
