"""Cuts the quickstart's data from Fashion-MNIST: the first 600 training images of each class.

    python scripts/cut_fashion_mnist.py FOLDER

FOLDER holds the gzipped idx files of github.com/zalandoresearch/fashion-mnist. Debian's package
dataset-fashion-mnist installs them in /usr/share/datasets/fashion-mnist.
"""

import gzip
import sys
from pathlib import Path

import numpy as np
from jaxtyping import UInt8

from diffusion_jax.data.bundled_images import BUNDLED_FILE

PER_CLASS = 600


def read_idx(path: Path) -> UInt8[np.ndarray, " examples *shape"]:
    """Four bytes end in the number of axes; then come their big-endian sizes, then the data."""
    raw = gzip.decompress(path.read_bytes())
    shape = np.frombuffer(raw, ">u4", count=raw[3], offset=4)
    return np.frombuffer(raw, np.uint8, offset=4 + 4 * len(shape)).reshape(shape)


if __name__ == "__main__":
    images = read_idx(Path(sys.argv[1], "train-images-idx3-ubyte.gz"))
    labels = read_idx(Path(sys.argv[1], "train-labels-idx1-ubyte.gz"))
    kept = np.sort(np.concatenate([np.flatnonzero(labels == c)[:PER_CLASS] for c in range(10)]))
    np.savez_compressed(BUNDLED_FILE, images=images[kept], labels=labels[kept])
