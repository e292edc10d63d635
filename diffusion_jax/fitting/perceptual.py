"""A distance that sees what DINOv2 sees. With few steps, the least RMSE is not the best image."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from diffusion_jax.errors import InputError
from diffusion_jax.fitting.converged import rmse
from diffusion_jax.metrics.dinov2 import SIDE, DINOv2
from diffusion_jax.metrics.features import FeatureNetwork
from diffusion_jax.model import Images
from diffusion_jax.spec import Spec

Distance = Callable[[Images, Images], Float[Array, " batch"]]  # of results from their goals

FEATURE_WEIGHT = 0.25  # on the features' relative error; it then counts for about twice the RMSE


def distance_for(spec: Spec, network: FeatureNetwork | None) -> Distance:
    if network is None:
        return functools.partial(rmse, scaling=spec.scaling)
    if not isinstance(network.module, DINOv2) or spec.scaling or spec.shape[2] not in (1, 3):
        raise InputError("a fit to features needs DINOv2's, and a model of grey or colour images")
    features = functools.partial(_features, network.module, jax.device_put(network.weights))

    def distance(images: Images, goals: Images) -> Float[Array, " batch"]:
        ours, wanted = features(images), features(goals)
        relative = jnp.mean((ours - wanted) ** 2, axis=1) / jnp.mean(wanted**2, axis=1)
        return jnp.sqrt(rmse(images, goals) ** 2 + FEATURE_WEIGHT**2 * relative)

    return distance


@jax.jit(static_argnames="module")
def _features(module: DINOv2, weights: dict[str, Any], x: Images) -> Any:
    """As for a distance, but with no rounding, which has no gradient."""
    pixels = jnp.broadcast_to(127.5 * (x.clip(-1, 1) + 1), (*x.shape[:3], 3))
    larger = jax.image.resize(pixels, (len(x), SIDE, SIDE, 3), "cubic")
    return module.apply({"params": weights}, larger.clip(0, 255))
