"""Choosing examples that training never sees."""

import numpy as np

from diffusion_jax.data.dataset import Dataset
from diffusion_jax.errors import InputError

MIN_TO_SPARE_ONE = 10  # examples, of the data or of a class


def hold_out(dataset: Dataset, count: int) -> tuple[Dataset, Dataset]:
    """The rest, and the `count` with the lowest lots.

    So when examples are added, none that was trained on becomes held out, unless its class
    has only now stopped being rare.
    """
    if count >= len(dataset):
        raise InputError(
            f"data.held_out is {count:,}, and the data has {len(dataset):,} examples; lower it"
        )
    held = np.zeros(len(dataset), bool)
    held[by_lot(dataset, count)] = True
    return dataset.subset(np.flatnonzero(~held)), dataset.subset(np.flatnonzero(held))


def by_lot(dataset: Dataset, count: int) -> np.ndarray:
    """The places of a random few, which are the same at every start. Rare classes come last."""
    rare = np.bincount(dataset.labels + 1)[dataset.labels + 1] < MIN_TO_SPARE_ONE
    return np.lexsort((dataset.lots, rare))[:count]
