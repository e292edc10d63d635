"""Each metric against a closed form, or against a plain computation in float64."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.spatial
import scipy.stats
from helpers import normal, pixels
from hypothesis import given
from hypothesis import strategies as st

import diffusion_jax as dj
from diffusion_jax.metrics import manifolds, neighbours
from diffusion_jax.metrics.distances import Moments, distance_between
from diffusion_jax.process.likelihood import bound_term, decoder_term, prior_term

KEY = jax.random.key(0)


def test_frechet_distance_is_the_textbook_formula():
    a, b = normal(0, 300, 12) @ normal(1, 12, 12), 1 + normal(2, 5000, 12) @ normal(3, 12, 12)
    s, t = np.cov(a, rowvar=False), np.cov(b, rowvar=False)
    shift = a.mean(0, float) - b.mean(0, float)
    expected = shift @ shift + np.trace(s + t - 2 * scipy.linalg.sqrtm(s @ t).real)
    assert dj.frechet_distance(a, b) == pytest.approx(expected, rel=1e-10)


@given(st.integers(2, 40), st.integers(1, 40), st.sampled_from([0, 1e6]), st.floats(0.1, 3))
def test_frechet_distance_to_a_scaled_copy_at_any_rank(count, width, offset, scale):
    a = normal(count, count, width).astype(float)
    a[:, ::3] = 0  # as a ReLU leaves some features
    a -= a.mean(0)
    expected = width * 0.25 + (1 - scale) ** 2 * a.var(0, ddof=1).sum()
    a, b = a + offset, scale * a + 0.5 + offset
    assert dj.frechet_distance(a, b) == pytest.approx(expected, rel=1e-8)
    streamed = [Moments(np.array_split(x, 2)).gaussian() for x in (a, b)]
    assert distance_between(*streamed) == pytest.approx(expected, rel=1e-6)
    assert dj.frechet_distance(a, a) < 1e-10


def test_kernel_distance_is_the_sum_over_pairs_and_is_unbiased():
    a, b = normal(0, 7, 20).astype(float), normal(1, 5, 20).astype(float) + 0.5

    def mean(pairs):
        return np.mean([(x @ y / 20 + 1) ** 3 for x, y in pairs])

    within = mean(itertools.combinations(a, 2)) + mean(itertools.combinations(b, 2))
    assert dj.kernel_distance(a, b).mean == pytest.approx(
        within - 2 * mean(itertools.product(a, b))
    )
    same = dj.kernel_distance(normal(2, 4000, 20), normal(3, 4000, 20), subset_size=20)
    assert abs(same.mean) < 3 * same.std / 100**0.5  # the biased estimate is 10 times that


def test_inception_score_counts_the_classes_even_if_they_are_sorted():
    sure = 1e4 * np.eye(4).repeat(1000, axis=0)
    assert dj.inception_score(sure).mean == pytest.approx(4, rel=0.01)
    assert dj.inception_score(np.ones((50, 4))) == pytest.approx((1, 0))


@given(st.integers(4, 40), st.integers(4, 40), st.integers(1, 60), st.integers(1, 3))
def test_precision_and_recall_match_all_pairs(count, others, width, k):
    a, b = (
        1e4 + normal(0, count, width).astype(float),
        1e4 + 0.8 * normal(1, others, width).astype(float),
    )

    def share_within(points, centres):
        radii = np.sort(scipy.spatial.distance.cdist(centres, centres))[:, k]
        return (scipy.spatial.distance.cdist(points, centres) <= radii).any(1).mean()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(manifolds, "BLOCK", 7)
        assert dj.precision_recall(a, b, k) == (share_within(a, b), share_within(b, a))
        assert dj.precision_recall(a.repeat(5, 0), a.repeat(5, 0), k) == (1, 1)


@pytest.mark.parametrize("metric", ["frechet_distance", "kernel_distance", "precision_recall"])
def test_bad_features_are_refused(metric):
    good = normal(0, 9, 4)
    for bad in (good[:1], good[0], good[:, :3], np.where(good > 1, np.nan, good)):
        with pytest.raises(dj.InputError):
            getattr(dj, metric)(good, bad)


def test_nearest_examples_finds_planted_copies(photos, monkeypatch):
    monkeypatch.setattr(neighbours, "MAX_EXAMPLES_AT_ONCE", 6)
    data = dj.open_dataset(photos)
    samples = np.stack([data[19] + 0.01, data[4][:, ::-1]])
    found = dj.nearest_examples(samples, data, count=3, mirror=True)
    assert found.indices[:, 0].tolist() == [19, 4]
    assert found.mirrored[:, 0].tolist() == [False, True]
    plain = dj.nearest_examples(samples, data, count=20)
    expected = np.sqrt(np.mean((samples[:, None] - data[:]) ** 2, (2, 3, 4)))
    assert np.array_equal(plain.indices, expected.argsort())
    np.testing.assert_allclose(plain.distances, np.sort(expected), atol=1e-5)


@pytest.mark.parametrize("mean", [-1.2, -0.999, 0.3, 1.0])
def test_the_decoder_is_a_distribution_over_256_levels_to_its_far_tails(mean):
    levels, std = np.linspace(-1, 1, 256), 0.01
    nats = np.asarray(decoder_term(jnp.asarray(levels), mean, std**2), float)
    assert np.exp(-nats).sum() == pytest.approx(1, abs=1e-5)
    edges = (np.concatenate([[-np.inf], levels[1:] - 1 / 255, [np.inf]]) - mean) / std
    low, high = np.where(levels > mean, [-edges[1:], -edges[:-1]], [edges[:-1], edges[1:]])
    low, high = scipy.stats.norm.logcdf([low, high])
    np.testing.assert_allclose(nats, -high - np.log1p(-np.exp(low - high)), 1e-4, 1e-5)


def test_the_bound_of_gaussian_data_is_its_entropy():
    """With the exact denoiser, the whole gap is the finite chain's, which has a closed form."""
    schedule, std = dj.linear_schedule(), 0.2
    x0 = np.rint(127.5 * (1 + std * normal(0, 20_000))).astype(np.float32) / 127.5 - 1

    def term(t):
        level = schedule.level(t)
        x_t = dj.q_sample(schedule, x0, t, jax.random.normal(jax.random.key(t), x0.shape))
        gain = level.signal * std**2 / ((level.signal * std) ** 2 + level.noise**2)
        return bound_term(schedule, x0, t, gain * x_t, "beta").mean()

    terms = np.asarray(jax.lax.map(term, jnp.arange(1000)))
    beta = np.linspace(1e-4, 0.02, 1000)
    now = np.cumprod(1 - beta)
    before, beta, now = now[:-1], beta[1:], now[1:]
    ratio, error = (1 - before) / (1 - now), 1 / (1 / std**2 + now / (1 - now))
    expected = (ratio - 1 - np.log(ratio) + before * beta / (1 - now) ** 2 * error) / 2
    np.testing.assert_allclose(terms[1:], expected, rtol=0.05)
    entropy = np.log(2 * np.pi * np.e * std**2) / 2 + np.log(127.5)
    assert 0 < terms.sum() + prior_term(schedule, x0).mean() - entropy < 0.2


