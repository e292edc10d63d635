"""The memory that XLA plans for one device's training step. It compiles the step, but runs nothing.

python -m benchmarks.step_memory celeba_hq --config.network.remat=True
"""

import sys

import jax
import numpy as np

from diffusion_jax import parallel
from diffusion_jax.cli.config_files import load_config
from diffusion_jax.recipes import read_config
from diffusion_jax.training.feeding import Feed
from diffusion_jax.training.state import new_state
from diffusion_jax.training.step import parallel_train_step


def main() -> None:
    config, mesh = read_config(load_config(sys.argv[1], sys.argv[2:])), parallel.whole_mesh(1)
    state = jax.eval_shape(lambda: new_state(config, config.spec, jax.random.key(0)))
    batch = Feed(np.zeros((config.train.batch_size, *config.data.shape), np.uint8))
    plan = parallel_train_step(mesh).lower(state, batch).compile().memory_analysis()
    assert plan is not None
    held = plan.argument_size_in_bytes + plan.output_size_in_bytes - plan.alias_size_in_bytes
    print(
        f"{parallel.describe(mesh)} in {config.network.compute_dtype}: "
        f"{(held + plan.temp_size_in_bytes) / 1e9:.1f} GB, of which the state is {held / 1e9:.1f}"
    )


if __name__ == "__main__":
    main()
