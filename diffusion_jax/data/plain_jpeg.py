"""A short cut for small JPEG files, on which `Image.open` takes longer than the decoding."""

import struct

from PIL import Image

from diffusion_jax.data.dataset import Shape

MAX_PLAIN_BYTES = 16_000
START, FRAME, SCAN = b"\xff\xd8", b"\xff\xc0", b"\xff\xda"
# JFIF, quantisation, Huffman and comments. EXIF, a profile or anything else could change the image.
HARMLESS = (b"\xff\xe0", b"\xff\xdb", b"\xff\xc4", b"\xff\xfe")


def read_plain_jpeg(data: bytes, shape: Shape) -> bytes | None:
    """The pixels of a baseline JPEG that has this shape and no metadata; else None."""
    if len(data) > MAX_PLAIN_BYTES or not data.startswith(START):
        return None
    place, frames = 2, []
    while (marker := data[place : place + 2]) != SCAN:
        if marker == FRAME:
            frames.append(data[place + 4 : place + 10])
        elif marker not in HARMLESS:
            return None
        place += 2 + int.from_bytes(data[place + 2 : place + 4])
    if frames != [struct.pack(">BHHB", 8, *shape)]:
        return None
    height, width, channels = shape
    mode = "L" if channels == 1 else "RGB"
    return Image.frombytes(mode, (width, height), data, "jpeg", (mode, "")).tobytes()
