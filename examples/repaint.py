"""Inpainting, and editing by partial noising: python examples/repaint.py [MODEL]"""

import sys

import jax
import numpy as np

import diffusion_jax as dj

params = dj.load(sys.argv[1] if len(sys.argv) > 1 else "google/ddpm-cifar10-32")
images = dj.sample(params, jax.random.key(0), 4)  # or your own, as uint8 or in [0, 1]

height, width, _ = params.spec.shape
mask = np.zeros((height, width), bool)
mask[:, width // 2 :] = True

holed = np.where(mask[..., None], 0.5, images)
filled = dj.inpaint(params, jax.random.key(1), holed, mask)
edited = dj.edit(params, jax.random.key(1), images, strength=0.25)
dj.save_grid(np.stack([images, holed, filled, edited], axis=1), "repaint.png")
