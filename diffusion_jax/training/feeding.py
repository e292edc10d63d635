"""Examples on their way to the devices."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Int

from diffusion_jax import parallel
from diffusion_jax.data.dataset import Dataset
from diffusion_jax.labels import Labels
from diffusion_jax.model import GivenImages, Images
from diffusion_jax.spec import Spec
from diffusion_jax.units import to_model_space


class Feed(NamedTuple):
    """Images travel as uint8, which is small. Arrays are scaled on the host, which has float64."""

    examples: GivenImages
    labels: Labels | None = None

    @property
    def x0(self) -> Images:
        pixels = self.examples.dtype == np.uint8
        return to_model_space(None, self.examples) if pixels else jnp.asarray(self.examples)


def feed(mesh: Mesh, spec: Spec, data: Dataset, indices: Int[np.ndarray, " batch"]) -> Feed:
    def read(share: Int[np.ndarray, " share"]) -> np.ndarray:
        if spec.scaling is None:
            return data.stored(share)
        return spec.scaling.standardised(data.stored(share).astype(np.float64)).astype(np.float32)

    labels = parallel.spread(mesh, data.labels[indices]) if spec.classes else None
    return Feed(parallel.spread(mesh, indices, read), labels)
