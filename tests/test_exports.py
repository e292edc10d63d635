"""Weights in and out, and files that are damaged or foreign. `peer/` compares with diffusers."""

import json
import os
import pickle
import shutil
import zipfile

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from helpers import ROOT, contents, flat, tiny_config

import diffusion_jax as dj
from diffusion_jax.cli import main
from diffusion_jax.cli.config_files import load_config
from diffusion_jax.recipes import read_config
from diffusion_jax.storage.diffusers_config import from_spec, to_spec

UNET, SCHEDULER = "unet/config.json", "scheduler/scheduler_config.json"
WEIGHTS = "unet/diffusion_pytorch_model.safetensors"


@pytest.fixture
def ours(params, tmp_path):
    dj.export(params, tmp_path / "ours")
    return tmp_path / "ours"


@pytest.fixture
def theirs(params, tmp_path):
    dj.export(params, tmp_path / "theirs", format="diffusers")
    return tmp_path / "theirs"


def change(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def refusal(source):
    with pytest.raises(dj.InputError) as caught:
        dj.load(source)
    assert "\n" not in str(caught.value) and len(str(caught.value)) < 500
    return str(caught.value)


def test_both_formats_give_back_the_model(params, ours, tmp_path):
    flags = ["--mode=export", f"--model={ours}", f"--output={tmp_path}/new/copy"]
    assert main([*flags, "--format=diffusers"]) == 0
    assert dj.load(ours).spec == params.spec
    for source in (ours, tmp_path / "new/copy", tmp_path / "new/copy/unet"):
        loaded = dj.load(source)
        np.testing.assert_array_equal(flat(loaded), flat(params))
        assert (loaded.spec.network, loaded.spec.schedule) == (
            params.spec.network,
            params.spec.schedule,
        )


def test_an_export_replaces_nothing_and_leaves_nothing_when_it_fails(
    params, ours, tmp_path, refused
):
    before = contents(tmp_path)
    assert "in use" in refused(["--mode=export", f"--model={ours}", f"--output={ours}"])
    assert "--output" in refused(["--mode=export", f"--model={ours}"])
    odd = read_config(tiny_config(data__image_size=7)).spec
    with pytest.raises(dj.InputError, match="2 divides"):
        dj.export(dj.Params(params.weights, odd), tmp_path / "odd", "diffusers")
    with pytest.raises(dj.InputError, match="NaN"):
        dj.export(jax.tree.map(lambda w: w * np.nan, params), tmp_path / "nan")
    assert contents(tmp_path) == before and os.listdir(tmp_path) == ["ours"]


def test_early_diffusers_folders_open(params, theirs):
    """All files side by side, the old attention names, and a config saved by Notepad."""
    tensors = safetensors.numpy.load_file(theirs / WEIGHTS)
    for new, old in [
        ("to_q", "query"),
        ("to_k", "key"),
        ("to_v", "value"),
        ("to_out.0", "proj_attn"),
    ]:
        tensors = {name.replace(new, old): tensor for name, tensor in tensors.items()}
    safetensors.numpy.save_file(tensors, theirs / WEIGHTS)
    for path in list(theirs.glob("*/*")):
        path.rename(theirs / path.name)
    config = theirs / "config.json"
    config.write_text(config.read_text(), encoding="utf-8-sig", newline="\r\n")
    np.testing.assert_array_equal(flat(dj.load(theirs)), flat(params))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision_weights_become_float32(params, theirs, dtype):
    tensors = safetensors.numpy.load_file(theirs / WEIGHTS)
    halves = {name: tensor.astype(jnp.dtype(dtype)) for name, tensor in tensors.items()}
    safetensors.numpy.save_file(halves, theirs / WEIGHTS)
    expected = flat(params).astype(jnp.dtype(dtype)).astype("f4")
    np.testing.assert_array_equal(flat(dj.load(theirs)), expected, strict=True)


def test_a_unet_with_no_scheduler_says_what_it_assumes(theirs, caplog):
    shutil.rmtree(theirs / "scheduler")
    assert dj.load(theirs).spec.schedule == dj.linear_schedule()
    assert "DDPMScheduler's defaults" in caplog.text


def test_the_folders_of_a_diffusers_training_run(params, theirs, caplog):
    change(theirs / SCHEDULER, num_train_timesteps=400, prediction_type="sample")
    (theirs / "checkpoints/500").mkdir(parents=True)
    ema = shutil.copytree(theirs / "unet", theirs / "checkpoint-500/unet_ema")
    change(ema / "config.json", decay=0.9999, optimization_step=500, power=0.75)
    halved = jax.tree.map(lambda w: w / 2, params)
    dj.export(halved, theirs / "live", "diffusers")
    (theirs / "live/unet").rename(ema.with_name("unet"))
    for source in (theirs, ema.parent, ema):
        loaded = dj.load(source)
        assert (loaded.spec.diffusion.steps, loaded.spec.diffusion.prediction) == (400, "x0")
        np.testing.assert_array_equal(flat(loaded), flat(params))
    assert "never reaches noise" in caplog.text


@pytest.mark.parametrize(
    ("file", "option", "value"),
    [
        (UNET, "_class_name", "UNet2DConditionModel"),
        (UNET, "act_fn", "mish"),
        (UNET, "add_attention", False),
        (UNET, "attn_norm_num_groups", 4),
        (UNET, "center_input_sample", True),
        (UNET, "down_block_types", ["SkipDownBlock2D", "DownBlock2D"]),
        (UNET, "up_block_types", ["AttnUpBlock2D", "UpBlock2D"]),
        (UNET, "mid_block_type", None),
        (UNET, "num_class_embeds", 10),
        (UNET, "out_channels", 6),
        (UNET, "resnet_time_scale_shift", "ada_group"),
        (UNET, "sample_size", None),
        (SCHEDULER, "rescale_betas_zero_snr", True),
        (UNET, "time_embedding_dim", 48),
        (UNET, "time_embedding_type", "fourier"),
        (UNET, "from_the_future", 3),
        (UNET, "downsample_padding", 2),
        (UNET, "layers_per_block", 10**9),
        (UNET, "norm_num_groups", None),
        (SCHEDULER, "_class_name", "ScoreSdeVeScheduler"),
        (SCHEDULER, "beta_schedule", "sigmoid"),
        (SCHEDULER, "clip_sample_range", 2),
        (SCHEDULER, "prediction_type", "flow_prediction"),
        (SCHEDULER, "trained_betas", [0.1] * 1000),
        (SCHEDULER, "variance_type", "learned"),
        ("model_index.json", "vqvae", ["diffusers", "VQModel"]),
    ],
    ids=lambda value: str(value)[:24],
)
def test_an_option_that_is_not_implemented_is_refused_by_name(theirs, file, option, value):
    change(theirs / file, **{option: value})
    assert option in refusal(theirs).removeprefix(str(theirs))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data[:-100], "cannot be read"),
        (lambda data: b"", "cannot be read"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "cannot be read"),
        (lambda data: data[:-4] + np.float32("nan").tobytes(), "not finite"),
        (lambda data: safetensors.numpy.save({"embeddings": np.ones(3)}), "lacks"),
        (
            lambda data: safetensors.numpy.save(
                safetensors.numpy.load(data) | {"more": np.ones(1)}
            ),
            "'more'",
        ),
    ],
)
def test_damaged_and_foreign_weights(ours, theirs, damage, cause):
    for folder, name in ((ours, "model.safetensors"), (theirs, WEIGHTS)):
        (folder / name).write_bytes(damage((folder / name).read_bytes()))
        assert cause in refusal(folder) and name in refusal(folder)


