"""DINOv2's vision transformer (Oquab et al. 2023), as Stein et al. 2023 use it for distances."""

from concurrent.futures import ThreadPoolExecutor

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, UInt8
from PIL import Image

Tokens = Float[Array, "batch tokens width"]

SIDE, PATCH = 224, 14
GRID = SIDE // PATCH
IMAGENET_MEAN, IMAGENET_STD = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], np.float32)


class DINOv2(nn.Module):
    """Gives the class token, after the last normalisation."""

    width: int
    depth: int
    heads: int
    hidden: int
    epsilon: float

    def prepare(
        self, pixels: UInt8[np.ndarray, "batch height width 3"]
    ) -> UInt8[np.ndarray, "batch 224 224 3"]:
        """With Pillow, whose rounding is part of the published protocol."""

        def resized(image: np.ndarray) -> np.ndarray:
            return np.asarray(Image.fromarray(image).resize((SIDE, SIDE), Image.Resampling.BICUBIC))

        with ThreadPoolExecutor() as pool:
            return np.array([*pool.map(resized, pixels)], np.uint8).reshape(-1, SIDE, SIDE, 3)

    @nn.compact
    def __call__(self, pixels: UInt8[Array, "batch 224 224 3"]) -> Float[Array, "batch width"]:
        x = (pixels.astype(jnp.float32) / 255 - IMAGENET_MEAN) / IMAGENET_STD
        patches = x.reshape(-1, GRID, PATCH, GRID, PATCH, 3).swapaxes(2, 3)
        x = nn.Dense(self.width, name="patches")(patches.reshape(len(x), GRID**2, -1))
        # The first row holds the class token too.
        positions = self.param("positions", nn.initializers.zeros, (1 + GRID**2, self.width))
        x = jnp.pad(x, ((0, 0), (1, 0), (0, 0))) + positions
        for layer in range(self.depth):
            wanted = 1 if layer == self.depth - 1 else x.shape[1]
            x = _Block(self.heads, self.hidden, self.epsilon, name=f"layer{layer}")(x, wanted)
        return _normalised(x[:, 0], self.epsilon, "norm")


class _Block(nn.Module):
    """Each branch's last layer has its LayerScale folded into it."""

    heads: int
    hidden: int
    epsilon: float

    @nn.compact
    def __call__(self, x: Tokens, wanted: int) -> Tokens:
        """Gives only the first `wanted` tokens."""
        batch, _, width = x.shape

        def by_head(h: Tokens, name: str) -> Float[Array, "batch tokens heads channels"]:
            return nn.Dense(width, name=name)(h).reshape(batch, -1, self.heads, width // self.heads)

        h = _normalised(x, self.epsilon, "norm1")
        h = jax.nn.dot_product_attention(
            by_head(h[:, :wanted], "query"), by_head(h, "key"), by_head(h, "value")
        )
        x = x[:, :wanted] + nn.Dense(width, name="out")(h.reshape(batch, wanted, width))
        h = nn.Dense(self.hidden, name="fc1")(_normalised(x, self.epsilon, "norm2"))
        return x + nn.Dense(width, name="fc2")(h * (1 + jax.lax.erf(h * 0.5**0.5)) / 2)


def _normalised(x: Array, epsilon: float, name: str) -> Array:
    return nn.LayerNorm(epsilon, use_fast_variance=False, name=name)(x)
