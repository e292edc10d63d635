"""The UNet of Ho et al. 2020, appendix B."""

import dataclasses
import functools
from typing import Annotated, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
from annotated_types import Ge, Gt, Le, Len, Lt, MultipleOf
from jax import Array
from jaxtyping import Float, Int

from diffusion_jax.errors import InputError
from diffusion_jax.networks import blocks
from diffusion_jax.networks.blocks import Features, dense
from diffusion_jax.randomness import Keys

ComputeDtype = Literal["auto", "float32", "bfloat16"]
CLASS_LAYER = "classes"


@dataclasses.dataclass(frozen=True)
class Architecture:
    """The defaults are the paper's CIFAR-10 network."""

    channels: Annotated[int, Ge(4), MultipleOf(2)] = 128
    multipliers: Annotated[tuple[Annotated[int | float, Gt(0)], ...], Len(1, 12)] = (1, 2, 2, 2)
    blocks: Annotated[int, Ge(1), Le(32)] = 2  # residual blocks a level
    attention_levels: tuple[int, ...] = (1,)  # level 0 has the image's size; each next, half
    groups: Annotated[int, Ge(1)] = 32
    dropout: Annotated[float, Ge(0), Lt(1)] = 0.1
    dtype: ComputeDtype = "auto"
    remat: bool = False  # compute each block again for its gradient, to save memory
    scale_shift: bool = False  # the timestep scales and shifts each block, and is not only added
    # Where diffusers' default UNet departs from the paper's, it has 8, 1e-5, 0 and 1 for these.
    head_channels: Annotated[int, Ge(1)] | None = None  # None is one attention head
    norm_epsilon: Annotated[float, Gt(0)] = 1e-6
    frequency_shift: Literal[0, 1] = 1
    downsample_padding: Literal[0, 1] = 0  # above and to the left

    def __post_init__(self) -> None:
        if any(not width or width % self.groups for width in (self.channels, *self.widths)):
            raise InputError(
                f"groups ({self.groups}) must divide channels ({self.channels}) "
                f"and each level's width {self.widths}"
            )
        if not set(self.attention_levels) <= set(range(len(self.multipliers))):
            raise InputError(
                f"attention_levels {self.attention_levels} must lie from 0 to "
                f"{len(self.multipliers) - 1}, since there is a level for each of the multipliers"
            )
        attending = [self.widths[level] for level in (*self.attention_levels, -1)]
        if any(width % (self.head_channels or width) for width in attending):
            raise InputError(
                f"head_channels ({self.head_channels}) must divide each of {attending}"
            )

    @property
    def widths(self) -> tuple[int, ...]:
        return tuple(round(self.channels * multiplier) for multiplier in self.multipliers)

    @property
    def compute_dtype(self) -> str:
        if self.dtype != "auto":
            return self.dtype
        return "float32" if jax.default_backend() == "cpu" else "bfloat16"


class UNet(nn.Module):
    architecture: Architecture
    classes: int = 0
    outputs: int = 1  # for each channel of the input

    @nn.compact
    def __call__(
        self,
        x: Features,
        time: Float[Array, " batch"],
        dropout_keys: Keys | None = None,
        labels: Int[Array, " batch"] | None = None,
    ) -> Features:
        """Float32 in and out. Dropout is on when it is given keys."""
        arch, widths = self.architecture, self.architecture.widths
        norm = functools.partial(blocks.GroupNorm, arch.groups, arch.norm_epsilon)
        conv = functools.partial(blocks.conv, training=dropout_keys is not None)

        embedding = blocks.timestep_embedding(time, arch.channels, arch.frequency_shift)
        embedding = dense(embedding.astype(arch.compute_dtype), 4 * arch.channels, "time1")
        embedding = dense(nn.silu(embedding), 4 * arch.channels, "time2")
        if self.classes:
            embedding = blocks.ClassEmbedding(self.classes, name=CLASS_LAYER)(embedding, labels)

        residual_block = nn.remat(blocks.ResidualBlock) if arch.remat else blocks.ResidualBlock
        attention_block = nn.remat(blocks.AttentionBlock) if arch.remat else blocks.AttentionBlock

        def block(h: Features, width: int, name: str, attend: bool) -> Features:
            residual = residual_block(width, norm, arch.dropout, arch.scale_shift, name=name)
            h = residual(h, embedding, dropout_keys)
            if attend:
                h = attention_block(norm, arch.head_channels, name=f"{name}_attention")(h)
            return h

        h = conv(x.astype(arch.compute_dtype), arch.channels, "conv_in")
        skips = [h]
        for level, width in enumerate(widths):
            for i in range(arch.blocks):
                h = block(h, width, f"down{level}_{i}", level in arch.attention_levels)
                skips.append(h)
            if level < len(widths) - 1:
                h = conv(
                    h,
                    width,
                    f"downsample{level}",
                    stride=2,
                    padding=arch.downsample_padding or "SAME",
                )
                skips.append(h)

        h = block(h, widths[-1], "middle_0", attend=True)
        h = block(h, widths[-1], "middle_1", attend=False)

        for level, width in reversed(list(enumerate(widths))):
            for i in range(arch.blocks + 1):
                h = jnp.concatenate([h, skips.pop()], axis=-1)
                h = block(h, width, f"up{level}_{i}", level in arch.attention_levels)
            if level > 0:
                h = conv(blocks.upsample(h, *skips[-1].shape[1:3]), width, f"upsample{level}")

        h = nn.silu(norm(name="norm_out")(h))
        h = conv(h, self.outputs * x.shape[-1], "conv_out", blocks.NEAR_ZERO)
        return h.astype(jnp.float32)
