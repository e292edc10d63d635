"""The quickstart's piece of Fashion-MNIST."""

from pathlib import Path

import numpy as np
from PIL import Image

from diffusion_jax.data.dataset import Dataset, lots_by_position
from diffusion_jax.data.decoding import fit
from diffusion_jax.data.sizing import Wanted

BUNDLED = "bundled:fashion_mnist"
BUNDLED_FILE = Path(__file__).parent / "bundled" / "fashion_mnist.npz"
CLASSES = (
    *("t-shirt", "trouser", "pullover", "dress", "coat"),
    *("sandal", "shirt", "sneaker", "bag", "ankle boot"),
)


def open_bundled(wanted: Wanted) -> Dataset:
    with np.load(BUNDLED_FILE) as bundle:
        images, labels = bundle["images"], bundle["labels"].astype(np.int32)
    if wanted.size not in (None, images.shape[1:]):
        images = np.array([fit(Image.fromarray(image), *wanted.size) for image in images])
    images = images[..., None].repeat(wanted.channels or 1, axis=-1)
    return Dataset(images, np.arange(len(images)), labels, lots_by_position(len(images)), CLASSES)
