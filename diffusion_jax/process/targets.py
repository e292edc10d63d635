"""What a network's output means. This is the only place that tells ε, x_0 and v apart."""

from typing import Literal, NamedTuple

import numpy as np

from diffusion_jax.process.schedules import Batch, Level, Schedule, Table

# ε is the paper's. v = √ᾱ ε − √(1 − ᾱ) x_0 is from Salimans and Ho 2022.
Target = Literal["eps", "x0", "v"]


class Prediction(NamedTuple):
    """Of a network that learns the reverse step's variance too."""

    x0: Batch
    mix: Batch  # σ² = β^mix β̃^(1 − mix). Nichol and Dhariwal 2021, eq. 15


def target_of(target: Target, level: Level, x0: Batch, noise: Batch) -> Batch:
    return {"eps": noise, "x0": x0, "v": level.signal * noise - level.noise * x0}[target]


def error_gains(target: Target, schedule: Schedule) -> Table:
    """The squared error of ε, over that of the network's output."""
    alpha_bar = schedule.tables.alpha_bar
    return {"eps": np.ones_like(alpha_bar), "x0": alpha_bar / (1 - alpha_bar), "v": alpha_bar}[
        target
    ]


def to_x0(target: Target, level: Level, x_t: Batch, output: Batch) -> Batch:
    match target:
        case "eps":
            return (x_t - level.noise * output) / level.signal
        case "x0":
            return output
        case "v":
            return level.signal * x_t - level.noise * output


def to_noise(target: Target, level: Level, x_t: Batch, output: Batch) -> Batch:
    match target:
        case "eps":
            return output
        case "x0":
            return (x_t - level.signal * output) / level.noise
        case "v":
            return level.noise * x_t + level.signal * output
