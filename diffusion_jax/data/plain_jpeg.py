"""A short cut for small JPEG files, on which `Image.open` takes longer than the decoding."""

import functools
import os
import struct

from PIL import Image

MAX_PLAIN_BYTES = 16_000
START, FRAME, SCAN = b"\xff\xd8", b"\xff\xc0", b"\xff\xda"
# JFIF, quantisation, Huffman and comments. EXIF, a profile or anything else could change the image.
HARMLESS = (b"\xff\xe0", b"\xff\xdb", b"\xff\xc4", b"\xff\xfe")


def read_plain_jpeg(file: str | bytes, shape: tuple[int, int, int]) -> bytes | None:
    """The pixels of a baseline JPEG that has this shape and no metadata; else None."""
    data = file if isinstance(file, bytes) else _start_of(file)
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
    canvas = _canvas(*shape)
    canvas.frombytes(data, "jpeg", (canvas.mode, ""))
    return canvas.tobytes()


def _start_of(path: str) -> bytes:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return os.read(descriptor, MAX_PLAIN_BYTES + 1)
    finally:
        os.close(descriptor)


@functools.lru_cache(maxsize=1)
def _canvas(height: int, width: int, channels: int) -> Image.Image:
    """A worker decodes one file at a time, and making an image would add a third to each."""
    return Image.new("L" if channels == 1 else "RGB", (width, height))
