"""Our side: the trainer's own step and batches, against the clock."""

import dataclasses
from collections.abc import Callable
from pathlib import Path

import jax

import diffusion_jax as dj
from benchmarks.recipes.runs import Run, Snapshot, clock
from diffusion_jax import parallel
from diffusion_jax.data.batches import batch_indices
from diffusion_jax.data.entries import remembered
from diffusion_jax.evaluation.parts import key_of
from diffusion_jax.training.feeding import feed
from diffusion_jax.training.state import new_state
from diffusion_jax.training.step import parallel_train_step

STEPS_BETWEEN_LOOKS = 5


def train(run: Run, data: dj.Dataset, folder: Path) -> tuple[float, list[Snapshot]]:
    """The seconds that it took to compile, and the snapshots."""
    now, config = clock(jax.default_backend() == "cpu"), run.config(data, 10**6)

    def seconds_a_step() -> float:
        advance = _started(run, data, 10**6)
        advance(STEPS_BETWEEN_LOOKS)
        began = now()
        advance(30)
        return (now() - began) / 30

    steps = None
    if config.train.rate_schedule != "constant":  # which must know its length
        cost = data.shape, config.network, config.train.batch_size, config.train.optimizer
        steps = int(run.seconds / remembered(folder / f".{key_of(*cost)}", "", seconds_a_step))
    began = now()
    advance, done, snapshots = _started(run, data, steps or 10**6), 0, []
    start_up, began = now() - began, now()
    for moment in run.moments:
        while done < steps * moment / run.seconds if steps else now() - began < moment:
            count = min(STEPS_BETWEEN_LOOKS, (steps or 10**6) - done)
            ema, done = advance(count), done + count
        snapshots.append(Snapshot(now() - began, done, jax.tree.map(jax.numpy.copy, ema)))
    return start_up, snapshots


def _started(run: Run, data: dj.Dataset, steps: int) -> Callable[[int], dj.Params]:
    config, mesh, done = run.config(data, steps), parallel.whole_mesh(1), 0
    spec, size = config.spec, config.train.batch_size
    if config.data.classes:
        spec = dataclasses.replace(
            spec, classes=data.classes, class_counts=(1,) * len(data.classes)
        )
    state = parallel.replicate(mesh, new_state(config, spec, jax.random.key(run.seed)))

    def batch() -> object:
        return feed(mesh, spec, data, batch_indices(run.seed, done, size, len(data)))

    step = parallel_train_step(mesh).lower(state, batch()).compile()

    def advance(count: int) -> dj.Params:
        nonlocal state, done
        for _ in range(count):
            (state, _), done = step(state, batch()), done + 1
        return jax.block_until_ready(state.ema)

    return advance
