"""Fitted samplers on disk. Each names the weights it was fitted to, and serves no others."""

import dataclasses
from pathlib import Path

import platformdirs

from diffusion_jax.config import parse
from diffusion_jax.files import replacing
from diffusion_jax.model import Params
from diffusion_jax.sampling.fitted import Fitted
from diffusion_jax.spec import Diffusion
from diffusion_jax.storage.records import read_versioned, write_json
from diffusion_jax.storage.sources import Source
from diffusion_jax.storage.tensors import digest

FORMAT_VERSION = 1
FOLDER = "fits"
SHIPPED = Path(__file__).with_name("shipped_fits")


@dataclasses.dataclass(frozen=True)
class _Record:
    diffusion: Diffusion
    sampler: Fitted


def fits_folder(source: Source) -> Path:
    """Where new fits go. The hub's cache is not ours to write in, and may be emptied."""
    return (
        platformdirs.user_data_path("diffusion_jax") if source.on_hub else source.folder
    ) / FOLDER


def read_fits(source: Source, params: Params) -> list[Fitted]:
    """Ours first, so that the user's own take their place."""
    pattern = f"{_stem(params)}_*.json"
    folders = dict.fromkeys([SHIPPED, source.folder / FOLDER, fits_folder(source)])
    paths = [path for folder in folders for path in sorted(folder.glob(pattern))]
    records = [parse(_Record, read_versioned(path, FORMAT_VERSION), str(path)) for path in paths]
    return [record.sampler for record in records if record.diffusion == params.spec.diffusion]


def write_fit(folder: Path, params: Params, fit: Fitted) -> Path:
    record = dataclasses.asdict(_Record(params.spec.diffusion, fit))
    path = folder / f"{_stem(params)}_{fit.depth}.json"
    with replacing(path) as partial:
        write_json(partial, {"format_version": FORMAT_VERSION, **record})
    return path


def _stem(params: Params) -> str:
    return digest(params.weights)[:16]
