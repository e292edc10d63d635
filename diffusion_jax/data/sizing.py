"""The shape that suits a set of images, where none was asked for."""

import collections
import dataclasses
import hashlib
import math
import statistics

import numpy as np

from diffusion_jax.data.cache import DECODER_VERSION, ImageFiles
from diffusion_jax.data.dataset import Shape
from diffusion_jax.data.decoding import is_colour, size_of
from diffusion_jax.data.entries import locked_entry, remembered
from diffusion_jax.data.workers import Unreadable, Workers
from diffusion_jax.errors import InputError

FILES_MEASURED = 256
MAX_KEPT_PIXELS = 256 * 256  # images of one size up to this were made for training
SIDE_OF_PHOTOS = 64  # the shorter one, for any others
MAX_ASPECT = 4


@dataclasses.dataclass(frozen=True)
class Wanted:
    """None is whatever suits the images."""

    size: tuple[int, int] | None = None
    channels: int | None = None
    unresized: bool = False  # with no size: the images' own, however large


class _NoImages(Exception):
    pass


def shape_for(files: ImageFiles, wanted: Wanted, workers: Workers) -> Shape:
    def survey() -> Shape:
        choose = _only_size if wanted.unresized else suited_size
        size = wanted.size or choose(_some_sizes(files, workers))
        return *size, wanted.channels or (3 if _any_colour(files, workers) else 1)

    if wanted.size and wanted.channels:
        return survey()
    version = hashlib.sha256(files.stamps.data).hexdigest()
    try:
        with locked_entry(DECODER_VERSION, files.source, dataclasses.astuple(wanted)) as folder:
            return tuple(remembered(folder / "shape.json", version, survey))
    except _NoImages:
        return 1, 1, 1  # not remembered; decoding will say what is wrong with each file


def suited_size(sizes: list[tuple[int, int]]) -> tuple[int, int]:
    """The size that most images share, made smaller if it is large; or else a square."""
    ((common, count),) = collections.Counter(sizes).most_common(1)
    if count <= len(sizes) / 2:
        side = min(SIDE_OF_PHOTOS, statistics.median_low(map(min, sizes)))
        return side, side
    if math.prod(common) <= MAX_KEPT_PIXELS:
        return common
    # Whole eights, so that three halvings are even.
    height, width = (
        8 * round(min(side / min(common), MAX_ASPECT) * SIDE_OF_PHOTOS / 8) for side in common
    )
    return height, width


def _only_size(sizes: list[tuple[int, int]]) -> tuple[int, int]:
    if len(found := sorted({*sizes})) > 1:
        raise InputError(
            f"the images differ in size, as {found[0]} and {found[-1]}; set an image_size"
        )
    return found[0]


def _some_sizes(files: ImageFiles, workers: Workers) -> list[tuple[int, int]]:
    """Of files spread over the source, and of more only while none is an image."""
    count = len(files.stamps)
    order = np.random.default_rng(0).permutation(count) if files.seekable else np.arange(count)
    for places in np.split(order, range(FILES_MEASURED, count, FILES_MEASURED)):
        results = workers.map(size_of, files.at(np.sort(places)), files.bytes_each)
        if sizes := [size for size in results if not isinstance(size, Unreadable)]:
            return sizes
    raise _NoImages


def _any_colour(files: ImageFiles, workers: Workers) -> bool:
    """Every file is asked, until one is: a few colour images must not turn grey."""
    everything = files.at(np.arange(len(files.stamps)))
    return True in workers.map(is_colour, everything, max(files.bytes_each, 50_000))
