"""Your own photos. Pass --config.data.source=FOLDER, or tfds:NAME; see docs/photos.md.

The shape, classes and network follow from the data, and the warm-up and EMA from train.steps.
"""

from ml_collections import ConfigDict

from diffusion_jax import open_config


def get_config() -> ConfigDict:
    config = open_config()
    config.train.preview_samples = 36
    return config
