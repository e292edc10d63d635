"""The training state, and making untrained models from a config."""

import dataclasses

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jaxtyping import Int, UInt32
from ml_collections import ConfigDict

from diffusion_jax.config import Config, read_config
from diffusion_jax.model import Params, init_params
from diffusion_jax.training.optimizers import build_optimizer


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
    """An untrained model."""
    return init_params(read_config(config).spec, rng)


def init_state(config: ConfigDict, rng: Array) -> TrainState:
    """The state before the first step, for `train_step`."""
    return new_state(read_config(config), rng)


@jax.jit(static_argnames="config")
def new_state(config: Config, rng: Array) -> TrainState:
    weights_key, steps_key = jax.random.split(rng)
    params = init_params(config.spec, weights_key)
    return TrainState(
        step=jnp.zeros((), jnp.int32),
        skipped_in_a_row=jnp.zeros((), jnp.int32),
        key_data=jax.random.key_data(steps_key),
        params=params,
        ema=jax.tree.map(jnp.copy, params),  # its own buffers, so that both can be donated
        opt_state=build_optimizer(config.train).init(params),
        config=config,
    )
