"""`fit_sampler`: converged solutions, then a start from the surrogate, then descent."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from diffusion_jax.errors import InputError, require_count
from diffusion_jax.fitting.converged import Paths, converged_paths, fine_levels
from diffusion_jax.fitting.descent import descend
from diffusion_jax.fitting.perceptual import distance_for
from diffusion_jax.fitting.surrogate import Surrogate, build_surrogate
from diffusion_jax.fitting.unknowns import from_sampler, to_sampler
from diffusion_jax.metrics.features import FeatureNetwork
from diffusion_jax.model import Params
from diffusion_jax.randomness import example_keys, normal_each
from diffusion_jax.sampling.fitted import MAX_FITTED_STEPS, Fitted
from diffusion_jax.weights import digest

EXAMPLES, ITERATIONS = 128, 100
BATCH_SIZE, SOLVING_BATCH_SIZE = 4, 8
# The surrogate gets whole paths: a batch of them, and more up to both limits.
WHOLE_PATHS, WHOLE_PATH_PIXELS = 32, 32 * 64 * 64
# Keeps a fit's noise apart from `sample`'s, so that trying it with the same key is a fair test.
ADDRESS = 2**32 - 1


@dataclasses.dataclass(frozen=True)
class Examples:
    """What a fit learns from. One set serves any number of steps."""

    noise: Float[np.ndarray, "examples height width channels"]
    converged: Float[np.ndarray, "examples height width channels"]
    surrogate: Surrogate


def fit_sampler(
    params: Params,
    rng: Array,
    steps: int,
    *,
    examples: int = EXAMPLES,
    iterations: int = ITERATIONS,
    features: FeatureNetwork | None = None,
) -> Params:
    """The same model, for which `sampler="fitted"` now works at `steps` evaluations.

    Args:
      params: the model. A fit suits only the weights that it was made for.
      rng: a JAX random key.
      steps: from 1 to 20.
      examples: how many converged solutions to aim at. Each costs about 50 evaluations.
      iterations: of descent. Each costs a gradient through the solve for four examples.
      features: DINOv2, to match the solutions in its features too. Any fit that the model has for
        `steps` is then the starting point.
    """
    steps = require_count("steps", steps, MAX_FITTED_STEPS)
    iterations = require_count("iterations", iterations, least=0)
    distance_for(params.spec, features)  # which refuses them before the long part
    fitted = fit(params, solve_examples(params, rng, examples), steps, iterations, features)
    return Params(params.weights, params.spec.with_fits(digest(params.weights), [fitted]))


def solve_examples(
    params: Params, rng: Array, count: int, on_solved: Callable[[int], None] = lambda done: None
) -> Examples:
    count = require_count("examples", count, least=BATCH_SIZE)
    levels, padded = fine_levels(params.spec.schedule), count + -count % SOLVING_BATCH_SIZE
    keys = example_keys(jax.random.fold_in(rng, np.uint32(ADDRESS)), jnp.arange(padded))
    noise, whole, ends = np.asarray(normal_each(keys, params.spec.shape)), [], []
    for first in range(0, count, SOLVING_BATCH_SIZE):
        paths = jax.device_get(converged_paths(params, noise[first:][:SOLVING_BATCH_SIZE], levels))
        if not np.isfinite(paths.x0).all():
            raise InputError("this model's samples hold NaN, so no sampler can be fitted to it")
        if first < WHOLE_PATHS and noise[:first, ..., 0].size < WHOLE_PATH_PIXELS:
            whole.append(paths)
        ends.append(paths.x[:, -1].copy())
        on_solved(min(first + SOLVING_BATCH_SIZE, count))
    paths = Paths(*map(np.concatenate, zip(*whole, strict=True)))
    surrogate = build_surrogate(levels.half_log_snr[::-1], paths)
    return Examples(noise[:count], np.concatenate(ends)[:count], surrogate)


def fit(
    params: Params,
    examples: Examples,
    steps: int,
    iterations: int,
    features: FeatureNetwork | None = None,
    on_batch: Callable[[float], None] = lambda error: None,
) -> Fitted:
    count, shuffler = len(examples.noise), np.random.default_rng(0)
    epochs = [shuffler.permutation(count) for _ in range(1 + iterations * BATCH_SIZE // count)]
    batches = np.concatenate(epochs)[: iterations * BATCH_SIZE].reshape(-1, BATCH_SIZE)
    earlier = [each for each in params.spec.fits if features and each.depth == steps]
    schedule, distance = params.spec.schedule, distance_for(params.spec, features)
    start = from_sampler(earlier[0], schedule) if earlier else examples.surrogate.best_solver(steps)
    unknowns = descend(
        params,
        distance,
        examples.surrogate,
        start,
        examples.noise,
        examples.converged,
        batches,
        on_batch,
    )
    return to_sampler(unknowns, schedule)
