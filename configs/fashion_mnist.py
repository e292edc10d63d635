"""All of Fashion-MNIST: the paper's loss, on a smaller network for one accelerator."""

from ml_collections import ConfigDict

from diffusion_jax import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.data.source = "tfds:fashion_mnist"
    config.data.held_out_split = "test"
    config.data.image_size = 28
    config.data.channels = 1
    config.data.flip = False  # its shoes all point one way
    config.network.channels = 64
    config.network.multipliers = (1, 2, 2)
    config.sampling.sampler = "ddim"
    config.sampling.steps = 50
    config.train.steps = 20_000
    config.train.learning_rate = 1e-3
    config.train.warmup_steps = 500
    config.train.checkpoint_every = 2_000
    config.train.preview_every = 2_000
    config.train.preview_samples = 64
    return config
