"""Your own arrays. Pass --config.data.source=FILE.npy, or an .npz; see docs/arrays.md.

The shape, units and network follow from the data, and the warm-up and EMA from train.steps.
"""

from ml_collections import ConfigDict

from diffusion_jax import open_config


def get_config() -> ConfigDict:
    return open_config()
