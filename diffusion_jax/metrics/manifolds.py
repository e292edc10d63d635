"""Precision and recall (Kynkäänniemi et al. 2019), in float64 and a block at a time."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Float64

from diffusion_jax.errors import require_count
from diffusion_jax.metrics.distances import Features, GivenFeatures, checked_pair

BLOCK = 2048
ROUNDING = 1e-12  # of a squared distance, relative to the squared lengths that it comes from

Block = tuple[slice, slice, Float64[np.ndarray, "rows columns"]]


class PrecisionRecall(NamedTuple):
    precision: float  # the share of samples that lie in a real example's ball
    recall: float  # the share of real examples that lie in a sample's ball


def precision_recall(
    samples: GivenFeatures,
    real: GivenFeatures,
    k: int = 3,
    on_progress: Callable[[float], None] = lambda fraction: None,
) -> PrecisionRecall:
    """Each example's ball reaches to its kth nearest neighbour in its own set."""
    samples, real = checked_pair(samples, real, least=require_count("k", k) + 1)
    origin, done, pairs = real.mean(0, np.float64), 0, (len(samples) + len(real)) ** 2 / 2

    def blocks(a: Features, b: Features, one_triangle: bool) -> Iterator[Block]:
        nonlocal done
        for block in _squared_distances(a, b, origin, one_triangle):
            yield block
            on_progress(min(1, (done := done + block[2].size) / pairs))

    def squared_radii(features: Features) -> Float64[np.ndarray, " examples"]:
        nearest = np.full((len(features), k + 1), np.inf)  # the nearest of all is itself
        for rows, columns, squares in blocks(features, features, one_triangle=True):
            for own, others in [(rows, squares), (columns, squares.T)][: 1 + (rows != columns)]:
                candidates = np.hstack([nearest[own], others])
                candidates.partition(k)
                nearest[own] = candidates[:, : k + 1]
        # So that a copy of an example that has k copies lies in its ball, whose radius is 0.
        lengths = [np.sum((features[rows] - origin) ** 2, 1) for rows in _slices(len(features))]
        return nearest.max(1) + ROUNDING * np.concatenate(lengths)

    of_samples, of_real = squared_radii(samples), squared_radii(real)
    realistic, covered = np.zeros(len(samples), bool), np.zeros(len(real), bool)
    for rows, columns, squares in blocks(samples, real, one_triangle=False):
        realistic[rows] |= (squares <= of_real[columns]).any(1)
        covered[columns] |= (squares <= of_samples[rows, None]).any(0)
    return PrecisionRecall(float(realistic.mean()), float(covered.mean()))


def _squared_distances(
    a: Features, b: Features, origin: Float64[np.ndarray, " features"], one_triangle: bool
) -> Iterator[Block]:
    for place, rows in enumerate(_slices(len(a))):
        x = a[rows] - origin
        lengths, x = np.vecdot(x, x)[:, None], -2 * x
        for columns in _slices(len(b))[place * one_triangle :]:
            y = b[columns] - origin
            squares = x @ y.T
            squares += lengths
            squares += np.vecdot(y, y)
            yield rows, columns, squares


def _slices(count: int) -> list[slice]:
    return [slice(first, first + BLOCK) for first in range(0, count, BLOCK)]
