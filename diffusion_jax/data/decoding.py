"""From an image file to the pixels that a viewer shows, at the model's size."""

import contextlib
import functools
import io
import os
import warnings
from collections.abc import Iterator

from PIL import ExifTags, Image, ImageCms, ImageOps, PngImagePlugin

from diffusion_jax.data.plain_jpeg import read_plain_jpeg

File = str | bytes  # a path, or the contents

# Not all that Pillow reads: it would hand PostScript to Ghostscript to run.
FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "TIFF", "BMP", "GIF", "PPM", "JPEG2000", "HEIF")
MAX_PIXELS = 500_000_000  # the largest cameras give 400 million, by shifting the sensor
# These are TIFF files, in which Pillow would find only a thumbnail.
CAMERA_RAW = (".3fr", ".arw", ".cr2", ".dng", ".erf", ".iiq", ".nef", ".nrw", ".pef", ".srw")

_TURN = Image.Transpose
UPRIGHT = {  # by EXIF orientation; those from 5 swap the sides
    2: _TURN.FLIP_LEFT_RIGHT,
    3: _TURN.ROTATE_180,
    4: _TURN.FLIP_TOP_BOTTOM,
    5: _TURN.TRANSPOSE,
    6: _TURN.ROTATE_270,
    7: _TURN.TRANSVERSE,
    8: _TURN.ROTATE_90,
}


def set_up_pillow() -> None:
    """These settings are global, so they are only for a process of our own."""
    import pillow_heif

    pillow_heif.register_heif_opener()
    Image.MAX_IMAGE_PIXELS = MAX_PIXELS // 2  # Pillow refuses twice this
    PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY  # editors write megabytes of XMP
    warnings.simplefilter("ignore")


def decode(file: File, shape: tuple[int, int, int]) -> bytes:
    """Height × width × channels bytes, in sRGB."""
    height, width, channels = shape
    if (plain := read_plain_jpeg(file, shape)) is not None:
        return plain
    with _opened(file) as image:
        # A JPEG decodes far faster at an eighth of its size. Twice ours leaves room to antialias.
        image.draft(None, (2 * max(height, width),) * 2)
        image.load()
        small = fit(_upright(_opaque(_in_8_bits(image)), _orientation(image)), height, width)
        if to_srgb := _to_srgb(image.info.get("icc_profile"), small.mode):
            small = to_srgb.apply(small)
        return small.convert("L" if channels == 1 else "RGB").tobytes()


def fit(image: Image.Image, height: int, width: int) -> Image.Image:
    """Crops the centre, and resizes with antialiasing."""
    return ImageOps.fit(image, (width, height), Image.Resampling.LANCZOS)


def size_of(file: File) -> tuple[int, int]:
    """Height and width, upright."""
    with _opened(file) as image:
        # Pillow itself turns a TIFF.
        turned = image.format != "TIFF" and _orientation(image) >= 5
        return image.size if turned else (image.height, image.width)


def is_colour(file: File) -> bool:
    with _opened(file) as image:
        return Image.getmodebase(image.mode) != "L"


@contextlib.contextmanager
def _opened(file: File) -> Iterator[Image.Image]:
    if isinstance(file, str) and os.path.splitext(file)[1].lower() in CAMERA_RAW:
        raise ValueError("a camera's raw file; export it as JPEG or TIFF")
    try:
        image = Image.open(file if isinstance(file, str) else io.BytesIO(file), formats=FORMATS)
    except Image.UnidentifiedImageError:
        raise ValueError("not an image, or not in a format that is read") from None
    with image:
        yield image


def _orientation(image: Image.Image) -> int:
    try:
        orientation = image.getexif().get(ExifTags.Base.Orientation)
    except Exception:  # a viewer shows a photo whose EXIF is damaged
        return 1
    return orientation if orientation in UPRIGHT else 1


def _upright(image: Image.Image, orientation: int) -> Image.Image:
    """`ImageOps.exif_transpose` also writes the EXIF again, which fails on many a real photo's."""
    turn = UPRIGHT.get(orientation)
    return image if turn is None else image.transpose(turn)


def _in_8_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion would clip deep grey at 255, not scale it."""
    if image.mode != "F" and not image.mode.startswith("I"):
        return image
    import numpy as np  # it would be half of a worker's start

    tags, values = getattr(image, "tag_v2", {}), np.asarray(image)  # only a TIFF has tags
    bits = tags.get(ExifTags.Base.BitsPerSample, (16,))[0]
    share = values / np.float32(1 if image.mode == "F" else 2**bits - 1)
    if (image.mode != "F" and bits > 16) or not -0.5 <= share.min() <= share.max() <= 1.5:
        raise ValueError("its values are not shades from black to white; save it as an array")
    if tags.get(ExifTags.Base.PhotometricInterpretation) == 0:  # zero is white
        share = 1 - share
    share[values == image.info.get("transparency", np.nan)] = 1
    return Image.fromarray(np.rint(np.clip(share, 0, 1) * 255).astype(np.uint8))


def _opaque(image: Image.Image) -> Image.Image:
    """In L, RGB or CMYK, whichever its colour profile would be for. Transparency shows white."""
    grey = Image.getmodebase(image.mode) == "L"
    mode = "L" if grey else "CMYK" if image.mode == "CMYK" else "RGB"
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == mode else image.convert(mode)


@functools.lru_cache(maxsize=16)
def _to_srgb(profile: bytes | None, mode: str) -> ImageCms.ImageCmsTransform | None:
    """As in a viewer, a profile that is damaged or does not suit the image is passed over."""
    if not profile or not isinstance(profile, bytes):
        return None
    try:
        return ImageCms.buildTransform(
            ImageCms.getOpenProfile(io.BytesIO(profile)),
            ImageCms.createProfile("sRGB"),
            mode,
            "RGB",
        )
    except ImageCms.PyCMSError:
        return None
