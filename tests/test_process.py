"""The equations, against derivations that share none of their code."""

import decimal
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.integrate
import scipy.stats
from helpers import normal
from hypothesis import given
from hypothesis import strategies as st

import diffusion_jax as dj
from diffusion_jax.process import losses, targets


def cosine_betas(steps):
    def f(t):
        return math.cos((t / steps + 0.008) / 1.008 * math.pi / 2) ** 2

    return [min(1 - f(t + 1) / f(t), 0.999) for t in range(steps)]


LINEAR, COSINE = dj.linear_schedule(1000, 1e-4, 0.02), dj.cosine_schedule(1000)
BETAS = {LINEAR: [1e-4 + (0.02 - 1e-4) * t / 999 for t in range(1000)], COSINE: cosine_betas(1000)}
both_schedules = pytest.mark.parametrize("schedule", [LINEAR, COSINE], ids=["linear", "cosine"])
both_variances = pytest.mark.parametrize("variance", ["beta", "beta_tilde"])


def exact_tables(schedule):
    """β, ᾱ and the previous ᾱ, multiplied out in 28 decimal digits."""
    products = [decimal.Decimal(1)]
    for beta in BETAS[schedule]:
        products.append(products[-1] * (1 - decimal.Decimal(beta)))
    alpha_bar = np.array(products, float)
    return np.array(BETAS[schedule]), alpha_bar[1:], alpha_bar[:-1]


@both_schedules
def test_every_coefficient_is_within_1e_5_at_every_t_under_jit(schedule):
    beta, alpha_bar, prev = exact_tables(schedule)
    beta_tilde = beta * (1 - prev) / (1 - alpha_bar)
    weight = beta**2 / (2 * (1 - beta) * (1 - alpha_bar))

    @jax.jit
    def coefficients(s, t, one, zero):
        return [
            s.betas[t],
            s.alphas_cumprod[t],
            dj.q_step(s, one, t, zero),
            dj.q_step(s, zero, t, one),
            dj.q_sample(s, one, t, zero),
            dj.q_sample(s, zero, t, one),
            *dj.posterior(s, one, zero, t),
            dj.posterior(s, zero, one, t)[0],
            dj.predict_x0(s, one, t, zero),
            dj.predict_x0(s, zero, t, one),
            *dj.reverse(s, one, t, zero, "beta"),
            *dj.reverse(s, zero, t, one, "beta_tilde"),
            dj.kl_weight(s, t, "beta"),
            dj.kl_weight(s, t, "beta_tilde"),
        ]

    expected = [
        beta,
        alpha_bar,
        np.sqrt(1 - beta),
        np.sqrt(beta),
        np.sqrt(alpha_bar),
        np.sqrt(1 - alpha_bar),
        np.sqrt(prev) * beta / (1 - alpha_bar),
        beta_tilde,
        np.sqrt(1 - beta) * (1 - prev) / (1 - alpha_bar),
        1 / np.sqrt(alpha_bar),
        -np.sqrt(1 / alpha_bar - 1),
        1 / np.sqrt(1 - beta),
        beta,
        -beta / np.sqrt((1 - alpha_bar) * (1 - beta)),
        beta_tilde,
        weight / np.append(beta_tilde[1], beta[1:]),
        weight / np.append(beta_tilde[1], beta_tilde[1:]),
    ]
    got = coefficients(schedule, jnp.arange(1000), jnp.ones(1000), jnp.zeros(1000))
    for actual, wanted in zip(got, expected, strict=True):
        assert actual.dtype == jnp.float32
        np.testing.assert_allclose(actual, wanted, rtol=1e-5)


@both_schedules
def test_walking_the_chain_gives_the_closed_form(schedule):
    count, last = 40_000, 300

    def walk(x, t):
        return dj.q_step(schedule, x, t, jax.random.normal(jax.random.key(t), x.shape)), None

    walked, _ = jax.lax.scan(walk, jnp.full(count, 0.7), jnp.arange(last + 1))
    jumped = dj.q_sample(schedule, np.full(count, 0.7), last, normal(0, count))
    assert scipy.stats.ks_2samp(walked, jumped).statistic < 0.015


