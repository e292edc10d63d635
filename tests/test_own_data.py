"""The images and arrays configs, classes, the held-out loss and fine-tuning, through whole runs."""

import json
import shutil

import jax
import numpy as np
import pytest
from helpers import flat, logged, normal, relative_error, train_flags, write_images
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import diffusion_jax as dj
from diffusion_jax.cli import main
from diffusion_jax.cli.config_files import load_config
from diffusion_jax.config import fields_of
from diffusion_jax.places import Place
from diffusion_jax.recipes import read_config
from diffusion_jax.training.resuming import newest_readable

KEY = jax.random.key(0)
SMALL = [
    "network.channels=8",
    "network.blocks=1",
    "network.multipliers=(1,)",
    "train.batch_size=8",
    "train.preview_samples=4",
]
SHADES = {"dark": 40, "light": 215}


def flags(config, workdir, source, *changes):
    changes = [f"data.source={source}", *SMALL, *changes]
    return [f"--config={config}", f"--workdir={workdir}", *(f"--config.{c}" for c in changes)]


def write_shades(folder, counts):
    for name, count in counts.items():
        (folder / name).mkdir(parents=True)
        for index in range(count):
            Image.new("L", (5, 6), SHADES.get(name, 128) + index % 5).save(
                folder / name / f"{index}.png"
            )
    return folder


@pytest.fixture(scope="module")
def shades(tmp_path_factory):
    return write_shades(tmp_path_factory.mktemp("shades"), {"dark": 45, "light": 15})


@pytest.fixture(scope="module")
def trained(tmp_path_factory, shades):
    workdir = tmp_path_factory.mktemp("trained")
    assert (
        main(flags("images", workdir, shades, "train.steps=300", "train.learning_rate=0.01")) == 0
    )
    return workdir


def test_the_shape_classes_and_schedule_come_from_the_data_and_the_length(trained):
    spec, config = dj.load(trained).spec, json.loads((trained / "config.json").read_text())
    assert (spec.shape, spec.classes, spec.class_counts) == ((6, 5, 1), ("dark", "light"), (45, 15))
    assert config["train"]["warmup_steps"] == 15 and config["data"]["held_out"] == 3
    grid = np.asarray(Image.open(trained / "data.png"))
    assert abs(int(grid[2, 2]) - 42) <= 2 and abs(int(grid[-11, -3]) - 217) <= 2
    preview = np.asarray(Image.open(trained / "samples/step_0000300.png"))
    assert preview[2:8, 2:7].mean() < 90 and preview[10:16, 2:7].mean() > 165


def test_samples_have_the_class_asked_for_or_the_datas_mixture(trained, tmp_path):
    params = dj.load(trained)
    asked = dj.sample(params, KEY, labels=["light", 0] * 100).mean((1, 2, 3)).reshape(-1, 2)
    np.testing.assert_allclose(np.median(asked, 0) * 255, [217, 42], atol=15)
    drawn = dj.sample(params, KEY, 200)
    assert np.mean(drawn.mean((1, 2, 3)) > 0.5) == pytest.approx(0.25, abs=0.08)

    command = ["--mode=sample", f"--workdir={trained}", f"--output={tmp_path / 'a.npz'}"]
    assert main([*command, "--num_samples=200"]) == 0
    np.testing.assert_allclose(np.load(tmp_path / "a.npz")["samples"], drawn * 255, atol=1)
    assert main([*command, "--num_samples=3", "--labels=light,0", "--guidance=2"]) == 0
    with np.load(tmp_path / "a.npz") as file:
        guided = dj.sample(params, KEY, labels=file["labels"], guidance=2)
        assert file["labels"].tolist() == [1, 0, 1]
        np.testing.assert_allclose(file["samples"], guided * 255, atol=1)


def test_guidance_extrapolates_from_no_class_and_a_bad_class_is_never_a_picture(trained, params):
    model, x = dj.load(trained), normal(0, 2, 6, 5, 1)
    none, light = (dj.denoise(model, x, 500, labels=label) for label in (None, "light"))
    guided = dj.denoiser(model, "light", guidance=3)(x, model.spec.schedule.level(500, x))
    np.testing.assert_allclose(guided, none + 3 * (light - none), atol=1e-5)
    traced = jax.jit(lambda labels: dj.denoise(model, x, 500, labels=labels))
    np.testing.assert_allclose(traced(np.array([-1, 1])), [none[0], light[1]], atol=1e-5)
    assert np.isnan(traced(np.array([2, -2]))).all()
    for bad, cause in [("lihgt", "'light'"), (2, "0 to 1"), (0.5, "unknown"), ([0, 1, 0], "or 2")]:
        with pytest.raises(dj.InputError, match=cause):
            dj.sample(model, KEY, 2, labels=bad)
    for options in ({"labels": 0}, {"guidance": 2}):
        with pytest.raises(dj.InputError, match="classes"):
            dj.sample(params, KEY, **options)


