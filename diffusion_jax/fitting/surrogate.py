"""A stand-in for the network that is linear about its converged paths, and costs almost nothing.

It gives a fit its starting point and its curvature. Within a band of spatial frequencies, every
image that it handles is a combination of the paths' own. So it needs only their inner products, and
holds each batch of images as a short vector a band.
"""

import dataclasses

import numpy as np
import scipy.fft
import scipy.optimize
import scipy.special
from jaxtyping import Float64

from diffusion_jax.fitting.converged import Paths
from diffusion_jax.fitting.unknowns import Unknowns, unroll
from diffusion_jax.process.schedules import Table

Vector = Float64[np.ndarray, "bands coordinates"]

# Real errors lie where the denoiser is steeper than on average, and not all of them cancel. For the
# starting point these say by how much. The curvature takes none to cancel, which keeps steps safe.
STEEPNESS, UNCANCELLED = 1.15, 0.15
FIRST_GUESS = (30.0, 0.12)  # noise over signal, at the first and the last evaluation
TINY = 1e-12


@dataclasses.dataclass(frozen=True)
class Surrogate:
    half_log_snr: Table  # evenly spaced and rising
    x: Float64[np.ndarray, "levels bands coordinates"]
    x0: Float64[np.ndarray, "levels bands coordinates"]
    slope: Float64[np.ndarray, "levels bands 1"]  # the mean of ∂x̂_0/∂x

    def best_solver(self, steps: int) -> Unknowns:
        first = self._least_squares_guess(steps)
        return scipy.optimize.least_squares(
            self._errors, first, args=(STEEPNESS, UNCANCELLED), x_scale="jac", max_nfev=40
        ).x

    def curvature(self, unknowns: Unknowns) -> Float64[np.ndarray, "unknowns unknowns"]:
        """Gauss and Newton's JᵀJ."""
        jacobian = scipy.optimize.approx_fprime(unknowns, self._errors, 1e-7, 1.0, 1.0)
        return jacobian.T @ jacobian

    def _errors(self, unknowns: Unknowns, steepness: float, uncancelled: float) -> np.ndarray:
        """The final error, and what each step's distance from the paths could add to it."""
        spread = np.sqrt(np.sum(self.x[-1] ** 2, -1) / np.sum(self.x[0] ** 2, -1))[:, None]
        risks = []

        def denoise(x: Vector, lam: float) -> Vector:
            on_path, x0, slope = self._at(lam, self.x, self.x0, self.slope)
            power = scipy.special.expit(2 * lam)
            growth = spread / np.sqrt(power * spread**2 + 1 - power)  # from here to the end
            settled = slope * np.sqrt(power)  # 0 while a band is all noise, 1 once it is all signal
            in_flux = np.sqrt(np.maximum(4 * settled * (1 - settled), 1e-6))
            risks.append(uncancelled * growth * in_flux * (x - on_path))
            return x0 + steepness * slope * (x - on_path)

        return np.ravel([unroll(unknowns, denoise, self.x[0]) - self.x[-1], *risks])

    def _least_squares_guess(self, steps: int) -> Unknowns:
        """Each row as if the steps before it had been exact."""
        first, last = np.clip(-np.log(FIRST_GUESS), *self.half_log_snr[[1, -2]])
        lam = np.linspace(first, last, steps)
        x, x0 = zip(*(self._at(each, self.x, self.x0) for each in lam), strict=True)
        terms = np.reshape([self.x[0], *x0], (steps + 1, -1))
        goals = enumerate([*x[1:], self.x[-1]])
        rows = [np.linalg.lstsq(terms[: k + 2].T, goal.ravel())[0] for k, goal in goals]
        return np.concatenate([lam, *rows])

    def _at(self, lam: float, *tables: np.ndarray) -> list[np.ndarray]:
        """Cubic (Catmull–Rom) interpolation between levels, so that λ has a smooth gradient."""
        levels = self.half_log_snr
        u = np.abs(np.clip(lam, levels[0], levels[-1]) - levels) / (levels[1] - levels[0])
        near = np.flatnonzero(u < 2)
        u = u[near]
        weights = np.where(u < 1, (1.5 * u - 2.5) * u**2 + 1, -0.5 * (u - 1) * (u - 2) ** 2)
        return [np.tensordot(weights / weights.sum(), table[near], 1) for table in tables]


def build_surrogate(half_log_snr: Table, paths: Paths) -> Surrogate:
    batch, levels = paths.x.shape[:2]
    images = np.concatenate(paths, axis=1).swapaxes(0, 1)
    spectra = scipy.fft.dctn(images, axes=range(2, images.ndim), norm="ortho", overwrite_x=True)
    spectra = spectra.reshape(2 * levels, batch, -1)
    # A band is the frequencies at which the finished images have about the same variance.
    band_of = np.round(np.log2(np.maximum(spectra[levels - 1].var(0), 2**-10)))

    vectors, slopes = [], []
    for band in np.unique(band_of):
        values = spectra[:, :, band_of == band].astype(np.float64)
        flat = values.reshape(2 * levels, -1)
        powers, directions = np.linalg.eigh(flat @ flat.T / spectra[0].size)
        vectors.append(directions * np.sqrt(np.maximum(powers, 0)))
        x, x0 = np.split(values - values.mean(1, keepdims=True), 2)
        slopes.append(np.sum(x * x0, (1, 2)) / (np.sum(x * x, (1, 2)) + TINY))
    x, x0 = np.split(np.stack(vectors, axis=1), 2)
    return Surrogate(half_log_snr, x, x0, np.stack(slopes, axis=1)[..., None])
