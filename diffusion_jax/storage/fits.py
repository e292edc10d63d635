"""Fitted samplers on disk. Each names the weights it was fitted to, and serves no others."""

import dataclasses
from pathlib import Path

import platformdirs

from diffusion_jax.config import parse
from diffusion_jax.files import replacing
from diffusion_jax.model import Params
from diffusion_jax.places import Place
from diffusion_jax.sampling.fitted import Fitted
from diffusion_jax.spec import Diffusion, Spec
from diffusion_jax.storage.records import read_versioned, write_json
from diffusion_jax.storage.sources import Source
from diffusion_jax.weights import digest

FORMAT_VERSION = 1
FOLDER, NAME_DIGITS = "fits", 16
SHIPPED = Path(__file__).with_name("shipped_fits")


@dataclasses.dataclass(frozen=True)
class _Record:
    diffusion: Diffusion
    sampler: Fitted


def fits_place(source: Source) -> Place:
    """Where new fits go. The hub's cache is not ours to write in, and may be emptied."""
    ours = Place(platformdirs.user_data_path("diffusion_jax"))
    return (ours if source.on_hub else source.place) / FOLDER


def with_stored_fits(source: Source, params: Params) -> Spec:
    """Ours are read first, so that the user's own take their place."""
    checksum = digest(params.weights)
    pattern = f"{checksum[:NAME_DIGITS]}_*.json"
    folders = dict.fromkeys([SHIPPED, source.folder / FOLDER, fits_place(source).fetch()])
    paths = [path for folder in folders for path in sorted(folder.glob(pattern))]
    records = [parse(_Record, read_versioned(path, FORMAT_VERSION), str(path)) for path in paths]
    fits = [record.sampler for record in records if record.diffusion == params.spec.diffusion]
    return params.spec.with_fits(checksum, fits)


def write_fit(folder: Path, params: Params, fit: Fitted) -> Path:
    record = dataclasses.asdict(_Record(params.spec.diffusion, fit))
    path = folder / f"{digest(params.weights)[:NAME_DIGITS]}_{fit.depth}.json"
    with replacing(path) as partial:
        write_json(partial, {"format_version": FORMAT_VERSION, **record})
    return path
