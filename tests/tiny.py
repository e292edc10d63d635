"""A config small enough to train inside a test."""

import diffusion_jax as dj


def get_config():
    config = dj.default_config()
    config.data.image_size = 8
    config.network.channels = 8
    config.network.multipliers = (1, 2)
    config.network.blocks = 1
    config.network.attention_levels = ()
    config.network.groups = 2
    config.sampling.steps = 5
    config.train.steps = 20
    config.train.batch_size = 8
    config.train.learning_rate = 1e-3
    config.train.warmup_steps = 4
    config.train.log_every = 5
    config.train.preview_samples = 4
    config.train.preview_steps = 2
    return config
