"""A model as a prior: guidance and editing against exact Gaussians, then through a network."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from exact import gaussian_denoiser
from helpers import normal, pixels

import diffusion_jax as dj
from diffusion_jax.editing import INPAINTING_SAMPLER, INPAINTING_STEPS
from diffusion_jax.sampling import editing
from diffusion_jax.sampling.plans import make_plan

KEY, LINEAR = jax.random.key(0), dj.linear_schedule()
COVARIANCE = 0.25 * np.array([[1, 0.9], [0.9, 1]])
EXACT = gaussian_denoiser(COVARIANCE)
IMAGES = pixels(0, 2, 8, 8, 3)


@pytest.mark.parametrize("sampler", [INPAINTING_SAMPLER, dj.DDIM(grid="quadratic")], ids=str)
def test_inpainting_nears_the_exact_conditional_as_it_resamples(sampler):
    """Given that the first entry is 0.5, the second is N(0.45, 0.218²)."""
    known, unknown = jnp.full((8000, 2), 0.5), jnp.array([False, True])
    plan = make_plan(LINEAR, sampler, INPAINTING_STEPS, False)
    once, default, many = (
        np.asarray(editing.inpainted(EXACT, plan, repeats, KEY, known, unknown))
        for repeats in (1, 10, 100)
    )
    assert np.all(default[:, 0] == 0.5) and once[:, 1].mean() < 0.35
    for x, error in ((default, 0.025), (many, 0.01)):
        assert x[:, 1].mean() == pytest.approx(0.45, abs=error)
        assert x[:, 1].std() == pytest.approx(0.218, abs=0.01)


def test_guidance_gives_the_exact_posterior():
    """Of N(0, 0.5²), seen as 0.8 through noise of 0.5. The posterior is N(0.4, 0.354²)."""

    def log_likelihood(x0, level):
        uncertainty = 0.25 * level.noise**2 / (0.25 * level.signal**2 + level.noise**2)
        return -((0.8 - x0) ** 2) / (2 * (0.25 + uncertainty))

    noise, denoiser = normal(0, 50, 1), dj.guided(gaussian_denoiser([[0.25]]), log_likelihood)
    x = dj.solve(denoiser, LINEAR, KEY, noise, steps=50)
    np.testing.assert_allclose(x, 0.4 + np.sqrt(0.125) * noise, atol=5e-3)


@pytest.mark.parametrize(("sampler", "error"), [(dj.DDIM(), 0.1), (dj.UniPC(), 0.005)], ids=str)
def test_inversion_whitens_gaussian_data(sampler, error):
    noise, (powers, axes) = normal(0, 20, 2), np.linalg.eigh(COVARIANCE)
    x0 = jnp.asarray(noise @ axes * np.sqrt(powers) @ axes.T)
    found = editing.inverted(EXACT, make_plan(LINEAR, sampler, 200, False), LINEAR, x0)
    assert np.abs(found - noise).max() < error * np.abs(noise).max()


def test_partial_noising_keeps_the_share_of_the_image_that_theory_gives():
    plan = make_plan(LINEAR.pick(range(300)), dj.Ancestral("beta_tilde"), None, False)
    x = editing.renoised(gaussian_denoiser([[1.0]]), plan, KEY, jnp.ones((10_000, 1)))
    kept = LINEAR.signal_powers[299]
    assert x.mean().item() == pytest.approx(kept, abs=0.03)
    assert x.var().item() == pytest.approx(1 - kept**2, abs=0.04)


def test_slerp_keeps_the_length_and_turns_evenly():
    a, b = jnp.array([[2.0, 0.0]]), jnp.array([[0.0, 2.0]])
    angles = np.linspace(0, np.pi / 2, 4)
    path = editing.slerp(a, b, jnp.linspace(0, 1, 4))[:, 0]
    np.testing.assert_allclose(path, 2 * np.c_[np.cos(angles), np.sin(angles)], atol=1e-6)
    np.testing.assert_allclose(editing.slerp(a, a, jnp.array([0.3]))[0], a, atol=1e-4)


@pytest.mark.parametrize("prediction", ["eps", "x0", "v"])
def test_denoise_and_score_agree_with_the_predicted_noise(params, prediction):
    diffusion = dataclasses.replace(params.spec.diffusion, prediction=prediction)
    model = dj.Params(params.weights, dataclasses.replace(params.spec, diffusion=diffusion))
    x, t = normal(0, 2, 8, 8, 3), np.array([100, 600])
    eps, x0, score = (f(model, x, t) for f in (dj.predict_noise, dj.denoise, dj.score))
    alpha_bar = LINEAR.tables.alpha_bar[t].reshape(2, 1, 1, 1)
    np.testing.assert_allclose(dj.q_sample(LINEAR, x0, t, eps), x, atol=1e-5)
    tweedie = (x + (1 - alpha_bar) * score) / np.sqrt(alpha_bar)
    np.testing.assert_allclose(tweedie, x0, atol=1e-4)


def test_progressive_runs_from_the_first_prediction_to_the_sample(params):
    noise = normal(0, 2, 8, 8, 3)
    frames = dj.progressive(params, KEY, noise=noise)
    first = np.clip((dj.denoise(params, noise, 999) + 1) / 2, 0, 1)
    assert frames.shape == (2, 5, 8, 8, 3)
    np.testing.assert_allclose(frames[:, 0], first, atol=1e-3)
    np.testing.assert_allclose(frames[:, -1], dj.sample(params, KEY, noise=noise), atol=1e-4)
    np.testing.assert_allclose(
        dj.progressive(params, KEY, frames=2, noise=noise), frames[:, 2::2], atol=1e-4
    )


def test_inpaint_keeps_what_is_known_and_never_reads_the_rest(params):
    mask = np.arange(8)[:, None] * np.ones(8) < 3
    result = dj.inpaint(params, KEY, IMAGES, mask, steps=3, resamplings=2)
    np.testing.assert_allclose(result[:, 3:], IMAGES[:, 3:] / 255, atol=1e-6)
    holed = np.where(mask[..., None], np.nan, IMAGES / 255)
    again = dj.inpaint(params, KEY, holed, np.uint8(255) * mask, steps=3, resamplings=2)
    np.testing.assert_allclose(again, result, atol=1e-3)


def test_the_editing_functions_trace(params):
    mask = jnp.ones((8, 8, 1), bool)

    def program(params, images, traced_mask):
        filled = [dj.inpaint(params, KEY, images, m) for m in (mask, traced_mask)]
        return dj.invert(params, dj.edit(params, KEY, dj.interpolate(params, *filled)[:, 1]))

    assert jax.eval_shape(program, params, IMAGES, mask).shape == IMAGES.shape


def test_an_imperfect_network_inverts_under_the_cosine_schedule(params, monkeypatch):
    """There √ᾱ ends at 5e-5, so x̂_0 would magnify an error of 0.01 in ε to 200."""

    def network(params, x, level, labels):
        exact = level.noise * x / (0.09 * level.signal**2 + level.noise**2)
        return exact + 0.01 * jnp.sin(3 * x + level.time), None

    monkeypatch.setattr("diffusion_jax.model._network", network)
    diffusion = dataclasses.replace(params.spec.diffusion, schedule="cosine")
    model = dj.Params({}, dataclasses.replace(params.spec, diffusion=diffusion))
    images = np.clip(0.5 + 0.15 * normal(0, 2, 8, 8, 3), 0, 1)
    noise = dj.invert(model, images)
    again = dj.sample(model, KEY, sampler="ddim", steps=50, clip=False, noise=noise)
    assert np.std(again - images) < 0.03


def test_a_weak_edit_stays_near_the_image(params):
    change = np.abs(dj.edit(params, KEY, IMAGES, strength=0.01) - IMAGES / 255).mean()
    assert 0.005 < change < 0.03


def test_interpolation_begins_and_ends_at_its_images(params):
    frames = dj.interpolate(params, IMAGES[:1], IMAGES[1:], 3, 0.2, sampler="unipc")
    assert frames.shape == (1, 3, 8, 8, 3)
    np.testing.assert_allclose(frames[0, ::2], IMAGES / 255, atol=0.03)


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (dj.edit, {"sampler": "fitted"}, "pure noise"),
        (dj.inpaint, {"mask": np.ones((8, 8)), "sampler": "fitted"}, "pure noise"),
        (dj.edit, {"strength": 0}, "strength"),
        (dj.edit, {"images": IMAGES.astype("f4")}, r"floats in \[0, 1\]"),
        (dj.edit, {"images": IMAGES[0]}, r"\(batch, 8, 8, 3\)"),
        (dj.edit, {"strength": 0.01, "steps": 11}, "from 1 to 10"),
        (dj.inpaint, {"mask": np.ones((4, 4))}, r"\(8, 8\)"),
        (dj.inpaint, {"mask": np.ones((2, 8, 8))}, "broadcast"),
        (dj.inpaint, {"mask": np.linspace(0, 1, 64).reshape(8, 8)}, "nothing between"),
        (dj.inpaint, {"mask": np.ones((8, 8)), "sampler": "unipc"}, "multistep"),
        (dj.inpaint, {"mask": np.ones((8, 8)), "resamplings": 0}, "resamplings"),
    ],
)
def test_bad_editing_arguments(params, function, arguments, message):
    with pytest.raises(dj.InputError, match=message):
        function(params, KEY, **{"images": IMAGES} | arguments)


@pytest.mark.parametrize("sampler", ["ancestral", dj.DDIM(eta=0.1)], ids=str)
def test_only_a_deterministic_solver_inverts(params, sampler):
    with pytest.raises(dj.InputError, match="backwards"):
        dj.invert(params, IMAGES, sampler=sampler)
