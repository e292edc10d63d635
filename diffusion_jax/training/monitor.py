"""Following the steps that the device has finished, without leaving it idle."""

import collections
import dataclasses
import math
import time
from typing import NamedTuple

import jax

from diffusion_jax.config import Train
from diffusion_jax.errors import InputError
from diffusion_jax.progress import Progress, say
from diffusion_jax.training.logs import Logs
from diffusion_jax.training.step import Metrics

MAX_SKIPPED_IN_A_ROW = 20

# JAX would queue 32 steps, which on a slow device is many minutes between Ctrl-C and the save.
MAX_SECONDS_QUEUED, MIN_STEPS_QUEUED = 5, 2


class Dispatched(NamedTuple):
    step: int
    metrics: Metrics  # on the device, perhaps not computed yet
    input_wait: float  # seconds that the host waited for this step's batch


@dataclasses.dataclass
class _Totals:
    """Over the steps since the last log line."""

    started: float
    steps: int = 0
    skipped: int = 0
    loss: float = 0
    grad_norm: float = 0
    input_wait: float = 0

    def summary(self, batch_size: int) -> dict[str, float]:
        seconds, taken = time.perf_counter() - self.started, self.steps - self.skipped
        return {
            "loss": self.loss / taken if taken else math.nan,
            "grad_norm": self.grad_norm / taken if taken else math.nan,
            "skipped": self.skipped,
            "images_per_second": self.steps * batch_size / seconds,
            "input_wait": self.input_wait / seconds,
        }


class Monitor:
    """Shows progress, writes log lines, and ends a run that has diverged."""

    def __init__(self, logs: Logs, train: Train, step: int) -> None:
        self._logs, self._train, self._first_step, self._step = logs, train, step + 1, step
        self._progress = Progress("Step", train.steps, step)
        self._queued: collections.deque[Dispatched] = collections.deque()
        self._max_queued: float = MIN_STEPS_QUEUED
        self._totals = _Totals(time.perf_counter())

    def add(self, dispatched: Dispatched) -> None:
        self._queued.append(dispatched)
        while self._queued and (
            self._queued[0].metrics["loss"].is_ready()  # type: ignore[attr-defined]
            or len(self._queued) > self._max_queued
        ):
            self._read_oldest()

    def catch_up(self) -> None:
        """Waits for every step, and logs the last."""
        while self._queued:
            self._read_oldest()
        if self._totals.steps:
            self._log()

    def restart_clock(self) -> None:
        """Leaves a preview's or a save's time out of the next line's speed."""
        self._totals.started = time.perf_counter()

    def close(self) -> None:
        self._progress.close()

    def _read_oldest(self) -> None:
        self._step, metrics, input_wait = self._queued.popleft()
        metrics, totals = jax.device_get(metrics), self._totals
        totals.steps += 1
        totals.input_wait += input_wait
        if metrics["skipped_in_a_row"]:
            totals.skipped += 1
            say(f"Step {self._step:,} was skipped: its gradient is not finite.")
        else:
            totals.loss += float(metrics["loss"])
            totals.grad_norm += float(metrics["grad_norm"])

        summary = totals.summary(self._train.batch_size)
        steps_a_second = summary["images_per_second"] / self._train.batch_size
        self._max_queued = max(MIN_STEPS_QUEUED, MAX_SECONDS_QUEUED * steps_a_second)
        diverged = metrics["skipped_in_a_row"] >= MAX_SKIPPED_IN_A_ROW
        due = self._step % self._train.log_every == 0 or self._step == self._first_step
        note = "loss {loss:.4f}, {images_per_second:,.1f} images/s".format(**summary)
        self._progress.show(self._step, note, always=due)
        if due or diverged:
            self._log()
        if diverged:
            raise InputError(
                f"training has diverged: {MAX_SKIPPED_IN_A_ROW} gradients in a row were not "
                "finite; lower train.learning_rate or set network.dtype=float32"
            )

    def _log(self) -> None:
        self._logs.write_scalars(self._step, self._totals.summary(self._train.batch_size))
        self._totals = _Totals(time.perf_counter())
