"""Fitting a sampler, and keeping the fit with its model."""

import dataclasses
import shlex

import jax
import numpy as np
import pytest
from helpers import normal, write_small_dinov2
from hypothesis import given, settings
from hypothesis import strategies as st

import diffusion_jax as dj
from diffusion_jax.cli import main
from diffusion_jax.fitting import descent, fit, perceptual, unknowns
from diffusion_jax.fitting.converged import converged_paths, fine_levels, rmse
from diffusion_jax.sampling.fitted import Fitted

KEY, LINEAR = jax.random.key(0), dj.linear_schedule()


@pytest.fixture(scope="module")
def model(params):
    """Predicting v, even random weights give a denoiser that stays near the images' range."""
    diffusion = dataclasses.replace(params.spec.diffusion, prediction="v")
    return dj.Params(params.weights, dataclasses.replace(params.spec, diffusion=diffusion))


@pytest.fixture(scope="module")
def examples(model):
    return fit.solve_examples(model, KEY, 16)


@settings(max_examples=5)
@given(steps=st.integers(1, 20))
def test_the_stored_sampler_is_the_solver_that_was_fitted(steps):
    rng = np.random.default_rng(steps)
    rows = rng.uniform(0.2, 1, steps * (steps + 3) // 2) / steps
    vector, noise = np.append(rng.uniform(-5, 4, steps), rows), normal(0, 5)
    expected = unknowns.unroll(vector, lambda x, lam: np.tanh(x + lam), noise)

    def denoiser(x, level):
        return jax.numpy.tanh(x + jax.numpy.log(level.signal / level.noise))

    x = dj.solve(denoiser, LINEAR, KEY, noise, sampler=unknowns.to_sampler(vector, LINEAR))
    np.testing.assert_allclose(x, expected, atol=1e-4)
    again = unknowns.from_sampler(unknowns.to_sampler(vector, LINEAR), LINEAR)
    np.testing.assert_allclose(again, vector, atol=1e-9)


def test_the_converged_solution_is_where_many_ddim_steps_lead(model, examples):
    ddim = dj.sample(model, KEY, sampler="ddim", steps=1000, clip=False, noise=examples.noise[:8])
    assert rmse(2 * ddim - 1, examples.converged[:8]).max() < 0.01


def test_gradients_match_differences_with_and_without_rematerialisation(
    model, examples, monkeypatch
):
    start, batch = examples.surrogate.best_solver(3), (examples.noise[:4], examples.converged[:4])
    start += 0.05  # away from the minimum, where the gradient is near zero
    _, gradients = descent.errors_and_gradients(model, rmse, start, *batch)
    nudge = 1e-3 * normal(0, len(start))
    up, down = (
        descent.errors_and_gradients(model, rmse, start + d, *batch)[0] for d in (nudge, -nudge)
    )
    np.testing.assert_allclose(gradients @ nudge, (up - down) / 2, rtol=0.05)
    monkeypatch.setattr(descent, "MAX_KEPT_PIXELS", 0)
    _, again = descent.errors_and_gradients(model, rmse, start, *batch)
    np.testing.assert_allclose(again, gradients, atol=1e-5)


def test_a_fit_to_features_starts_from_the_models_own_and_nears_them(model, examples, tmp_path):
    network = dj.feature_network("dinov2", write_small_dinov2(tmp_path))
    start = fit.fit(model, examples, 3, iterations=2)
    fitted = dj.Params(model.weights, model.spec.with_fits("", [start]))
    assert fit.fit(fitted, examples, 3, 0, network).times == pytest.approx(start.times)
    distance, goals = perceptual.distance_for(model.spec, network), examples.converged

    def error(sampler):
        images = 2 * dj.sample(model, KEY, sampler=sampler, noise=examples.noise) - 1
        return (distance(images, goals) ** 2 - rmse(images, goals) ** 2).mean()

    assert 0 < error(fit.fit(fitted, examples, 3, 12, network)) < error(start) / 2


def test_a_fit_beats_its_start_and_twice_the_steps_of_unipc_on_unseen_noise(model, examples):
    noise = normal(1, 8, 8, 8, 3)
    converged = converged_paths(model, noise, fine_levels(LINEAR)).x[:, -1]

    def error(params, sampler, steps):
        images = dj.sample(params, KEY, sampler=sampler, steps=steps, noise=noise)
        return rmse(2 * images - 1, converged).mean()

    fitted = error(dj.fit_sampler(model, KEY, 3, examples=16, iterations=20), "fitted", 3)
    assert fitted < 0.5 * error(model, fit.fit(model, examples, 3, iterations=0), 3)
    assert fitted < error(model, "unipc", 6)


def test_the_command_in_the_error_makes_a_fit_that_follows_the_model(model, tmp_path, refused):
    folder = tmp_path / "my model"
    dj.export(model, folder)
    flags = ["--mode=sample", f"--model={folder}", f"--output={tmp_path}/a.png", "--sampler=fitted"]
    _, *command = shlex.split(refused([*flags, "--steps=3"]).split("run: ")[1])
    assert main([*command, "--examples=8", "--iterations=2"]) == 0
    assert main(flags) == 0
    assert "it has 3" in refused([*flags, "--steps=4"])
    assert "cannot clip" in refused([*flags, "--clip=plain"])

    loaded = dj.load(folder)
    assert len(loaded.spec.fits) == 1 and jax.tree.structure(loaded.weights).num_leaves == len(
        jax.tree.leaves(loaded)
    )
    for format in ("safetensors", "diffusers"):
        dj.export(loaded, tmp_path / format, format)
        assert dj.load(tmp_path / format).spec.fits == loaded.spec.fits
    dj.export(jax.tree.map(lambda w: w * 1.01, loaded), tmp_path / "other")
    assert dj.load(tmp_path / "other").spec.fits == ()
    (folder / "fits").rename(tmp_path / "other" / "fits")
    assert dj.load(tmp_path / "other").spec.fits == ()


def test_bad_fits_are_refused(model):
    with pytest.raises(dj.InputError, match="from 1 to 20"):
        dj.fit_sampler(model, KEY, 21)
    with pytest.raises(dj.InputError, match="NaN"):
        dj.fit_sampler(jax.tree.map(lambda w: w * np.nan, model), KEY, 3)
    with pytest.raises(dj.InputError, match=r"k \+ 2 weights"):
        Fitted((900.0, 5.0), ((1.0, 0.5), (1.0, 0.5)))
    with pytest.raises(dj.InputError, match="pure noise"):
        dj.edit(model, KEY, np.zeros((1, 8, 8, 3)), sampler=Fitted((900.0,), ((0.0, 1.0),)))
