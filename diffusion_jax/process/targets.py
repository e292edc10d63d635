"""What a network's output means. This is the only place that tells ε, x_0 and v apart."""

from typing import Literal

from diffusion_jax.process.schedules import Batch, Level

# ε is the paper's. v = √ᾱ ε − √(1 − ᾱ) x_0 is from Salimans and Ho 2022.
Target = Literal["eps", "x0", "v"]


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
