"""From `data.source` to a `Dataset`."""

from pathlib import Path

import numpy as np
from PIL import Image

from diffusion_jax.data.cache import Dataset
from diffusion_jax.data.decoding import FORMATS, Shape, fit
from diffusion_jax.data.folder import open_folder
from diffusion_jax.data.tfds import open_tfds
from diffusion_jax.errors import InputError
from diffusion_jax.files import local_path

BUNDLED = "bundled:fashion_mnist"
BUNDLED_FILE = Path(__file__).parent / "bundled" / "fashion_mnist.npz"

HOW_TO_NAME_ONE = "pass --config.data.source=FOLDER_OF_IMAGES or --config.data.source=tfds:NAME"


def open_source(source: str, split: str, shape: Shape) -> Dataset:
    if not source:
        raise InputError(f"this config has no data.source; {HOW_TO_NAME_ONE}")
    if source == BUNDLED:
        with np.load(BUNDLED_FILE) as bundle:
            dataset = Dataset(np.stack([fit(Image.fromarray(x), shape) for x in bundle["images"]]))
    elif source.startswith("tfds:"):
        dataset = open_tfds(source.removeprefix("tfds:"), split, shape)
    elif (folder := local_path(source)).is_dir():
        dataset = open_folder(folder, shape)
    else:
        raise InputError(f"data.source {source!r} is not a folder; {HOW_TO_NAME_ONE}")
    if not len(dataset.images):
        example = f" ({dataset.unreadable[0]})" if dataset.unreadable else ""
        raise InputError(
            f"data.source {source!r} holds no readable image{example}; "
            f"the formats looked for are {', '.join(FORMATS)}"
        )
    return dataset
