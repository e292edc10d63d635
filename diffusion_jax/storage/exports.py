"""Our own export: safetensors and JSON. docs/models.md gives the format."""

import dataclasses
from pathlib import Path

from flax.traverse_util import unflatten_dict

from diffusion_jax.config import parse
from diffusion_jax.errors import InputError
from diffusion_jax.model import Params, weight_shapes
from diffusion_jax.spec import Spec
from diffusion_jax.storage.records import read_versioned, write_json
from diffusion_jax.storage.sources import Source
from diffusion_jax.storage.tensors import checked, read_tensors, write_tensors
from diffusion_jax.weights import digest, named

FORMAT_VERSION = 3
RECORD, WEIGHTS = "model.json", "model.safetensors"


@dataclasses.dataclass(frozen=True)
class _Record:
    spec: Spec
    weights_sha256: str  # safetensors has no checksum


def read_export(source: Source) -> Params:
    path = source.folder / RECORD
    record = parse(_Record, read_versioned(path, FORMAT_VERSION), str(path))
    shapes = {name: leaf.shape for name, leaf in named(weight_shapes(record.spec)).items()}
    path = source.weights_file([source.folder / WEIGHTS])
    weights = unflatten_dict(checked(path, read_tensors(path), shapes), sep=".")
    if digest(weights) != record.weights_sha256:
        raise InputError(f"{path} is damaged, or another model's: {RECORD} has another checksum")
    return Params(weights, record.spec)


def write_export(params: Params, folder: Path) -> None:
    record = {"spec": params.spec.stored_fields(), "weights_sha256": digest(params.weights)}
    write_json(folder / RECORD, {"format_version": FORMAT_VERSION, **record})
    write_tensors(folder / WEIGHTS, named(params.weights))
