"""Images to features, a batch at a time."""

import dataclasses
import functools
import hashlib
import inspect
import sys
from typing import Any

import jax
import numpy as np
import PIL
from jax import Array
from jax.sharding import Mesh
from jaxtyping import ArrayLike, Float, Shaped, UInt8

from diffusion_jax import parallel
from diffusion_jax.errors import InputError
from diffusion_jax.metrics.dinov2 import DINOv2
from diffusion_jax.metrics.distances import Features
from diffusion_jax.metrics.inception import Inception
from diffusion_jax.parallel import SPLIT, WHOLE
from diffusion_jax.units import to_bytes
from diffusion_jax.weights import digest

# Images a device. A CPU is fastest while a layer's activations fit in its cache.
BATCH_ON_CPU, BATCH_ON_ACCELERATOR = 8, 64


@dataclasses.dataclass(frozen=True, eq=False)
class FeatureNetwork:
    module: Inception | DINOv2 = dataclasses.field(repr=False)
    weights: dict[str, Any] = dataclasses.field(repr=False)
    source: str
    standard: bool  # whether these are the weights that published figures use

    @functools.cached_property
    def fingerprint(self) -> str:
        """Changes with anything that the features depend on, the network's own code included."""
        code = inspect.getsource(sys.modules[type(self.module).__module__])
        parts = repr((digest(self.weights), self.module, code, PIL.__version__))
        return hashlib.sha256(parts.encode()).hexdigest()

    def logits(self, features: Features) -> Float[np.ndarray, "examples 1008"]:
        """For the Inception Score, whose original code leaves the classifier's bias out."""
        if not isinstance(self.module, Inception):
            raise InputError("only the Inception network has a classifier")
        return np.asarray(features) @ np.asarray(self.weights["classifier"])


def features(
    network: FeatureNetwork, images: Shaped[ArrayLike, "count height width channels"]
) -> Features:
    """Of grey or colour images: uint8, or floats in [0, 1], which are rounded to 256 levels."""
    images = np.asarray(images)
    if images.ndim != 4 or images.shape[-1] not in (1, 3) or not images.size:
        raise InputError(
            f"images must have shape (count, height, width, 1 or 3), not {images.shape}"
        )
    return features_on(parallel.own_device(), network, np.asarray(to_bytes(images)))


def features_on(
    mesh: Mesh, network: FeatureNetwork, pixels: UInt8[np.ndarray, "count height width channels"]
) -> Features:
    size = mesh.size * (BATCH_ON_CPU if jax.default_backend() == "cpu" else BATCH_ON_ACCELERATOR)
    program, weights = _program(mesh, network.module), _placed(mesh, network)

    def read(rows: np.ndarray) -> np.ndarray:
        some = pixels.take(rows, axis=0, mode="clip")  # the last batch is padded
        return network.module.prepare(np.broadcast_to(some, (*some.shape[:3], 3)))

    queued: list[Array] = []
    done = []
    for first in range(0, len(pixels), size):
        queued.append(program(weights, parallel.spread(mesh, first + np.arange(size), read)))
        if len(queued) > 1:  # one ahead, so that the host prepares a batch while the device works
            done.append(parallel.gather(mesh, queued.pop(0)))
    return np.concatenate([*done, parallel.gather(mesh, queued.pop())])[: len(pixels)]


@functools.lru_cache(maxsize=2)
def _placed(mesh: Mesh, network: FeatureNetwork) -> dict[str, Any]:
    return parallel.replicate(mesh, network.weights)


@functools.cache
def _program(mesh: Mesh, module: Inception | DINOv2) -> jax.stages.Wrapped:
    def extract(weights: dict[str, Any], pixels: UInt8[Array, "batch height width 3"]) -> Any:
        with jax.default_matmul_precision("highest"):  # accelerators would keep 8 or 11 bits
            return module.apply({"params": weights}, pixels)

    # XLA's newer CPU kernels take twice as long over Inception's convolutions as its older ones.
    older = isinstance(module, Inception) and jax.default_backend() == "cpu"
    options = {"xla_cpu_experimental_ynn_fusion_type": ""} if older else None
    return parallel.on_each_device(mesh, extract, (WHOLE, SPLIT), SPLIT, compiler_options=options)
