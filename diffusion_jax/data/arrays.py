"""Arrays of any numeric type, as examples in their own units."""

import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from jaxtyping import Float, Int, Num

from diffusion_jax.data import array_files
from diffusion_jax.data.dataset import NO_CLASS, Dataset, as_real, lots_by_position
from diffusion_jax.data.entries import locked_entry, remembered
from diffusion_jax.errors import InputError
from diffusion_jax.progress import Progress
from diffusion_jax.scaling import MAX_MAGNITUDE, Scaling, measure_scaling

Examples = Num[np.ndarray, "examples height width channels"]

MAX_CLASS_NUMBER = 100_000


@contextlib.contextmanager
def mapped(path: Path, key: str) -> Iterator[tuple[np.ndarray, Path, str]]:
    """The array, its folder in the cache, and a text that changes when the file does."""
    status = path.stat()
    version = f"{status.st_size}/{status.st_mtime_ns}/{status.st_ctime_ns}"

    with locked_entry("arrays", str(path), key) as folder:
        copy, note = folder / "array.npy", folder / "file.json"
        if not copy.exists():  # either none is needed, which is quick to find, or it was deleted
            note.unlink(missing_ok=True)
        copied = remembered(note, version, lambda: array_files.unpack(path, key, copy) == copy)
        yield np.asarray(np.load(copy if copied else path, mmap_mode="r")), folder, version


def open_arrays(path: Path, key: str, label_key: str, channel_axis: int | None) -> Dataset:
    with mapped(path, key) as (array, folder, version):
        examples = _as_examples(path, array, channel_axis)
        scaling = remembered(
            folder / f"scaling_{channel_axis}.json",
            version,
            lambda: dataclasses.astuple(measure_scaling(_checked_pieces(path, examples))),
        )
    count = len(examples)
    classes, labels = _classes(path, label_key, count)
    scaling = Scaling(*map(tuple, scaling))
    return Dataset(examples, np.arange(count), labels, lots_by_position(count), classes, scaling)


def _as_examples(path: Path, array: np.ndarray, channel_axis: int | None) -> Examples:
    holds = f"{path} holds an array of shape {array.shape}"
    if array.dtype.kind not in "biufc":
        raise InputError(f"{path} holds {array.dtype}, not numbers; save a numeric array")
    if array.ndim not in (3, 4) or not array.size:
        raise InputError(
            f"{holds}; it must be (examples, height, width), with or without channels, and not "
            "empty; give signals a height of 1"
        )
    if array.ndim == 3:
        if channel_axis is not None:
            raise InputError(f"{holds}, which has no channel axis; leave data.channel_axis unset")
        if array.shape[2] <= 4 and array.shape[1] >= 4 * array.shape[2]:
            raise InputError(
                f"{holds}, whose last axis could be channels or a width; "
                "reshape it to (examples, height, width, channels)"
            )
        return array[..., None]
    _, first, middle, last = array.shape
    square, few = first != middle == last > 1, 2 * first <= min(middle, last)
    if channel_axis is None and (square or few or middle == 1 < first < last):
        raise InputError(
            f"{holds}, whose channels may come first; set data.channel_axis to 1 for {first} "
            f"channels of {middle}×{last}, or to -1 for {last} channels of {first}×{middle}"
        )
    return np.moveaxis(array, channel_axis or -1, -1)


def _checked_pieces(path: Path, examples: Examples) -> Iterator[Float[np.ndarray, "channels n"]]:
    done = 0
    with contextlib.closing(Progress("Measuring", len(examples))) as progress:
        for piece in map(as_real, array_files.pieces(examples)):
            values = np.ascontiguousarray(np.moveaxis(piece, -1, 0), np.float64)
            if not -MAX_MAGNITUDE <= values.min() <= values.max() <= MAX_MAGNITUDE:
                channel, example, row, column = np.argwhere(~(abs(values) <= MAX_MAGNITUDE))[0]
                raise InputError(
                    f"{path} holds {values[channel, example, row, column]} in example "
                    f"{done + example}, at row {row}, column {column}, channel {channel}; values "
                    f"must be finite and within ±{MAX_MAGNITUDE}, so fill or drop such examples"
                )
            yield values.reshape(len(values), -1)
            progress.show(done := done + len(piece))


def _classes(path: Path, key: str, count: int) -> tuple[tuple[str, ...], Int[np.ndarray, " count"]]:
    """Labels from 0 up stay the classes' numbers. Any others are names, numbered in order."""
    if not key:
        return (), np.full(count, NO_CLASS, np.int32)
    labels: np.ndarray = array_files.read_whole(path, key)
    if labels.shape in ((count,), (count, 1)):
        labels = labels.ravel()
        if labels.dtype.kind == "S":
            labels = np.strings.decode(labels, "utf-8", "backslashreplace")
        if labels.dtype.kind in "biuf" and (np.mod(labels, 1) == 0).all():
            labels = labels.astype(np.int64)
            if 0 <= labels.min() <= labels.max() < MAX_CLASS_NUMBER:
                return tuple(map(str, range(labels.max() + 1))), labels.astype(np.int32)
        if labels.dtype.kind in "iU":
            names, numbers = np.unique(labels, return_inverse=True)
            return tuple(map(str, names.tolist())), numbers.astype(np.int32)
    raise InputError(
        f"{key!r} in {path} is {labels.dtype}{labels.shape}; labels must be {count} names "
        "or whole numbers"
    )
