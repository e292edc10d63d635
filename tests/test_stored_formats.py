"""What a release stored must open in every later one. Never remake the files in `stored/`."""

import shutil

import jax
import numpy as np
import optax
import pytest
from helpers import ROOT, logged, train_flags

import diffusion_jax as dj
from diffusion_jax.cli import main
from diffusion_jax.cli.config_files import load_config
from diffusion_jax.config import fields_of
from diffusion_jax.places import Place
from diffusion_jax.training.resuming import newest_readable

VERSION_1 = ROOT / "tests/stored/version_1"
EXPORT_1 = ROOT / "tests/stored/export_version_1"
VERSION_2 = ROOT / "tests/stored/version_2"
VERSION_3 = ROOT / "tests/stored/version_3"
VERSION_2_FLAGS = ["--config.data.label_key=y", "--config.network.blocks=1"]


def test_version_1_computes_what_it_did():
    x = np.linspace(-1, 1, 64, dtype=np.float32).reshape(1, 8, 8, 1)
    expected = np.load(VERSION_1 / "noise_prediction.npy")
    np.testing.assert_allclose(dj.predict_noise(dj.load(VERSION_1), x, 500), expected, atol=1e-6)


def test_the_version_1_export_and_its_fit_compute_what_they_did():
    params, noise = dj.load(EXPORT_1), np.linspace(-2, 2, 64, dtype=np.float32).reshape(1, 8, 8, 1)
    images = dj.sample(params, jax.random.key(0), sampler="fitted", noise=noise)
    np.testing.assert_allclose(images, np.load(EXPORT_1 / "fitted_sample.npy"), atol=1e-4)


def test_version_1_takes_a_fit_and_resumes(tmp_path):
    workdir = shutil.copytree(VERSION_1, tmp_path / "run")
    changes = ["data.channels=1", "network.channels=4", "network.multipliers=(1,1)"]
    flags = train_flags(workdir, "bundled:fashion_mnist", *(f"--config.{c}" for c in changes))
    fit = ["--mode=fit_sampler", f"--workdir={workdir}", "--steps=1", "--examples=4"]
    assert main([*fit, "--iterations=1"]) == 0 and dj.load(workdir).spec.fits
    assert main([*flags, "--config.train.keep_checkpoints=1"]) == 0
    assert not list(workdir.rglob("fits"))
    assert logged(workdir)[0]["step"] == 11


@pytest.mark.parametrize("name", ["version_2", "export_version_2"])
def test_version_2_keeps_its_units_and_classes(name):
    params, noise = (
        dj.load(ROOT / "tests/stored" / name),
        np.linspace(-2, 2, 64).reshape(2, 4, 4, 2),
    )
    drawn = dj.sample(params, jax.random.key(0), noise=noise, labels=["wet", "dry"], steps=5)
    np.testing.assert_allclose(drawn, np.load(VERSION_2 / "samples.npy"), rtol=1e-4)


def test_version_2_holds_all_that_a_resume_needs():
    state = newest_readable(
        Place(VERSION_2), fields_of(load_config("arrays", VERSION_2_FLAGS))
    ).state
    assert state.config.train.learning_rate == 0.02
    assert (
        state.step == 10
        and optax.tree.get(state.opt_state, "mu").weights["classes"]["embedding"].any()
    )


def test_a_rate_that_followed_the_length_follows_a_longer_one():
    network = ["channels=4", "blocks=1", "multipliers=(1,)", "scale_shift=True"]
    changes = [f"network.{field}" for field in network] + ["train.steps=250000"]
    changes += ["diffusion.learned_variance=True", "diffusion.zero_terminal_snr=True"]
    fields = fields_of(load_config("images", [f"--config.{change}" for change in changes]))
    train = newest_readable(Place(VERSION_3), fields).state.config.train
    assert train.learning_rate == 6e-4


@pytest.mark.parametrize("name", ["version_3", "export_version_3"])
def test_version_3_keeps_its_scales_and_variances(name):
    params, x = dj.load(ROOT / "tests/stored" / name), np.linspace(-2, 2, 50).reshape(2, 5, 5, 1)
    drawn = dj.sample(params, jax.random.key(0), noise=x, sampler="ancestral", steps=5)
    np.testing.assert_allclose(drawn, np.load(VERSION_3 / "samples.npy"), atol=1e-4)
