"""Finding one array in an `.npy` or `.npz` file, and mapping it. Pickles are never read."""

import contextlib
import shutil
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np
from jaxtyping import Shaped
from numpy.lib.npyio import NpzFile

from diffusion_jax.data.entries import require_cache_space
from diffusion_jax.errors import InputError, gist
from diffusion_jax.files import PARTIAL, replacing

BYTES_AT_ONCE = 2**24


def unpack(path: Path, key: str, copy: Path) -> Path:
    """An `.npy` file in which each example lies together: `path` itself if it is one, or `copy`."""
    with _reading(path):
        loaded = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(loaded, NpzFile):
            with loaded, _member(path, key) as (member, size):
                require_cache_space(copy.parent, size)
                with _writing(copy) as file:
                    shutil.copyfileobj(member, file, BYTES_AT_ONCE)
            found, loaded = copy, np.load(copy, mmap_mode="r", allow_pickle=False)
        elif key:
            raise InputError(f"{path} holds one array, with no key; leave data.key empty")
        else:
            found = path
    if loaded.flags.c_contiguous:
        return found
    require_cache_space(copy.parent, loaded.nbytes)  # Fortran's order, as MATLAB's arrays have
    with _writing(copy) as file:
        header = np.lib.format.header_data_from_array_1_0(loaded) | {"fortran_order": False}
        np.lib.format.write_array_header_2_0(file, header)
        for piece in pieces(loaded):
            file.write(piece.tobytes())
    return copy


def read_whole(path: Path, key: str) -> Shaped[np.ndarray, "..."]:
    if not zipfile.is_zipfile(path):
        raise InputError(f"{path} holds one array, so {key!r} is not in it; use an .npz")
    with _reading(path), _member(path, key) as (member, _):
        return np.lib.format.read_array(member, allow_pickle=False)


def pieces(array: Shaped[np.ndarray, " examples *shape"]) -> list[np.ndarray]:
    """Views of whole examples, each small enough to hold as float64."""
    size = max(1, BYTES_AT_ONCE // 8 // max(1, array[:1].size))
    return np.split(array, range(size, len(array), size))


@contextlib.contextmanager
def _member(path: Path, key: str) -> Iterator[tuple[IO[bytes], int]]:
    with zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if name.endswith(".npy")]
        shapes = {name.removesuffix(".npy"): _shape_of(archive, name) for name in names}
        entry = archive.getinfo(f"{_chosen_key(path, shapes, key)}.npy")
        with archive.open(entry) as member:
            yield member, entry.file_size


def _chosen_key(path: Path, shapes: dict[str, tuple[int, ...]], key: str) -> str:
    likely = [name for name, shape in shapes.items() if len(shape) >= 3]
    if key in shapes or (not key and len(likely or shapes) == 1):
        return key or next(iter(likely or shapes))
    listing = ", ".join(f"{name!r} {shape}" for name, shape in list(shapes.items())[:12])
    if key:
        raise InputError(f"{path} has no array {key!r}; it holds {listing}")
    raise InputError(
        f"{path} holds {listing or 'nothing'}; name the examples' array as data.key, "
        "or in --mode=eval as FILE@KEY"
    )


def _shape_of(archive: zipfile.ZipFile, name: str) -> tuple[int, ...]:
    with archive.open(name) as member:
        if np.lib.format.read_magic(member) == (1, 0):
            return np.lib.format.read_array_header_1_0(member)[0]
        return np.lib.format.read_array_header_2_0(member)[0]


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[IO[bytes]]:
    for left_by_a_kill in path.parent.glob(f"{PARTIAL}*"):
        left_by_a_kill.unlink()
    with replacing(path) as partial, partial.open("wb") as file:
        yield file


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (ValueError, EOFError, KeyError, zipfile.BadZipFile, zlib.error) as error:
        if "object" in str(error).lower():
            raise InputError(
                f"{path} holds pickled objects, which could run code, or is not a NumPy file; "
                "save examples as np.stack(examples), and names as labels.astype(str)"
            ) from None
        raise InputError(f"{path} is damaged or cut short ({gist(error)}); save it again") from None
