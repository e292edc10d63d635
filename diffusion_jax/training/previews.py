"""A run's pictures: of its data, and of its samples so far."""

import math

import jax
import numpy as np
from jax.sharding import Mesh

from diffusion_jax.config import Config
from diffusion_jax.data.dataset import Dataset
from diffusion_jax.data.holding_out import by_lot
from diffusion_jax.generation import generate
from diffusion_jax.model import Params
from diffusion_jax.places import Place
from diffusion_jax.spec import Spec
from diffusion_jax.storage.pictures import grid_size, picture_shape
from diffusion_jax.storage.samples import write_samples

EXAMPLES_SHOWN, PIXELS_SHOWN = 64, 64 * 256 * 256


def check_preview_size(config: Config, spec: Spec) -> None:
    shape = picture_shape((config.train.preview_samples, *spec.shape), spec.scaling)
    grid_size(shape, "lower train.preview_samples")


def write_data_grid(workdir: Place, spec: Spec, data: Dataset) -> Place:
    count = min(EXAMPLES_SHOWN, max(1, PIXELS_SHOWN // math.prod(spec.shape[:2])))
    shown, place = by_lot(data, count), workdir / "data.png"
    shown = shown[np.argsort(data.labels[shown], kind="stable")]
    write_samples(place.local, (len(shown), *spec.shape), [data[shown]], spec.scaling)
    place.publish()
    return place


def write_preview(mesh: Mesh, config: Config, params: Params, place: Place) -> None:
    """From the same noise each time, so that grids can be compared. A row is one class."""
    spec, count, labels, columns = params.spec, config.train.preview_samples, None, None
    if spec.classes:
        classes = np.flatnonzero(spec.class_counts)
        columns = max(math.isqrt(count // 4), count // len(classes), 1)
        labels = classes[: count // columns].repeat(columns).astype(np.int32)
        count = len(labels)
    steps = min(config.train.preview_steps, spec.diffusion.steps)
    plan = spec.plan(config.train.preview_sampler, steps)
    images = generate(mesh, params, jax.random.key(config.seed), count, plan, labels=labels)
    write_samples(place.local, (count, *spec.shape), images, spec.scaling, columns)


def preview_place(workdir: Place, step: int) -> Place:
    return workdir / "samples" / f"step_{step:07}.png"
