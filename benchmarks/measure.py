"""What both sides of the comparison share."""

import dataclasses
import resource
import statistics
import sys
import time
from collections.abc import Callable

import numpy as np
from jaxtyping import UInt8

ROUNDS = 5
SECONDS_A_ROUND = 1.0


@dataclasses.dataclass(frozen=True)
class Job:
    config: str
    task: str  # "train" or "sample"
    batch_size: int
    dtype: str
    compiled: bool = False  # diffusers under torch.compile


@dataclasses.dataclass(frozen=True)
class Timing:
    first_seconds: float  # the warm-up, with any compilation
    seconds: float  # of one call: the median round
    spread: float  # (slowest − fastest round) / median


@dataclasses.dataclass(frozen=True)
class Result:
    device: str
    images_per_second: float
    spread: float
    first_seconds: float
    peak_bytes: int
    matmul_flops: float  # a second, for a large matrix product in the job's dtype


def time_calls(call: Callable[[], object], wait: Callable[[object], object]) -> Timing:
    """Dispatches calls back to back, as a real run does, and waits at the end of each round."""

    def seconds_each(calls: int) -> float:
        started = time.perf_counter()
        for _ in range(calls):
            result = call()
        wait(result)
        return (time.perf_counter() - started) / calls

    first = 2 * seconds_each(2)  # torch.compile records its CUDA graphs on the second call
    calls = max(1, round(SECONDS_A_ROUND / seconds_each(1)))
    rounds = [seconds_each(calls) for _ in range(ROUNDS)]
    median = statistics.median(rounds)
    return Timing(first, median, (max(rounds) - min(rounds)) / median)


def random_pixels(shape: tuple[int, ...]) -> UInt8[np.ndarray, "*shape"]:
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8)


def matmul_side(on_cpu: bool) -> int:
    return 2048 if on_cpu else 8192


def peak_resident_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )
