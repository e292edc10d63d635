"""Reading the tensors of a `torch.save` file without torch, and without running its code."""

import collections
import functools
import pickle
import zipfile
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

STORAGES = {
    "FloatStorage": "float32",
    "DoubleStorage": "float64",
    "HalfStorage": "float16",
    "BFloat16Storage": "bfloat16",
}


def read_torch_archive(path: Path) -> dict[str, np.ndarray]:
    with zipfile.ZipFile(path) as archive:
        if any(entry.compress_type != zipfile.ZIP_STORED for entry in archive.infolist()):
            raise ValueError("torch does not compress its archives")
        root = archive.namelist()[0].partition("/")[0]

        @functools.cache
        def storage(key: str, dtype: str) -> np.ndarray:
            return np.frombuffer(archive.read(f"{root}/data/{key}"), jnp.dtype(dtype))

        class TensorsOnly(pickle.Unpickler):
            def find_class(self, module: str, name: str) -> Any:
                if (module, name) == ("collections", "OrderedDict"):
                    return collections.OrderedDict
                if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
                    return functools.partial(_view)  # a copy, since a pickle can set attributes
                if module == "torch" and name in STORAGES:
                    return STORAGES[name]
                raise ValueError(f"it holds {module}.{name}, which is not a tensor of floats")

            def persistent_load(self, pid: Any) -> np.ndarray:
                _, dtype, key, *_ = pid
                if dtype not in STORAGES.values():
                    raise ValueError(f"it holds {dtype!r}, which is not a type of float")
                return storage(key, dtype)

        with archive.open(f"{root}/data.pkl") as file:
            return {
                str(name): np.asarray(value) for name, value in TensorsOnly(file).load().items()
            }


def _view(
    storage: np.ndarray, offset: int, shape: tuple[int, ...], strides: tuple[int, ...], *_: object
) -> np.ndarray:
    """Unlike `as_strided`, this constructor checks that the view stays inside the storage."""
    size = storage.itemsize
    return np.ndarray(shape, storage.dtype, storage, offset * size, [s * size for s in strides])
