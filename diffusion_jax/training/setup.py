"""What a run starts from: its settled config, its model and its data."""

import dataclasses
import hashlib
from typing import Any

import numpy as np

from diffusion_jax.config import Config, Fields, flat_fields
from diffusion_jax.data.dataset import NO_CLASS, Dataset
from diffusion_jax.data.holding_out import by_lot, hold_out
from diffusion_jax.data.sources import is_array_file, open_dataset
from diffusion_jax.errors import InputError
from diffusion_jax.model import Params, weight_shapes
from diffusion_jax.networks.unet import CLASS_LAYER
from diffusion_jax.recipes import filled, settle
from diffusion_jax.spec import Spec

READING = ("image_size", "channels", "split", "data_dir", "key", "label_key", "channel_axis")


@dataclasses.dataclass(frozen=True)
class Setup:
    config: Config
    spec: Spec
    data: Dataset | None
    weights: dict[str, Any] | None = None  # to fine-tune


def fresh_setup(fields: Fields, with_data: bool) -> Setup:
    base = None
    if fields["train.init_from"]:
        from diffusion_jax.storage.models import load  # `dj.init` seldom needs it

        base = load(fields["train.init_from"])
        fields = _for_fine_tuning(fields, base.spec)
    data = open_data(fields) if with_data else None
    scaling = data.scaling if data is not None else base.spec.scaling if base else None
    config = settle(fields, data, images=scaling is None)
    spec = config.spec
    if data is not None:
        spec = _describing(spec, data, config.data.classes)
    elif base is not None:
        kept = {name: getattr(base.spec, name) for name in ("scaling", "classes", "class_counts")}
        spec = dataclasses.replace(spec, **kept)
    return Setup(config, spec, data, _adapted(base, spec) if base else None)


def needs_data(fields: Fields) -> bool:
    """Whether the model itself depends on the data."""
    source, shape = fields["data.source"], (fields["data.image_size"], fields["data.channels"])
    if not source:
        return bool(fields["data.classes"])
    return None in shape or fields["data.classes"] is not False or is_array_file(source)


def open_data(fields: Fields, **changes: Any) -> Dataset:
    options = {name: fields[f"data.{name}"] for name in READING}
    return open_dataset(fields["data.source"], **options | changes)


def split_data(config: Config, spec: Spec, data: Dataset) -> tuple[Dataset, Dataset]:
    """The examples to train on and those held out, labelled with the model's class numbers."""
    data, count = _relabelled(data, spec), config.data.held_out
    if not (count and config.data.held_out_split in data.other_splits):
        return hold_out(data, count)
    other = _relabelled(open_data(flat_fields(config), split=config.data.held_out_split), spec)
    return data, other.subset(by_lot(other, count))


def unseen_examples(config: Config, data: Dataset) -> Dataset:
    """All that the run does not train on: a whole TFDS split, or those that it holds out."""
    if config.data.held_out_split in data.other_splits:
        return open_data(flat_fields(config), split=config.data.held_out_split)
    return hold_out(data if config.data.classes else _unlabelled(data), config.data.held_out)[1]


def digest_of(data: Dataset) -> str:
    """Of 64 examples spread over the data: enough to tell one data set from another."""
    digest = hashlib.sha256()
    for index in np.linspace(0, len(data) - 1, 64).astype(int):
        digest.update(data.stored(index).tobytes())
    return digest.hexdigest()


def model_fields(described: Config | Spec) -> Fields:
    """The fields without which a model's weights would mean something else."""
    fields = flat_fields(described)
    free = ("network.dropout", "network.dtype", "network.remat")
    return {
        k: v
        for k, v in fields.items()
        if k.startswith(("network.", "diffusion.")) and k not in free
    }


def _for_fine_tuning(fields: Fields, base: Spec) -> Fields:
    if not is_array_file(fields["data.source"]):
        fields = filled(fields, {"data.image_size": base.shape[:2], "data.channels": base.shape[2]})
    return fields | model_fields(base)


def _describing(spec: Spec, data: Dataset, conditional: bool) -> Spec:
    if not conditional:
        return dataclasses.replace(spec, scaling=data.scaling)
    counts = np.bincount(data.labels[data.labels != NO_CLASS], minlength=len(data.classes))
    if not counts.any():
        raise InputError(
            "data.classes is set, but the data has none; sort the images into subfolders, "
            "or name the labels as data.label_key"
        )
    return dataclasses.replace(
        spec, scaling=data.scaling, classes=data.classes, class_counts=tuple(counts.tolist())
    )


def _adapted(base: Params, spec: Spec) -> dict[str, Any]:
    """A class that the base model lacks starts as no class."""
    if base.spec.shape[2] != spec.shape[2]:
        raise InputError(
            f"{base.spec.source} has {base.spec.shape[2]} channels and the data {spec.shape[2]}; "
            "fine-tune a model with the data's channels, or leave data.channels unset"
        )
    weights = {name: layer for name, layer in base.weights.items() if name != CLASS_LAYER}
    if spec.classes:
        table = np.zeros(weight_shapes(spec)[CLASS_LAYER]["embedding"].shape, np.float32)
        if base.spec.classes:
            rows = _numbers_in(base.spec, spec.classes)
            known = np.asarray(base.weights[CLASS_LAYER]["embedding"])[rows]
            table[rows != NO_CLASS] = known[rows != NO_CLASS]
        weights[CLASS_LAYER] = {"embedding": table}
    return weights


def _relabelled(data: Dataset, spec: Spec) -> Dataset:
    numbers = _numbers_in(spec, data.classes)
    if spec.classes and NO_CLASS in numbers:
        raise InputError(
            f"the data has a class {data.classes[numbers.argmin()]!r} that this run began without; "
            "take it out, or fine-tune in another --workdir with train.init_from"
        )
    labels = np.append(numbers, NO_CLASS).astype(np.int32)[data.labels]
    return dataclasses.replace(data, labels=labels, classes=spec.classes)


def _unlabelled(data: Dataset) -> Dataset:
    return dataclasses.replace(data, labels=np.full_like(data.labels, NO_CLASS), classes=())


def _numbers_in(spec: Spec, names: tuple[str, ...]) -> np.ndarray:
    numbers = {name: number for number, name in enumerate(spec.classes)}
    return np.array([numbers.get(name, NO_CLASS) for name in names], int)
