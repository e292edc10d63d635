"""The training state, and making untrained models from a config."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jaxtyping import Int, UInt32
from ml_collections import ConfigDict

from diffusion_jax.config import Config, fields_of
from diffusion_jax.model import Params, init_params
from diffusion_jax.spec import Spec
from diffusion_jax.training.optimizers import build_optimizer
from diffusion_jax.training.setup import Setup, fresh_setup, needs_data


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TrainState:
    step: Int[Array, ""]  # batches seen
    skipped_in_a_row: Int[Array, ""]  # the latest steps whose gradient was not finite
    key_data: UInt32[Array, " key"]  # never advances: each step folds its number in
    params: Params
    ema: Params
    opt_state: optax.OptState = dataclasses.field(repr=False)
    config: Config = dataclasses.field(metadata={"static": True})


def init(config: ConfigDict, rng: Array) -> Params:
    """An untrained model, or `train.init_from`'s. Data is read only if it shapes the model."""
    setup = _setup(config)
    if setup.weights is None:
        return init_params(setup.spec, rng)
    return Params(jax.device_put(setup.weights), setup.spec)


def init_state(config: ConfigDict, rng: Array) -> TrainState:
    """The state before the first step, for `train_step`."""
    setup = _setup(config)
    return new_state(setup.config, setup.spec, rng, setup.weights)


@jax.jit(static_argnames=("config", "spec"))
def new_state(
    config: Config, spec: Spec, rng: Array, weights: dict[str, Any] | None = None
) -> TrainState:
    weights_key, steps_key = jax.random.split(rng)
    params = init_params(spec, weights_key) if weights is None else Params(weights, spec)
    return TrainState(
        step=jnp.zeros((), jnp.int32),
        skipped_in_a_row=jnp.zeros((), jnp.int32),
        key_data=jax.random.key_data(steps_key),
        params=params,
        ema=jax.tree.map(jnp.copy, params),  # its own buffers, so that both can be donated
        opt_state=build_optimizer(config.train).init(params),
        config=config,
    )


def stored_trees(state: TrainState) -> dict[str, Any]:
    """The items of a checkpoint."""
    rest = ("step", "skipped_in_a_row", "key_data", "opt_state")
    return {
        "params": state.params.weights,
        "ema": state.ema.weights,
        "training": {name: getattr(state, name) for name in rest},
    }


def _setup(config: ConfigDict) -> Setup:
    fields = fields_of(config)
    return fresh_setup(fields, needs_data(fields))
