"""CIFAR-10 on the paper's network, with the recipe of docs/recipe.md, in a quarter of the steps.

The open fields give that recipe: predicting v, training most at middling noise, and Muon.
It was measured on small networks only.
"""

from ml_collections import ConfigDict

from diffusion_jax import open_config


def get_config() -> ConfigDict:
    config = open_config()
    config.data.source = "tfds:cifar10"
    config.data.held_out_split = "test"
    config.data.image_size = 32
    config.data.channels = 3
    config.data.classes = False
    config.network.channels = 128
    config.network.multipliers = (1, 2, 2, 2)
    config.train.steps = 200_000
    config.train.batch_size = 128
    config.train.rate_schedule = "linear"
    return config
