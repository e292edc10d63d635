"""Linear multistep solvers, which differ only in a table of coefficients.

With α and σ for a level's signal and noise, and λ = log(α / σ), the probability-flow ODE gives
x′ = (σ′ / σ) x + α′ ∫ e^(λ − λ′) x̂_0(λ) dλ exactly (Lu et al. 2022, DPM-Solver++, eq. 8). A solver
stands in for x̂_0(λ) with a polynomial through the latest evaluations.
"""

import abc
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Float64

from diffusion_jax.process.schedules import Batch, Schedule, Table
from diffusion_jax.sampling.loop import Memory, Sampler, Step

DEFAULT_STEPS = 20

_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(24)


class Coefficients(NamedTuple):
    """x′ = x · x + z · z + Σ_j x0[j] · (x̂_0 of j steps ago), with a row a step, noisiest first."""

    x: Float[np.ndarray | Array, " steps"]
    z: Float[np.ndarray | Array, " steps"]
    x0: Float[np.ndarray | Array, "steps depth"]


class Multistep(Sampler):
    @property
    @abc.abstractmethod
    def depth(self) -> int:
        """How many evaluations a step combines, its own included."""

    @abc.abstractmethod
    def coefficients(self, schedule: Schedule) -> Coefficients: ...

    def levels(self, schedule: Schedule, steps: int | None) -> Schedule:
        return super().levels(
            schedule, min(DEFAULT_STEPS, schedule.num_steps) if steps is None else steps
        )

    def init(self, x: Batch) -> Memory:
        return (jnp.zeros_like(x),) * (self.depth - 1)

    def step(
        self, schedule: Schedule, t: Step, x: Batch, x0: Batch, z: Batch, memory: Memory
    ) -> tuple[Batch, Memory]:
        of_x, of_z, of_x0 = (jnp.asarray(c, x.dtype)[::-1][t] for c in self.coefficients(schedule))
        history = (x0, *memory)
        # A sum, not a matrix product, which accelerators would round to fewer bits.
        x = of_x * x + of_z * z + sum(w * past for w, past in zip(of_x0, history, strict=True))
        return x, history[:-1]


def order_at(step: int, steps: int, order: int) -> int:
    """Lower at first, for want of history, and at last, where the steps in λ grow long."""
    return min(order, step + 1, steps - step)


def integral_weights(
    known: Table, start: float, end: float, rate: int = 1
) -> Float64[np.ndarray, " known"]:
    """Weights on the values at `known` for ∫ r e^(r (λ − end)) p(λ) dλ, with p through them."""
    h = end - start
    u = (_NODES + 1) / 2
    density = rate * h * np.exp(rate * h * (u - 1)) * _WEIGHTS / 2
    moments = density @ np.vander(u, len(known), increasing=True)
    if len(known) == 2:  # both papers take a line at its midpoint, which is safer over long steps
        moments[1] = moments[0] / 2
    return np.linalg.solve(np.vander((known - start) / h, increasing=True).T, moments)


def extrapolating(schedule: Schedule, order: int, depth: int, rate: int = 1) -> Coefficients:
    """Each step integrates the polynomial through its latest `order` evaluations.

    `rate` is 1 for the ODE and 2 for the reverse SDE. The last step gives its x̂_0.
    """
    lam, steps = schedule.half_log_snr[::-1], schedule.num_steps
    alpha_bar = schedule.tables.alpha_bar[::-1]
    signal, noise = np.sqrt(alpha_bar), np.sqrt(1 - alpha_bar)
    kept = np.exp((1 - rate) * np.diff(lam))  # the share of the noise that is not drawn afresh
    of_x0 = np.zeros((steps, depth))
    for i in range(steps - 1):
        known = lam[i::-1][: order_at(i, steps, order)]
        of_x0[i, : len(known)] = signal[i + 1] * integral_weights(known, lam[i], lam[i + 1], rate)
    of_x0[-1, 0] = 1
    of_x, of_z = noise[1:] / noise[:-1] * kept, noise[1:] * np.sqrt(1 - kept**2)
    return Coefficients(np.append(of_x, 0), np.append(of_z, 0), of_x0)
