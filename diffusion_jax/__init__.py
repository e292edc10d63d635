"""Denoising diffusion (DDPM) in JAX.

`__init__.pyi` lists the public names. Each loads on first use, so that a program which only
samples never imports the trainer, and `--help` imports no JAX.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
