"""Weights in and out, against the real diffusers."""

import jax
import numpy as np
import pytest
import torch
from diffusers import DDIMScheduler, DDPMPipeline, DDPMScheduler, UNet2DModel
from helpers import normal

import diffusion_jax as dj
from diffusion_jax.process.likelihood import log_excess
from diffusion_jax.sampling.recording import Recording

KEY, PUBLISHED = jax.random.key(0), "google/ddpm-cifar10-32"
PAPER = {"attention_head_dim": None, "downsample_padding": 0, "flip_sin_to_cos": False}
PAPER |= {"freq_shift": 1, "norm_eps": 1e-6}
SMALL = {
    "sample_size": (8, 12),
    "block_out_channels": (16, 24),
    "down_block_types": ("DownBlock2D", "AttnDownBlock2D"),
    "up_block_types": ("AttnUpBlock2D", "UpBlock2D"),
    "layers_per_block": 1,
    "norm_num_groups": 4,
}


def to_torch(x):
    return torch.tensor(np.asarray(x)).permute(0, 3, 1, 2)


def to_numpy(x):
    return x.detach().permute(0, 2, 3, 1).numpy()


def assert_same_output(params, unet, t):
    x = normal(0, len(t), *params.spec.shape)
    with torch.no_grad():
        expected = to_numpy(unet.eval()(to_torch(x), torch.tensor(t)).sample)
    assert expected.std() > 0.05
    error = np.abs(dj.predict_noise(params, x, np.array(t)) - expected).max()
    print(f"largest difference in the network's output: {error:.1e}")
    assert error < 1e-4


def random_unet(**options):
    """Norms start as the identity, which would hide a mix-up among them."""
    torch.manual_seed(0)
    unet = UNet2DModel(**options).requires_grad_(False)
    for weight in unet.parameters():
        weight += 0.1 * torch.randn_like(weight) * (weight.ndim == 1)
    return unet


@pytest.fixture(scope="module")
def published():
    return dj.load(PUBLISHED), DDPMPipeline.from_pretrained(PUBLISHED)


def test_the_published_network(published):
    params, pipeline = published
    assert_same_output(params, pipeline.unet, [0, 100, 500, 999])
    assert params.spec.sampling.variance == "beta" and params.spec.sampling.clip


def test_the_published_model_along_a_ddim_trajectory(published):
    params, pipeline = published
    scheduler = DDIMScheduler.from_config(pipeline.scheduler.config, timestep_spacing="trailing")
    scheduler.set_timesteps(10)
    noise = normal(0, 2, 32, 32, 3)
    path = [to_torch(noise)]
    with torch.no_grad():
        for t in scheduler.timesteps:
            eps = pipeline.unet(path[-1], t).sample
            path.append(scheduler.step(eps, t, path[-1], use_clipped_model_output=True).prev_sample)
    plan = params.spec.plan("ddim", 10)
    end = plan._replace(sampler=Recording(plan.sampler, 10)).run(dj.denoiser(params), KEY, noise)
    ours = np.stack([*end.memory.x.swapaxes(0, 1), end.x])
    error = np.abs(ours - np.stack([to_numpy(x) for x in path])).max()
    print(f"largest difference along the trajectory: {error:.1e}")
    assert error < 1e-4


def test_the_shipped_fits_reach_the_published_model_and_beat_ddim_at_twice_the_steps(published):
    params, _ = published
    assert [fit.depth for fit in params.spec.fits] == [5, 8, 10]
    fine, fitted, ddim = (
        dj.sample(params, KEY, 2, sampler=sampler, steps=steps)
        for sampler, steps in (("unipc", 30), ("fitted", 5), ("ddim", 10))
    )
    assert np.std(fitted - fine) < np.std(ddim - fine) / 2


def test_the_published_256_architecture(tmp_path):
    """As google/ddpm-celebahq-256 and the LSUN models have it."""
    kinds = ["", "", "", "", "Attn", ""]
    unet = random_unet(
        sample_size=256,
        block_out_channels=(128, 128, 256, 256, 512, 512),
        down_block_types=[f"{kind}DownBlock2D" for kind in kinds],
        up_block_types=[f"{kind}UpBlock2D" for kind in reversed(kinds)],
        **PAPER,
    )
    DDPMPipeline(unet, DDPMScheduler()).save_pretrained(tmp_path, safe_serialization=False)
    params = dj.load(tmp_path)
    assert sum(leaf.size for leaf in jax.tree.leaves(params)) == 113_673_219
    assert_same_output(params, unet, [700])


@pytest.mark.parametrize(
    ("options", "dtype"),
    [
        ({}, torch.float32),
        (PAPER | {"in_channels": 1, "out_channels": 1}, torch.bfloat16),
        ({"resnet_time_scale_shift": "scale_shift", "attn_norm_num_groups": 4}, torch.float32),
    ],
    ids=["diffusers' defaults", "the paper's, grey, from a bfloat16 pickle", "scale and shift"],
)
def test_a_network_comes_in_and_goes_out(tmp_path, options, dtype):
    unet = random_unet(**SMALL, **options).to(dtype)
    pipeline = DDPMPipeline(unet, DDPMScheduler())
    pipeline.save_pretrained(tmp_path / "in", safe_serialization=dtype == torch.float32)
    params = dj.load(tmp_path / "in")
    assert_same_output(params, unet.float(), [0, 999])
    dj.export(params, tmp_path / "out", format="diffusers")
    pipeline = DDPMPipeline.from_pretrained(tmp_path / "out")
    assert_same_output(params, pipeline.unet, [0, 999])
    images = pipeline(num_inference_steps=3, output_type="np").images
    assert images.shape == (1, *params.spec.shape) and np.isfinite(images).all()


def test_a_learned_variance_and_zero_terminal_snr_go_in_and_out(tmp_path):
    options = {"prediction_type": "v_prediction", "rescale_betas_zero_snr": True}
    scheduler = DDPMScheduler(variance_type="learned_range", clip_sample=False, **options)
    DDPMPipeline(random_unet(**SMALL, out_channels=6), scheduler).save_pretrained(tmp_path / "in")
    params = dj.load(tmp_path / "in")
    np.testing.assert_allclose(
        params.spec.schedule.alphas_cumprod, scheduler.alphas_cumprod, atol=1e-6
    )
    dj.export(params, tmp_path / "out", format="diffusers")
    pipeline, x, t = DDPMPipeline.from_pretrained(tmp_path / "out"), normal(0, 2, 8, 12, 3), 20
    with torch.no_grad():
        output = pipeline.unet(to_torch(x), t).sample
    variance = pipeline.scheduler._get_variance(t, predicted_variance=output[:, 3:]).exp()
    schedule = params.spec.schedule
    x0, mix = dj.denoiser(params, with_variance=True)(x, schedule.level(t, x))
    theirs = pipeline.scheduler.step(output, t, to_torch(x)).pred_original_sample
    np.testing.assert_allclose(x0, to_numpy(theirs), atol=1e-4)
    ours = schedule.tables.beta_tilde[t] * np.exp(log_excess(schedule, t, mix, x))
    np.testing.assert_allclose(ours, to_numpy(variance), rtol=1e-3)
