"""Following the steps that the device has finished, without making the host wait for it."""

import collections
import math
import statistics
import time
from typing import NamedTuple

import jax

from diffusion_jax.config import Train
from diffusion_jax.errors import InputError
from diffusion_jax.progress import Progress, say
from diffusion_jax.training.logs import Logs
from diffusion_jax.training.step import Metrics

MAX_SKIPPED_IN_A_ROW = 20


class Dispatched(NamedTuple):
    step: int
    metrics: Metrics  # on the device, perhaps not computed yet
    input_wait: float  # seconds that the host waited for this step's batch


class Monitor:
    """Shows progress, and logs the means over the steps since the last line."""

    def __init__(self, logs: Logs, train: Train, step: int) -> None:
        self._logs, self._train, self._first_step = logs, train, step + 1
        self._progress = Progress("Step", train.steps, step)
        self._running: collections.deque[Dispatched] = collections.deque()
        self._finished: list[Dispatched] = []
        self._since = time.perf_counter()

    def add(self, dispatched: Dispatched) -> None:
        self._running.append(dispatched)
        while self._running and self._running[0].metrics["loss"].is_ready():  # type: ignore[attr-defined]
            self._read_oldest()

    def catch_up(self) -> None:
        """Waits for every step, and logs the last."""
        while self._running:
            self._read_oldest()
        if self._finished:
            self._log(always_show=False)

    def restart_clock(self) -> None:
        """Leaves a preview's or a save's time out of the next line's speed."""
        self._since = time.perf_counter()

    def close(self) -> None:
        self._progress.close()

    def _read_oldest(self) -> None:
        step, metrics, input_wait = self._running.popleft()
        metrics = jax.device_get(metrics)
        self._finished.append(Dispatched(step, metrics, input_wait))
        if metrics["skipped_in_a_row"]:
            say(f"Step {step:,} was skipped: its gradient is not finite.")
        if metrics["skipped_in_a_row"] >= MAX_SKIPPED_IN_A_ROW:
            self._log(always_show=False)
            raise InputError(
                f"training has diverged: {MAX_SKIPPED_IN_A_ROW} gradients in a row were not "
                "finite; lower train.learning_rate or set network.dtype=float32"
            )
        if step % self._train.log_every == 0 or step == self._first_step:
            self._log(always_show=True)
        else:
            self._show(always=False)

    def _log(self, always_show: bool) -> None:
        self._logs.write_scalars(self._finished[-1].step, self._summary())
        if always_show:
            self._show(always=True)
        self._finished.clear()
        self.restart_clock()

    def _show(self, always: bool) -> None:
        note = "loss {loss:.4f}, {images_per_second:,.1f} images/s".format(**self._summary())
        self._progress.show(self._finished[-1].step, note, always)

    def _summary(self) -> dict[str, float]:
        seconds = time.perf_counter() - self._since
        taken = [done.metrics for done in self._finished if not done.metrics["skipped_in_a_row"]]
        means = {
            name: statistics.fmean(metrics[name] for metrics in taken) if taken else math.nan
            for name in ("loss", "grad_norm")
        }
        return means | {
            "skipped": len(self._finished) - len(taken),
            "images_per_second": len(self._finished) * self._train.batch_size / seconds,
            "input_wait": sum(done.input_wait for done in self._finished) / seconds,
        }
