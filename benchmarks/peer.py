"""diffusers' side: the same network and the same work, at the best settings we know."""

from collections.abc import Callable

import torch
from diffusers import DDPMScheduler, UNet2DModel
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import measure
from benchmarks.measure import Job, Result
from diffusion_jax.cli.config_files import load_config
from diffusion_jax.config import Config
from diffusion_jax.recipes import read_config
from diffusion_jax.storage.diffusers_config import from_spec


def build_unet(config: Config) -> UNet2DModel:
    unet, _ = from_spec(config.spec)
    return UNet2DModel.from_config(unet)


def forward_flops(config_name: str) -> int:
    """Of one image's convolutions and matrix products, as torch counts them."""
    config = read_config(load_config(config_name, []))
    height, width, channels = config.data.shape
    with torch.device("meta"), FlopCounterMode(display=False) as counter:
        build_unet(config)(torch.zeros(1, channels, height, width), torch.zeros(1))
    return counter.get_total_flops()


def run(job: Job) -> Result:
    config, on_cpu = read_config(load_config(job.config, [])), not torch.cuda.is_available()
    device, dtype = torch.device("cpu" if on_cpu else "cuda"), getattr(torch, job.dtype)
    torch.backends.cudnn.benchmark = True
    torch.set_float32_matmul_precision("high")
    unet = build_unet(config).to(device, memory_format=torch.channels_last)
    if job.compiled:
        unet.compile(mode="default" if on_cpu else "reduce-overhead")
    # Permuting from channels-last pixels leaves them in torch's channels_last layout.
    pixels = torch.from_numpy(measure.random_pixels((job.batch_size, *config.data.shape)))
    pixels = pixels.to(device).permute(0, 3, 1, 2)
    call = (_training if job.task == "train" else _sampling)(config, unet, pixels, dtype)

    def wait(_: object) -> None:
        if not on_cpu:
            torch.cuda.synchronize()

    timing = measure.time_calls(call, wait)
    peak = measure.peak_resident_bytes() if on_cpu else torch.cuda.max_memory_allocated()

    side = measure.matmul_side(on_cpu)
    matrix = torch.randn(side, side, device=device, dtype=dtype)
    matmul = measure.time_calls(lambda: matrix @ matrix, wait)
    return Result(
        "cpu" if on_cpu else torch.cuda.get_device_name(),
        job.batch_size / timing.seconds,
        timing.spread,
        timing.first_seconds,
        peak,
        2 * side**3 / matmul.seconds,
    )


def _training(
    config: Config, unet: UNet2DModel, pixels: torch.Tensor, dtype: torch.dtype
) -> Callable[[], None]:
    scheduler, weights = DDPMScheduler(), list(unet.train().parameters())
    optimizer = torch.optim.Adam(weights, config.train.learning_rate, fused=True)
    ema = [weight.detach().clone() for weight in weights]
    count, device = len(pixels), pixels.device

    def call() -> None:
        torch.compiler.cudagraph_mark_step_begin()
        x0 = pixels / 127.5 - 1
        x0 = torch.where(torch.rand(count, 1, 1, 1, device=device) < 0.5, x0.flip(3), x0)
        t, noise = torch.randint(1000, (count,), device=device), torch.randn_like(x0)
        with torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.bfloat16):
            predicted = unet(scheduler.add_noise(x0, noise, t), t).sample
        torch.nn.functional.mse_loss(predicted.float(), noise).backward()
        torch.nn.utils.clip_grad_norm_(weights, config.train.clip_norm)
        optimizer.step()
        optimizer.zero_grad()
        with torch.no_grad():
            torch._foreach_lerp_(ema, weights, 1 - config.train.ema_decay)

    return call


def _sampling(
    config: Config, unet: UNet2DModel, pixels: torch.Tensor, dtype: torch.dtype
) -> Callable[[], torch.Tensor]:
    scheduler, x = DDPMScheduler(variance_type="fixed_large"), torch.randn_like(pixels.float())
    # The scheduler reads its timestep on the host and the network on the device: neither waits.
    t = 500
    t_on_device = torch.tensor([t], device=x.device)
    torch.nn.Module.to(unet.eval(), dtype)  # diffusers' own `to` warns of nothing

    @torch.inference_mode()
    def call() -> torch.Tensor:
        torch.compiler.cudagraph_mark_step_begin()
        return scheduler.step(unet(x.to(dtype), t_on_device).sample.float(), t, x).prev_sample

    return call