@both_schedules
@pytest.mark.parametrize("t", [1, 10, 500, 999])
def test_posterior_is_bayes_rule(schedule, t):
    beta, _, prev = (table[t] for table in exact_tables(schedule))
    x0, x_t = 0.3, 0.31
    grid = np.linspace(-8, 8, 400_001)
    prior = scipy.stats.norm.pdf(grid, np.sqrt(prev) * x0, np.sqrt(1 - prev))
    density = prior * scipy.stats.norm.pdf(x_t, np.sqrt(1 - beta) * grid, np.sqrt(beta))
    mean = np.average(grid, weights=density)
    variance = np.average((grid - mean) ** 2, weights=density)
    np.testing.assert_allclose(dj.posterior(schedule, x0, x_t, t), (mean, variance), rtol=1e-5)


@given(t=st.integers(0, 999), seed=st.integers(0, 99))
def test_the_true_noise_gives_back_x0_and_the_posterior_mean(t, seed):
    x0, eps = normal(seed, 2, 4, 3)
    x_t = dj.q_sample(LINEAR, x0, t, eps)
    np.testing.assert_allclose(dj.predict_x0(LINEAR, x_t, t, eps), x0, atol=2e-4)
    reverse_mean, _ = dj.reverse(LINEAR, x_t, t, eps)
    np.testing.assert_allclose(reverse_mean, dj.posterior(LINEAR, x0, x_t, t)[0], atol=1e-5)


@given(t=st.integers(0, 999), seed=st.integers(0, 99))
def test_v_gives_back_x0_and_the_noise(t, seed):
    x0, eps = normal(seed, 2, 4, 3)
    alpha_bar = exact_tables(COSINE)[1][t]
    v = np.sqrt(alpha_bar) * eps - np.sqrt(1 - alpha_bar) * x0
    x_t, level = dj.q_sample(COSINE, x0, t, eps), COSINE.level(t, x0)
    np.testing.assert_allclose(targets.to_x0("v", level, x_t, v), x0, atol=1e-5)
    np.testing.assert_allclose(targets.to_noise("v", level, x_t, v), eps, atol=1e-5)


@both_variances
@pytest.mark.parametrize("t", [1, 50, 900])
def test_kl_term_is_the_integral_and_the_weight_is_its_slope(t, variance):
    x0, eps, predicted = 0.4, -0.8, 1.1
    x_t = dj.q_sample(LINEAR, x0, t, eps)

    def gaussian(mean, var):
        return scipy.stats.norm(float(mean), math.sqrt(var))

    def integrated_kl(prediction):
        q = gaussian(*dj.posterior(LINEAR, x0, x_t, t))
        p = gaussian(*dj.reverse(LINEAR, x_t, t, prediction, variance))
        x = np.linspace(*q.interval(1 - 1e-12), 4001)
        return scipy.integrate.simpson(q.pdf(x) * (q.logpdf(x) - p.logpdf(x)), x=x)

    kl = integrated_kl(predicted)
    assert dj.kl_term(LINEAR, x0, x_t, t, predicted, variance) == pytest.approx(kl, rel=1e-3)
    weighted = dj.kl_weight(LINEAR, t, variance) * (eps - predicted) ** 2
    assert weighted == pytest.approx(kl - integrated_kl(eps), rel=1e-3)


EQUATIONS = {
    "q_step": lambda s, a, t, b: dj.q_step(s, a, t, b),
    "q_sample": lambda s, a, t, b: dj.q_sample(s, a, t, b),
    "posterior": lambda s, a, t, b: sum(dj.posterior(s, a, b, t)),
    "predict_x0": lambda s, a, t, b: dj.predict_x0(s, a, t, b),
    "reverse": lambda s, a, t, b: sum(dj.reverse(s, a, t, b, "beta_tilde")),
    "kl_term": lambda s, a, t, b: dj.kl_term(s, a, b, t, a),
    "kl_weight": lambda s, a, t, b: dj.kl_weight(s, t) * a.sum((-3, -2, -1)),
}
each_equation = pytest.mark.parametrize("f", EQUATIONS.values(), ids=EQUATIONS)