def test_files_that_do_not_belong_together(ours, theirs):
    path = ours / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-4] + bytes(4))
    assert "checksum" in refusal(ours) and "name the folder" in refusal(path)
    change(ours / "model.json", format_version=4)
    assert "upgrade" in refusal(ours)
    change(theirs / UNET, block_out_channels=[8, 24])
    assert "does not fit the config" in refusal(theirs)
    (theirs / WEIGHTS).unlink()
    assert "no weights" in refusal(theirs)
    (theirs / UNET).write_text("{")
    assert "not valid JSON" in refusal(theirs)


def test_a_pickle_that_would_run_code_is_refused_unrun(theirs, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (theirs / WEIGHTS).unlink()
    with zipfile.ZipFile((theirs / WEIGHTS).with_suffix(".bin"), "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps({"conv_in.bias": MakesAFolder()}))
    assert "mkdir" in refusal(theirs) and not (tmp_path / "ran").exists()


def test_every_bundled_config_survives_diffusers_format():
    for path in ROOT.glob("configs/*.py"):
        shape = ["--config.data.image_size=256", "--config.data.channels=3"]
        spec = read_config(load_config(str(path), shape)).spec
        again = to_spec(*json.loads(json.dumps(from_spec(spec))))
        assert (again.shape, again.network, again.diffusion) == (
            spec.shape,
            spec.network,
            spec.diffusion,
        )
        assert again.sampling.variance == spec.sampling.variance
