"""Writing samples as a grid, an `.npz` or a folder, one batch at a time."""

import itertools
import math
import zipfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from jaxtyping import Float, UInt8
from PIL import Image

from diffusion_jax.errors import InputError
from diffusion_jax.files import replacing

HostPixels = UInt8[np.ndarray, "batch height width channels"]
SamplesShape = tuple[int, int, int, int]  # count, height, width, channels

GAP = 2  # pixels between a grid's images
MAX_GRID_PIXELS = 80_000_000  # a grid is held in memory, and Pillow warns of larger files


def to_pixels(images: Float[np.ndarray, "batch height width channels"]) -> HostPixels:
    if not np.isfinite(images).all():
        raise InputError("the samples hold NaN, so they were not saved; try an earlier checkpoint")
    return np.rint(images * 255).astype(np.uint8)


def write_samples(output: Path, shape: SamplesShape, batches: Iterable[HostPixels]) -> None:
    """The suffix picks the form. A bad `output` fails before the first batch is asked for."""
    suffix = output.suffix.lower()
    if suffix in (".png", ".npz"):
        if output.is_dir():
            raise InputError(f"{output} is a folder; choose another name for the file")
        output.parent.mkdir(parents=True, exist_ok=True)
        with replacing(output) as partial:
            partial.touch()
            (_write_grid if suffix == ".png" else _write_npz)(partial, shape, batches)
    elif suffix == ".npy" or suffix in Image.registered_extensions():
        raise InputError(f"cannot write {suffix}; name a .png grid, an .npz file or a folder")
    else:
        _write_folder(output, shape, batches)


def grid_size(shape: SamplesShape, remedy: str) -> tuple[int, int]:
    """The width and height of a near-square grid; an error with `remedy` if it is too large."""
    count, height, width, _ = shape
    columns = math.ceil(math.sqrt(count))
    size = columns * (width + GAP) + GAP, math.ceil(count / columns) * (height + GAP) + GAP
    if math.prod(size) > MAX_GRID_PIXELS:
        raise InputError(f"{count:,} samples are too many for one grid; {remedy}")
    return size


def _write_grid(path: Path, shape: SamplesShape, batches: Iterable[HostPixels]) -> None:
    _, height, width, channels = shape
    size = grid_size(shape, "write an .npz or a folder")
    columns = size[0] // (width + GAP)
    grid = Image.new("L" if channels == 1 else "RGB", size, "white")
    for index, pixels in enumerate(itertools.chain.from_iterable(batches)):
        row, column = divmod(index, columns)
        grid.paste(_image(pixels), (GAP + column * (width + GAP), GAP + row * (height + GAP)))
    grid.save(path, "PNG")


def _write_npz(path: Path, shape: SamplesShape, batches: Iterable[HostPixels]) -> None:
    """`np.savez` would need all the samples in memory at once."""
    with (
        zipfile.ZipFile(path, "w") as archive,
        archive.open("samples.npy", "w", force_zip64=True) as file,
    ):
        header = {"descr": "|u1", "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(file, header)
        for batch in batches:
            file.write(batch.tobytes())


def _write_folder(folder: Path, shape: SamplesShape, batches: Iterable[HostPixels]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    if any(folder.iterdir()):
        raise InputError(f"{folder} is not empty; choose a new folder for the samples")
    digits = max(5, len(str(shape[0] - 1)))
    (probe := folder / ".writable").touch()
    probe.unlink()
    for index, pixels in enumerate(itertools.chain.from_iterable(batches)):
        _image(pixels).save(folder / f"{index:0{digits}}.png")


def _image(pixels: UInt8[np.ndarray, "height width channels"]) -> Image.Image:
    return Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)