def test_bits_per_dim_of_a_model_that_always_says_grey(params):
    spec = dataclasses.replace(
        params.spec, diffusion=dataclasses.replace(params.spec.diffusion, prediction="x0")
    )
    silent = dj.Params(jax.tree.map(np.zeros_like, params.weights), spec)
    images = pixels(0, 2, 8, 8, 3)
    bound, power = (
        dj.bits_per_dim(silent, KEY, images),
        np.mean((images / 127.5 - 1) ** 2, (1, 2, 3)),
    )
    beta, _, now, before, tilde = (table[1:] for table in spec.schedule.tables)
    ratio, last = tilde / beta, now[-1]
    nats = (ratio - 1 - np.log(ratio) + before * beta / (1 - now) ** 2 * power[:, None]) / 2
    np.testing.assert_allclose(bound.steps[:, 1:], nats / np.log(2), rtol=1e-3)
    prior = (last * power - last - np.log(1 - last)) / 2 / np.log(2)
    np.testing.assert_allclose(bound.prior, prior, rtol=1e-4)
    assert np.array_equal(bound.total, dj.bits_per_dim(silent, KEY, images / 255).total)
    with pytest.raises(dj.InputError, match="these run from -"):
        dj.bits_per_dim(silent, KEY, images / 127.5 - 1)
