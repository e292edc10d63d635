"""The samplers, given denoisers that are exact."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from helpers import normal
from hypothesis import given
from hypothesis import strategies as st

import diffusion_jax as dj
from diffusion_jax.process.targets import to_x0
from diffusion_jax.randomness import example_keys
from diffusion_jax.sampling import loop

LINEAR = dj.linear_schedule()
each_sampler = pytest.mark.parametrize(
    "sampler", [dj.Ancestral("beta"), dj.Ancestral("beta_tilde"), dj.DDIM()], ids=str
)


def solve(denoiser, sampler, schedule, count, shape=(), noise=None, timesteps=None):
    start = loop.start(sampler, example_keys(jax.random.key(0), jnp.arange(count)), shape, noise)
    return np.asarray(loop.advance(denoiser, sampler, schedule, start, timesteps).x)


def mixture_denoiser(weights, means, std):
    """E[x_0 | x_t] for scalars drawn from a mixture of Gaussians."""

    def denoise(x, level):
        variance = (level.signal * std) ** 2 + level.noise**2
        offsets = x - level.signal * jnp.array(means)[:, None]
        shares = jax.nn.softmax(jnp.log(jnp.array(weights))[:, None] - offsets**2 / 2 / variance, 0)
        each = jnp.array(means)[:, None] + level.signal * std**2 / variance * offsets
        return (shares * each).sum(0)

    return denoise


@each_sampler
def test_samples_follow_the_data_distribution(sampler):
    x = solve(mixture_denoiser([0.3, 0.7], [-0.6, 0.4], 0.15), sampler, LINEAR, 10_000)

    def cdf(x):
        return 0.3 * scipy.stats.norm.cdf(x, -0.6, 0.15) + 0.7 * scipy.stats.norm.cdf(x, 0.4, 0.15)

    assert scipy.stats.kstest(x, cdf).statistic < 0.02


@each_sampler
@pytest.mark.parametrize("steps", [1, 4, 11, 1000])
def test_one_image_comes_back_under_the_cosine_schedule(sampler, steps):
    image = np.tanh(normal(0, 4, 4, 3))

    def from_exact_noise(x, level):
        return to_x0("eps", level, x, (x - level.signal * image) / level.noise)

    schedule = dj.cosine_schedule().strided(steps)
    x = solve(loop.clipped(from_exact_noise), sampler, schedule, 2, image.shape)
    # One step divides float32's rounding of ε by √ᾱ = 5e-5.
    np.testing.assert_allclose(x, np.stack([image] * 2), atol=1e-2 if steps == 1 else 1e-5)


def test_ddim_approaches_the_exact_flow_at_first_order():
    noise, alpha_bar = normal(0, 100), LINEAR.tables.alpha_bar[-1]
    exact = 0.2 + 0.5 * (noise - np.sqrt(alpha_bar) * 0.2) / np.sqrt(1 - 0.75 * alpha_bar)
    denoiser = mixture_denoiser([1.0], [0.2], 0.5)
    coarse, fine = (
        np.abs(solve(denoiser, dj.DDIM(), LINEAR.strided(steps), 100, noise=noise) - exact).max()
        for steps in (100, 200)
    )
    assert coarse / fine == pytest.approx(2, rel=0.1) and fine < 0.02


def test_ddim_derives_the_noise_again_after_clipping():
    schedule = dj.Schedule((0.64, 0.25), (0, 1))
    denoiser = loop.clipped(lambda x, level: to_x0("eps", level, x, 0 * x))
    x = solve(denoiser, dj.DDIM(), schedule, 1, noise=jnp.ones(1), timesteps=jnp.array([1]))
    assert x[0] == pytest.approx(1.146, abs=1e-3)


def test_strided_ancestral_noise_spans_the_stride_and_stops_at_the_last_step():
    schedule, alpha_bar = LINEAR.strided(10), LINEAR.tables.alpha_bar

    def noise_scale(t):
        return dj.Ancestral("beta").step(schedule, t, 0.0, 0.0, 1.0, ())[0]

    assert noise_scale(3) ** 2 == pytest.approx(1 - alpha_bar[399] / alpha_bar[299], rel=1e-5)
    assert noise_scale(0) == 0


def test_the_network_is_told_the_original_timesteps():
    told = []

    def denoiser(x, level):
        jax.debug.callback(lambda time: told.append(time.item()), level.time, ordered=True)
        return x

    solve(denoiser, dj.DDIM(), LINEAR.strided(13), 1)
    jax.effects_barrier()
    assert told == [999, 922, 845, 768, 691, 614, 537, 461, 384, 307, 230, 153, 76]


@given(steps=st.integers(1, 1000))
def test_any_stride_has_that_many_distinct_levels_up_to_the_noisiest(steps):
    times = LINEAR.strided(steps).times
    assert len(set(times)) == steps and times[0] >= 0 and times[-1] == 999
