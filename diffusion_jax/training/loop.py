"""The host loop: it dispatches steps, and between them measures, saves and draws."""

import contextlib
import time
from pathlib import Path

from jax.sharding import Mesh

from diffusion_jax.data.batches import batch_indices, prefetched
from diffusion_jax.data.dataset import Dataset
from diffusion_jax.progress import say
from diffusion_jax.storage.checkpoints import CheckpointWriter
from diffusion_jax.training import resuming
from diffusion_jax.training.feeding import Feed, feed
from diffusion_jax.training.held_out import held_out_losses
from diffusion_jax.training.interrupts import Interrupted, deferred_signals
from diffusion_jax.training.logs import Logs
from diffusion_jax.training.monitor import Dispatched, Monitor
from diffusion_jax.training.previews import preview_path, write_preview
from diffusion_jax.training.state import TrainState
from diffusion_jax.training.step import parallel_train_step


def take_steps(
    mesh: Mesh, workdir: Path, state: TrainState, training: Dataset, held: Dataset, data_digest: str
) -> None:
    config, spec, done = state.config, state.ema.spec, int(state.step)
    settings = config.train

    def fetch(step: int) -> Feed:
        indices = batch_indices(config.seed, step, settings.batch_size, len(training))
        return feed(mesh, spec, training, indices)

    say("Compiling the training step")
    # Ahead of the loop, so that compilation counts in neither the speed nor the time left.
    take_step = parallel_train_step(mesh).lower(state, fetch(done)).compile()
    measure = held_out_losses(mesh, settings, state.ema, training, held)
    with (
        deferred_signals() as signals,
        contextlib.closing(CheckpointWriter(workdir, settings.keep_checkpoints)) as writer,
        contextlib.closing(Logs(workdir, done)) as logs,
        contextlib.closing(prefetched(fetch, range(done, settings.steps))) as batches,
        contextlib.closing(Monitor(logs, settings, done)) as monitor,
    ):
        save_due = False
        for step in range(done + 1, settings.steps + 1):
            asked = time.perf_counter()
            batch = next(batches)
            input_wait = time.perf_counter() - asked
            state, metrics = take_step(state, batch)
            last = step == settings.steps
            measuring = step == 1 or last or step % settings.held_out_every == 0
            monitor.add(
                Dispatched(step, metrics, input_wait, measure(state.ema) if measuring else {})
            )

            stopping = bool(signals)
            save_due |= step % settings.checkpoint_every == 0
            preview = step % settings.preview_every == 0
            if not (last or stopping or save_due or preview):
                continue
            with monitor.paused():
                # A save waits for a good step, so that a run which diverges resumes from before.
                if last or stopping or (save_due and not state.skipped_in_a_row):
                    resuming.save_state(writer, step, state, data_digest)
                    save_due = False
                if stopping:
                    raise Interrupted(signals[0], step)
                if last or preview:
                    write_preview(mesh, config, state.ema, path := preview_path(workdir, step))
                    logs.write_picture(step, path)
