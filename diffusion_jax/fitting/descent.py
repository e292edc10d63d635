"""Improving a solver with the real network's gradients, taken through the whole solve."""

import collections
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from diffusion_jax.fitting.perceptual import Distance
from diffusion_jax.fitting.surrogate import Surrogate
from diffusion_jax.fitting.unknowns import Unknowns, steps_of, unroll
from diffusion_jax.model import Images, Params, denoiser
from diffusion_jax.process.schedules import Level

RATE, MOMENTUM = 0.3, 0.5
REMEMBERED = 96  # examples, whose gradients show where the real curvature exceeds the surrogate's
TRUST_IN_GRADIENTS = 12
# Up to this many pixels over all steps, activations are kept, at about 0.1 MB each.
MAX_KEPT_PIXELS = 50_000


def descend(
    params: Params,
    distance: Distance,
    surrogate: Surrogate,
    unknowns: Unknowns,
    noise: np.ndarray,
    goals: np.ndarray,
    batches: Int[np.ndarray, "iterations batch"],
    on_batch: Callable[[float], None],
) -> Unknowns:
    """Stochastic Gauss–Newton on the mean distance. Plain gradients crawl: the terms are alike."""
    steps, velocity = steps_of(unknowns), np.zeros_like(unknowns)
    lowest, highest = surrogate.half_log_snr[[0, -1]]
    gradients: collections.deque[np.ndarray] = collections.deque(maxlen=REMEMBERED)
    errors: collections.deque[float] = collections.deque(maxlen=REMEMBERED // 2)
    unknowns = np.concatenate([unknowns[:steps].clip(lowest, highest), unknowns[steps:]])

    for iteration, batch in enumerate(batches):
        new_errors, new_gradients = errors_and_gradients(
            params, distance, unknowns, noise[batch], goals[batch]
        )
        gradients.extend(new_gradients)
        errors.extend(new_errors)
        typical, seen = np.median(errors), np.array(gradients)
        # The damping keeps any one step from moving a λ by much more than 1.
        damping = np.where(np.arange(len(unknowns)) < steps, typical**2, 1e-9)
        curvature = surrogate.curvature(unknowns) + np.diag(damping)
        curvature += TRUST_IN_GRADIENTS * seen.T @ seen / len(seen)

        moves = np.linalg.solve(curvature, new_gradients.T).T
        # An image about to tip from one subject to another has a huge gradient, of no general use.
        lengths = np.sqrt(np.sum(moves * new_gradients, axis=1, keepdims=True)) + 1e-12
        velocity = MOMENTUM * velocity + np.mean(
            moves * np.minimum(1, 3 * np.median(lengths) / lengths), axis=0
        )
        rate = RATE * min(1, 1.5 * (1 - iteration / len(batches)))
        unknowns = unknowns - rate * typical * velocity
        unknowns[:steps] = unknowns[:steps].clip(lowest, highest)
        on_batch(float(np.mean(errors)))
    return unknowns


def errors_and_gradients(
    params: Params, distance: Distance, unknowns: Unknowns, noise: np.ndarray, goals: np.ndarray
) -> tuple[Float[np.ndarray, " batch"], Float[np.ndarray, "batch unknowns"]]:
    """Each example gets a copy of the unknowns, so one backward pass gives each its gradient."""
    keep = steps_of(unknowns) * noise[..., 0].size <= MAX_KEPT_PIXELS
    denoise = functools.partial(_denoise if keep else _denoise_again_for_gradient, params)

    def total(copies: Float[Array, "unknowns batch 1 1 1"]) -> tuple[Array, Array]:
        ends = unroll(jnp.unstack(copies), denoise, jnp.asarray(noise))
        errors = distance(ends, jnp.asarray(goals))
        return errors.sum(), errors

    copies = np.tile(unknowns.astype(np.float32).reshape(-1, 1, 1, 1, 1), (1, len(noise), 1, 1, 1))
    gradients, errors = jax.grad(total, has_aux=True)(copies)
    # An exact match, as when both sides are clipped, has no gradient.
    return np.asarray(errors), np.nan_to_num(np.float64(gradients).reshape(len(unknowns), -1).T)


@jax.jit
def _denoise(params: Params, x: Images, half_log_snr: Float[Array, "batch 1 1 1"]) -> Images:
    schedule = params.spec.schedule
    time = jnp.interp(-half_log_snr, -schedule.half_log_snr, np.array(schedule.times, float))
    signal, noise = (jnp.sqrt(jax.nn.sigmoid(sign * 2 * half_log_snr)) for sign in (1, -1))
    return denoiser(params)(x, Level(time, signal, noise)).astype(x.dtype)


_denoise_again_for_gradient = jax.jit(jax.checkpoint(_denoise))
