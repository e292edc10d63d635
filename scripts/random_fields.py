"""Random fields in a weather model's units, and how near samples come to them.

python scripts/random_fields.py fields.npy               # writes 4,096 of them
python scripts/random_fields.py fields.npy samples.npy   # compares
"""

import sys

import numpy as np
from jaxtyping import Float

Fields = Float[np.ndarray, "examples side side channels"]

SIDE, COUNT = 32, 4096
WAVENUMBER = np.hypot(*np.meshgrid(*[np.fft.fftfreq(SIDE, 1 / SIDE)] * 2))
BANDS = (0, 0.5, 1.5, 2.5, 4.5, 8.5, 16.5, SIDE)


def random_fields(rng: np.random.Generator) -> Fields:
    def field(slope: float) -> Float[np.ndarray, "examples side side"]:
        """Gaussian, with unit variance and power that falls as k^−slope."""
        power = (1 + WAVENUMBER**2) ** (-slope / 2)
        white = np.fft.fft2(rng.normal(size=(COUNT, SIDE, SIDE)))
        return np.fft.ifft2(white * np.sqrt(power / power.mean())).real

    smooth, middling, rough = field(3), field(2), field(1)
    pressure, temperature = 101_325 + 800 * smooth, 288 + 6 * (0.6 * smooth + 0.8 * middling)
    return np.stack([pressure, temperature, 2e-7 + 5e-8 * rough], -1).astype(np.float32)


def band_powers(fields: Fields) -> Float[np.ndarray, "bands channels"]:
    power = (np.abs(np.fft.fft2(fields, axes=(1, 2))) ** 2).mean(0)
    band = np.digitize(WAVENUMBER, BANDS)
    return np.array([power[band == number].mean(0) for number in np.unique(band)])


def compare(data: Fields, samples: Fields) -> None:
    both, mean = (data, samples), data.mean((0, 1, 2))
    for name, fields in zip(("data", "samples"), both, strict=True):
        correlation = np.corrcoef(fields.reshape(-1, 3).T)[0, 1]
        print(f"{name}: mean {fields.mean((0, 1, 2))}, spread {fields.std((0, 1, 2))}")
        print(f"  correlation of pressure and temperature {correlation:.3f}")
    ratios = band_powers(samples - mean) / band_powers(data - mean)
    for low, high, ratio in zip(BANDS, BANDS[1:], ratios, strict=False):
        print(f"power over the data's, k from {low} to {high}: {ratio.round(2)}")


if __name__ == "__main__":
    if len(sys.argv) == 2:
        np.save(sys.argv[1], random_fields(np.random.default_rng(0)))
    else:
        compare(*(np.load(path).astype(np.float64) for path in sys.argv[1:]))
