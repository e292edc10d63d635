"""From an image file to the pixels that a viewer shows, at the model's size."""

from pathlib import Path
from typing import IO

import numpy as np
from jaxtyping import UInt8
from PIL import Image, ImageOps

Shape = tuple[int, int, int]  # height, width, channels
Picture = UInt8[np.ndarray, "height width channels"]

# Not all that Pillow reads: it would hand PostScript to Ghostscript to run.
FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "TIFF", "BMP", "GIF", "PPM")


def decode(file: Path | IO[bytes], shape: Shape) -> Picture:
    with Image.open(file, formats=FORMATS) as image:
        return fit(ImageOps.exif_transpose(image), shape)


def fit(image: Image.Image, shape: Shape) -> Picture:
    """Shows transparency on white, crops the centre and resizes with antialiasing."""
    height, width, channels = shape
    if image.mode == "F" or image.mode.startswith("I"):
        # Pillow's own conversion would clip these at 255, not scale them.
        white = 1 if image.mode == "F" else 65535
        image = Image.fromarray(
            np.rint(np.clip(np.asarray(image) / white, 0, 1) * 255).astype("u1")
        )
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("L" if channels == 1 else "RGB")
    return np.asarray(ImageOps.fit(image, (width, height), Image.Resampling.LANCZOS)).reshape(shape)