def test_a_model_with_classes_exports_whole_or_to_diffusers_as_no_class(trained, tmp_path, caplog):
    model, x = dj.load(trained), normal(0, 2, 8, 8, 1)
    dj.export(model, tmp_path / "ours")
    assert dj.load(tmp_path / "ours").spec == model.spec
    config = dj.open_config()
    config.train.init_from, config.data.image_size = str(tmp_path / "ours"), 8
    even = dj.init(config, KEY)
    dj.export(even, tmp_path / "theirs", "diffusers")
    assert "takes no labels" in caplog.text
    np.testing.assert_allclose(
        dj.denoise(dj.load(tmp_path / "theirs"), x, 9), dj.denoise(even, x, 9), atol=1e-6
    )


def test_a_longer_run_keeps_what_was_settled_and_refuses_a_new_class(
    trained, shades, tmp_path, refused
):
    workdir = shutil.copytree(trained, tmp_path / "run")
    fields = fields_of(
        load_config("images", [f"--config.{c}" for c in (*SMALL, "train.steps=9990")])
    )
    train = newest_readable(Place(workdir), fields).state.config.train
    assert (train.warmup_steps, train.learning_rate) == (15, 0.01)
    assert (train.ema_decay, train.preview_every) == (0.9991, 999)
    write_shades(shades, {"grey": 2})
    assert "class 'grey'" in refused(flags("images", workdir, shades, "train.steps=321"))
    shutil.rmtree(shades / "grey")


def test_fine_tuning_starts_from_the_model_and_matches_classes_by_name(trained, tmp_path, capsys):
    data, base = write_shades(tmp_path / "data", {"light": 4, "mid": 4}), tmp_path / "base"
    dj.export(dj.load(trained), base)
    command = train_flags(tmp_path / "run", data, f"--config.train.init_from={base}")
    command += [
        f"--config.{c}"
        for c in ("data.classes=True", "data.channels=1", "train.learning_rate=1e-9")
    ]
    assert main([*command, "--config.train.steps=1"]) == 0
    assert "diffusion.prediction is that model's 'v'" in capsys.readouterr().out
    shutil.rmtree(base)
    assert main([*command, "--config.train.steps=2"]) == 0
    before, after = (dict(dj.load(folder).weights) for folder in (trained, tmp_path / "run"))
    old, new = (weights.pop("classes")["embedding"] for weights in (before, after))
    np.testing.assert_allclose(new, [old[1], 0 * old[1]], atol=1e-6)
    assert relative_error(after, before) < 1e-5


def test_fine_tuning_on_other_channels_is_refused(trained, photos, tmp_path, refused):
    command = train_flags(tmp_path, photos, f"--config.train.init_from={trained}")
    assert "has 1 channels and the data 3" in refused(command)


def test_the_held_out_loss_shows_overfitting_and_has_fixed_noise(tmp_path):
    np.save(source := tmp_path / "noise.npy", 50 + 3 * normal(0, 4, 5, 3, 2))
    command = flags(
        "arrays",
        tmp_path / "run",
        source,
        "data.held_out=2",
        "train.optimizer=adam",
        "train.learning_rate=0.01",
    )
    assert main([*command, "--config.train.steps=300"]) == 0
    lines = {line["step"]: line for line in logged(tmp_path / "run") if "held_out_loss" in line}
    assert [*lines] == [1, 100, 200, 300]
    assert lines[300]["seen_loss"] < lines[1]["seen_loss"] / 2
    assert lines[300]["held_out_loss"] > 2 * lines[300]["seen_loss"]
    assert dj.sample(dj.load(tmp_path / "run"), KEY).mean() == pytest.approx(50, abs=1.5)

    np.save(source, 50 + 3000 * normal(0, 4, 5, 3, 2))
    assert main([*command, "--config.train.steps=301"]) == 1


def test_the_held_out_loss_changes_only_with_the_weights(photos, tmp_path):
    changes = ["--config.train.learning_rate=1e-12", "--config.train.held_out_every=5"]
    assert main(train_flags(tmp_path, photos, *changes)) == 0
    assert np.ptp([line["held_out_loss"] for line in logged(tmp_path)]) < 1e-6
    assert np.ptp([line["loss"] for line in logged(tmp_path)]) > 1e-3


def test_one_example_is_enough(tmp_path):
    command = train_flags(tmp_path / "run", write_images(tmp_path / "photos", 1))
    assert main(command) == 0 and np.isfinite(flat(dj.load(tmp_path / "run"))).all()


@given(
    size=st.tuples(st.integers(1, 4096), st.integers(1, 4096)),
    channels=st.integers(1, 300),
    width=st.none() | st.integers(2, 100).map(lambda half: 2 * half),
    steps=st.integers(1, 10**7),
)
def test_any_shape_gets_a_network_whose_attention_is_small(size, channels, width, steps):
    config = dj.open_config()
    config.data.image_size, config.data.channels = size, channels
    config.network.channels, config.train.steps = width, steps
    settled = read_config(config)
    network = settled.network
    for level in (*network.attention_levels, len(network.multipliers) - 1):
        assert np.prod(np.ceil(np.divide(size, 2**level))) <= 256
    assert network.channels // network.groups >= 4 and settled.train.warmup_steps <= steps / 10
    assert width or network.channels >= 2 * channels
