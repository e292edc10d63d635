"""The optax optimiser, rate schedule and EMA that a config asks for."""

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
        return learning_rate(train, updates_so_far)

    betas: dict[str, Any] = dict(zip(("b1", "b2"), train.betas or (), strict=False))
    match train.optimizer:
        case "adam":
            inner = optax.adam(rate, **betas)
        case "adamw" | "lion":
            make = getattr(optax, train.optimizer)
            inner = make(rate, weight_decay=train.weight_decay, **betas)
        case "muon":
            # consistent_rms scales updates to Adam's size, so that one rate serves all weights.
            inner = optax.contrib.muon(
                rate,
                weight_decay=train.weight_decay,
                muon_weight_dimension_numbers=_hidden_matrices,
                consistent_rms=0.2,
                **{"beta": betas["b1"], "adam_b1": betas["b1"], "adam_b2": betas["b2"]}
                if betas
                else {},
            )
    return optax.chain(optax.clip_by_global_norm(train.clip_norm), inner)


def learning_rate(train: Train, updates_so_far: Int[Array, ""]) -> Float[Array, ""]:
    """It rises through the warm-up, then holds or falls towards 0 at the run's end."""
    warmed = jnp.minimum((updates_so_far + 1) / max(train.warmup_steps, 1), 1)
    after = jnp.clip(
        (updates_so_far - train.warmup_steps) / max(train.steps - train.warmup_steps, 1), 0, 1
    )
    left = {
        "constant": jnp.ones(()),
        "linear": 1 - after,
        "cosine": (1 + jnp.cos(jnp.pi * after)) / 2,
    }
    return train.learning_rate * warmed * left[train.rate_schedule]


def ema_rate(train: Train, step: Int[Array, ""]) -> Float[Array, ""]:
    """The share of the newest weights in the average, which forgets the untrained ones quickly."""
    if train.ema_power is None:  # 1 − min(decay, (1 + n) / (10 + n))
        return jnp.maximum(1 - train.ema_decay, 9 / (10 + step))
    # 1 − (1 − 1/n)^(γ + 1), which weights step n by n^γ (Karras et al. 2024)
    return -jnp.expm1((train.ema_power + 1) * jnp.log1p(-1 / (step + 1)))


def _hidden_matrices(params: Params) -> Params:
    """Muon takes each kernel as an (inputs, outputs) matrix. Adam keeps what is marked None."""

    def axes(path: tuple[Any, ...], weight: Array) -> optax.contrib.MuonDimensionNumbers | None:
        layer = path[0].key
        if layer in ("conv_in", "conv_out") or path[-1].key != "kernel":
            return None
        return optax.contrib.MuonDimensionNumbers(tuple(range(weight.ndim - 1)), weight.ndim - 1)

    return Params(jax.tree.map_with_path(axes, params.weights), params.spec)
