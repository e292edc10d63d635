"""`Params`, weights that describe themselves, and what can be computed from them."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Shaped

from diffusion_jax.errors import InputError, require_count
from diffusion_jax.labels import (
    GivenLabels,
    Guidance,
    Labels,
    class_numbers,
    count_labels,
    draw_labels,
    extra_guidance,
)
from diffusion_jax.networks.unet import UNet
from diffusion_jax.process import losses
from diffusion_jax.process.schedules import Level, Timestep
from diffusion_jax.process.targets import to_noise, to_x0
from diffusion_jax.randomness import Keys, example_keys, normal_each, split_each
from diffusion_jax.sampling import loop
from diffusion_jax.sampling.clipping import Threshold
from diffusion_jax.sampling.plans import Clip, Plan
from diffusion_jax.spec import Spec
from diffusion_jax.units import data_bounds, to_user_units

Images = Float[Array, "batch height width channels"]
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
    variables = _unet(spec).init(rng, jnp.zeros((1, *spec.shape)), jnp.zeros(1))
    return Params(dict(variables["params"]), spec)


def weight_shapes(spec: Spec) -> dict[str, Any]:
    return dict(jax.eval_shape(lambda: init_params(spec, jax.random.key(0)).weights))


def predict_noise(
    params: Params,
    x_t: Images,
    t: Timestep,
    *,
    labels: GivenLabels | None = None,
    dropout_keys: Keys | None = None,
) -> Images:
    """ε_θ(x_t, t), whatever the network was trained to predict. Without labels, for no class."""
    level = _level_of(params.spec, x_t, t)
    output = _network(
        params, x_t, level, class_numbers(params.spec, labels, len(x_t)), dropout_keys
    )
    return to_noise(params.spec.diffusion.prediction, level, x_t, output)


def denoise(
    params: Params, x_t: Images, t: Timestep, *, labels: GivenLabels | None = None
) -> Images:
    """x̂_0 = E[x_0 | x_t], not clipped."""
    level = _level_of(params.spec, x_t, t)
    return _predict_x0(params, x_t, level, class_numbers(params.spec, labels, len(x_t)))


def score(params: Params, x_t: Images, t: Timestep, *, labels: GivenLabels | None = None) -> Images:
    """∇ log q(x_t) = −ε_θ(x_t, t) / √(1 − ᾱ_t)."""
    return -predict_noise(params, x_t, t, labels=labels) / _level_of(params.spec, x_t, t).noise


def denoiser(
    params: Params, labels: GivenLabels | None = None, guidance: Guidance = 1.0
) -> loop.Denoiser:
    """The model as samplers see it, (x_t, level) -> x̂_0. It is a pytree that holds the weights."""
    numbers = class_numbers(params.spec, labels, count_labels(labels))
    return jax.tree_util.Partial(_denoise, params, numbers, extra_guidance(guidance, numbers))


def loss(
    params: Params,
    rng: Array,
    x0: Images,
    kind: losses.LossKind = "simple",
    dropout: bool = False,
    *,
    labels: GivenLabels | None = None,
) -> Float[Array, ""]:
    """L_simple, or the KL-weighted loss, at uniform t: a mean over examples and dimensions.

    `x0` is in the model's space, which is [−1, 1] for images.
    """
    check_batch(params.spec, "x0", x0)
    keys = example_keys(rng, jnp.arange(len(x0)))
    return keyed_loss(params, keys, x0, labels, kind, "uniform", dropout)


def keyed_loss(
    params: Params,
    keys: Keys,
    x0: Images,
    labels: GivenLabels | None,
    kind: losses.LossKind,
    timesteps: losses.Timesteps,
    dropout: bool,
) -> Float[Array, ""]:
    """The loss with each example's timestep, noise and dropout drawn from its own key."""
    spec = params.spec
    time_keys, noise_keys, dropout_keys = split_each(keys, 3)
    t = jax.vmap(functools.partial(losses.draw_timestep, spec.schedule, timesteps))(time_keys)
    network = functools.partial(
        predict_noise, params, labels=labels, dropout_keys=dropout_keys if dropout else None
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
    labels: GivenLabels | None = None,
    guidance: Guidance = 1.0,
) -> Images:
    """Draws float32 images in [0, 1], or arrays in their own units.

    Sample i depends on `rng` and i, not on how many are drawn.

    Args:
      params: the model, which gives the defaults of `sampler`, `steps` and `clip`.
      rng: a JAX random key.
      num_samples: 16 by default, or as many as `noise` or `labels` holds.
      sampler: "ancestral", "ddim", "dpm_solver", "unipc", "fitted" or a sampler object.
      steps: the number of network evaluations.
      clip: whether to keep x̂_0 within the data's range, or a `Threshold` that does so.
      noise: x_T, in place of drawing it.
      labels: a class's name or number, or one for each sample. By default a model with classes
        draws them; given `noise`, it uses none, as `invert` does.
      guidance: 1 is the class as it was learnt; more exaggerates it, at twice the cost.
    """
    plan = params.spec.plan(sampler, steps, clip)
    denoise, x = starting_point(params, rng, num_samples, noise, labels, guidance)
    return to_user_units(params.spec.scaling, _solve(denoise, rng, x, plan))


