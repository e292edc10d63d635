"""Writing samples as a grid, an `.npz` or a folder, one batch at a time."""

import itertools
import math
import os
import zipfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from jaxtyping import ArrayLike, Float, UInt8
from PIL import Image

from diffusion_jax.errors import InputError
from diffusion_jax.files import local_path, replacing

HostPixels = UInt8[np.ndarray, "batch height width channels"]
SamplesShape = tuple[int, int, int, int]  # count, height, width, channels

GAP = 2  # pixels between a grid's images
MAX_GRID_PIXELS = 80_000_000  # a grid is held in memory, and Pillow warns of larger files


def to_pixels(images: Float[np.ndarray, "batch height width channels"]) -> HostPixels:
    if not np.isfinite(images).all():
        raise InputError("the samples hold NaN, so they were not saved; try an earlier checkpoint")
    return np.rint(np.clip(images, 0, 1) * 255).astype(np.uint8)


def save_grid(
    images: Float[ArrayLike, "*rows columns height width channels"], path: str | os.PathLike[str]
) -> None:
    """Writes floats in [0, 1] as a PNG: near-square for a batch, or a row each for several."""
    array, output = np.asarray(images), local_path(path)
    if array.ndim not in (4, 5) or not array.size or array.dtype.kind in "iub":
        raise InputError(f"a grid needs a batch of float images, not {array.dtype}{array.shape}")
    if output.suffix.lower() != ".png":
        raise InputError(f"a grid is a .png file, and {path} is not")
    pixels = to_pixels(array.reshape(-1, *array.shape[-3:]))
    write_samples(output, pixels.shape, [pixels], array.shape[1] if array.ndim == 5 else None)


def write_samples(
    output: Path, shape: SamplesShape, batches: Iterable[HostPixels], columns: int | None = None
) -> None:
    """The suffix picks the form. A bad `output` fails before the first batch is asked for."""
    suffix = output.suffix.lower()
    if suffix != ".npz" and shape[-1] not in (1, 3, 4):
        raise InputError(f"a picture cannot show {shape[-1]} channels; write an .npz")
    if suffix in (".png", ".npz"):
        if output.is_dir():
            raise InputError(f"{output} is a folder; choose another name for the file")
        output.parent.mkdir(parents=True, exist_ok=True)
        with replacing(output) as partial:
            partial.touch()
            if suffix == ".png":
                _write_grid(partial, shape, batches, columns)
            else:
                _write_npz(partial, shape, batches)
    elif suffix == ".npy" or suffix in Image.registered_extensions():
        raise InputError(f"cannot write {suffix}; name a .png grid, an .npz file or a folder")
    else:
        _write_folder(output, shape, batches)


def grid_size(shape: SamplesShape, remedy: str, columns: int | None = None) -> tuple[int, int]:
    """A grid's width and height, near-square by default; if too large, an error with `remedy`."""
    count, height, width, _ = shape
    columns = columns or math.ceil(math.sqrt(count))
    size = columns * (width + GAP) + GAP, math.ceil(count / columns) * (height + GAP) + GAP
    if math.prod(size) > MAX_GRID_PIXELS:
        raise InputError(f"{count:,} samples are too many for one grid; {remedy}")
    return size


def _write_grid(
    path: Path, shape: SamplesShape, batches: Iterable[HostPixels], columns: int | None
) -> None:
    _, height, width, channels = shape
    size = grid_size(shape, "write an .npz or a folder", columns)
    columns = size[0] // (width + GAP)
    grid = Image.new({1: "L", 3: "RGB", 4: "RGBA"}[channels], size, "white")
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
