"""Distances between two sets of features, and the Inception Score. All are in float64."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import scipy.linalg
import scipy.special
from jaxtyping import ArrayLike, Float, Float64

from diffusion_jax.errors import InputError, require_count

GivenFeatures = Float[ArrayLike, "examples features"]
Features = Float[np.ndarray, "examples features"]

ROWS_AT_ONCE = 4096


class Estimate(NamedTuple):
    mean: float
    std: float  # over the subsets or splits


class Gaussian(NamedTuple):
    mean: Float64[np.ndarray, " features"]
    root: Float64[np.ndarray, "rank features"]  # the covariance is rootᵀ root


def frechet_distance(a: GivenFeatures, b: GivenFeatures) -> float:
    """‖μ_a − μ_b‖² + tr(Σ_a + Σ_b − 2 (Σ_a Σ_b)^½). On Inception's features, this is FID."""
    return distance_between(*map(_gaussian_of, checked_pair(a, b, least=2)))


def distance_between(a: Gaussian, b: Gaussian) -> float:
    """tr (Σ_a Σ_b)^½ is the sum of the singular values of R_a R_bᵀ, whatever the ranks."""
    shared = scipy.linalg.svdvals(a.root @ b.root.T, overwrite_a=True).sum()
    spreads = np.vdot(a.root, a.root) + np.vdot(b.root, b.root)
    return max(0.0, float(np.sum((a.mean - b.mean) ** 2) + spreads - 2 * shared))


class Moments:
    """The mean and covariance of more features than memory holds."""

    def __init__(self, batches: Iterable[Features] = ()) -> None:
        self._count = 0
        for batch in batches:
            self.add(batch)

    def add(self, batch: Features) -> None:
        if not self._count:  # sums about a point near the mean lose no digits
            self._origin = batch.mean(0, np.float64)
            self._sum, self._products = np.zeros_like(self._origin), np.zeros(batch.shape[1:] * 2)
        offsets = batch - self._origin
        self._count += len(batch)
        self._sum += offsets.sum(0)
        self._products += offsets.T @ offsets

    def gaussian(self) -> Gaussian:
        shift = self._sum / self._count
        covariance = (self._products - np.outer(self._sum, shift)) / (self._count - 1)
        # Cholesky with pivoting stops at the rank, where the plain one would fail.
        upper, pivots, rank, _ = scipy.linalg.lapack.dpstrf(covariance)
        return Gaussian(self._origin + shift, np.triu(upper[:rank])[:, np.argsort(pivots)])


def kernel_distance(
    a: GivenFeatures, b: GivenFeatures, subsets: int = 100, subset_size: int = 1000
) -> Estimate:
    """The unbiased squared MMD under (x·y / d + 1)³ (Bińkowski et al. 2018). On Inception's, KID.

    A set with no more than `subset_size` examples is taken whole.
    """
    a, b = checked_pair(a, b, least=2)
    size, rng = require_count("subset_size", subset_size, least=2), np.random.default_rng(0)

    def some(features: Features) -> Features:
        return features[rng.permutation(len(features))[:size]].astype(np.float64)

    def mean_kernel(x: Features, y: Features) -> float:
        base = x @ y.T / x.shape[1] + 1
        kernel = base * base * base
        return (kernel.sum() - kernel.trace()) / (kernel.size - len(x)) if x is y else kernel.mean()

    def estimate(x: Features, y: Features) -> float:
        return mean_kernel(x, x) + mean_kernel(y, y) - 2 * mean_kernel(x, y)

    draws = require_count("subsets", subsets) if max(len(a), len(b)) > size else 1
    return _summary([estimate(some(a), some(b)) for _ in range(draws)])


def inception_score(logits: Float[ArrayLike, "examples classes"], splits: int = 10) -> Estimate:
    """exp E KL(p(y | x) ‖ p(y)) (Salimans et al. 2016), in each of `splits` shuffled parts."""
    logits = checked("logits", logits, least=require_count("splits", splits))

    def score(rows: np.ndarray) -> float:
        each = scipy.special.softmax(logits[rows].astype(np.float64), axis=1)
        return np.exp(scipy.special.rel_entr(each, each.mean(0)).sum(1).mean())

    order = np.random.default_rng(0).permutation(len(logits))  # a folder is often sorted by class
    return _summary([score(rows) for rows in np.array_split(order, splits)])


def checked_pair(a: GivenFeatures, b: GivenFeatures, least: int) -> tuple[Features, Features]:
    a, b = checked("features", a, least), checked("features", b, least)
    if a.shape[1] != b.shape[1]:
        raise InputError(f"the sets have {a.shape[1]} and {b.shape[1]} features; use one network")
    return a, b


def checked(name: str, given: GivenFeatures, least: int) -> Features:
    values = np.asarray(given)
    if values.ndim != 2 or len(values) < least or not values.size or values.dtype.kind in "cOSU":
        raise InputError(
            f"{name} must be real numbers with a row for each of at least {least} examples, "
            f"not {values.dtype}{values.shape}"
        )
    if not np.isfinite([values.min(), values.max()]).all():
        raise InputError(f"the {name} hold NaN or infinity")
    return values


def _gaussian_of(features: Features) -> Gaussian:
    count, width = features.shape
    if count > width:
        return Moments(np.split(features, range(ROWS_AT_ONCE, count, ROWS_AT_ONCE))).gaussian()
    mean = features.mean(0, np.float64)
    return Gaussian(mean, (features - mean) / np.sqrt(count - 1))


def _summary(values: list[float]) -> Estimate:
    return Estimate(float(np.mean(values)), float(np.std(values)))
