"""What a release stored must open in every later one. Never remake the files in `stored/`."""

import shutil

import jax
import numpy as np
from helpers import ROOT, logged, train_flags

import diffusion_jax as dj
from diffusion_jax.cli import main

VERSION_1 = ROOT / "tests/stored/version_1"
EXPORT_1 = ROOT / "tests/stored/export_version_1"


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