def starting_point(
    params: Params,
    rng: Array,
    num_samples: int | None,
    noise: GivenImages | None,
    labels: GivenLabels | None,
    guidance: Guidance,
) -> tuple[loop.Denoiser, Images]:
    """The denoiser and the x_T that `sample`'s arguments ask for."""
    if num_samples is None and noise is None and np.ndim(labels):  # type: ignore[arg-type]
        num_samples = count_labels(labels)
    x = starting_noise(params.spec, rng, num_samples, noise)
    if labels is None and noise is None and params.spec.classes:
        labels = draw_labels(params.spec, rng, len(x))
    return denoiser(params, class_numbers(params.spec, labels, len(x)), guidance), x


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


def check_shape(spec: Spec, name: str, images: GivenImages) -> None:
    if not hasattr(images, "dtype"):
        raise InputError(f"{name} must be an array, not a {type(images).__name__}")
    if jnp.shape(images)[1:] != spec.shape or not len(images):
        expected = ", ".join(map(str, spec.shape))
        raise InputError(f"{name} must have shape (batch, {expected}), not {jnp.shape(images)}")


def check_batch(spec: Spec, name: str, images: GivenImages) -> None:
    check_shape(spec, name, images)
    if not jnp.issubdtype(images.dtype, jnp.floating):
        raise InputError(f"{name} must hold floats, with images in [−1, 1], not {images.dtype}")


@jax.jit(static_argnames="plan")
def _solve(denoise: loop.Denoiser, rng: Array, noise: Images, plan: Plan) -> Images:
    return plan.run(denoise, rng, noise).x


def _denoise(
    params: Params, labels: Labels | None, extra: Guidance | None, x_t: Images, level: Level
) -> Images:
    check_batch(params.spec, "x_t", x_t)
    x0 = _predict_x0(params, x_t, level, class_numbers(params.spec, labels, len(x_t)))
    if extra is not None:  # classifier-free guidance, Ho and Salimans 2022
        x0 += extra * (x0 - _predict_x0(params, x_t, level, None))
    # With so little signal the true x̂_0 is the data's mean, and one from ε is its error over √ᾱ.
    in_range = Threshold(limit=1, bounds=data_bounds(params.spec.scaling))(x0)
    return jnp.where(level.signal**2 < LEAST_USEFUL_ALPHA_BAR, in_range, x0)


def _predict_x0(params: Params, x_t: Images, level: Level, labels: Labels | None) -> Images:
    return to_x0(params.spec.diffusion.prediction, level, x_t, _network(params, x_t, level, labels))


@jax.jit
def _network(
    params: Params,
    x_t: Images,
    level: Level,
    labels: Labels | None,
    dropout_keys: Keys | None = None,
) -> Images:
    time = jnp.broadcast_to(level.time.ravel(), x_t.shape[:1])
    output = _unet(params.spec).apply({"params": params.weights}, x_t, time, dropout_keys, labels)
    return jnp.asarray(output)


def _unet(spec: Spec) -> UNet:
    return UNet(spec.network, len(spec.classes))


def _level_of(spec: Spec, x_t: Images, t: Timestep) -> Level:
    check_batch(spec, "x_t", x_t)
    if jnp.shape(t) not in ((), (1,), x_t.shape[:1]):
        raise InputError(f"t must be a scalar or have shape ({len(x_t)},), not {jnp.shape(t)}")
    return spec.schedule.level(t, x_t)
