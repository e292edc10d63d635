"""Garments in a few minutes on two CPU cores, from data that ships with the package.

This is the fast recipe as docs/recipe.md measures it: predicting v, training most at middling
noise, and Muon at a rate that falls to zero, in small batches.
"""

from ml_collections import ConfigDict

from diffusion_jax import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.data.source = "bundled:fashion_mnist"
    config.data.image_size = 28
    config.data.channels = 1
    config.data.flip = False  # its shoes all point one way
    config.network.channels = 16
    config.network.multipliers = (1, 2, 2)
    config.network.blocks = 1
    config.network.attention_levels = ()
    config.network.groups = 4
    config.network.dropout = 0.0
    config.diffusion.prediction = "v"
    # Fresh noise at each step mends a young model's mistakes, where DDIM carries them along.
    config.sampling.sampler = config.train.preview_sampler = "ancestral"
    config.sampling.steps = config.train.preview_steps = 30
    config.sampling.variance = "beta_tilde"
    config.train.steps = 3_000
    config.train.batch_size = 8
    config.train.loss = "v"
    config.train.timesteps = "log_snr_normal"
    config.train.optimizer = "muon"
    config.train.betas = (0.8, 0.95)
    config.train.learning_rate = 5e-3
    config.train.rate_schedule = "linear"
    config.train.warmup_steps = 30
    config.train.ema_power = 8.0
    config.train.log_every = 200
    config.train.checkpoint_every = 1_500
    config.train.preview_every = 1_500
    config.train.preview_samples = 64
    return config
