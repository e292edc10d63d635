"""From a config and a workdir to a trained model: starting, resuming, or finding it done."""

from pathlib import Path

import jax
from jax.sharding import Mesh

from diffusion_jax import parallel
from diffusion_jax.config import Fields, flat_fields
from diffusion_jax.data.dataset import Dataset
from diffusion_jax.errors import InputError
from diffusion_jax.progress import say
from diffusion_jax.storage.sources import latest_checkpoint
from diffusion_jax.training import previews, resuming
from diffusion_jax.training.loop import take_steps
from diffusion_jax.training.setup import fresh_setup, model_fields, open_data, split_data
from diffusion_jax.training.state import TrainState, new_state
from diffusion_jax.training.workdir import claim, write_config

MAX_UNREADABLE_SHOWN, MAX_CLASSES_SHOWN = 20, 20


def train(fields: Fields, workdir: Path) -> Path:
    """Returns the path of the run's last grid."""
    mesh = parallel.local_mesh()
    if fields["train.batch_size"]:  # now, and not after an hour of decoding
        parallel.check_batch_size(mesh, "train.batch_size", fields["train.batch_size"])
    _check_outside_data(fields["data.source"], workdir)
    with claim(workdir):
        say(f"Workdir: {workdir}")
        checkpoint = latest_checkpoint(workdir)
        if checkpoint is None:
            return _run(mesh, workdir, *_start(mesh, fields))
        stored = resuming.read_stored(checkpoint, fields)
        if stored.step >= stored.config.train.steps:
            return _finished(mesh, workdir, stored)
        return _run(mesh, workdir, *_resume(mesh, stored))


def _start(mesh: Mesh, fields: Fields) -> tuple[TrainState, Dataset]:
    setup = fresh_setup(fields, with_data=True)
    config, base = setup.config, setup.config.train.init_from
    assert setup.data is not None
    parallel.check_batch_size(mesh, "train.batch_size", config.train.batch_size)
    previews.check_preview_size(config, setup.spec)
    say("Starting from step 0" + f", with the weights of {base}" * bool(base))
    for name, value in model_fields(config).items():
        if fields[name] not in (None, value):
            say(f"  {name} is that model's {value!r}, not the config's {fields[name]!r}")
    state = new_state(config, setup.spec, jax.random.key(config.seed), setup.weights)
    return jax.device_put(state, parallel.replicated(mesh)), setup.data


def _resume(mesh: Mesh, stored: resuming.Stored) -> tuple[TrainState, Dataset]:
    parallel.check_batch_size(mesh, "train.batch_size", stored.config.train.batch_size)
    previews.check_preview_size(stored.config, stored.spec)
    data = open_data(flat_fields(stored.config))
    resuming.check_data(stored, data)
    say(f"Resuming from step {stored.step:,}" + "".join(f"; changed {c}" for c in stored.changes))
    return resuming.restore_state(stored, mesh), data


def _finished(mesh: Mesh, workdir: Path, stored: resuming.Stored) -> Path:
    if stored.source != stored.config.data.source:
        resuming.check_data(stored, open_data(flat_fields(stored.config)))
    say(f"This run is done, at step {stored.step:,}. Raise train.steps to train on.")
    for change in stored.changes:
        say(f"Not applied: the change of {change}")
    if not (path := previews.preview_path(workdir, stored.step)).exists():
        previews.write_preview(mesh, stored.config, resuming.restore_state(stored, mesh).ema, path)
    return path


def _run(mesh: Mesh, workdir: Path, state: TrainState, data: Dataset) -> Path:
    config, spec = state.config, state.ema.spec
    training, held = split_data(config, spec, data)
    write_config(workdir, config)
    kind, shape = "arrays" if spec.scaling else "images", "×".join(map(str, spec.shape))
    say(f"Data: {len(data):,} {kind} of {shape} from {config.data.source}; {len(held):,} held out")
    _list_unreadable(workdir, data)
    if spec.classes:
        names = ", ".join(map(repr, spec.classes[:MAX_CLASSES_SHOWN]))
        say(
            f"Classes ({len(spec.classes):,}): {names}"
            + ", …" * (len(spec.classes) > MAX_CLASSES_SHOWN)
        )
    say(f"As the network sees it: {previews.write_data_grid(workdir, spec, training)}")
    say(f"Network: {sum(x.size for x in jax.tree.leaves(state.params)):,} parameters")
    say(f"Devices: {parallel.describe(mesh)}, computing in {config.network.compute_dtype}")
    take_steps(mesh, workdir, state, training, held, resuming.digest_of(data))
    return previews.preview_path(workdir, config.train.steps)


def _check_outside_data(source: str, workdir: Path) -> None:
    if source and workdir.is_relative_to(Path(source).expanduser().resolve()):
        raise InputError(
            "the workdir is inside data.source, where its previews would become training data; "
            "choose another --workdir"
        )


def _list_unreadable(workdir: Path, data: Dataset) -> None:
    listing = workdir / "unreadable.txt"
    if not data.unreadable:
        return listing.unlink(missing_ok=True)
    listing.write_text("\n".join(data.unreadable) + "\n", "utf-8", "backslashreplace")
    say(f"Left out {len(data.unreadable):,} unreadable files, all listed in {listing}:")
    for line in data.unreadable[:MAX_UNREADABLE_SHOWN]:
        say(f"  {line}")
