"""The host loop: from a config and a workdir to a trained model."""

import contextlib
import time
from collections.abc import Callable
from pathlib import Path

import jax
from jax.sharding import Mesh

from diffusion_jax import parallel
from diffusion_jax.config import Config
from diffusion_jax.data.batches import batch_indices, prefetched
from diffusion_jax.data.cache import Dataset
from diffusion_jax.data.sources import open_source
from diffusion_jax.errors import InputError
from diffusion_jax.generation import generate
from diffusion_jax.progress import say
from diffusion_jax.storage.checkpoints import CheckpointWriter, read_record
from diffusion_jax.storage.samples import grid_size, to_pixels, write_samples
from diffusion_jax.storage.sources import latest_checkpoint
from diffusion_jax.training import resuming
from diffusion_jax.training.interrupts import Interrupted, deferred_signals
from diffusion_jax.training.logs import Logs
from diffusion_jax.training.monitor import Dispatched, Monitor
from diffusion_jax.training.state import TrainState, new_state
from diffusion_jax.training.step import parallel_train_step
from diffusion_jax.training.workdir import claim, write_config

MAX_UNREADABLE_SHOWN = 20


def train(config: Config, workdir: Path) -> Path:
    """Starts, resumes or finds finished the run in `workdir`. Returns its last grid's path."""
    mesh = parallel.local_mesh()
    parallel.check_batch_size(mesh, "train.batch_size", config.train.batch_size)
    grid_size((config.train.preview_samples, *config.data.shape), "lower train.preview_samples")
    _check_outside_data(config, workdir)
    with claim(workdir):
        say(f"Workdir: {workdir}")
        say(f"Devices: {parallel.describe(mesh)}, computing in {config.network.compute_dtype}")
        checkpoint = latest_checkpoint(workdir)
        record = read_record(checkpoint) if checkpoint else None
        changes = resuming.check_config(record, config) if record else []
        step = int(checkpoint.name) if checkpoint else 0
        if checkpoint and record and step >= config.train.steps:
            if record["config"]["data"]["source"] != config.data.source:
                resuming.check_data(record, config, resuming.digest_of(_open_data(config, workdir)))
            say(f"This run is done, at step {step:,}. Raise train.steps to train on.")
            for change in changes:
                say(f"Not applied: the change of {change}")
            if not _preview_path(workdir, step).exists():
                _preview(mesh, resuming.restore_state(checkpoint, config, mesh), workdir, step)
            return _preview_path(workdir, step)

        dataset = _open_data(config, workdir)
        if checkpoint and record:
            resuming.check_data(record, config, resuming.digest_of(dataset))
            say(f"Resuming from step {step:,}" + "".join(f"; changed {c}" for c in changes))
            state = resuming.restore_state(checkpoint, config, mesh)
        else:
            say("Starting from step 0")
            state = new_state(config, jax.random.key(config.seed))
            state = jax.device_put(state, parallel.replicated(mesh))
        write_config(workdir, config)
        say(f"Network: {sum(x.size for x in jax.tree.leaves(state.params)):,} parameters")
        _take_steps(mesh, state, dataset, workdir, step)
    return _preview_path(workdir, config.train.steps)


def _take_steps(mesh: Mesh, state: TrainState, dataset: Dataset, workdir: Path, done: int) -> None:
    settings, data_digest = state.config.train, resuming.digest_of(dataset)
    fetch = _batch_fetcher(mesh, state.config, dataset)
    say("Compiling the training step")
    # Ahead of the loop, so that compilation counts in neither the speed nor the time left.
    take_step = parallel_train_step(mesh).lower(state, fetch(done)).compile()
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
            monitor.add(Dispatched(step, metrics, input_wait))

            last, stopping = step == settings.steps, bool(signals)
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
                    logs.write_picture(step, _preview(mesh, state, workdir, step))


def _check_outside_data(config: Config, workdir: Path) -> None:
    source = config.data.source
    if source and workdir.is_relative_to(Path(source).expanduser().resolve()):
        raise InputError(
            "the workdir is inside data.source, where its previews would become training data; "
            "choose another --workdir"
        )


def _open_data(config: Config, workdir: Path) -> Dataset:
    data = config.data
    dataset = open_source(data.source, data.split, data.shape)
    shape = "×".join(map(str, data.shape))
    say(f"Data: {len(dataset.images):,} images of {shape} from {data.source}")
    if dataset.unreadable:
        listing = workdir / "unreadable.txt"
        listing.write_text("\n".join(dataset.unreadable) + "\n", "utf-8", "backslashreplace")
        say(f"Left out {len(dataset.unreadable):,} unreadable files, all listed in {listing}:")
        for line in dataset.unreadable[:MAX_UNREADABLE_SHOWN]:
            say(f"  {line}")
    return dataset


def _batch_fetcher(mesh: Mesh, config: Config, dataset: Dataset) -> Callable[[int], jax.Array]:
    def fetch(step: int) -> jax.Array:
        indices = batch_indices(config.seed, step, config.train.batch_size, len(dataset.images))
        return jax.device_put(dataset.images[indices], parallel.split(mesh))

    return fetch


def _preview(mesh: Mesh, state: TrainState, workdir: Path, step: int) -> Path:
    """The EMA weights, from the same noise each time, so that grids can be compared."""
    config, spec = state.config, state.ema.spec
    count, path = config.train.preview_samples, _preview_path(workdir, step)
    steps = min(config.train.preview_steps, spec.diffusion.steps)
    plan = spec.plan(config.train.preview_sampler, steps)
    images = generate(mesh, state.ema, jax.random.key(config.seed), count, plan)
    write_samples(path, (count, *spec.shape), map(to_pixels, images))
    return path


def _preview_path(workdir: Path, step: int) -> Path:
    return workdir / "samples" / f"step_{step:07}.png"
