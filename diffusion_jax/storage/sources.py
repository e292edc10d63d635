"""Finding a model's files: in a folder, in a workdir's newest checkpoint, or on the hub."""

import dataclasses
import os
import re
from collections.abc import Sequence
from pathlib import Path

from diffusion_jax.errors import InputError
from diffusion_jax.places import Place, place_of
from diffusion_jax.storage.checkpoint_folders import whole_checkpoints

HUB_ID = re.compile(r"(\w[\w.-]*)/\w[\w.-]*", re.ASCII)


@dataclasses.dataclass(frozen=True)
class Source:
    name: str  # as the user gave it
    place: Place
    on_hub: bool = False

    @property
    def folder(self) -> Path:
        return self.place.local

    def weights_file(self, choices: Sequence[Path]) -> Path:
        """The first of these that the model has. Only that one is downloaded."""
        for path in filter(Path.is_file, choices):
            return path
        for path in choices if self.on_hub else ():
            from diffusion_jax.storage import hub

            if hub.fetch_file(self.name, self.folder, path):
                return path
        raise InputError(f"{self.name} has a config but no weights; it needs {choices[0].name}")


def locate(source: str | os.PathLike[str]) -> Source:
    """`owner/name` goes to the hub only if `owner` is not here, so a mistyped path stays local."""
    like_hub_id = isinstance(source, str) and HUB_ID.fullmatch(source)
    if like_hub_id and not Path(like_hub_id[1]).is_dir():
        from diffusion_jax.storage import hub  # slow to import, and most runs never need it

        return Source(str(source), Place(hub.fetch_configs(str(source))), on_hub=True)
    return locate_folder(source)


def locate_folder(source: str | os.PathLike[str]) -> Source:
    place = place_of(source)
    if place.local.is_file():
        raise InputError(f"{source} is a file; name the folder that holds the model and its config")
    for pipeline in (place, *[Place(place.local.parent)] * (place.name == "unet")):
        if (pipeline / "model_index.json").exists():
            return Source(str(source), pipeline)
    return Source(str(source), next(iter(whole_checkpoints(place)), place))