@each_equation
def test_equations_work_under_every_transformation(f):
    a, b = normal(0, 2, 4, 4, 4, 3)
    t = np.array([0, 1, 500, 999])
    one_by_one = np.stack([f(LINEAR, a[i], int(t[i]), b[i]) for i in range(4)])
    axes = (None, 0, 0, 0)
    for transformed in (f, jax.jit(f), jax.vmap(f, axes), jax.pmap(f, in_axes=axes)):
        np.testing.assert_allclose(transformed(LINEAR, a, t, b), one_by_one, rtol=1e-4, atol=1e-5)
    gradient = jax.grad(lambda a: f(LINEAR, a, t, b).sum())(a)
    assert np.isfinite(gradient).all() and np.any(gradient)


@each_equation
@pytest.mark.parametrize("t", [-1, 1000])
def test_a_bad_timestep_raises_when_concrete_and_is_nan_when_traced(f, t):
    x = np.ones((2, 2, 2, 1), np.float32)
    with pytest.raises(dj.InputError, match="from 0 to 999"):
        f(LINEAR, x, t, x)
    assert np.isnan(jax.jit(f)(LINEAR, x, t, x)).all()


@pytest.mark.parametrize("name", [name for name in EQUATIONS if name != "kl_weight"])
def test_one_image_broadcasts_against_a_batch_of_timesteps(name):
    f, one, batch, t = EQUATIONS[name], normal(0, 4, 4, 3), normal(1, 4, 4, 4, 3), np.arange(4) * 99
    repeated = np.stack([one] * 4)
    np.testing.assert_array_equal(f(LINEAR, one, t, batch), f(LINEAR, repeated, t, batch))
    np.testing.assert_array_equal(f(LINEAR, batch, t, one), f(LINEAR, batch, t, repeated))
    with pytest.raises(dj.InputError, match="3 entries for a batch of 4"):
        f(LINEAR, batch, t[:3], batch)


def test_bfloat16_inputs_meet_float32_coefficients():
    one = jnp.ones(1, jnp.bfloat16)
    assert dj.q_sample(LINEAR, one, 0, 0 * one)[0] == pytest.approx(math.sqrt(0.9999), rel=1e-6)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: dj.linear_schedule(10, 0.01, 2.0), "between 0 and 1"),
        (lambda: dj.linear_schedule(10, 0.0, 0.5), "between 0 and 1"),
        (lambda: dj.linear_schedule(1000, 0.1, 0.9), "underflows"),
        (lambda: dj.cosine_schedule(1), "from 2 to"),
        (lambda: dj.cosine_schedule(10**12), "from 2 to"),
        (lambda: dj.q_sample(LINEAR, 1.0, 0.5, 1.0), "integer"),
        (lambda: dj.reverse(LINEAR, 1.0, 5, 1.0, "large"), "beta, beta_tilde"),
    ],
)
def test_bad_arguments_say_why(make, message):
    with pytest.raises(dj.InputError, match=message):
        make()


@given(steps=st.integers(2, 60))
def test_short_cosine_schedules_are_valid_and_reach_noise(steps):
    schedule = dj.cosine_schedule(steps)
    np.testing.assert_allclose(schedule.tables.beta, cosine_betas(steps), rtol=1e-9)
    assert schedule.tables.alpha_bar[-1] < 1e-3


def test_timesteps_follow_their_distributions():
    keys = jax.random.split(jax.random.key(0), 50_000)
    uniform, log_snr = (
        np.asarray(jax.vmap(lambda k, o=objective: losses.draw_timestep(LINEAR, o, k, 0, 1))(keys))
        for objective in (losses.Objective(), losses.Objective(timesteps="log_snr_normal"))
    )
    assert scipy.stats.chisquare(np.bincount(uniform, minlength=1000)).pvalue > 1e-3
    alpha_bar = exact_tables(LINEAR)[1][log_snr]
    half_log_snr = np.log(alpha_bar / (1 - alpha_bar)) / 2
    np.testing.assert_allclose([half_log_snr.mean(), half_log_snr.std()], [0.4, 1.4], atol=0.03)
