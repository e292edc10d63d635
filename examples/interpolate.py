"""A walk from one image to another: python examples/interpolate.py [MODEL]"""

import sys

import jax

import diffusion_jax as dj

params = dj.load(sys.argv[1] if len(sys.argv) > 1 else "google/ddpm-cifar10-32")
images = dj.sample(params, jax.random.key(0), 4)  # or your own, as uint8 or in [0, 1]

frames = dj.interpolate(params, images[:2], images[2:], frames=8, sampler="unipc", steps=20)
dj.save_grid(frames, "interpolate.png")
