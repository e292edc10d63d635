"""A sampler of your own, watched as it works: python examples/own_sampler.py [MODEL]"""

import dataclasses
import sys

import jax

import diffusion_jax as dj


@dataclasses.dataclass(frozen=True)
class Restart(dj.Sampler):
    """Forgets x at every step, and noises x̂₀ afresh to the next level."""

    def step(
        self,
        schedule: dj.Schedule,
        t: jax.Array,
        x: jax.Array,
        x0: jax.Array,
        z: jax.Array,
        memory: None,
    ) -> tuple[jax.Array, None]:
        renoised = dj.q_sample(schedule, x0, jax.numpy.maximum(t - 1, 0), z)
        return jax.numpy.where(t > 0, renoised, x0), memory


params = dj.load(sys.argv[1] if len(sys.argv) > 1 else "google/ddpm-cifar10-32")
rows = [
    dj.progressive(params, jax.random.key(0), 2, sampler=sampler, steps=20)
    for sampler in ("unipc", Restart())
]
dj.save_grid(jax.numpy.concatenate(rows), "own_sampler.png")
