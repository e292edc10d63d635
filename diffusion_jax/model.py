"""`Params`, weights that describe themselves, and what can be computed from them."""

import dataclasses
import functools
from numbers import Integral
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, UInt8

from diffusion_jax.errors import InputError
from diffusion_jax.networks.unet import UNet
from diffusion_jax.process import losses
from diffusion_jax.process.schedules import Level, Schedule, Timestep
from diffusion_jax.process.targets import to_noise, to_x0
from diffusion_jax.randomness import Keys, example_keys, normal_each, split_each
from diffusion_jax.sampling import loop
from diffusion_jax.spec import Spec

Images = Float[Array, "batch height width channels"]
Pixels = UInt8[Array, "batch height width channels"]

DEFAULT_NUM_SAMPLES = 16


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Params:
    """A pytree whose leaves are the network's float32 weights and whose static part is a `Spec`."""

    weights: dict[str, Any] = dataclasses.field(repr=False)
    spec: Spec = dataclasses.field(metadata={"static": True})


@jax.jit(static_argnames="spec")
def init_params(spec: Spec, rng: Array) -> Params:
    variables = UNet(spec.network).init(rng, jnp.zeros((1, *spec.shape)), jnp.zeros(1))
    return Params(dict(variables["params"]), spec)


def to_model_space(images: Images | Pixels) -> Images:
    """From uint8 pixels, or floats in [0, 1], to [−1, 1]."""
    if images.dtype == jnp.uint8:
        return images.astype(jnp.float32) / 127.5 - 1
    if not jnp.issubdtype(images.dtype, jnp.floating):
        raise InputError(f"images must be uint8, or floats in [0, 1], not {images.dtype}")
    return images.astype(jnp.float32) * 2 - 1


def to_user_units(x: Images) -> Images:
    return jnp.clip((x + 1) / 2, 0, 1)


def predict_noise(
    params: Params, x_t: Images, t: Timestep, *, dropout_keys: Keys | None = None
) -> Images:
    """ε_θ(x_t, t), whatever the network was trained to predict."""
    _check_batch(params.spec, "x_t", x_t)
    if jnp.shape(t) not in ((), (1,), x_t.shape[:1]):
        raise InputError(f"t must be a scalar or have shape ({len(x_t)},), not {jnp.shape(t)}")
    level = params.spec.schedule.level(t, x_t)
    output = _network(params, x_t, level, dropout_keys)
    return to_noise(params.spec.diffusion.prediction, level, x_t, output)


def denoiser(params: Params) -> loop.Denoiser:
    """The model as samplers see it."""

    def denoise(x_t: Images, level: Level) -> Images:
        return to_x0(params.spec.diffusion.prediction, level, x_t, _network(params, x_t, level))

    return loop.clipped(denoise) if params.spec.sampling.clip else denoise


def loss(
    params: Params, rng: Array, x0: Images, kind: losses.LossKind = "simple", dropout: bool = False
) -> Float[Array, ""]:
    """L_simple, or the KL-weighted loss, at uniform t: a mean over examples and dimensions.

    `x0` is in the model's space, [−1, 1].
    """
    _check_batch(params.spec, "x0", x0)
    return keyed_loss(params, example_keys(rng, jnp.arange(len(x0))), x0, kind, "uniform", dropout)


def keyed_loss(
    params: Params,
    keys: Keys,
    x0: Images,
    kind: losses.LossKind,
    timesteps: losses.Timesteps,
    dropout: bool,
) -> Float[Array, ""]:
    """The loss with each example's timestep, noise and dropout drawn from its own key."""
    spec = params.spec
    time_keys, noise_keys, dropout_keys = split_each(keys, 3)
    t = jax.vmap(functools.partial(losses.draw_timestep, spec.schedule, timesteps))(time_keys)
    network = functools.partial(
        predict_noise, params, dropout_keys=dropout_keys if dropout else None
    )
    weights = losses.loss_weights(spec.schedule, kind, spec.sampling.variance)
    noise = normal_each(noise_keys, x0.shape[1:])
    return losses.denoising_loss(network, spec.schedule, weights, x0, t, noise)


def sample(
    params: Params,
    rng: Array,
    num_samples: int | None = None,
    *,
    sampler: str | loop.Sampler | None = None,
    steps: int | None = None,
    noise: Images | None = None,
) -> Images:
    """Draws float32 images in [0, 1]. Sample i depends on `rng` and i, not on how many are drawn.

    Args:
      params: the model.
      rng: a JAX random key.
      num_samples: 16 by default, or as many as `noise` holds.
      sampler: "ancestral", "ddim" or a sampler object; by default, the model's own.
      steps: the number of network evaluations; by default, the model's own.
      noise: x_T, in place of drawing it.
    """
    if noise is not None:
        _check_batch(params.spec, "noise", noise)
        if num_samples not in (None, len(noise)):
            raise InputError(f"num_samples is {num_samples}, but noise holds {len(noise)}")
        num_samples, noise = len(noise), jnp.asarray(noise, jnp.float32)
    count = DEFAULT_NUM_SAMPLES if num_samples is None else num_samples
    if not isinstance(count, Integral) or count < 1:
        raise InputError(f"num_samples must be a whole number, at least 1, not {count!r}")
    return _sample(params, rng, noise, int(count), *params.spec.plan(sampler, steps))


@jax.jit(static_argnames=("count", "sampler", "schedule"))
def _sample(
    params: Params,
    rng: Array,
    noise: Images | None,
    count: int,
    sampler: loop.Sampler,
    schedule: Schedule,
) -> Images:
    x_T = loop.start(sampler, example_keys(rng, jnp.arange(count)), params.spec.shape, noise)
    return to_user_units(loop.advance(denoiser(params), sampler, schedule, x_T).x)


@jax.jit
def _network(params: Params, x_t: Images, level: Level, dropout_keys: Keys | None = None) -> Images:
    time = jnp.broadcast_to(level.time.ravel(), x_t.shape[:1])
    output = UNet(params.spec.network).apply({"params": params.weights}, x_t, time, dropout_keys)
    return jnp.asarray(output)


def _check_batch(spec: Spec, name: str, images: Images) -> None:
    if jnp.shape(images)[1:] != spec.shape:
        expected = ", ".join(map(str, spec.shape))
        raise InputError(f"{name} must have shape (batch, {expected}), not {jnp.shape(images)}")
    if not jnp.issubdtype(images.dtype, jnp.floating):
        raise InputError(f"{name} must hold floats, with images in [−1, 1], not {images.dtype}")
