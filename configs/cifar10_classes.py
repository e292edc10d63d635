"""`cifar10_fast`, conditioned on the ten classes. Sample with --labels=cat,ship --guidance=2."""

from ml_collections import ConfigDict

from diffusion_jax import open_config


def get_config() -> ConfigDict:
    config = open_config()
    config.data.source = "tfds:cifar10"
    config.data.held_out_split = "test"
    config.data.image_size = 32
    config.data.channels = 3
    config.data.classes = True
    config.network.channels = 128
    config.network.multipliers = (1, 2, 2, 2)
    config.train.steps = 200_000
    config.train.batch_size = 128
    config.train.rate_schedule = "linear"
    config.train.preview_samples = 80  # a row of eight for each class
    return config
