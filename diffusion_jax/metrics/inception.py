"""The 2015 Inception network that FID is defined on, with pytorch-fid's layer names."""

import functools
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, UInt8

Maps = Float[Array, "batch height width channels"]
Kernel = int | tuple[int, int]

SIDE = 299
ROW, COLUMN = (1, 7), (7, 1)


class Inception(nn.Module):
    """Each convolution has its batch normalisation folded into it."""

    def prepare(
        self, pixels: UInt8[np.ndarray, "batch height width 3"]
    ) -> UInt8[np.ndarray, "batch height width 3"]:
        return pixels

    @nn.compact
    def __call__(self, pixels: UInt8[Array, "batch height width 3"]) -> Float[Array, "batch 2048"]:
        x = pixels.astype(jnp.float32) / 127.5 - 1
        x = jax.image.resize(x, (len(x), SIDE, SIDE, 3), "bilinear", antialias=False)
        x = _layer(x, "Conv2d_1a_3x3", 32, 3, stride=2)
        x = _layer(x, "Conv2d_2a_3x3", 32, 3, padded=False)
        x = _halved(_layer(x, "Conv2d_2b_3x3", 64, 3))
        x = _layer(x, "Conv2d_3b_1x1", 80)
        x = _halved(_layer(x, "Conv2d_4a_3x3", 192, 3, padded=False))
        for letter, pooled in zip("bcd", (32, 64, 64), strict=True):
            x = _Mixed35(pooled, name=f"Mixed_5{letter}")(x)
        x = _To17(name="Mixed_6a")(x)
        for letter, width in zip("bcde", (128, 160, 160, 192), strict=True):
            x = _Mixed17(width, name=f"Mixed_6{letter}")(x)
        x = _To8(name="Mixed_7a")(x)
        x = _Mixed8(by_maximum=False, name="Mixed_7b")(x)
        x = _Mixed8(by_maximum=True, name="Mixed_7c")(x)  # the 2015 graph's quirk
        self.param("classifier", nn.initializers.zeros, (x.shape[-1], 1008))
        return x.mean((1, 2))


class _Mixed35(nn.Module):
    pooled: int

    @nn.compact
    def __call__(self, x: Maps) -> Maps:
        return _joined(
            _layer(x, "branch1x1", 64),
            _chain(x, "branch5x5", (48, 1), (64, 5)),
            _chain(x, "branch3x3dbl", (64, 1), (96, 3), (96, 3)),
            _layer(x, "branch_pool", self.pooled, then=_averaged),
        )


class _To17(nn.Module):
    @nn.compact
    def __call__(self, x: Maps) -> Maps:
        return _joined(
            _layer(x, "branch3x3", 384, 3, stride=2),
            _chain(x, "branch3x3dbl", (64, 1), (96, 3), (96, 3), last_stride=2),
            _halved(x),
        )


class _Mixed17(nn.Module):
    width: int

    @nn.compact
    def __call__(self, x: Maps) -> Maps:
        n = self.width
        return _joined(
            _layer(x, "branch1x1", 192),
            _chain(x, "branch7x7", (n, 1), (n, ROW), (192, COLUMN)),
            _chain(x, "branch7x7dbl", (n, 1), (n, COLUMN), (n, ROW), (n, COLUMN), (192, ROW)),
            _layer(x, "branch_pool", 192, then=_averaged),
        )


class _To8(nn.Module):
    @nn.compact
    def __call__(self, x: Maps) -> Maps:
        return _joined(
            _chain(x, "branch3x3", (192, 1), (320, 3), last_stride=2),
            _chain(x, "branch7x7x3", (192, 1), (192, ROW), (192, COLUMN), (192, 3), last_stride=2),
            _halved(x),
        )


class _Mixed8(nn.Module):
    by_maximum: bool

    @nn.compact
    def __call__(self, x: Maps) -> Maps:
        def forked(h: Maps, name: str) -> list[Maps]:
            return [_layer(h, f"{name}a", 384, (1, 3)), _layer(h, f"{name}b", 384, (3, 1))]

        return _joined(
            _layer(x, "branch1x1", 320),
            *forked(_chain(x, "branch3x3", (384, 1)), "branch3x3_2"),
            *forked(_chain(x, "branch3x3dbl", (448, 1), (384, 3)), "branch3x3dbl_3"),
            _layer(nn.max_pool(x, (3, 3), padding="SAME"), "branch_pool", 192)
            if self.by_maximum
            else _layer(x, "branch_pool", 192, then=_averaged),
        )


def _layer(
    x: Maps,
    name: str,
    features: int,
    kernel: Kernel = 1,
    stride: int = 1,
    padded: bool = True,
    then: Callable[[Maps], Maps] = lambda x: x,
) -> Maps:
    shape = (kernel, kernel) if isinstance(kernel, int) else kernel
    padding = "SAME" if padded and stride == 1 else "VALID"
    return nn.relu(then(nn.Conv(features, shape, stride, padding, name=name)(x)))


def _chain(x: Maps, name: str, *layers: tuple[int, Kernel], last_stride: int = 1) -> Maps:
    for number, (features, kernel) in enumerate(layers, start=1):
        stride = last_stride if number == len(layers) else 1
        x = _layer(x, f"{name}_{number}", features, kernel, stride)
    return x


def _averaged(x: Maps) -> Maps:
    """The graph averages before its 1×1 convolution. After it is the same, on fewer channels."""

    def sums(x: Maps) -> Maps:
        return _pooled(jnp.add, jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0))), stride=1)

    return sums(x) / sums(jnp.ones_like(x[:1, :, :, :1]))


def _halved(x: Maps) -> Maps:
    return _pooled(jnp.maximum, x, stride=2)


def _pooled(combine: Callable[[Maps, Maps], Maps], x: Maps, stride: int) -> Maps:
    """Over 3×3 windows. Slices fuse with their neighbours, which `reduce_window` does not."""
    for axis in (1, 2):
        last = x.shape[axis] - 2
        taps = (jax.lax.slice_in_dim(x, tap, last + tap, stride, axis) for tap in range(3))
        x = functools.reduce(combine, taps)
    return x


def _joined(*branches: Maps) -> Maps:
    return jnp.concatenate(branches, axis=-1)
