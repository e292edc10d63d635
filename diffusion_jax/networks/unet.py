"""The UNet of Ho et al. 2020, appendix B."""

import dataclasses
from typing import Annotated, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
from annotated_types import Ge, Lt, MinLen, MultipleOf
from jax import Array
from jaxtyping import Float

from diffusion_jax.errors import InputError
from diffusion_jax.networks import blocks
from diffusion_jax.networks.blocks import Features, conv, dense
from diffusion_jax.randomness import Keys

ComputeDtype = Literal["auto", "float32", "bfloat16"]


@dataclasses.dataclass(frozen=True)
class Architecture:
    """The defaults are the paper's CIFAR-10 network."""

    channels: Annotated[int, Ge(4), MultipleOf(2)] = 128
    multipliers: Annotated[tuple[Annotated[int, Ge(1)], ...], MinLen(1)] = (1, 2, 2, 2)
    blocks: Annotated[int, Ge(1)] = 2  # residual blocks a level
    attention_levels: tuple[int, ...] = (1,)  # level 0 has the image's size; each next, half
    groups: Annotated[int, Ge(1)] = 32
    dropout: Annotated[float, Ge(0), Lt(1)] = 0.1
    dtype: ComputeDtype = "auto"

    def __post_init__(self) -> None:
        if self.channels % self.groups:
            raise InputError(f"groups ({self.groups}) must divide channels ({self.channels})")
        if not set(self.attention_levels) <= set(range(len(self.multipliers))):
            raise InputError(
                f"attention_levels {self.attention_levels} must lie from 0 to "
                f"{len(self.multipliers) - 1}, since there is a level for each of the multipliers"
            )

    @property
    def compute_dtype(self) -> str:
        if self.dtype != "auto":
            return self.dtype
        return "float32" if jax.default_backend() == "cpu" else "bfloat16"


class UNet(nn.Module):
    architecture: Architecture

    @nn.compact
    def __call__(
        self, x: Features, time: Float[Array, " batch"], dropout_keys: Keys | None = None
    ) -> Features:
        """Float32 in and out. Dropout is on when it is given keys."""
        arch = self.architecture
        widths = [arch.channels * multiplier for multiplier in arch.multipliers]

        embedding = blocks.timestep_embedding(time, arch.channels).astype(arch.compute_dtype)
        embedding = dense(embedding, 4 * arch.channels, "time1")
        embedding = dense(nn.silu(embedding), 4 * arch.channels, "time2")

        def block(h: Features, width: int, name: str, attend: bool) -> Features:
            residual = blocks.ResidualBlock(width, arch.groups, arch.dropout, name=name)
            h = residual(h, embedding, dropout_keys)
            return blocks.AttentionBlock(arch.groups, name=f"{name}_attention")(h) if attend else h

        h = conv(x.astype(arch.compute_dtype), arch.channels, "conv_in")
        skips = [h]
        for level, width in enumerate(widths):
            for i in range(arch.blocks):
                h = block(h, width, f"down{level}_{i}", level in arch.attention_levels)
                skips.append(h)
            if level < len(widths) - 1:
                h = conv(h, width, f"downsample{level}", stride=2)
                skips.append(h)

        h = block(h, widths[-1], "middle_0", attend=True)
        h = block(h, widths[-1], "middle_1", attend=False)

        for level, width in reversed(list(enumerate(widths))):
            for i in range(arch.blocks + 1):
                h = jnp.concatenate([h, skips.pop()], axis=-1)
                h = block(h, width, f"up{level}_{i}", level in arch.attention_levels)
            if level > 0:
                h = conv(blocks.upsample(h, *skips[-1].shape[1:3]), width, f"upsample{level}")

        h = nn.silu(blocks.GroupNorm(arch.groups, name="norm_out")(h))
        return conv(h, x.shape[-1], "conv_out", blocks.NEAR_ZERO).astype(jnp.float32)
