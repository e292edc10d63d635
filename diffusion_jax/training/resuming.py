"""What a checkpoint keeps of a run, and whether a new command may continue it."""

import dataclasses
import hashlib
from pathlib import Path

import jax
import numpy as np
from jax.sharding import Mesh

from diffusion_jax import parallel
from diffusion_jax.config import OPEN, Config, Fields, flat_fields, parse
from diffusion_jax.data.dataset import Dataset
from diffusion_jax.errors import InputError
from diffusion_jax.model import Params
from diffusion_jax.recipes import filled, settle
from diffusion_jax.spec import Spec
from diffusion_jax.storage import checkpoints
from diffusion_jax.training.setup import model_fields
from diffusion_jax.training.state import TrainState, new_state

FIXED = {
    *("seed", "data.image_size", "data.channels", "data.classes"),
    *("train.optimizer", "train.init_from", *model_fields(Config())),
}
# If open, these are settled again. The warm-up is not: a longer run must not go back into it.
FOLLOW_THE_LENGTH = {
    f"train.{name}" for name in ("ema_decay", "held_out_every", "preview_every", "checkpoint_every")
}


@dataclasses.dataclass(frozen=True)
class Stored:
    """A checkpoint, as the new command will continue it."""

    checkpoint: Path
    step: int
    config: Config
    spec: Spec
    changes: list[str]  # the harmless ones, in words
    source: str  # of the data that it was trained on
    data_digest: str


def save_state(
    writer: checkpoints.CheckpointWriter, step: int, state: TrainState, data_digest: str
) -> None:
    about = {"config": dataclasses.asdict(state.config), "data_digest": data_digest}
    # A run that is skipping steps may have diverged, so it must not push out good checkpoints.
    writer.save(step, state.ema.spec, about, _trees(state), prune=not state.skipped_in_a_row)


def read_stored(checkpoint: Path, fields: Fields) -> Stored:
    """Open fields keep the values that they were given at the start."""
    record = checkpoints.read_record(checkpoint)
    old, spec = (
        parse(Config, record["config"], "stored config"),
        parse(Spec, record["spec"], "spec"),
    )
    before = flat_fields(old)
    fields = filled(fields, {name: before[name] for name in OPEN.keys() - FOLLOW_THE_LENGTH})
    config = settle(fields | (model_fields(old) if old.train.init_from else {}), None)
    asked = {name for name, value in fields.items() if value is not None or name not in OPEN}
    changes = [change for name, change in _checked_changes(old, config).items() if name in asked]
    spec = dataclasses.replace(spec, network=config.network, sampling=config.sampling)
    step = int(checkpoint.name)
    return Stored(checkpoint, step, config, spec, changes, old.data.source, record["data_digest"])


def restore_state(stored: Stored, mesh: Mesh) -> TrainState:
    like = jax.eval_shape(lambda: new_state(stored.config, stored.spec, jax.random.key(0)))
    trees = checkpoints.restore(stored.checkpoint, _trees(like), parallel.replicated(mesh))
    return TrainState(
        params=Params(trees["params"], stored.spec),
        ema=Params(trees["ema"], stored.spec),
        config=stored.config,
        **trees["training"],
    )


def check_data(stored: Stored, data: Dataset) -> None:
    """Data may move, or grow where it is. Other data from elsewhere would train over this model."""
    source = stored.config.data.source
    if source != stored.source and stored.data_digest != digest_of(data):
        raise InputError(
            f"this run was trained on {stored.source!r}, and data.source {source!r} holds "
            "other images; set it back, or choose another --workdir"
        )
    if (was := stored.spec.scaling) and (now := data.scaling) and not was.suits(now):
        raise InputError(
            f"the values in {source!r} are far from those that this run began with; put them "
            "back, or fine-tune in another --workdir with train.init_from"
        )


def digest_of(data: Dataset) -> str:
    """Of 64 examples spread over the data: enough to tell one data set from another."""
    digest = hashlib.sha256()
    for index in np.linspace(0, len(data) - 1, 64).astype(int):
        digest.update(data.stored(index).tobytes())
    return digest.hexdigest()


def _checked_changes(old: Config, new: Config) -> dict[str, str]:
    # With the image size as height and width, so that 32 equals (32, 32).
    before, after = (flat_fields(c) | {"data.image_size": c.data.shape[:2]} for c in (old, new))
    changes = {
        name: f"{name} from {before[name]!r} to {value!r}"
        for name, value in after.items()
        if value != before[name]
    }
    for name in filter(FIXED.__contains__, changes):
        raise InputError(
            f"cannot resume with a change of {changes[name]}; set it back, "
            "or choose another --workdir"
        )
    return changes


def _trees(state: TrainState) -> checkpoints.Trees:
    rest = ("step", "skipped_in_a_row", "key_data", "opt_state")
    return {
        "params": state.params.weights,
        "ema": state.ema.weights,
        "training": {name: getattr(state, name) for name in rest},
    }
