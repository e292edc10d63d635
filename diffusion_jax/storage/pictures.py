"""Samples as pixels, and pixels as a grid."""

import itertools
import math
from collections.abc import Iterable

import numpy as np
from jaxtyping import Float, UInt8
from PIL import Image

from diffusion_jax.errors import InputError
from diffusion_jax.scaling import Scaling

HostBatch = Float[np.ndarray, "batch height width channels"]
HostPixels = UInt8[np.ndarray, "batch height width channels"]
SamplesShape = tuple[int, int, int, int]  # count, height, width, channels

GAP = 2  # pixels between a grid's images
MAX_GRID_PIXELS = 80_000_000  # a grid is held in memory, and Pillow warns of larger files
MODES = {1: "L", 3: "RGB", 4: "RGBA"}
SPREADS_SHOWN, MAX_CHANNELS_SHOWN = 2.5, 8  # of an array: from its mean to black or white


def to_pixels(batch: HostBatch, scaling: Scaling | None = None) -> HostPixels:
    """An array's channels are grey or colours if there are 1 or 3, and else stand side by side."""
    if scaling is not None:
        batch = 0.5 + scaling.standardised(batch.astype(np.float64)) / (2 * SPREADS_SHOWN)
        if batch.shape[-1] not in (1, 3):
            batch = np.concatenate(np.unstack(batch, axis=-1)[:MAX_CHANNELS_SHOWN], 2)[..., None]
    return np.rint(np.clip(batch, 0, 1) * 255).astype(np.uint8)


def picture_shape(shape: SamplesShape, scaling: Scaling | None) -> SamplesShape:
    """The shape that `to_pixels` gives."""
    height, width, channels = to_pixels(np.empty((0, *shape[1:])), scaling).shape[1:]
    if channels not in MODES:
        raise InputError(f"a picture cannot show {channels} channels; write an .npz")
    return shape[0], height, width, channels


def grid_size(shape: SamplesShape, remedy: str, columns: int | None = None) -> tuple[int, int]:
    """A grid's width and height, near-square by default; if too large, an error with `remedy`."""
    count, height, width, _ = shape
    columns = columns or math.ceil(math.sqrt(count / max(1, width // height)))
    size = columns * (width + GAP) + GAP, math.ceil(count / columns) * (height + GAP) + GAP
    if math.prod(size) > MAX_GRID_PIXELS:
        raise InputError(f"{count:,} samples are too many for one grid; {remedy}")
    return size


def grid_of(shape: SamplesShape, batches: Iterable[HostPixels], columns: int | None) -> Image.Image:
    _, height, width, channels = shape
    size = grid_size(shape, "write an .npz file", columns)
    columns = size[0] // (width + GAP)
    grid = Image.new(MODES[channels], size, "white")
    for index, pixels in enumerate(itertools.chain.from_iterable(batches)):
        row, column = divmod(index, columns)
        grid.paste(to_image(pixels), (GAP + column * (width + GAP), GAP + row * (height + GAP)))
    return grid


def to_image(pixels: UInt8[np.ndarray, "height width channels"]) -> Image.Image:
    return Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)
