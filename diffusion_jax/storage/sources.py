"""Finding a model's files: in a folder, in a workdir's newest checkpoint, or on the hub."""

import dataclasses
import os
import re
from collections.abc import Sequence
from pathlib import Path

from diffusion_jax.errors import InputError
from diffusion_jax.files import local_path

HUB_ID = re.compile(r"(\w[\w.-]*)/\w[\w.-]*", re.ASCII)


@dataclasses.dataclass(frozen=True)
class Source:
    name: str  # as the user gave it
    folder: Path
    on_hub: bool = False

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

        return Source(str(source), hub.fetch_configs(str(source)), on_hub=True)
    path = local_path(source)
    if path.is_file():
        raise InputError(f"{source} is a file; name the folder that holds the model and its config")
    for pipeline in (path, *[path.parent] * (path.name == "unet")):
        if (pipeline / "model_index.json").is_file():
            return Source(str(source), pipeline)
    return Source(str(source), path if is_checkpoint(path) else latest_checkpoint(path) or path)


def is_checkpoint(path: Path) -> bool:
    return (path / "record" / "metadata").is_file()


def latest_checkpoint(workdir: Path) -> Path | None:
    """A save in progress, or cut short, has a suffix on its name, so it is not found."""
    whole = [path for path in workdir.glob("checkpoints/*") if path.name.isdecimal()]
    return max(whole, key=lambda path: int(path.name), default=None)
