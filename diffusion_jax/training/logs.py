"""`metrics.jsonl` and TensorBoard events."""

import contextlib
import json
import math
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from PIL import Image
from tensorboardX import SummaryWriter

from diffusion_jax.files import replacing
from diffusion_jax.places import Place

METRICS = "metrics.jsonl"


class Logs:
    """Opening them drops what was logged after `step`, since those steps will be taken again."""

    def __init__(self, workdir: Place, step: int) -> None:
        self._workdir, self._path = workdir, workdir.local / METRICS
        kept = [line for logged, line in _lines(workdir) if logged <= step]
        with replacing(self._path) as partial:
            partial.write_bytes(b"".join(kept))
        earlier = set(workdir.local.iterdir())
        self._events = SummaryWriter(str(workdir.local), purge_step=step + 1, flush_secs=10)
        made = set(workdir.local.glob("events.out.tfevents.*")) - earlier
        self._names = [METRICS, *(path.name for path in made)]

    def write_scalars(self, step: int, scalars: Mapping[str, float]) -> None:
        # JSON has no NaN.
        valid = {name: value if math.isfinite(value) else None for name, value in scalars.items()}
        with self._path.open("a") as file:
            file.write(json.dumps({"step": step, **valid}) + "\n")
        for name, value in valid.items():
            if value is not None:
                self._events.add_scalar(name, value, step)

    def write_picture(self, step: int, path: Path) -> None:
        with Image.open(path) as image:
            pixels = np.asarray(image.convert("RGB"))
        self._events.add_image("samples", pixels, step, dataformats="HWC")

    def publish(self) -> None:
        for name in self._names:
            (self._workdir / name).publish()

    def close(self) -> None:
        self._events.close()
        self.publish()


def last_logged_step(workdir: Place) -> int:
    return max((step for step, _ in _lines(workdir)), default=0)


def _lines(workdir: Place) -> list[tuple[int, bytes]]:
    """Each with its step, but for any that a kill or a full disk cut short."""
    path, whole = (workdir / METRICS).fetch(), []
    for line in path.read_bytes().splitlines(keepends=True) if path.exists() else ():
        with contextlib.suppress(ValueError, KeyError, TypeError):
            if line.endswith(b"\n"):
                whole.append((int(json.loads(line)["step"]), line))
    return whole
