"""python main.py --config=configs/cifar10.py --workdir=runs/cifar10; see --help."""

import sys

from diffusion_jax.cli import main

if __name__ == "__main__":
    sys.exit(main())
