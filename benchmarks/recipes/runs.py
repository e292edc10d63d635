"""What a run is, and the recipes that are compared."""

import dataclasses
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import diffusion_jax as dj
from diffusion_jax.config import Config, Fields, fields_of
from diffusion_jax.recipes import settle

SMALL: Fields = {
    "network.channels": 16,
    "network.multipliers": (1, 2, 2),
    "network.blocks": 1,
    "network.attention_levels": (),
    "network.groups": 4,
    "network.dropout": 0.0,
    "train.batch_size": 32,
}
PAPER: Fields = {"train.learning_rate": 3e-3, "train.warmup_steps": 50}
FAST: Fields = {
    "train.batch_size": 16,
    "diffusion.prediction": "v",
    "train.loss": "v",
    "train.timesteps": "log_snr_normal",
    "train.optimizer": "muon",
    "train.betas": (0.8, 0.95),
    "train.learning_rate": 1.4e-2,
    "train.rate_schedule": "linear",
    "train.warmup_steps": 30,
    "train.ema_power": 8.0,
}
RECIPES = {"diffusers": {}, "paper": PAPER, "fast": FAST}


@dataclasses.dataclass(frozen=True)
class Run:
    data: Path  # holds train/ and test/, each with a folder a class
    recipe: str
    changes: Fields
    seconds: float
    seed: int
    snapshots: int  # at the end, and at each halving of the time before it
    full_size: bool

    @property
    def name(self) -> str:
        changes = [f"{field.partition('.')[2]}={value}" for field, value in self.changes.items()]
        return ",".join([self.recipe, *changes, f"{self.seconds:g}s", f"seed{self.seed}"])

    @property
    def moments(self) -> list[float]:
        return [self.seconds / 2**n for n in reversed(range(self.snapshots))]

    def config(self, data: dj.Dataset, steps: int) -> Config:
        shape = {"data.image_size": data.shape[:2], "data.channels": data.shape[2]}
        own = {"seed": self.seed, "train.steps": steps, "data.flip": data.shape[2] == 3}
        fields = fields_of(dj.default_config()) | ({} if self.full_size else SMALL)
        return settle(fields | RECIPES[self.recipe] | shape | own | self.changes, data, images=True)


@dataclasses.dataclass(frozen=True)
class Snapshot:
    seconds: float  # of training
    steps: int
    params: Any  # the EMA


def clock(on_cpu: bool) -> Callable[[], float]:
    """A CPU run has one core, so the process's time is the wall clock's, less any other job's."""
    return time.process_time if on_cpu else time.perf_counter
