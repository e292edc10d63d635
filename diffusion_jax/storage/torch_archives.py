"""Reading the tensors of a `torch.save` file without torch, and without running its code."""

import collections
import functools
import pickle
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import jax.numpy as jnp
import numpy as np

STORAGES = {
    "FloatStorage": "float32",
    "DoubleStorage": "float64",
    "HalfStorage": "float16",
    "BFloat16Storage": "bfloat16",
    "LongStorage": "int64",  # batch normalisation counts its batches
}
STREAM_MAGIC = 0x1950A86A20F9469CFC6C

Storage = Callable[[str, str, int], np.ndarray]  # from its key, dtype and length


def read_torch_archive(path: Path) -> dict[str, np.ndarray]:
    with path.open("rb") as file:
        read = _read_zip if file.read(2) == b"PK" else _read_stream
        file.seek(0)
        return {str(name): np.asarray(value) for name, value in read(file).items()}


def _read_zip(file: IO[bytes]) -> Any:
    with zipfile.ZipFile(file) as archive:
        if any(entry.compress_type != zipfile.ZIP_STORED for entry in archive.infolist()):
            raise ValueError("torch does not compress its archives")
        root = archive.namelist()[0].partition("/")[0]

        @functools.cache
        def storage(key: str, dtype: str) -> np.ndarray:
            return np.frombuffer(archive.read(f"{root}/data/{key}"), jnp.dtype(dtype))

        with archive.open(f"{root}/data.pkl") as pickled:
            return _unpickled(pickled, lambda key, dtype, length: storage(key, dtype))


def _read_stream(file: IO[bytes]) -> Any:
    """Before torch 1.6: three pickles of header, the tensors, their keys, then each one's bytes."""
    empty: dict[str, np.ndarray] = {}

    def storage(key: str, dtype: str, length: int) -> np.ndarray:
        return empty.setdefault(key, np.empty(length, jnp.dtype(dtype)))

    if _unpickled(file, storage) != STREAM_MAGIC:
        raise ValueError("torch did not write it")
    _version, _system, tensors, keys = (_unpickled(file, storage) for _ in range(4))
    for values in map(empty.pop, keys):
        length = int.from_bytes(file.read(8), "little")
        if length != len(values) or file.readinto(values.view(np.uint8)) != values.nbytes:  # type: ignore[attr-defined]
            raise ValueError("it is cut short")
    if empty:
        raise ValueError("some tensors have no values")
    return tensors


def _unpickled(file: IO[bytes], storage: Storage) -> Any:
    class TensorsOnly(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            if (module, name) == ("collections", "OrderedDict"):
                return collections.OrderedDict
            # Copies, since a pickle can set attributes.
            if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
                return functools.partial(_view)
            if (module, name) == ("torch._utils", "_rebuild_parameter"):
                return lambda tensor, *_: tensor
            if module == "torch" and name in STORAGES:
                return STORAGES[name]
            raise ValueError(f"it holds {module}.{name}, which is not a tensor of floats")

        def persistent_load(self, pid: Any) -> np.ndarray:
            _, dtype, key, _device, length, *part_of = pid
            if dtype not in STORAGES.values():
                raise ValueError(f"it holds {dtype!r}, which is not a type of float")
            if any(part_of):
                raise ValueError("it was saved by a torch older than 0.4")
            return storage(key, dtype, length)

    return TensorsOnly(file).load()


def _view(
    storage: np.ndarray, offset: int, shape: tuple[int, ...], strides: tuple[int, ...], *_: object
) -> np.ndarray:
    """Unlike `as_strided`, this constructor checks that the view stays inside the storage."""
    size = storage.itemsize
    return np.ndarray(shape, storage.dtype, storage, offset * size, [s * size for s in strides])
