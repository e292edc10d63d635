"""Each sample's nearest examples in the data, pixel by pixel, to find what was memorised."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh
from jaxtyping import ArrayLike, Bool, Float, Int

from diffusion_jax import parallel
from diffusion_jax.data.dataset import Dataset
from diffusion_jax.errors import InputError, require_count
from diffusion_jax.parallel import SPLIT, WHOLE

VALUES_AT_ONCE, MAX_EXAMPLES_AT_ONCE = 2**24, 2048

Best = tuple[Float[Array, "samples count"], Int[Array, "samples count"]]


class Neighbours(NamedTuple):
    """The nearest first."""

    indices: Int[np.ndarray, "samples count"]
    mirrored: Bool[np.ndarray, "samples count"]
    # The root mean square difference: of images in [0, 1], or of arrays in each channel's spreads.
    distances: Float[np.ndarray, "samples count"]


def nearest_examples(
    samples: Float[ArrayLike, "samples height width channels"],
    data: Dataset,
    count: int = 5,
    mirror: bool = False,
) -> Neighbours:
    """For samples in the user's units. With `mirror`, an example may also match left to right."""
    samples = np.asarray(samples)
    if samples.shape[1:] != data.shape or not len(samples):
        raise InputError(f"samples must be a batch of the data's {data.shape}, not {samples.shape}")
    if samples.dtype == np.uint8 and data.scaling is None:
        samples = samples / np.float32(255)
    if not np.isfinite(samples).all():
        raise InputError("the samples hold NaN or infinity")
    count = require_count("count", count, len(data))
    return nearest_on(parallel.own_device(), samples, data, count, mirror)


def nearest_on(
    mesh: Mesh,
    samples: Float[np.ndarray, "samples height width channels"],
    data: Dataset,
    count: int,
    mirror: bool,
    on_progress: Callable[[int], None] = lambda examples: None,
) -> Neighbours:
    """One pass over the data. Each device has some of the samples."""

    def centred(x: np.ndarray) -> np.ndarray:
        wide = data.scaling.standardised(x.astype(np.float64)) if data.scaling else x - 0.5
        return wide.astype(np.float32)

    rows = np.arange(parallel.round_up(mesh, len(samples))).clip(max=len(samples) - 1)
    queries = parallel.spread(mesh, rows, lambda some: centred(samples[some]))
    best = tuple(
        parallel.spread(mesh, np.full((len(rows), count), fill))
        for fill in (np.float32(np.inf), np.int32(0))
    )
    size = min(len(data), MAX_EXAMPLES_AT_ONCE, max(1, VALUES_AT_ONCE // samples[0].size))
    for first in range(0, len(data), size):
        places = np.arange(first, first + size, dtype=np.int32)
        examples = centred(data[places.clip(max=len(data) - 1)])
        block = parallel.replicate(mesh, (examples, np.where(places < len(data), places, -1)))
        best = _program(mesh, mirror)(queries, jax.block_until_ready(best), *block)
        on_progress(min(first + size, len(data)))
    squares, codes = (parallel.gather(mesh, part)[: len(samples)] for part in best)
    return Neighbours(codes // 2, codes % 2 == 1, np.sqrt(squares.clip(0) / samples[0].size))


@functools.cache
def _program(mesh: Mesh, mirror: bool) -> jax.stages.Wrapped:
    def merge(queries: Array, best: Best, examples: Array, places: Int[Array, " block"]) -> Best:
        views = jnp.stack([examples, examples[:, :, ::-1]][: 1 + mirror])
        products = jnp.einsum("shwc,vehwc->sve", queries, views, precision="highest")
        lengths = jnp.sum(queries**2, (1, 2, 3))[:, None] + jnp.sum(examples**2, (1, 2, 3))
        squares = jnp.where(places < 0, jnp.inf, lengths - 2 * products.max(1))
        codes = 2 * places + products.argmax(1)
        squares, codes = jnp.hstack([best[0], squares]), jnp.hstack([best[1], codes])
        negated, kept = jax.lax.top_k(-squares, best[0].shape[1])
        return -negated, jnp.take_along_axis(codes, kept, axis=1)

    return parallel.on_each_device(mesh, merge, (SPLIT, SPLIT, WHOLE, WHOLE), SPLIT)
