"""A convolution whose gradient stays fast inside a loop on a CPU.

XLA's CPU compiler has a fast kernel only for NHWC inputs with HWIO kernels. It rearranges JAX's
gradients to suit, but not within a loop, where they then take ten times as long.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax import Array
from jaxtyping import Float

Features = Float[Array, "batch height width channels"]
Kernel = Float[Array, "rows columns inputs outputs"]
Padding = tuple[tuple[int, int], ...]

_convolve = functools.partial(
    jax.lax.conv_general_dilated, dimension_numbers=("NHWC", "HWIO", "NHWC")
)


def convolution(
    x: Features, kernel: Kernel, strides: Sequence[int], padding: str | Padding, **unused: Any
) -> Features:
    """Stands in for `lax.conv_general_dilated` in a Flax `Conv` with no dilation or groups."""
    if isinstance(padding, str):
        padding = tuple(jax.lax.padtype_to_pads(x.shape[1:3], kernel.shape[:2], strides, padding))
    return _with_own_gradient(tuple(strides), tuple(padding), x, kernel)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _with_own_gradient(
    strides: tuple[int, ...], padding: Padding, x: Features, kernel: Kernel
) -> Features:
    return _convolve(x, kernel, strides, padding)


def _forward(
    strides: tuple[int, ...], padding: Padding, x: Features, kernel: Kernel
) -> tuple[Features, tuple[Features, Kernel]]:
    return _convolve(x, kernel, strides, padding), (x, kernel)


def _backward(
    strides: tuple[int, ...], padding: Padding, inputs: tuple[Features, Kernel], dy: Features
) -> tuple[Features, Kernel]:
    x, kernel = inputs
    for_x, for_kernel = [], []
    for axis, (stride, (before, _)) in enumerate(zip(strides, padding, strict=True)):
        reach, span = kernel.shape[axis] - 1, (dy.shape[axis + 1] - 1) * stride + 1
        beyond = x.shape[axis + 1] + before - span  # of x, past the last window's start
        for_x.append((reach - before, beyond))
        for_kernel.append((before, reach - beyond))
    dx = _convolve(dy, kernel[::-1, ::-1].swapaxes(2, 3), (1, 1), for_x, lhs_dilation=strides)
    # The batch is summed over as channels would be, with dy as the kernel.
    dk = _convolve(
        x.transpose(3, 1, 2, 0), dy.transpose(1, 2, 0, 3), (1, 1), for_kernel, rhs_dilation=strides
    )
    return dx, dk.transpose(1, 2, 0, 3)


_with_own_gradient.defvjp(_forward, _backward)
