"""The model as a prior, with a likelihood of your own: python examples/super_resolve.py [MODEL]"""

import sys

import jax
import jax.numpy as jnp

import diffusion_jax as dj


def coarsen(x: jax.Array) -> jax.Array:
    """The measurement: each 4×4 block's mean."""
    batch, height, width, channels = x.shape
    return x.reshape(batch, height // 4, 4, width // 4, 4, channels).mean((2, 4))


@jax.jit
def restore(params: dj.Params, rng: jax.Array, seen: jax.Array) -> jax.Array:
    def log_likelihood(x0: jax.Array, level: dj.Level) -> jax.Array:
        # x̂₀ is itself unsure of each block's mean, the more so the noisier x is.
        variance = 0.01**2 + (level.noise / level.signal) ** 2 / 16
        return -jnp.sum((coarsen(x0) - seen) ** 2 / (2 * variance))

    denoiser = dj.guided(dj.denoiser(params), log_likelihood)
    noise_key, solver_key = jax.random.split(rng)
    noise = jax.random.normal(noise_key, (len(seen), *params.spec.shape))
    sampler = dj.DDIM(eta=1.0, grid="quadratic")
    return dj.solve(
        denoiser, params.spec.schedule, solver_key, noise, sampler=sampler, steps=30, clip=True
    )


params = dj.load(sys.argv[1] if len(sys.argv) > 1 else "google/ddpm-cifar10-32")
truth = 2 * dj.sample(params, jax.random.key(0), 4) - 1  # the model's space is [−1, 1]
seen = coarsen(truth)
restored = restore(params, jax.random.key(1), seen)
columns = [truth, seen.repeat(4, 1).repeat(4, 2), restored]
dj.save_grid((jnp.stack(columns, axis=1) + 1) / 2, "super_resolve.png")
