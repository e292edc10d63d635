"""`metrics.jsonl` and TensorBoard events."""

import json
import math
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from PIL import Image
from tensorboardX import SummaryWriter

from diffusion_jax.files import replacing


class Logs:
    """Opening them drops what was logged after `step`, since those steps will be taken again."""

    def __init__(self, workdir: Path, step: int) -> None:
        self._path = workdir / "metrics.jsonl"
        if self._path.exists():
            lines = self._path.read_text().splitlines(keepends=True)
            with replacing(self._path) as partial:
                partial.write_text("".join(line for line in lines if _step_of(line) <= step))
        self._events = SummaryWriter(str(workdir), purge_step=step + 1, flush_secs=10)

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

    def close(self) -> None:
        self._events.close()


def _step_of(line: str) -> float:
    """A line that a kill cut short counts as after every step."""
    try:
        return json.loads(line)["step"] if line.endswith("\n") else math.inf
    except ValueError:
        return math.inf
