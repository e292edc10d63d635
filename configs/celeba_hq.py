"""CelebA-HQ at 256×256 as in Ho et al. 2020. Pass --config.data.source=FOLDER_OF_IMAGES."""

from ml_collections import ConfigDict

from diffusion_jax import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.data.image_size = 256
    config.network.multipliers = (1, 1, 2, 2, 4, 4)
    config.network.attention_levels = (4,)  # 16×16
    config.network.dropout = 0.0
    config.sampling.variance = "beta_tilde"
    config.train.batch_size = 64
    config.train.microbatch_size = 4  # to fit a 16 GB device
    config.train.learning_rate = 2e-5
    config.train.steps = 500_000
    return config
