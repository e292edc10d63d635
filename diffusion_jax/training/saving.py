"""Storing checkpoints, logs and pictures while the next steps run."""

import collections
import dataclasses
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import jax

from diffusion_jax import hosts
from diffusion_jax.errors import InputError
from diffusion_jax.places import Place
from diffusion_jax.progress import say
from diffusion_jax.storage import checkpoint_folders, checkpoints
from diffusion_jax.training.logs import Logs
from diffusion_jax.training.state import TrainState, stored_trees

SECONDS_BETWEEN_LOG_UPLOADS = 120


class Saver:
    """Its tasks run in order, on one thread. A checkpoint that fails ends the run."""

    def __init__(self, workdir: Place, logs: Logs, data_digest: str) -> None:
        self._workdir, self._logs, self._data_digest = workdir, logs, data_digest
        self._thread = ThreadPoolExecutor(1)
        self._pending: collections.deque[Future[None]] = collections.deque()
        self._logs_stored = time.monotonic()

    def save(self, step: int, state: TrainState) -> None:
        """Blocks only for the copy to the host, and for an earlier save that is not done."""
        if not hosts.is_leader():
            return
        self._wait()
        trees, spec, config = jax.device_get(stored_trees(state)), state.ema.spec, state.config
        about = {"config": dataclasses.asdict(config), "data_digest": self._data_digest}

        def write() -> None:
            _try(self._logs.metrics.publish)  # first, since a resume will not log these steps again
            checkpoints.write(self._workdir, step, spec, about, trees)
            # A run that is skipping steps may have diverged, and must not push out good ones.
            if not trees["training"]["skipped_in_a_row"]:
                _try(lambda: checkpoint_folders.prune(self._workdir, config.train.keep_checkpoints))

        self._pending.append(self._thread.submit(write))

    def later(self, task: Callable[[], None]) -> None:
        self._pending.append(self._thread.submit(_try, task))

    def tend(self) -> None:
        """Raises any failure so far, and keeps a bucket's logs fresh."""
        while self._pending and self._pending[0].done():
            self._pending.popleft().result()
        if time.monotonic() - self._logs_stored > SECONDS_BETWEEN_LOG_UPLOADS:
            self._logs_stored = time.monotonic()
            self.later(self._logs.publish)

    def close(self) -> None:
        with self._thread:
            self._wait()

    def _wait(self) -> None:
        while self._pending:
            self._pending.popleft().result()


def _try(chore: Callable[[], None]) -> None:
    try:
        chore()
    except (InputError, OSError) as error:
        say(f"Training goes on, though storing a log or picture, or pruning, failed: {error}")
