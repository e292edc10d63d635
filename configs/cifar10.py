"""CIFAR-10 as in Ho et al. 2020, but for bfloat16 on accelerators and a warmed-up EMA.

The shared defaults are this recipe; docs/config.md lists them.
"""

from ml_collections import ConfigDict

from diffusion_jax import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.data.source = "tfds:cifar10"
    config.data.held_out_split = "test"
    return config
