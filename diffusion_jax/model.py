"""`Params`, weights that describe themselves, and what can be computed from them."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Shaped, UInt8

from diffusion_jax.errors import InputError, require_count
from diffusion_jax.networks.unet import UNet
from diffusion_jax.process import losses
from diffusion_jax.process.schedules import Level, Timestep
from diffusion_jax.process.targets import to_noise, to_x0
from diffusion_jax.randomness import Keys, example_keys, normal_each, split_each
from diffusion_jax.sampling import loop
from diffusion_jax.sampling.plans import Clip, Plan
from diffusion_jax.spec import Spec

Images = Float[Array, "batch height width channels"]
Pixels = UInt8[Array, "batch height width channels"]
GivenImages = Shaped[Array | np.ndarray, "batch height width channels"]

DEFAULT_NUM_SAMPLES = 16
LEAST_USEFUL_ALPHA_BAR = 1e-5  # the linear schedule ends at 4e-5, and the cosine at 2e-9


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


def weight_shapes(spec: Spec) -> dict[str, Any]:
    return dict(jax.eval_shape(lambda: init_params(spec, jax.random.key(0)).weights))


def to_model_space(images: GivenImages) -> Images:
    """From uint8 pixels, or floats in [0, 1], to [−1, 1]."""
    if images.dtype == jnp.uint8:
        return jnp.asarray(images, jnp.float32) / 127.5 - 1
    if not jnp.issubdtype(images.dtype, jnp.floating):
        raise InputError(f"images must be uint8, or floats in [0, 1], not {images.dtype}")
    return jnp.asarray(images, jnp.float32) * 2 - 1


def to_user_units(x: Images) -> Images:
    return jnp.clip((x + 1) / 2, 0, 1)


def predict_noise(
    params: Params, x_t: Images, t: Timestep, *, dropout_keys: Keys | None = None
) -> Images:
    """ε_θ(x_t, t), whatever the network was trained to predict."""
    level = _level_of(params.spec, x_t, t)
    output = _network(params, x_t, level, dropout_keys)
    return to_noise(params.spec.diffusion.prediction, level, x_t, output)


def denoise(params: Params, x_t: Images, t: Timestep) -> Images:
    """x̂_0 = E[x_0 | x_t], not clipped."""
    return _predict_x0(params, x_t, _level_of(params.spec, x_t, t))


def score(params: Params, x_t: Images, t: Timestep) -> Images:
    """∇ log q(x_t) = −ε_θ(x_t, t) / √(1 − ᾱ_t)."""
    return -predict_noise(params, x_t, t) / _level_of(params.spec, x_t, t).noise


def denoiser(params: Params) -> loop.Denoiser:
    """The model as samplers see it, (x_t, level) -> x̂_0. It is a pytree that holds the weights."""
    return jax.tree_util.Partial(_denoise, params)


def loss(
    params: Params, rng: Array, x0: Images, kind: losses.LossKind = "simple", dropout: bool = False
) -> Float[Array, ""]:
    """L_simple, or the KL-weighted loss, at uniform t: a mean over examples and dimensions.

    `x0` is in the model's space, [−1, 1].
    """
    check_batch(params.spec, "x0", x0)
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
    clip: Clip | None = None,
    noise: GivenImages | None = None,
) -> Images:
    """Draws float32 images in [0, 1]. Sample i depends on `rng` and i, not on how many are drawn.

    Args:
      params: the model, which gives the defaults of `sampler`, `steps` and `clip`.
      rng: a JAX random key.
      num_samples: 16 by default, or as many as `noise` holds.
      sampler: "ancestral", "ddim", "dpm_solver", "unipc", "fitted" or a sampler object.
      steps: the number of network evaluations.
      clip: whether to keep x̂_0 within [−1, 1], or a `Threshold` that does so.
      noise: x_T, in place of drawing it.
    """
    plan = params.spec.plan(sampler, steps, clip)
    return _sample(params, rng, starting_noise(params.spec, rng, num_samples, noise), plan)


def starting_noise(
    spec: Spec, rng: Array, num_samples: int | None, noise: GivenImages | None
) -> Images:
    if noise is None:
        count = DEFAULT_NUM_SAMPLES if num_samples is None else num_samples
        return loop.draw_noise(rng, require_count("num_samples", count), spec.shape)
    check_batch(spec, "noise", noise)
    if num_samples not in (None, len(noise)):
        raise InputError(f"num_samples is {num_samples}, but noise holds {len(noise)}")
    return jnp.asarray(noise, jnp.float32)


def check_batch(spec: Spec, name: str, images: GivenImages) -> None:
    if not hasattr(images, "dtype"):
        raise InputError(f"{name} must be an array, not a {type(images).__name__}")
    if jnp.shape(images)[1:] != spec.shape or not len(images):
        expected = ", ".join(map(str, spec.shape))
        raise InputError(f"{name} must have shape (batch, {expected}), not {jnp.shape(images)}")
    if not jnp.issubdtype(images.dtype, jnp.floating):
        raise InputError(f"{name} must hold floats, with images in [−1, 1], not {images.dtype}")


@jax.jit(static_argnames="plan")
def _sample(params: Params, rng: Array, noise: Images, plan: Plan) -> Images:
    return to_user_units(plan.run(denoiser(params), rng, noise).x)


def _denoise(params: Params, x_t: Images, level: Level) -> Images:
    check_batch(params.spec, "x_t", x_t)
    x0 = _predict_x0(params, x_t, level)
    # With so little signal the true x̂_0 is the data's mean, and one from ε is its error over √ᾱ.
    return jnp.where(level.signal**2 < LEAST_USEFUL_ALPHA_BAR, jnp.clip(x0, -1, 1), x0)


def _predict_x0(params: Params, x_t: Images, level: Level) -> Images:
    return to_x0(params.spec.diffusion.prediction, level, x_t, _network(params, x_t, level))


@jax.jit
def _network(params: Params, x_t: Images, level: Level, dropout_keys: Keys | None = None) -> Images:
    time = jnp.broadcast_to(level.time.ravel(), x_t.shape[:1])
    output = UNet(params.spec.network).apply({"params": params.weights}, x_t, time, dropout_keys)
    return jnp.asarray(output)


def _level_of(spec: Spec, x_t: Images, t: Timestep) -> Level:
    check_batch(spec, "x_t", x_t)
    if jnp.shape(t) not in ((), (1,), x_t.shape[:1]):
        raise InputError(f"t must be a scalar or have shape ({len(x_t)},), not {jnp.shape(t)}")
    return spec.schedule.level(t, x_t)
