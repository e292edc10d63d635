"""The optax optimiser that a config asks for."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jaxtyping import Float, Int

from diffusion_jax.config import Train
from diffusion_jax.model import Params


def build_optimizer(train: Train) -> optax.GradientTransformation:
    def rate(updates_so_far: Int[Array, ""]) -> Float[Array, ""]:
        warmed = (updates_so_far + 1) / max(train.warmup_steps, 1)
        return train.learning_rate * jnp.minimum(warmed, 1)

    match train.optimizer:
        case "adam":
            inner = optax.adam(rate)
        case "muon":
            # consistent_rms scales updates to Adam's size, so that one rate serves all weights.
            inner = optax.contrib.muon(
                rate, muon_weight_dimension_numbers=_hidden_matrices, consistent_rms=0.2
            )
    return optax.chain(optax.clip_by_global_norm(train.clip_norm), inner)


def _hidden_matrices(params: Params) -> Params:
    """Muon takes each kernel as an (inputs, outputs) matrix. Adam keeps what is marked None."""

    def axes(path: tuple[Any, ...], weight: Array) -> optax.contrib.MuonDimensionNumbers | None:
        layer = path[0].key
        if layer in ("conv_in", "conv_out") or path[-1].key != "kernel":
            return None
        return optax.contrib.MuonDimensionNumbers(tuple(range(weight.ndim - 1)), weight.ndim - 1)

    return Params(jax.tree.map_with_path(axes, params.weights), params.spec)
