"""Which examples a step sees."""

import functools

import numpy as np
from jaxtyping import Int


def batch_indices(seed: int, step: int, batch_size: int, count: int) -> Int[np.ndarray, " batch"]:
    """A step's slice of an endless run of shuffled epochs, so a resume needs only the step."""
    epochs, places = np.divmod(step * batch_size + np.arange(batch_size), count)
    return np.concatenate(
        [_shuffled(seed, epoch, count)[places[epochs == epoch]] for epoch in np.unique(epochs)]
    )


@functools.lru_cache(maxsize=2)
def _shuffled(seed: int, epoch: int, count: int) -> Int[np.ndarray, " count"]:
    return np.random.default_rng([seed, epoch]).permutation(count)
