"""Between the user's units and the model's space. Images have no `Scaling`: they span [−1, 1]."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Shaped, UInt8

from diffusion_jax.errors import InputError
from diffusion_jax.sampling.clipping import UNIT_BOUNDS, Bounds
from diffusion_jax.scaling import Scaling, Values

Given = Shaped[Array | np.ndarray, "*batch channels"]


def to_model_space(scaling: Scaling | None, x: Given) -> Float[Array, "*batch channels"]:
    """Images are uint8, or floats in [0, 1]."""
    if scaling is not None:
        if jnp.iscomplexobj(x):
            raise InputError("give complex values as real and imaginary channels, as the data has")
        return jnp.asarray(scaling.standardised(_wide_enough(scaling, x)), jnp.float32)
    if x.dtype == jnp.uint8:
        return jnp.asarray(x, jnp.float32) / 127.5 - 1
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise InputError(f"images must be uint8, or floats in [0, 1], not {x.dtype}")
    return jnp.asarray(x, jnp.float32) * 2 - 1


def to_user_units(scaling: Scaling | None, x: Given) -> Values:
    return _to_unit_interval(x) if scaling is None else scaling.restored(_wide_enough(scaling, x))


def to_bytes(images: Given) -> UInt8[Array | np.ndarray, "*batch channels"]:
    """Images as a file would hold them, from uint8 or from floats in [0, 1]."""
    if images.dtype == np.uint8:
        return images
    if not jnp.issubdtype(images.dtype, jnp.floating):
        raise InputError(f"images must be uint8, or floats in [0, 1], not {images.dtype}")
    if not isinstance(images, jax.core.Tracer) and not 0 <= images.min() <= images.max() <= 1:
        span = f"from {images.min():g} to {images.max():g}"
        raise InputError(f"images must be uint8, or floats in [0, 1]; these run {span}")
    return (images.astype(np.float32) * 255).round().astype(np.uint8)


def data_bounds(scaling: Scaling | None) -> Bounds:
    """Each channel's least and greatest value, in the model's space."""
    if scaling is None:
        return UNIT_BOUNDS
    low, high = scaling.standardised(np.array([scaling.low, scaling.high])).tolist()
    return tuple(low), tuple(high)


@jax.jit
def _to_unit_interval(x: Float[Array, "*batch channels"]) -> Float[Array, "*batch channels"]:
    return jnp.clip((x + 1) / 2, 0, 1)


def _wide_enough(scaling: Scaling, x: Given) -> Values:
    """By default JAX has no float64, so units that need it are worked out in NumPy."""
    if jax.dtypes.canonicalize_dtype(scaling.dtype) == scaling.dtype:
        return jnp.asarray(x, scaling.dtype)
    if isinstance(x, jax.core.Tracer):
        raise InputError(
            "float32 cannot hold this model's units; call this outside jit, or set jax_enable_x64"
        )
    return np.asarray(x, scaling.dtype)
