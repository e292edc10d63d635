"""Settling the fields that a config leaves open, from the data and the run's length."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from diffusion_jax.config import Config, Fields, fields_of, parse_fields
from diffusion_jax.data.dataset import NO_CLASS, Dataset
from diffusion_jax.data.holding_out import MIN_TO_SPARE_ONE
from diffusion_jax.errors import InputError

FOR_IMAGES = {
    "data.flip": True,
    "sampling.clip": True,
    "network.dropout": 0.1,
    "diffusion.schedule": "linear",
}
FINE_TUNING_RATE, MAX_RATE = 1e-4, 1.4e-2
SHARES_OF_MUONS_RATE = {"muon": 1, "adam": 1 / 5, "adamw": 1 / 5, "lion": 1 / 25}

MAX_CLASSES_FOUND = 1000  # more subfolders than this are taken to be only filing
LOWEST_LEVEL_PIXELS, MAX_ATTENDED_PIXELS = 8 * 8, 16 * 16
MULTIPLIERS = {2: (1, 2), 3: (1, 2, 2), 4: (1, 2, 2, 4), 5: (1, 1, 2, 2, 4)}


def read_config(config: ConfigDict) -> Config:
    """For a config that gives the shape of its images itself."""
    return settle(fields_of(config), None, images=True)


def settle(fields: Fields, data: Dataset | None, images: bool) -> Config:
    fields = filled(fields, FOR_IMAGES if images else _for_arrays(fields))
    fields = filled(fields, _from_data(fields, data))
    for rule in (_width_and_depth, _network_details, _training):
        fields = filled(fields, rule(fields))
    return parse_fields(filled(fields, by_length(fields)))


def filled(fields: Fields, values: Mapping[str, Any]) -> Fields:
    return fields | {name: value for name, value in values.items() if fields[name] is None}


def by_length(fields: Fields) -> Fields:
    """What a longer run settles again. Not the warm-up, since it must not go back into that."""
    steps = fields["train.steps"]
    tenth = int(np.clip(steps // 10, 100, 2000))
    return {
        "train.learning_rate": _learning_rate(fields),
        # Where its warm-up ends, so that it always averages about a tenth of the steps so far.
        "train.ema_decay": (1 + steps) / (10 + steps),
        **{f"train.{name}_every": tenth for name in ("held_out", "preview", "checkpoint")},
    }


def _for_arrays(fields: Fields) -> Fields:
    """Samples must keep the data's spread, at every scale."""
    solver = fields["sampling.sampler"] in ("dpm_solver", "unipc")
    return {
        "data.flip": False,
        "sampling.clip": False,
        "network.dropout": 0.0,
        # A field's largest scales hold so much power that they outlast the linear schedule.
        "diffusion.schedule": "cosine",
        # The other grids would step over the noise levels at which those scales are drawn.
        "sampling.grid": "log_snr" if solver else None,
        "sampling.steps": min(40, fields["diffusion.steps"]) if solver else None,
    }


def _from_data(fields: Fields, data: Dataset | None) -> Fields:
    if data is None:
        if fields["data.image_size"] is None or fields["data.channels"] is None:
            raise InputError("this config takes its shape from the data, so set data.source")
        return {"data.classes": False, "data.held_out": 0}
    most = max(64, 2 * (fields["train.batch_size"] or 0))
    spare = max(int(len(data) >= MIN_TO_SPARE_ONE), len(data) // 20)
    costs_nothing = fields["data.held_out_split"] in data.other_splits
    return {
        "data.image_size": data.shape[:2],
        "data.channels": data.shape[2],
        "data.classes": bool(fields["data.label_key"]) or _has_classes(data),
        "data.held_out": most if costs_nothing else min(spare, most),
    }


def _has_classes(data: Dataset) -> bool:
    most = min(MAX_CLASSES_FOUND, len(data) // 2)
    return 2 <= len(data.classes) <= most and bool(np.mean(data.labels == NO_CLASS) <= 0.1)


def _width_and_depth(fields: Fields) -> Fields:
    levels = next(
        n for n in range(2, 13) if _pixels(fields, n - 1) <= LOWEST_LEVEL_PIXELS or n == 12
    )
    return {
        # The first level must be wide enough to carry every channel's noise through.
        "network.channels": 32 * max(2, math.ceil(fields["data.channels"] / 16)),
        "network.multipliers": MULTIPLIERS.get(levels, (1, 1, 2, 2, *[4] * (levels - 4))),
    }


def _network_details(fields: Fields) -> Fields:
    channels, multipliers = fields["network.channels"], fields["network.multipliers"]
    shared = math.gcd(channels, *(round(channels * multiplier) for multiplier in multipliers))
    small = [n for n in range(1, len(multipliers)) if _pixels(fields, n) <= MAX_ATTENDED_PIXELS]
    return {
        # Four channels a group or more: with one, it would cancel the timestep's embedding.
        "network.groups": math.gcd(32, shared, max(1, shared // 4)),
        "network.attention_levels": tuple(small[:1]),
        "diffusion.prediction": "v",
    }


def _training(fields: Fields) -> Fields:
    steps, predicts_v = fields["train.steps"], fields["diffusion.prediction"] == "v"
    no_signal = fields["diffusion.zero_terminal_snr"]
    # These two schedules end far beyond the noise levels that log_snr_normal draws.
    focused = predicts_v and not (fields["diffusion.schedule"] == "cosine" or no_signal)
    return {
        "train.optimizer": "adam" if fields["train.init_from"] else "muon",
        "train.loss": "v" if predicts_v or no_signal else "simple",
        "train.timesteps": "log_snr_normal" if focused else "uniform",
        "train.batch_size": int(np.clip(2 ** round(19 - math.log2(_pixels(fields, 0))), 16, 64)),
        "train.warmup_steps": min(steps // 20, 1000),
    }


def _learning_rate(fields: Fields) -> float:
    """From scratch, it is near what was best in short runs, and extrapolates from there."""
    if fields["train.init_from"]:
        return FINE_TUNING_RATE
    size = fields["train.steps"] * fields["network.channels"]
    muons = min(MAX_RATE, 0.3 * math.sqrt(fields["train.batch_size"] / size))
    return float(f"{muons * SHARES_OF_MUONS_RATE[fields['train.optimizer']]:.1e}")


def _pixels(fields: Fields, level: int) -> int:
    sides = np.broadcast_to(fields["data.image_size"], 2)
    return math.prod(math.ceil(side / 2**level) for side in sides)
