"""Files of named tensors."""

from collections.abc import Mapping
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import safetensors.numpy

from diffusion_jax.errors import InputError, gist
from diffusion_jax.storage.torch_archives import read_torch_archive

Tensors = dict[str, np.ndarray]


def read_tensors(path: Path) -> Tensors:
    try:
        safe = path.suffix == ".safetensors"
        return (safetensors.numpy.load_file if safe else read_torch_archive)(path)
    except Exception as error:  # a damaged pickle can raise anything
        raise InputError(
            f"{path} cannot be read as weights ({gist(error)}); copy or download it again"
        ) from error


def checked(
    path: Path,
    tensors: Tensors,
    shapes: Mapping[str, tuple[int, ...]],
    network: str = "the config beside it",
) -> Tensors:
    """The tensors in float32, if they are just the ones that the network needs."""
    faults = [f"it lacks {name}" for name in shapes if name not in tensors]
    for name, tensor in tensors.items():
        if name not in shapes:
            faults.append(f"{name!r} has no place in the network")
        elif tensor.shape != shapes[name] or not jnp.issubdtype(tensor.dtype, jnp.floating):
            faults.append(f"{name} is {tensor.dtype}{tensor.shape}, not float{shapes[name]}")
    if faults:
        raise InputError(f"{path} does not fit {network}: {faults[0]}")
    tensors = {name: tensor.astype(np.float32, copy=False) for name, tensor in tensors.items()}
    for name, tensor in tensors.items():
        if not np.isfinite(tensor).all():
            raise InputError(f"{path} is damaged: {name} holds values that are not finite")
    return tensors


def write_tensors(path: Path, tensors: Tensors, metadata: dict[str, str] | None = None) -> None:
    # safetensors writes a transposed array's memory as it lies. Its own writer ignores the umask.
    contiguous = {name: np.ascontiguousarray(tensor, "<f4") for name, tensor in tensors.items()}
    path.write_bytes(safetensors.numpy.save(contiguous, metadata))
