"""Images decoded once into a memory-mapped file, so that a batch costs one array lookup.

`pixels.u8` only grows. Each line of `journal.jsonl` vouches for more of it, and is written after
those pixels are on the disk. So a kill loses a few seconds' work, a changed file costs one
decoding, and a run that has the file mapped never sees it change.
"""

import contextlib
import dataclasses
import functools
import json
import math
import os
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np
import PIL
from jaxtyping import Int, UInt8, UInt64

from diffusion_jax.data.dataset import Shape
from diffusion_jax.data.decoding import File, decode
from diffusion_jax.data.entries import locked_entry, require_cache_space
from diffusion_jax.data.workers import Unreadable, Workers
from diffusion_jax.progress import Progress

Stamps = UInt64[np.ndarray, " files"]

DECODER_VERSION = 3  # raise it when the same file would decode to other pixels
PIXELS, JOURNAL = "pixels.u8", "journal.jsonl"
SECONDS_BETWEEN_COMMITS = 5


@dataclasses.dataclass(frozen=True)
class ImageFiles:
    source: str
    stamps: Stamps  # a number for each file, which changes when it does
    at: Callable[[Int[np.ndarray, " some"]], Iterable[File]]  # the files at these rising places
    bytes_each: float
    seekable: bool = True  # whether a late file is as quick to reach as an early one


@dataclasses.dataclass(frozen=True)
class Decoded:
    pixels: UInt8[np.ndarray, "rows height width channels"]
    rows: Int[np.ndarray, " files"]  # of `pixels`, or −1
    reasons: dict[int, str]  # why not, for each file with no row


def decoded(files: ImageFiles, shape: Shape, workers: Workers) -> Decoded:
    """Decodes the files that the cache lacks."""
    with locked_entry(DECODER_VERSION, files.source, shape) as folder:
        held, damaged = _recover(folder, shape)
        if np.isin(held, files.stamps).sum() < len(held) / 2:  # most of it is stale
            for name in (JOURNAL, PIXELS):
                (folder / name).unlink()  # not truncated: a running job may have it mapped
            held, damaged = _recover(folder, shape)
        known = np.concatenate([held, np.fromiter(damaged, np.uint64)])
        missing, passing = np.flatnonzero(~np.isin(files.stamps, known)), {}
        if len(missing):
            require_cache_space(folder, len(missing) * math.prod(shape))
            bytes_each = max(files.bytes_each, math.prod(shape))
            read = functools.partial(decode, shape=shape)
            results = workers.map(read, files.at(missing), bytes_each)
            passing = _append(folder, files.stamps[missing], results)
            held, damaged = _recover(folder, shape)
        pixels = np.empty((0, *shape), np.uint8)
        if len(held):
            pixels = np.asarray(np.memmap(folder / PIXELS, np.uint8, "r")).reshape(-1, *shape)
    rows, why = _places(files.stamps, held), damaged | passing
    return Decoded(
        pixels, rows, {i: why[int(files.stamps[i])] for i in np.flatnonzero(rows < 0).tolist()}
    )


def _recover(folder: Path, shape: Shape) -> tuple[Stamps, dict[int, str]]:
    """Each row's stamp, and the damaged files'. Cuts off whatever a kill left unfinished."""
    held, rows, whole = [np.empty(0, np.uint64)], 0, 0
    damaged: dict[int, str] = {}
    with (folder / JOURNAL).open("a+b") as journal, (folder / PIXELS).open("ab") as pixels:
        journal.seek(0)
        with contextlib.suppress(ValueError):
            for line in journal:
                commit = json.loads(line)
                end = (rows + len(commit["rows"])) * math.prod(shape)
                if not line.endswith(b"\n") or end > pixels.tell():
                    break
                held.append(np.array(commit["rows"], np.uint64))
                # A newer Pillow may read what an older one could not.
                damaged.update(commit["damaged"] if commit["pillow"] == PIL.__version__ else ())
                rows, whole = rows + len(held[-1]), whole + len(line)
        journal.truncate(whole)
        pixels.truncate(rows * math.prod(shape))
    return np.concatenate(held), damaged


def _append(folder: Path, stamps: Stamps, results: Iterator[bytes | Unreadable]) -> dict[int, str]:
    """Gives the reasons that may not hold next time, and so are not written down."""
    passing, pending = {}, enumerate(zip(map(int, stamps), results, strict=True), start=1)
    with (
        (folder / JOURNAL).open("a") as journal,
        (folder / PIXELS).open("ab", buffering=2**20) as pixels,
        contextlib.closing(Progress("Decoding", len(stamps))) as progress,
    ):
        done = 0
        while done < len(stamps):
            rows, damaged, due = [], [], time.monotonic() + SECONDS_BETWEEN_COMMITS
            for done, (stamp, result) in pending:
                if isinstance(result, bytes):
                    pixels.write(result)
                    rows.append(stamp)
                elif result.lasting:
                    damaged.append((stamp, result.reason))
                else:
                    passing[stamp] = result.reason
                progress.show(done)
                if time.monotonic() > due:
                    break
            pixels.flush()
            os.fsync(pixels.fileno())
            commit = {"rows": rows, "damaged": damaged, "pillow": PIL.__version__}
            print(json.dumps(commit), file=journal, flush=True)
    return passing


def _places(wanted: Stamps, held: Stamps) -> Int[np.ndarray, " files"]:
    order = np.append(np.argsort(held), -1)
    nearest = order[np.searchsorted(held, wanted, sorter=order[:-1])]
    return np.where(np.isin(wanted, held), nearest, -1)
