"""What a checkpoint keeps of a run, and whether a new command may continue it."""

import dataclasses
import hashlib
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from diffusion_jax import parallel
from diffusion_jax.config import Config, flat_fields, parse
from diffusion_jax.data.cache import Dataset
from diffusion_jax.errors import InputError
from diffusion_jax.model import Params
from diffusion_jax.storage import checkpoints
from diffusion_jax.training.state import TrainState, new_state


def save_state(
    writer: checkpoints.CheckpointWriter, step: int, state: TrainState, data_digest: str
) -> None:
    about = {"config": dataclasses.asdict(state.config), "data_digest": data_digest}
    # A run that is skipping steps may have diverged, so it must not push out good checkpoints.
    writer.save(step, state.config.spec, about, _trees(state), prune=not state.skipped_in_a_row)


def restore_state(checkpoint: Path, config: Config, mesh: Mesh) -> TrainState:
    like = jax.eval_shape(lambda: new_state(config, jax.random.key(0)))
    trees = checkpoints.restore(checkpoint, _trees(like), parallel.replicated(mesh))
    return TrainState(
        params=Params(trees["params"], config.spec),
        ema=Params(trees["ema"], config.spec),
        config=config,
        **trees["training"],
    )


def is_fixed(field: str) -> bool:
    """Whether, with another value of this field, the stored state would mean something else."""
    fixed = (
        "seed",
        "data.image_size",
        "data.channels",
        "network.",
        "diffusion.",
        "train.optimizer",
    )
    return field.startswith(fixed) and field not in ("network.dropout", "network.dtype")


def check_config(record: dict[str, Any], config: Config) -> list[str]:
    """Refuses a config that the checkpoint does not fit, and describes the harmless changes."""
    old, new = _fields(parse(Config, record["config"], "stored config")), _fields(config)
    changes = {
        name: f"{name} from {old[name]!r} to {value!r}"
        for name, value in new.items()
        if value != old[name]
    }
    for name, change in changes.items():
        if is_fixed(name):
            raise InputError(
                f"cannot resume with a change of {change}; set it back, or choose another --workdir"
            )
    return list(changes.values())


def check_data(record: dict[str, Any], config: Config, data_digest: str) -> None:
    """Data may move, or grow where it is. Other data from elsewhere would train over this model."""
    source = record["config"]["data"]["source"]
    if source != config.data.source and record["data_digest"] != data_digest:
        raise InputError(
            f"this run was trained on {source!r}, and data.source {config.data.source!r} holds "
            "other images; set it back, or choose another --workdir"
        )


def digest_of(dataset: Dataset) -> str:
    """Of 64 images spread over the data: enough to tell one data set from another."""
    spread = np.linspace(0, len(dataset.images) - 1, 64).astype(int)
    return hashlib.sha256(dataset.images[spread].tobytes()).hexdigest()


def _trees(state: TrainState) -> checkpoints.Trees:
    rest = ("step", "skipped_in_a_row", "key_data", "opt_state")
    return {
        "params": state.params.weights,
        "ema": state.ema.weights,
        "training": {name: getattr(state, name) for name in rest},
    }


def _fields(config: Config) -> dict[str, Any]:
    """With the image size as height and width, so that 32 equals (32, 32)."""
    return flat_fields(config) | {"data.image_size": config.data.shape[:2]}
