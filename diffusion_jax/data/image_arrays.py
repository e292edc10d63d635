"""Images that another tool saved as one array, read as images and not in units of their own."""

import tempfile
import zipfile
from pathlib import Path

import numpy as np
from jaxtyping import Num, UInt8

from diffusion_jax.data import array_files
from diffusion_jax.data.arrays import mapped
from diffusion_jax.data.dataset import NO_CLASS, Dataset, lots_by_position
from diffusion_jax.errors import InputError


def open_image_array(path: Path, key: str) -> Dataset:
    if zipfile.is_zipfile(path) and not key:
        with zipfile.ZipFile(path) as archive:
            if {*archive.namelist()} == {"mu.npy", "sigma.npy"}:
                raise InputError(f"{path} holds only statistics; name the images that they are of")
    with mapped(path, key) as (array, folder, _):
        holds, images = f"{path} holds {array.dtype}{array.shape}", array
        if array.ndim == 3:
            images = array[..., None]
        elif array.ndim == 4 and array.shape[3] not in (1, 3):
            images = np.moveaxis(array, 1, -1)
        if images.ndim != 4 or images.shape[3] not in (1, 3) or not images.size:
            raise InputError(f"{holds}, which is not a batch of grey or colour images")
        if images.dtype != np.uint8:
            images = _as_bytes(holds, images, folder)
    count = len(images)
    return Dataset(images, np.arange(count), np.full(count, NO_CLASS), lots_by_position(count))


def _as_bytes(
    holds: str, images: Num[np.ndarray, "*shape"], scratch: Path
) -> UInt8[np.ndarray, "*shape"]:
    """Only where the range leaves no doubt about what is white."""
    if images.dtype.kind not in "biuf":
        raise InputError(f"{holds}; save images as uint8")
    low, high, pieces = images.min(), images.max(), array_files.pieces(images)
    unit = 0 <= low <= high <= 1
    if not unit and not (0 <= low <= high <= 255 and not any(np.mod(x, 1).any() for x in pieces)):
        raise InputError(
            f"{holds} from {low:g} to {high:g}, so black and white are in doubt; "
            "save images as uint8, or as floats in [0, 1]"
        )
    with tempfile.TemporaryFile(dir=scratch) as file:
        for piece in pieces:
            file.write(np.rint(piece * np.float32(255 if unit else 1)).astype(np.uint8).tobytes())
        file.flush()
        return np.asarray(np.memmap(file, np.uint8, "r", shape=images.shape))
