"""Your own arrays. Pass --config.data.source=FILE.npy, or an .npz; see docs/arrays.md.

The shape, units and network follow from the data, and the warm-up and EMA from train.steps.
"""

from ml_collections import ConfigDict

from diffusion_jax import open_config


def get_config() -> ConfigDict:
    config = open_config()
    config.network.dropout = 0.0  # switching it off to sample would shift the spread
    # On the cosine schedule, the other grids would lose much of the largest scales' power.
    config.sampling.grid = "log_snr"
    config.sampling.steps = config.train.preview_steps = 40
    return config
